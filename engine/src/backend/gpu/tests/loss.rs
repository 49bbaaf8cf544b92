//! What the host is using when its GPU is lost.

use super::*;

/// Freeing so much takes it out of the address space, where less might only be handed to somebody else.
const BYTES: usize = 96 << 20;

/// With the driver's own memory, and with ours.
fn gpus() -> impl Iterator<Item = Gpu> {
    [false, true].into_iter().filter_map(|native_memory| Gpu::with_paths(Paths { native_memory, ..Paths::EXACT }))
}

fn lose(gpu: &Gpu) {
    gpu.device.raw.destroy();
    gpu.device.poll(wgpu::PollType::wait_indefinitely());
    assert!(gpu.device.check().unwrap_err().to_string().contains("lost"));
}

#[test]
fn a_read_into_weights_outlasts_the_gpu() {
    for gpu in gpus() {
        let host = gpu.weight_buffer(BYTES, Tier::Host).unwrap().host.unwrap();
        host.write(0..BYTES, |bytes| {
            lose(&gpu);
            drop(gpu);
            bytes.fill(7);
        });
        assert_eq!(host.read(&[0..1, BYTES - 1..BYTES], |ends| ends.concat()), [7, 7]);
    }
}

#[test]
fn rows_that_have_come_back_outlast_the_gpu_and_no_more_come() {
    for gpu in gpus() {
        let values = vec![0.5; BYTES / 4];
        let rows = gpu.upload(&values, 1024);
        let (view, pending) = (gpu.view(&rows).unwrap(), gpu.read_later(&rows));
        lose(&gpu);
        assert!(pending().is_err() && gpu.read(&rows).is_err());
        drop((rows, gpu));
        assert!(**view == values);
    }
}

#[test]
fn a_copy_to_a_lost_gpu_fails() {
    for gpu in gpus() {
        let slice = |tier| WeightSlice { buffer: Rc::new(gpu.weight_buffer(BYTES, tier).unwrap()), offset: 0 };
        let copy = gpu.send(&slice(Tier::Host), &slice(Tier::Device), BYTES);
        lose(&gpu);
        assert!(copy().is_err());
    }
}

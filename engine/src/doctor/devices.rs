//! Whether each device computes rightly, and how fast its pipes are.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moonwell_storage::drives::reads_directly;

use super::{Report, SAMPLE, Verdict, on_drive, request, tokens};
use crate::api::{Device, Engine, Settings, open_backend};
use crate::backend::gpu::adapters;
use crate::backend::{Backend, Tier};
use crate::bench::Probe;
use crate::error::{Error, Result, size};
use crate::install::{DEMO, Model, SYNTHETIC_K3, registry};
use crate::scheduler::{Request, Token};

/// The demo's `short` case, and the reply that the numpy reference gives, with its logprobs.
const PROMPT: [u32; 40] = [
    1283, 263, 274, 266, 433, 34, 387, 266, 341, 565, 34, 1285, 567, 423, 96, 576, 397, 539, 529, 345, 555, 294, 546,
    563, 426, 472, 558, 573, 299, 575, 426, 521, 578, 577, 572, 326, 480, 372, 326, 580,
];
const REPLY: [(u32, f32); 4] = [(1285, -0.49111), (1284, -0.64029), (281, -0.10075), (1285, 0.0)];
const TOLERANCE: f32 = 2e-3;
/// macOS lets go of a GPU's memory after about a second.
const PAUSE: Duration = Duration::from_secs(2);
const REMEDY: &str = "update the GPU's driver, or use --device cpu; and please send us this report";

/// The CPU and each GPU. A software one is tried only where there is no other. `drive` is a folder to read from.
pub fn devices(drive: &Path, report: Report) -> Result<()> {
    let [demo, k3] = [DEMO, SYNTHETIC_K3].map(|name| Ok::<_, Error>(Arc::new(Model::open(registry().open(name)?)?)));
    let (demo, k3) = (demo?, k3?);
    let on =
        |device, gpu| Settings { device, gpus: vec![gpu], drafts: false, keeps_state: false, ..Settings::default() };
    examine("CPU", [&demo, &demo], &on(Device::Cpu, 0), drive, report);
    let adapters = adapters();
    if adapters.first().is_none_or(|best| best.is_software) {
        let remedy = "if the machine has one, install its Vulkan driver";
        report(Verdict::warning("there is no real one, so the CPU runs the model", remedy).of("GPU", "driver"));
    }
    for (index, adapter) in adapters.iter().enumerate().filter(|(index, it)| *index == 0 || !it.is_software) {
        let name = format!("GPU {index}, {}", adapter.name);
        report(
            Verdict::ok(if adapter.driver.is_empty() { "the system's" } else { &adapter.driver }).of(&name, "driver"),
        );
        // A software one would take minutes over K3's shapes.
        examine(&name, [&demo, if adapter.is_software { &demo } else { &k3 }], &on(Device::Gpu, index), drive, report);
    }
    Ok(())
}

/// The self-check has the second model's shapes.
fn examine(name: &str, [demo, shaped]: [&Arc<Model>; 2], settings: &Settings, drive: &Path, report: Report) {
    let remedy = if settings.device == Device::Gpu { REMEDY } else { "please send us this report" };
    let mut note = |check, outcome: Result<Verdict>| {
        report(outcome.unwrap_or_else(|error| Verdict::failed(error, remedy)).of(name, check));
    };
    let mut faults = Vec::new();
    let backend = match open_backend(shaped, settings, &mut faults) {
        Ok(backend) => backend,
        Err(error) => return note("self-check", Err(error)),
    };
    let info = backend.info();
    match faults.pop() {
        Some(fault) => note("self-check", Err(Error::Device(fault))),
        None if settings.device == Device::Cpu => note("kernels", Ok(Verdict::ok(&info.name))),
        None => {
            let seconds = info.self_check.as_secs_f64();
            note(
                "self-check",
                Ok(Verdict::ok(format!("passed in {seconds:.1} s, in the shapes of {}", shaped.name()))),
            );
        }
    }

    let alone = replies(demo, settings, 1);
    note("reference model", alone.clone().and_then(|replies| against_reference(&replies[0])));
    if let Ok(alone) = alone {
        let streaming = Settings { weight_memory: Some(0), sweep_rows: Some(27), threads: Some(1), ..settings.clone() };
        note("same bits", replies(demo, &streaming, 3).and_then(|others| same_bits(&alone[0], &others)));
    }
    if settings.device == Device::Gpu {
        note("direct reads", direct_reads(&*backend, drive));
    }
    match Probe::new(backend, None) {
        Ok(probe) => {
            note("pipes", pipes(&probe));
            note("residency", residency(&probe));
        }
        Err(error) => note("pipes", Err(error)),
    }
}

/// To so many of the same request at once, with the prompt's tokens.
fn replies(demo: &Arc<Model>, settings: &Settings, count: usize) -> Result<Vec<Vec<Token>>> {
    let engine =
        Engine::start(demo.clone(), &Settings { sequences: Some(count), context: Some(64), ..settings.clone() })?;
    let request = Request { scores_prompt: true, ..request(&PROMPT, REPLY.len()) };
    engine.submit_together(vec![request; count])?.into_iter().map(tokens).collect()
}

fn against_reference(tokens: &[Token]) -> Result<Verdict> {
    let ours: Vec<_> = tokens.iter().skip(PROMPT.len() - 1).map(|token| (token.id, token.logprob)).collect();
    let is_close =
        |(ours, theirs): (&(u32, f32), (u32, f32))| ours.0 == theirs.0 && (ours.1 - theirs.1).abs() <= TOLERANCE;
    if ours.len() != REPLY.len() || !ours.iter().zip(REPLY).all(is_close) {
        return Err(Error::Device(format!("its tokens and logprobs are {ours:?}, and should be {REPLY:?}")));
    }
    Ok(Verdict::ok("the same tokens and logprobs"))
}

fn same_bits(alone: &[Token], others: &[Vec<Token>]) -> Result<Verdict> {
    let bits = |tokens: &[Token]| tokens.iter().map(|token| (token.id, token.logprob.to_bits())).collect::<Vec<_>>();
    if others.iter().any(|other| bits(other) != bits(alone)) {
        return Err(Error::Device("a request's logprobs change with its batch".into()));
    }
    Ok(Verdict::ok("alone and resident, as in company and streamed"))
}

fn direct_reads(backend: &dyn Backend, drive: &Path) -> Result<Verdict> {
    let host = backend.weight_buffer(SAMPLE, Tier::Host)?;
    let host = host.host.as_ref().expect("it is host memory");
    let memory = if backend.info().imports { "imported memory" } else { "the driver's memory" };
    let verdict = reads_directly(drive, &mut vec![0; SAMPLE]).and_then(|can_be| {
        Ok(match (can_be, host.write(0..SAMPLE, |into| reads_directly(drive, into))?) {
            (_, true) => Verdict::ok(format!("they land in {memory}")),
            (true, false) => Verdict::warning(format!("{memory} refuses them"), "update the GPU's driver"),
            (false, false) => Verdict::warning("they cannot be tried", "see the store's drive"),
        })
    });
    Ok(on_drive(drive, verdict))
}

fn pipes(probe: &Probe) -> Result<Verdict> {
    let rates = probe.bandwidths(0.0)?;
    let upload = rates.upload.map(|rate| format!("host to GPU {}/s; ", size(rate as u64))).unwrap_or_default();
    Ok(Verdict::ok(format!(
        "{upload}memory {}/s; f32 peak {:.3} TFLOP/s",
        size(rates.memory as u64),
        rates.peak / 1e12
    )))
}

fn residency(probe: &Probe) -> Result<Verdict> {
    let read = || {
        // So that the time to wake up is left out.
        probe.backend.finish()?;
        let began = Instant::now();
        probe.backend.plain_read(&probe.pool, probe.pool_bytes);
        probe.backend.finish().map(|()| 1e3 * began.elapsed().as_secs_f64())
    };
    let before = read()?.max(read()?);
    std::thread::sleep(PAUSE);
    let after = read()?;
    let detail =
        format!("reading {} took {before:.1} ms, and {after:.1} ms after a pause", size(probe.pool_bytes as u64));
    // Wiring a gigabyte again takes a Mac about 20 ms.
    Ok(match after > 1.5 * before + 10.0 {
        true => {
            Verdict::warning(detail, "close other programs and try again; if it stays so, please send us this report")
        }
        false => Verdict::ok(detail),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support;

    #[test]
    fn the_built_in_case_is_the_references_and_a_small_slip_fails_it() {
        let case = &support::json(support::tests_folder().join("reference/demo/cases.json"))["cases"]["short"];
        assert_eq!(case["prompt"], serde_json::json!(PROMPT[..]));
        for (index, (id, logprob)) in REPLY.into_iter().enumerate() {
            assert_eq!(case["greedy"][index], id);
            assert!((case["greedy_logprobs"][index].as_f64().unwrap() - f64::from(logprob)).abs() < 1e-5);
        }
        let demo = Arc::new(Model::open(registry().open(DEMO).unwrap()).unwrap());
        let right = replies(&demo, &Settings::default(), 1).unwrap().remove(0);
        let slipped = |by: f32| {
            right.iter().map(|token| Token { logprob: token.logprob - by, ..token.clone() }).collect::<Vec<_>>()
        };
        assert!(against_reference(&slipped(1e-6)).is_ok() && against_reference(&slipped(3e-3)).is_err());
        assert!(same_bits(&right, &[slipped(0.0)]).is_ok() && same_bits(&right, &[slipped(1e-6)]).is_err());
    }
}

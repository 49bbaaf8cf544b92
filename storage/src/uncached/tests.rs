use std::cell::RefCell;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::drives::Drive;
use crate::store::{Home, Ledger, Stored, Want};
use crate::{Registry, Source, address_of_copy};

thread_local!(static CALLS: RefCell<Vec<[usize; 3]>> = const { RefCell::new(Vec::new()) });

/// Each part's offset, length and address.
pub fn note(mut offset: u64, parts: &[IoSliceMut]) {
    for part in parts {
        CALLS.with_borrow_mut(|calls| calls.push([offset as usize, part.len(), part.as_ptr().addr()]));
        offset += part.len() as u64;
    }
}

/// Where the first expert lies in a shard of each kind that K3 has, and an expert's length.
const FIRST_EXPERTS: [u64; 4] = [845_153_232, 845_158_632, 1_268_562_960, 1_268_568_368];
const EXPERT: usize = 17_547_264;
const SHARD: &str = "model.safetensors";

#[test]
fn every_read_is_aligned_as_macos_needs_it() {
    assert_eq!(BLOCK, 16 << 10);
    // Less a multiple of every alignment that there is, or they would lie a gigabyte in.
    let offsets = FIRST_EXPERTS.map(|offset| offset % (1 << 20));
    let bytes: Vec<_> = (0..(1 << 20) + EXPERT).map(|at| (at % 251) as u8).collect();
    let [folder, cache] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(folder.path().join(SHARD), &bytes).unwrap();
    std::os::unix::fs::symlink(folder.path().join(SHARD), cache.path().join(SHARD)).unwrap();
    let open = |address: &str| Registry::default().open(address).unwrap();

    let stored = |ranges: Vec<_>| {
        let (folder_of_home, address) = (tempfile::tempdir().unwrap(), address_of_copy(folder.path()));
        let (home, source) = (Home::at(folder_of_home.path().into()), open(&address));
        let store = home.store_for(&*source, &address, None).unwrap();
        let stored = Stored::new(store, vec![source], &Ledger::new(&home), Default::default(), Duration::ZERO).unwrap();
        let want = Want { file: SHARD.into(), info: stored.describe(SHARD).unwrap(), ranges };
        stored.pull(&[want], &stored, &[Drive { share: 1.0, ..Drive::at(home.path().into()) }], |_| ()).unwrap();
        (Arc::new(stored) as Arc<dyn Source>, folder_of_home)
    };
    let (whole, _home) = stored(std::iter::once(0..bytes.len() as u64).collect());
    let mut memory = vec![0; EXPERT + 2 * BLOCK];
    for offset in offsets {
        let (piece, _home) = stored(std::iter::once(offset..offset + EXPERT as u64).collect());
        for source in
            [open(folder.path().to_str().unwrap()), open(cache.path().to_str().unwrap()), whole.clone(), piece]
        {
            // As the engine places it, and a little off that, as a GPU may need it.
            for shift in [0, 8] {
                let at = (offset as usize).wrapping_sub(memory.as_ptr().addr()) % BLOCK + shift;
                CALLS.take();
                source.read(SHARD, offset, &mut memory[at..][..EXPERT]).unwrap();
                assert!(memory[at..][..EXPERT] == bytes[offset as usize..][..EXPERT]);
                let calls = CALLS.take();
                assert!(calls.iter().map(|[_, len, _]| len).sum::<usize>() >= EXPERT, "{source}: {calls:?}");
                assert!(calls.as_flattened().iter().all(|number| number % BLOCK == 0), "{source}: {calls:?}");
            }
        }
    }
}

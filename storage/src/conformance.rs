//! What every [`Source`] must do. Put [`files`] where the source will find them, then call [`check`].

use crate::{BLOCK, Error, Source, parallel};

/// Each file's name and bytes.
pub fn files() -> Vec<(&'static str, Vec<u8>)> {
    let sizes =
        [("empty", 0), ("one", 1), ("config.json", 777), ("a folder/naïve #1 50%+.bin", 9000), ("large", 3_000_017)];
    let bytes = |len: u64| (0..len).map(|at| ((at + len).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53) as u8).collect();
    sizes.into_iter().map(|(name, len)| (name, bytes(len))).collect()
}

/// Panics, naming the fault, unless the source serves [`files`] as it should.
pub fn check(source: &dyn Source) {
    let files = files();
    for (name, bytes) in &files {
        let info = source.describe(name).unwrap_or_else(|error| panic!("describing {name}: {error}"));
        assert_eq!(info.size, bytes.len() as u64, "the size of {name}");
        assert!(source.read_all(name, u64::MAX).is_ok_and(|read| read == *bytes), "reading all of {name}");
        assert!(source.read(name, info.size, &mut []).is_ok(), "reading nothing at the end of {name}");
        for offset in [info.size.saturating_sub(1), info.size, info.size + 9999, u64::MAX] {
            let outcome = source.read(name, offset, &mut [0; 2]);
            assert!(matches!(outcome, Err(Error::Short { .. })), "reading past the end of {name} gave {outcome:?}");
        }
    }
    check_ranges(source, "large", &files[4].1);

    for absent in ["absent", "a folder/absent", "large/inside"] {
        let outcomes = [source.describe(absent).map(drop), source.read(absent, 0, &mut [0])];
        let are_not_found = outcomes.iter().all(|outcome| matches!(outcome, Err(Error::NotFound { .. })));
        assert!(are_not_found, "{absent}, which is not there, gave {outcomes:?}");
    }
    for outside in ["../one", "a folder/../one", "/one", ""] {
        let outcomes = [source.describe(outside).map(drop), source.read(outside, 0, &mut [0])];
        assert!(outcomes.iter().all(Result::is_err), "{outside:?} must not name a file");
    }
    let listed = source.list().unwrap_or_else(|error| panic!("listing: {error}"));
    assert!(listed.is_empty() || listed.iter().any(|name| name == "large"), "the list lacks a file: {listed:?}");
    assert!(!source.to_string().is_empty() && source.parallelism() > 0, "it needs an address, and a reader");
}

/// Many at once, at and around the boundaries of blocks, into unaligned memory with guards on both sides.
fn check_ranges(source: &dyn Source, name: &str, bytes: &[u8]) {
    let places = [0, 1, BLOCK - 1, BLOCK, (256 << 10) + 1, 1 << 20, 2_345_678, bytes.len() - 1, bytes.len()];
    let ranges: Vec<_> =
        places.iter().flat_map(|&start| places.map(|end| start..end)).filter(|r| !r.is_empty()).collect();
    let outcomes = parallel::map(8, &ranges, |range| {
        let guard = 1 + range.end % 13;
        let is_hot = range.len() <= BLOCK && range.start % 2 == 1;
        let mut memory = vec![0xAA; range.len() + 2 * guard];
        let read = if is_hot { <dyn Source>::read_hot } else { <dyn Source>::read };
        read(source, name, range.start as u64, &mut memory[guard..][..range.len()])
            .map_err(|error| error.to_string())?;
        let expected = [&vec![0xAA; guard], &bytes[range.clone()], &vec![0xAA; guard]].concat();
        if memory == expected { Ok(()) } else { Err(format!("{range:?} gave other bytes")) }
    });
    outcomes.unwrap_or_else(|fault| panic!("reading ranges of {name}: {fault}"));
}

//! Seeds and ids.

use std::hash::{BuildHasher, RandomState};

/// A number that nobody can foretell.
pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", random(), random() as u32)
}

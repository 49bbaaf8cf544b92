//! Seeds and ids.

/// A number that nobody can foretell.
pub fn random() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", random(), random() as u32)
}

//! What the process needs of the system before anything else runs.
#![allow(unsafe_code)]

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The most that macOS gives.
const OPEN_FILES: u64 = 10_240;

/// It must be the first thing that `main` does.
pub fn prepare() {
    // Each read and each journal has a file open, and macOS starts programs with room for 256.
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < OPEN_FILES) {
        let current = Some(limit.maximum.unwrap_or(OPEN_FILES).min(OPEN_FILES));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    // Without it, Apple's driver has been reported to kill ordinary work for holding up the screen.
    const RELAXED: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if cfg!(target_vendor = "apple") && std::env::var_os(RELAXED).is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(RELAXED, "1") };
    }
}

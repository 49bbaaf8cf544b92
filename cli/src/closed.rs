//! Whether standard output was closed when the process began, as by `>&-`. Before `main`, Rust puts `/dev/null` in its
//! place, and all that we print would seem to succeed.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static WAS_CLOSED: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls what is in these sections before `main`, and this makes one system call and one store.
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
#[used]
static LOOK: extern "C" fn() = look;

extern "C" fn look() {
    WAS_CLOSED.store(rustix::io::fcntl_getfd(rustix::stdio::stdout()).is_err(), Relaxed);
}

pub fn check_stdout() -> anyhow::Result<()> {
    anyhow::ensure!(!WAS_CLOSED.load(Relaxed), "standard output is closed; to discard it, send it to /dev/null");
    Ok(())
}

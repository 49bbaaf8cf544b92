//! Keeping a laptop from falling asleep in the middle of hours of work.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

/// Shorter work is not worth asking the system for.
const LONG: Duration = Duration::from_secs(2);

/// Idle sleep is blocked until this is dropped, where the system has a way.
pub struct Awake {
    _while_open: Sender<()>,
}

impl Awake {
    pub fn keep() -> Self {
        let (sender, receiver) = mpsc::channel();
        let _ = std::thread::Builder::new().name("awake".into()).spawn(move || {
            if receiver.recv_timeout(LONG) == Err(RecvTimeoutError::Timeout) {
                let _awake = keepawake::Builder::default().idle(true).app_name("moonwell").reason("working").create();
                let _ = receiver.recv();
            }
        });
        Self { _while_open: sender }
    }
}

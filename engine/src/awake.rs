//! Keeping a laptop from falling asleep in the middle of hours of work.

use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

/// Shorter work is not worth starting a program for.
const LONG: Duration = Duration::from_secs(2);

/// Each holds off idle sleep while `cat` runs, and `cat` ends when we close its input or die.
const BLOCKER: &[&str] = match cfg!(target_vendor = "apple") {
    true => &["caffeinate", "-i", "cat"],
    false => &["systemd-inhibit", "--what=idle", "--who=moonwell", "--why=working", "cat"],
};

/// Idle sleep is blocked until this is dropped, where the system has a way.
pub struct Awake {
    _while_open: Sender<()>,
}

impl Awake {
    pub fn keep() -> Self {
        let (sender, receiver) = mpsc::channel();
        let _ = std::thread::Builder::new().name("awake".into()).spawn(move || {
            if receiver.recv_timeout(LONG) == Err(RecvTimeoutError::Timeout) {
                let mut blocker = Command::new(BLOCKER[0]);
                blocker.args(&BLOCKER[1..]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
                let Ok(mut child) = blocker.spawn() else { return };
                let _ = receiver.recv();
                // This closes its input first.
                let _ = child.wait();
            }
        });
        Self { _while_open: sender }
    }
}

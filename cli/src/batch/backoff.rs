//! Pausing a batch while storage fails, for longer each time.

use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::say;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Backoff {
    most: Duration,
    /// Since a line was last answered.
    spent: Duration,
    pause_ends: Instant,
}

impl Backoff {
    pub fn new(most: Duration) -> Self {
        Self { most, spent: Duration::ZERO, pause_ends: Instant::now() }
    }

    pub fn pause(&self) -> Sleep {
        sleep_until(self.pause_ends)
    }

    /// Whether a line that failed is to be tried again. Lines that fail during a pause share it.
    pub fn bears(&mut self, failure: &str) -> bool {
        if Instant::now() < self.pause_ends {
            return true;
        }
        if self.spent >= self.most {
            return false;
        }
        say(format_args!("warning: {failure}; waiting to try again"));
        let pause = self.spent.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.pause_ends = Instant::now() + pause;
        self.spent += pause;
        true
    }

    pub fn renew(&mut self) {
        self.spent = Duration::ZERO;
    }
}

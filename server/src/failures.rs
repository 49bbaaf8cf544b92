//! Errors that came after a whole reply's headers had gone, each kept for its client's retry.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use moonwell_storage::lock;

use crate::error::ApiError;

/// Longer than any client waits before it retries, and short enough that the cause will not have been mended.
const LASTS: Duration = Duration::from_secs(120);
const MOST: usize = 256;

/// By their journals' keys, the oldest first.
#[derive(Default)]
pub struct Failures(Mutex<VecDeque<(String, ApiError, Instant)>>);

impl Failures {
    pub fn keep(&self, key: String, error: ApiError) {
        let mut failures = lock(&self.0);
        if failures.len() == MOST {
            failures.pop_front();
        }
        failures.push_back((key, error, Instant::now()));
    }

    /// Each is given once.
    pub fn take(&self, key: &str) -> Option<ApiError> {
        let mut failures = lock(&self.0);
        failures.retain(|(.., time)| time.elapsed() < LASTS);
        let index = failures.iter().position(|(own, ..)| own == key)?;
        failures.remove(index).map(|(_, error, _)| error)
    }
}

//! Sources that change only when another source is called: again after a failure, or no sooner than a rate allows.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::{Error, FileInfo, Result, Source, lock};

/// Tries again after [`Error::Unavailable`], up to 8 times. The pause doubles from `first_pause`, up to 32 times that.
pub fn retrying(source: Arc<dyn Source>, first_pause: Duration) -> Arc<dyn Source> {
    Arc::new(Wrapped { source, policy: Retry { first_pause, has_worked: false.into(), warned: None.into() } })
}

/// Holds all reads together to a rate, as if they came one at a time through one pipe.
pub fn throttled(source: Arc<dyn Source>, bytes_per_second: u64) -> Arc<dyn Source> {
    Arc::new(Wrapped { source, policy: Throttle::new(bytes_per_second) })
}

trait Policy: Send + Sync {
    const LIMITS_RATE: bool = false;

    /// Makes a call that moves this many bytes.
    fn around<T>(&self, bytes: usize, call: impl FnMut() -> Result<T>) -> Result<T>;
}

struct Retry {
    first_pause: Duration,
    has_worked: AtomicBool,
    warned: Mutex<Option<Instant>>,
}

impl Policy for Retry {
    fn around<T>(&self, _: usize, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        /// The hub's rate limit ends within five minutes.
        const LONGEST_WAIT: Duration = Duration::from_secs(310);
        let mut failures = 0;
        loop {
            // A source that has never answered is more likely misspelt than busy.
            let has_patience = failures < if self.has_worked.load(Relaxed) { 8 } else { 2 };
            match call() {
                Err(Error::Unavailable { place, reason, wait }) if has_patience && wait <= Some(LONGEST_WAIT) => {
                    let pause = wait.unwrap_or(self.first_pause * (1 << failures.min(5)));
                    let mut warned = lock(&self.warned);
                    if pause >= Duration::from_secs(2) && warned.is_none_or(|when| when.elapsed().as_secs() >= 10) {
                        log::warn!("{place}: {reason}; trying again in {} s", pause.as_secs());
                        *warned = Some(Instant::now());
                    }
                    drop(warned);
                    sleep(pause);
                    failures += 1;
                }
                outcome => return outcome.inspect(|_| self.has_worked.store(true, Relaxed)),
            }
        }
    }
}

/// One pipe of some rate.
#[doc(hidden)]
pub struct Throttle {
    rate: u64,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { rate: bytes_per_second.max(1), free_at: Instant::now().into() }
    }

    /// When so many bytes will have passed, after all that came before them.
    pub fn enter(&self, bytes: usize) -> Instant {
        let mut free_at = lock(&self.free_at);
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.rate as f64);
        *free_at
    }

    /// Makes a call that moves so many bytes last until they have passed.
    pub fn hold<T>(&self, bytes: usize, call: impl FnOnce() -> T) -> T {
        let done = self.enter(bytes);
        let outcome = call();
        sleep(done.saturating_duration_since(Instant::now()));
        outcome
    }
}

impl Policy for Throttle {
    const LIMITS_RATE: bool = true;

    fn around<T>(&self, bytes: usize, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        if bytes == 0 { call() } else { self.hold(bytes, call) }
    }
}

struct Wrapped<P> {
    source: Arc<dyn Source>,
    policy: P,
}

impl<P> fmt::Display for Wrapped<P> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl<P: Policy> Source for Wrapped<P> {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        self.policy.around(0, || self.source.describe(file))
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.policy.around(into.len(), || self.source.read(file, offset, into))
    }

    fn read_hot(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.policy.around(into.len(), || self.source.read_hot(file, offset, into))
    }

    fn list(&self) -> Result<Vec<String>> {
        self.policy.around(0, || self.source.list())
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.source)
    }

    /// Behind a throttle, their rates would mislead.
    fn drives(&self) -> Vec<crate::drives::Drive> {
        if P::LIMITS_RATE { Vec::new() } else { self.source.drives() }
    }

    fn pinned(&self) -> Result<Option<String>> {
        self.policy.around(0, || self.source.pinned())
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        self.policy.around(0, || self.source.fingerprint(file))
    }
}

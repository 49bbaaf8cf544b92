//! What has been seen of one copy's speed and health. Pure logic: the time is always passed in.

use std::time::{Duration, Instant};

/// Smaller reads measure latency, not bandwidth.
const TELLING: usize = 256 << 10;
/// What a copy is taken to give until it has been measured, in bytes a second.
const HOPE: f64 = 1e9;
const MEMORY: f64 = 0.95;
const FIRST_REST: Duration = Duration::from_secs(2);

pub struct Health {
    /// The bytes of reads under way.
    queued: usize,
    /// Fading sums of the bytes delivered and of the time spent with a read under way.
    bytes: f64,
    seconds: f64,
    changed: Instant,
    failures: u32,
    rests_until: Instant,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self { queued: 0, bytes: 0.0, seconds: 0.0, changed: now, failures: 0, rests_until: now }
    }

    /// The seconds in which a read that began now should end.
    pub fn forecast(&self, len: usize, now: Instant) -> f64 {
        if self.failures > 0 && self.queued > 0 {
            // It is on trial, with one read.
            return f64::INFINITY;
        }
        let rate = if self.bytes > 0.0 { self.bytes / self.seconds } else { HOPE };
        let seconds = (self.queued + len) as f64 / rate;
        // A copy that has been passed over for long gets another chance, which costs a fiftieth of the time at most.
        if self.queued == 0 && len >= TELLING && (now - self.changed).as_secs_f64() > 50.0 * seconds {
            0.0
        } else {
            seconds
        }
    }

    pub fn begin(&mut self, len: usize, now: Instant) {
        if len >= TELLING {
            self.advance(now);
            self.queued += len;
        }
    }

    pub fn end(&mut self, len: usize, has_worked: bool, now: Instant) {
        if len >= TELLING {
            self.advance(now);
            self.queued -= len;
            if has_worked {
                self.bytes = self.bytes * MEMORY + len as f64;
                self.seconds *= MEMORY;
            }
        }
        if has_worked && !self.is_resting(now) {
            self.failures = 0;
        }
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        now < self.rests_until
    }

    /// Sets the copy aside, for twice as long each time. Returns whether it had been well until now.
    pub fn fail(&mut self, wait: Option<Duration>, now: Instant) -> bool {
        if self.is_resting(now) {
            return false;
        }
        self.rests_until = now + (FIRST_REST * (1 << self.failures.min(6))).max(wait.unwrap_or_default());
        self.failures += 1;
        self.failures == 1
    }

    fn advance(&mut self, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.changed, now);
        self.seconds += if self.queued > 0 { elapsed.as_secs_f64() } else { 0.0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 17_547_264;

    /// The share of the copies' total rate that a number of readers get, in simulated time.
    fn share(rates: &[f64], readers: usize) -> f64 {
        let (start, reads) = (Instant::now(), 600);
        let at = |seconds| start + Duration::from_secs_f64(seconds);
        let mut health: Vec<_> = rates.iter().map(|_| Health::new(start)).collect();
        let (mut now, mut free_at, mut ends) = (0.0, vec![0.0; rates.len()], Vec::<(f64, usize)>::new());
        for _ in 0..reads {
            while ends.len() < readers {
                let forecast = |copy: &usize| health[*copy].forecast(LEN, at(now));
                let copy = (0..rates.len()).min_by(|a, b| forecast(a).total_cmp(&forecast(b))).unwrap();
                health[copy].begin(LEN, at(now));
                free_at[copy] = f64::max(now, free_at[copy]) + LEN as f64 / rates[copy];
                ends.push((free_at[copy], copy));
            }
            ends.sort_by(|a, b| b.0.total_cmp(&a.0));
            let copy;
            (now, copy) = ends.pop().unwrap();
            health[copy].end(LEN, true, at(now));
        }
        (reads * LEN) as f64 / now / rates.iter().sum::<f64>()
    }

    #[test]
    fn bandwidths_add_and_a_slow_copy_does_no_harm() {
        assert!(share(&[1e8, 2e8, 3e8], 12) > 0.97);
        assert!(share(&[7e9, 7e9], 8) > 0.97);
        assert!(share(&[3e9, 1e8], 1) > 0.85);
    }

    #[test]
    fn a_failing_copy_rests_ever_longer_until_it_works() {
        let start = Instant::now();
        let (mut health, at) = (Health::new(start), |seconds| start + Duration::from_secs(seconds));
        assert!(health.fail(None, at(0)) && health.is_resting(at(1)) && !health.is_resting(at(2)));
        assert!(!health.fail(None, at(2)) && health.is_resting(at(5)) && !health.is_resting(at(6)));
        health.end(1, true, at(6));
        assert!(health.fail(Some(Duration::from_secs(60)), at(6)) && health.is_resting(at(65)));
    }
}

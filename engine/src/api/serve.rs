//! The engine's thread.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Awake;
use crate::error::{Error, Result};
use crate::scheduler::{Queue, Scheduler};

/// Serves requests until the engine has been dropped and they have ended. When the device fails, so do the requests on
/// it, and the next request has `restart` set everything up again.
pub fn serve(first: Scheduler, mut queue: Queue, mut restart: impl FnMut() -> Result<Scheduler>) {
    let mut sound = Some(first);
    while queue.wait() {
        let _awake = Awake::keep();
        // wgpu panics on some failures of a device: in using it, in closing it, and in opening it again.
        let scheduler = match sound.take().filter(Scheduler::is_whole) {
            Some(scheduler) => Ok(scheduler),
            None => catch_unwind(AssertUnwindSafe(&mut restart))
                .unwrap_or_else(|_| Err(Error::Device("the GPU cannot be opened again; restart".into()))),
        };
        match scheduler {
            Ok(scheduler) => sound = catch_unwind(AssertUnwindSafe(|| scheduler.work(&mut queue))).unwrap_or(None),
            Err(error) => queue.waiting.pop_front().iter_mut().for_each(|sequence| sequence.fail(&error)),
        }
    }
}

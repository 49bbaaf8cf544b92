//! Continuous batching: admits requests, schedules batches of their tokens, and steps those a layer at a time. It
//! holds no tensors or files, only the [`ModelRunner`]'s ids for them.

mod activity;
mod admission;
mod calibration;
mod constraint;
mod drafts;
mod emulated;
mod policy;
mod prefix_cache;
mod queue;
mod request;
mod running;
mod sampling;
mod schedule;
mod sequence;
mod stops;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::mpsc::Sender;

pub use activity::{Activity, Monitor};
pub use emulated::Dealer;
pub use policy::draft_lengths;
pub use queue::Queue;
pub use request::{
    Event, Finish, OnLogits, OnToken, Progress, Reply, Request, Resumed, Sampling, Stats, Timing, Token,
};
pub use running::Record;
pub use sequence::{Decoding, PlacedImage, Sequence};

use self::policy::{Phase, TimeSharing};
use self::prefix_cache::PrefixCache;
use self::running::{RunningBatch, Scheduled};
use crate::checkpoint::Config;
use crate::error::Result;
use crate::runner::{ImageId, ModelRunner, Snapshot};
use crate::weights::{Budget, IoCounters, Plan};

pub struct Scheduler {
    runner: ModelRunner,
    config: Config,
    plan: Plan,
    budget: Budget,
    sharing: TimeSharing,
    /// A batch for each [`Phase`].
    running: [Option<RunningBatch>; 2],
    /// The sequences that are between batches, oldest first.
    idle: Vec<Sequence>,
    prefix_cache: PrefixCache,
    /// An image that did not fit one batch, with its digest.
    last_image: Option<([u8; 32], ImageId)>,
    /// How much of the reading has been put down to some request.
    counted: IoCounters,
    pub monitor: Arc<Monitor>,
    pub recorder: Option<Sender<Record>>,
}

impl Scheduler {
    pub fn new(runner: ModelRunner, config: Config, plan: Plan, budget: Budget) -> Self {
        let others = if budget.workload.offline.is_some() { 0 } else { plan.workspace.sequences - 1 };
        Self {
            sharing: TimeSharing::new(plan.workspace.batch_tokens, others, config.num_hidden_layers),
            running: [None, None],
            idle: Vec::new(),
            prefix_cache: PrefixCache::default(),
            last_image: None,
            counted: runner.now().counters,
            monitor: Arc::default(),
            recorder: None,
            runner,
            config,
            plan,
            budget,
        }
    }

    /// A worker may have gone while there was nothing to do.
    pub fn is_whole(&self) -> bool {
        self.runner.check_members().is_ok()
    }

    /// Until there is nothing to do. Returns itself if the device still works.
    pub fn work(mut self, queue: &mut Queue) -> Option<Self> {
        loop {
            match self.tick(queue) {
                Ok(true) => {}
                Ok(false) => {
                    self.last_image = None;
                    self.runner.free_unused();
                    return Some(self);
                }
                Err(error) => {
                    let scheduled = self.running.iter_mut().flatten().flat_map(|batch| &mut batch.members);
                    let scheduled = scheduled.map(|member| &mut member.sequence);
                    self.idle.iter_mut().chain(scheduled).for_each(|sequence| sequence.fail(&error));
                    return None;
                }
            }
        }
    }

    /// Runs at most one layer. Returns whether there is more to do, and fails only if the device has.
    fn tick(&mut self, queue: &mut Queue) -> Result<bool> {
        queue.refresh(self.context());
        Phase::ALL.into_iter().for_each(|phase| self.remove_cancelled(phase));
        self.idle.retain_mut(|sequence| !sequence.finish_if_over(self.plan.workspace.context));
        self.preempt(queue);
        self.admit(queue);
        for phase in Phase::ALL {
            if self.running[phase as usize].is_none() && !self.idle.is_empty() {
                self.schedule(phase, queue)?;
            }
        }
        self.post(queue);
        match self.sharing.next(self.running.each_ref().map(Option::is_some)) {
            Some(phase) => self.step(phase).map(|()| true),
            None => Ok(!self.idle.is_empty() || !queue.waiting.is_empty()),
        }
    }

    fn context(&self) -> usize {
        self.plan.workspace.context
    }

    fn scheduled(&self) -> impl Iterator<Item = &Scheduled> {
        self.running.iter().flatten().flat_map(|batch| &batch.members)
    }

    fn live(&self) -> impl Iterator<Item = &Sequence> {
        self.idle.iter().chain(self.scheduled().map(|member| &member.sequence))
    }

    fn make_idle(&mut self, mut sequence: Sequence) {
        if !sequence.finish_if_over(self.context()) {
            self.idle.insert(self.idle.partition_point(|other| other.number < sequence.number), sequence);
        }
    }

    fn keep(&mut self, snapshot: Snapshot, is_private: bool) {
        if !is_private {
            self.runner.save(&snapshot);
        }
        for sequence in &mut self.idle {
            let is_going_on = sequence.reason_to_finish(self.plan.workspace.context).is_none();
            if is_going_on && snapshot.cache.len > sequence.cache.len && sequence.lookup().accepts(&snapshot) {
                sequence.resume(&snapshot);
            }
        }
        self.prefix_cache.add(snapshot);
    }

    fn post(&self, queue: &Queue) {
        let mut activity = self.monitor.activity();
        activity.running = self.live().count();
        activity.waiting = queue.waiting.len();
        let layers = self.config.num_hidden_layers;
        activity.under_way = self.running.iter().flatten().map(|batch| batch.under_way(layers)).collect();
    }
}

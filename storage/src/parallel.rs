//! Threads for work that mostly waits for storage.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Items are begun in order, and none after a failure. Of several failures, the first in the list is returned.
pub fn map<T: Sync, U: Send, E: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let turns = std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)).filter(|&index| index < items.len()));
        let outcomes =
            turns.map(|index| (index, work(&items[index]).inspect_err(|_| next.store(items.len(), Relaxed))));
        outcomes.collect::<Vec<_>>()
    };
    let mut outcomes = std::thread::scope(|scope| {
        // If the system gives fewer threads than this, the work is only slower.
        let helpers =
            (1..threads.min(items.len())).map(|_| std::thread::Builder::new().spawn_scoped(scope, take_turns));
        let helpers: Vec<_> = helpers.flatten().collect();
        let mut outcomes = take_turns();
        for helper in helpers {
            outcomes.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        outcomes
    });
    outcomes.sort_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

use rayon::prelude::*;

use crate::error::{Error, Result};

pub fn pool(threads: usize, name: &'static str) -> Result<rayon::ThreadPool> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(move |i| format!("{name}-{i}"));
    pool.build().map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))
}

/// Maps with work that mostly waits for storage. Of several failures, the first in the list is returned.
pub fn map<T: Sync, U: Send>(threads: usize, items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    if items.len() < 2 {
        return items.iter().map(work).collect();
    }
    let results = pool(threads.min(items.len()), "open")?.install(|| items.par_iter().map(&work).collect::<Vec<_>>());
    results.into_iter().collect()
}

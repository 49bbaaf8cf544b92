//! The bound on requests under way, and each one's place among them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::http::StatusCode;

use crate::error::{ApiError, Result};

#[derive(Clone)]
pub struct Permits {
    most: usize,
    held: Arc<Mutex<BTreeSet<u64>>>,
}

/// Given back when it is dropped.
pub struct Permit {
    permits: Permits,
    number: u64,
}

impl Permits {
    pub fn new(most: usize) -> Self {
        Self { most, held: Arc::default() }
    }

    fn held(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.held.lock().expect("nothing panics under this lock")
    }

    pub fn count(&self) -> usize {
        self.held().len()
    }

    pub fn take(&self) -> Result<Permit> {
        let mut held = self.held();
        if held.len() >= self.most {
            let message =
                format!("the queue is full, with {} requests under way; try again later, or raise --queue", self.most);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full"));
        }
        let number = held.last().map_or(0, |last| last + 1);
        held.insert(number);
        Ok(Permit { permits: self.clone(), number })
    }
}

impl Permit {
    /// How many earlier requests are still under way.
    pub fn ahead(&self) -> usize {
        self.permits.held().range(..self.number).count()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.permits.held().remove(&self.number);
    }
}

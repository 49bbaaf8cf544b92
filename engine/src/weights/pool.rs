use crate::error::{Error, Result, size};

/// What is left of a budget.
pub struct Pool {
    pub budget: u64,
    pub taken: u64,
}

impl Pool {
    pub fn left(&self) -> u64 {
        self.budget.saturating_sub(self.taken)
    }

    /// Takes as many things as fit a fraction of what is left, within bounds.
    pub fn take(&mut self, each: usize, fraction: u64, (least, most): (u64, u64)) -> usize {
        let count = (self.left() / fraction / each.max(1) as u64).min(most).max(least);
        self.taken += count * each as u64;
        count as usize
    }

    pub fn check(&self, kind: &str, flag: &str) -> Result<()> {
        if self.taken <= self.budget {
            return Ok(());
        }
        // Rounded up, with room for the little that differs from one start to the next.
        let budget = size(self.budget);
        let needed = size(self.taken + self.taken / 16);
        Err(Error::Memory(format!(
            "{budget} of {kind} is too little for this model and context, which need about {needed}; raise {flag}"
        )))
    }
}

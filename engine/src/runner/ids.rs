//! Ids for what the runner holds. Each is plain data that any thread may keep, and lets its object go when dropped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

#[derive(Clone)]
pub struct Id(Arc<()>);

impl Id {
    /// No other has it until this one has been freed.
    pub fn key(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

pub struct Table<T>(HashMap<usize, (Weak<()>, T)>);

impl<T> Table<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn insert(&mut self, object: T) -> Id {
        let id = Id(Arc::default());
        self.0.insert(id.key(), (Arc::downgrade(&id.0), object));
        id
    }

    pub fn get(&mut self, id: &Id) -> &mut T {
        &mut self.0.get_mut(&id.key()).expect("an object lasts as long as its id").1
    }

    /// For an id that has no clone.
    pub fn remove(&mut self, id: Id) -> T {
        self.0.remove(&id.key()).expect("an object lasts as long as its id").1
    }

    /// Returns their keys.
    pub fn free_unused(&mut self) -> Vec<usize> {
        self.0.extract_if(|_, (id, _)| id.strong_count() == 0).map(|(key, _)| key).collect()
    }
}

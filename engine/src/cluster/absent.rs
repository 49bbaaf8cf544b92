//! For a build without the `cluster` feature, which has no C to compile.

use std::convert::Infallible;
use std::sync::mpsc::SyncSender;

use super::{Access, Link};
use crate::error::{Error, Result};

/// There is never one. The field hides that, or its users would be warned of as unreachable.
pub struct Connection(Infallible);

pub enum Listener {}

fn absent<T>() -> Result<T> {
    Err(Error::Unsupported("this build has no workers; build it with the `cluster` feature".into()))
}

impl Connection {
    pub fn open_all(_: &[String], _: &Access, _: Option<Link>) -> Result<Vec<Self>> {
        absent()
    }

    pub fn name(&self) -> &str {
        match self.0 {}
    }

    pub fn sender(&self) -> &SyncSender<Vec<u8>> {
        match self.0 {}
    }

    pub fn receive(&self) -> Result<Vec<u8>> {
        match self.0 {}
    }
}

impl Listener {
    pub fn bind(_: &str, _: &Access) -> Result<Self> {
        absent()
    }

    pub fn accept(&self) -> Connection {
        match *self {}
    }
}

//! The *members* that run one model together, and what passes between them. Each is a device with a thread, here or on
//! a worker. The last is the *leader*, which has the requests, the embedding and the head.

#[cfg_attr(not(feature = "cluster"), path = "absent.rs")]
mod connection;
#[cfg(feature = "cluster")]
mod encryption;
mod message;
mod peers;

use std::fmt;
use std::time::Duration;

pub use connection::{Connection, Listener};
pub use message::{ChunkOutline, Envelope, Floats, Key, Message, decode, encode};
pub use peers::{Outbox, Peers, forward};

use crate::error::{Error, Result};

const KEY_VARIABLE: &str = "MOONWELL_CLUSTER_KEY";
const SHORTEST_KEY: usize = 16;

/// What every machine of a cluster must be given.
#[derive(Clone)]
pub struct Access {
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    key: String,
    /// How long the other end may stay silent, or make no progress.
    pub patience: Duration,
}

impl Access {
    pub fn new(key: &str, patience: Duration) -> Result<Self> {
        if key.trim().chars().count() < SHORTEST_KEY {
            return Err(Error::Request(format!(
                "set {KEY_VARIABLE} to the same {SHORTEST_KEY} or more characters on every machine; \
                 `openssl rand -hex 16` makes some"
            )));
        }
        Ok(Self { key: key.trim().into(), patience })
    }

    pub fn from_variables() -> Result<Self> {
        let patience = moonwell_storage::Registry::default().timeout()?;
        Self::new(&std::env::var(KEY_VARIABLE).unwrap_or_default(), patience)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

/// Between the leader and its workers: bytes a second each way for them all, and the seconds that a message takes.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Link {
    pub rate: f64,
    pub latency: f64,
}

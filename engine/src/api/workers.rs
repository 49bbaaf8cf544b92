//! What a leader asks of its workers before a model runs. `worker.rs` answers.

use std::path::PathBuf;
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Division;
use super::members::Assignment;
use crate::cluster::{Access, Connection, Floats, Link, decode, encode};
use crate::error::{Error, Result};
use crate::runner::ARITHMETIC;
use crate::weights::{Budget, SpineForm};

/// Raise this with any change to the messages.
const PROTOCOL: u32 = 2;

/// Other machines that run a model with this one.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// Each as `HOST:PORT`.
    pub workers: Vec<String>,
    pub access: Access,
    /// The store's folder, which keeps how the model has been divided.
    pub home: PathBuf,
    /// For benchmarks.
    pub emulated_link: Option<Link>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PullOrder {
    pub full: bool,
    pub stream: bool,
    pub spine: SpineForm,
}

/// What must be the same on every machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Terms {
    pub model: String,
    pub is_int8: bool,
    pub approximates: bool,
}

/// Each is answered with a result, of the type that is named.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `(Vec<Member>, Vec<String>)`: its devices, and any warnings.
    Join(Terms, Budget),
    /// `f64`
    StorageRate,
    /// `Hardware`. With the model's [widths](crate::Model::widths), as a plan may be made for one that is not here.
    Measure([usize; 3]),
    /// `()`
    Echo(Floats),
    /// `()`
    Pull(Division, PullOrder),
    /// `Vec<Ready>`. Members' messages follow. With the worker's address as the leader has it.
    Run(Assignment, String),
}

/// The first message each way, whose form never changes.
pub fn version() -> String {
    format!("{} (protocol {PROTOCOL}, arithmetic {ARITHMETIC})", env!("CARGO_PKG_VERSION"))
}

pub struct Workers(pub(super) Vec<Connection>);

impl Workers {
    pub fn connect(cluster: Option<&Cluster>) -> Result<Self> {
        Self::connect_as(cluster, &version())
    }

    pub(crate) fn connect_as(cluster: Option<&Cluster>, ours: &str) -> Result<Self> {
        let Some(Cluster { workers, access, emulated_link, .. }) = cluster else { return Ok(Self(Vec::new())) };
        let connections = Connection::open_all(workers, access, *emulated_link)?;
        for connection in &connections {
            let _ = connection.sender().send(ours.into());
            let theirs = connection.receive()?;
            if theirs != ours.as_bytes() {
                let (name, theirs) = (connection.name(), String::from_utf8_lossy(&theirs));
                return Err(Error::Unsupported(format!(
                    "{name} has moonwell {theirs}, and this is {ours}; install the same on both"
                )));
            }
        }
        Ok(Self(connections))
    }

    /// They all get to work at once.
    pub(crate) fn ask(&self, request: impl Fn(usize) -> Request) -> Result<()> {
        self.0
            .iter()
            .enumerate()
            .try_for_each(|(index, worker)| encode(&request(index)).map(|it| _ = worker.sender().send(it)))
    }

    pub(crate) fn answers<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.0.iter().map(answer).collect()
    }

    pub(crate) fn storage_rates(&self) -> Result<Vec<f64>> {
        self.ask(|_| Request::StorageRate).and_then(|()| self.answers())
    }

    /// Of the slowest, timed one at a time.
    pub(crate) fn time_link(&self) -> Result<Link> {
        const VALUES: usize = 1 << 20;
        let mut link = Link { rate: f64::MAX, latency: 0.0 };
        for worker in &self.0 {
            let least = |values, times| {
                let seconds = (0..times).map(|_| {
                    let (request, began) = (encode(&Request::Echo(Floats(vec![0.0; values])))?, Instant::now());
                    let _ = worker.sender().send(request);
                    answer(worker).map(|()| began.elapsed().as_secs_f64())
                });
                seconds.collect::<Result<Vec<_>>>().map(|seconds| seconds.into_iter().fold(f64::MAX, f64::min))
            };
            let (round_trip, long) = (least(0, 9)?, least(VALUES, 3)?);
            link =
                Link { rate: link.rate.min(4.0 * VALUES as f64 / long), latency: link.latency.max(round_trip / 2.0) };
        }
        Ok(link)
    }

    /// Once they have been asked to pull.
    pub fn wait(&self) -> Result<()> {
        self.answers::<()>().map(drop)
    }
}

fn answer<T: DeserializeOwned>(worker: &Connection) -> Result<T> {
    let name = worker.name();
    match decode::<std::result::Result<T, String>>(&worker.receive()?) {
        Some(answer) => answer.map_err(|cause| Error::Device(format!("{name}: {cause}"))),
        None => Err(Error::Device(format!("{name} sent what is not an answer"))),
    }
}

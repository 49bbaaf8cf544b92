//! What programs call: an engine, its settings, and the thread that serves it.

mod archive;
mod awake;
mod device;
mod division;
mod engine;
mod group;
mod journal;
pub mod members;
mod planning;
mod serve;
mod settings;
mod start;
mod workers;

pub use archive::Archive;
pub use awake::Awake;
pub use device::{gpu_names, open_backend, open_backend_for};
pub use division::{Division, Divisions};
pub use engine::Engine;
pub use group::{means, open_others};
pub use journal::Journal;
pub use planning::Other;
#[cfg(test)]
pub use serve::serve;
pub use settings::{Device, Settings};
pub use start::Setup;
#[cfg(test)]
pub use start::prepare;
pub use workers::{Cluster, PullOrder, Request, Terms, Workers, version};

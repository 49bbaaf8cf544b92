//! What programs call: an engine, its settings, and the thread that serves it.

mod archive;
mod awake;
mod device;
mod engine;
mod journal;
mod planning;
mod serve;
mod settings;
mod start;

pub use archive::Archive;
pub use awake::Awake;
pub use engine::Engine;
pub use journal::Journal;
#[cfg(test)]
pub use serve::serve;
pub use settings::{Device, Settings};
pub use start::{Setup, open_backend};

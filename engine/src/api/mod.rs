//! What programs call: an engine, its settings, and the thread that serves it.

mod awake;
mod engine;
mod planning;
mod serve;
mod settings;
mod start;

pub use awake::Awake;
pub use engine::Engine;
#[cfg(test)]
pub use serve::serve;
pub use settings::{Device, Settings};
pub use start::{Setup, open_backend};

//! Runs Kimi K3 exactly, streaming the weights that do not fit in memory.
//!
//! ```
//! use moonwell_engine::{Engine, Event, Install, Location, Piece, Request, Settings};
//!
//! let model = Install::open(&moonwell_engine::registry(), &Location::new("demo"))?.model()?;
//! let prompt = model.tokenizer().chat(r#"{"messages": [{"role": "user", "content": "Hello!"}]}"#)?;
//! let engine = Engine::start(model, &Settings::default())?;
//! let mut reply = engine.submit(Request::new(prompt))?;
//! loop {
//!     match reply.wait()? {
//!         Event::Piece(Piece::Text(text)) => print!("{text}"),
//!         Event::Finished(..) => break,
//!         _ => {}
//!     }
//! }
//! # Ok::<(), moonwell_engine::Error>(())
//! ```

mod allowance;
mod api;
mod backend;
#[doc(hidden)]
pub mod bench;
mod checkpoint;
mod cluster;
#[doc(hidden)]
pub mod doctor;
mod error;
mod image;
#[doc(hidden)]
pub mod install;
mod model;
mod progress;
mod random;
mod runner;
mod scheduler;
#[cfg(test)]
#[path = "../../tests/support.rs"]
mod support;
mod text;
mod weights;
#[doc(hidden)]
pub mod worker;

pub use api::{Device, Engine, Settings, Setup};
pub use error::{Error, Result};
pub use install::{DEMO, Drafter, Install, Location, Model, SYNTHETIC_K3, registry};
pub use scheduler::{Event, Finish, Progress, Reply, Request, Sampling, Stats, Timing, Token};
pub use text::{Part, Piece, Prompt, Tokenizer, ToolCall};
pub use weights::SpineForm;
// For the binary alone.
#[doc(hidden)]
pub use {
    crate::image::Image,
    allowance::{Allowance, Lease},
    api::{Archive, Awake, Cluster, Division, Divisions, Journal, PullOrder, Workers, gpu_names},
    cluster::{Access, Link},
    runner::States,
    scheduler::{Activity, OnLogits},
    text::{conversation, mend_surrogates},
    weights::Share,
};

//! Runs Kimi K3 exactly on one machine, streaming the weights that do not fit its memory.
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

mod activity;
mod allowance;
mod awake;
mod backend;
#[doc(hidden)]
pub mod bench;
mod checkpoint;
mod demo;
mod engine;
mod error;
mod image;
#[doc(hidden)]
pub mod install;
mod model;
mod open;
mod random;
mod request;
mod scheduler;
mod settings;
mod spine_form;
#[cfg(test)]
#[path = "../../tests/support.rs"]
mod support;
mod synthetic;
mod text;
mod weights;

pub use demo::{DEMO, registry};
pub use engine::{Engine, Setup};
pub use error::{Error, Result};
pub use install::{Install, Location};
pub use open::Model;
pub use request::{Event, Finish, Progress, Reply, Request, Sampling, Stats, Timing, Token};
pub use settings::{Device, Settings, SpineForm};
pub use synthetic::K3 as SYNTHETIC_K3;
pub use text::{Part, Piece, Prompt, Tokenizer, ToolCall};
// For the binary alone.
#[doc(hidden)]
pub use {
    crate::image::Image,
    activity::Activity,
    allowance::{Allowance, Lease},
    awake::Awake,
    scheduler::States,
    text::{conversation, decode_file},
};

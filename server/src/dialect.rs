//! What one route has to say for itself.

use moonwell_engine::{Event, Request, Tokenizer};
use serde_json::Value;

use crate::Server;
use crate::choice::{Choice, Usage};
use crate::error::{ApiError, Result};
use crate::fields::Fields;

/// A route's wire format. A frame is one event of a stream: an object, or a string to be sent bare.
pub trait Dialect: Sized + Send + 'static {
    const ROUTE: &str;
    /// For the log.
    const NAME: &str;

    fn read(body: &str, fields: &Fields, server: &Server) -> Result<(Self, Vec<Request>)>;

    fn first_frames(&mut self, _choices: &[Choice]) -> Vec<Value> {
        Vec::new()
    }

    /// For an event that the choice has already taken. It is called for whole replies too.
    fn frames(&mut self, index: usize, choice: &Choice, event: &Event, tokenizer: &Tokenizer) -> Vec<Value>;

    /// For clients that do not count a comment as a sign of life.
    fn idle_frames(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn last_frames(&mut self, usage: Usage) -> Vec<Value>;

    fn error_frames(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error.body()]
    }

    fn whole(&self, choices: &[Choice], usage: Usage, tokenizer: &Tokenizer) -> Value;
}

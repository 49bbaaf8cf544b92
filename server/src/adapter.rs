//! What one route has to say for itself.

use moonwell_engine::{Event, Tokenizer};
use serde_json::Value;

use crate::Server;
use crate::choice::{Choice, Usage};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::requests::Choices;

/// Who asks.
pub struct Caller {
    /// Nobody else takes up its paused replies, or finds its responses.
    pub owner: String,
    /// When a background response is taken up after a restart: the object and the seed that it began with.
    pub resumed: Option<(Value, u64)>,
}

/// A route's wire format. A frame is one event of a stream: an object, or a string to be sent bare.
pub trait Adapter: Sized + Send + 'static {
    const ROUTE: &str;
    /// For the log.
    const NAME: &str;

    /// The field that takes a schema.
    const FORMAT: &str = "response_format";
    /// Fields that it honours, and that the other routes refuse.
    const OWN_FIELDS: &[&str] = &[];

    fn read(body: &str, fields: &Fields, server: &Server, caller: &Caller) -> Result<(Self, Choices)>;

    /// The memory that it takes to send one log-probability. 0 if none is asked for.
    fn logprob_bytes(&self) -> usize;

    /// The memory that it takes for what it repeats of the request.
    fn echo_bytes(&self) -> usize {
        0
    }

    fn first_frames(&mut self, _choices: &[Choice]) -> Vec<Value> {
        Vec::new()
    }

    /// For an event that the choice has already taken. It is called for whole replies too.
    fn frames(&mut self, index: usize, choice: &Choice, event: &Event, tokenizer: &Tokenizer) -> Vec<Value>;

    /// For clients that do not count a comment as a sign of life.
    fn idle_frames(&mut self, choices: &[Choice]) -> Vec<Value>;

    fn last_frames(&mut self, usage: Usage) -> Vec<Value>;

    fn error_frames(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error.body()]
    }

    fn whole(&self, choices: &[Choice], usage: Usage, tokenizer: &Tokenizer) -> Value;

    /// Once the reply has ended well, and before its client has it.
    fn store(&mut self, _server: &Server, _usage: Usage) {}
}

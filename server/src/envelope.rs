//! What chats and completions put around their choices.

use serde_json::{Value, json};

use crate::Server;
use crate::choice::Usage;
use crate::error::Result;
use crate::fields::Fields;
use crate::random::new_id;

pub struct Envelope {
    id: String,
    created: u64,
    model: String,
    fingerprint: String,
    streams_usage: bool,
}

impl Envelope {
    pub fn new(prefix: &str, fields: &Fields, server: &Server) -> Result<Self> {
        let streams_usage = fields.flag("stream_options.include_usage", false)?;
        let model = server.engine.model().public_name();
        let fingerprint = server.engine.setup().fingerprint.clone();
        Ok(Self { id: new_id(prefix), created: crate::now(), model, fingerprint, streams_usage })
    }

    pub fn around(&self, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut whole = json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model, "system_fingerprint": self.fingerprint,
        });
        whole["choices"] = choices.into();
        if usage.is_some() || self.streams_usage {
            whole["usage"] = json!(usage.map(|usage| json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.generated,
                "total_tokens": usage.prompt + usage.generated,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            })));
        }
        whole
    }

    pub fn last_frames(&self, object: &str, usage: Usage) -> Vec<Value> {
        let usage = self.streams_usage.then(|| self.around(object, Vec::new(), Some(usage)));
        usage.into_iter().chain([json!("[DONE]")]).collect()
    }
}

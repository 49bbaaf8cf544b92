//! The most memory that a request takes at each step, in bytes. These are estimates, and err on the high side.

use moonwell_engine::Request;

/// A body is held as it came, as text, parsed twice, and as a conversation.
pub const BODY_BYTE: usize = 6;
/// Parsed values are far larger than their text. Arguments are JSON inside a string, so escaped quotes count too.
const OBJECT: usize = 1000;
const VALUE: usize = 300;
const ESCAPED_QUOTE: usize = 100;
/// The tokenizer cuts so many bytes into words at a time, and takes this much for each.
const WORDS: (usize, usize) = (400_000, 32);

const CHOICE: usize = 8 << 10;
const PROMPT_TOKEN: usize = 32;
const REPLY_TOKEN: usize = 300;

pub fn of_parsing(body: &str) -> usize {
    let mut is_in_string = false;
    let mut is_escaped = false;
    let parsed = body.bytes().map(|byte| match (std::mem::take(&mut is_escaped), is_in_string, byte) {
        (true, _, b'"') => ESCAPED_QUOTE,
        (false, _, b'"') => {
            is_in_string = !is_in_string;
            0
        }
        (false, true, b'\\') => {
            is_escaped = true;
            0
        }
        (_, false, b'{') => OBJECT + VALUE,
        (_, false, b'[' | b',') => VALUE,
        _ => 0,
    });
    parsed.sum::<usize>() + BODY_BYTE * body.len() + WORDS.1 * body.len().min(WORDS.0)
}

/// Of one choice before its first token. `logprob` is for one log-probability, from the engine to the wire.
pub fn of_choice(request: &Request, logprob: usize) -> usize {
    let stops: usize = request.stop.iter().map(|text| 64 + text.len()).sum();
    let scored = if request.scores_prompt { of_token(request, logprob) } else { 0 };
    CHOICE + stops + 8 * request.sampling.logit_bias.len() + request.prompt.tokens().len() * (PROMPT_TOKEN + scored)
}

/// Of each token of a reply.
pub fn of_token(request: &Request, logprob: usize) -> usize {
    REPLY_TOKEN + logprob * (1 + request.top_logprobs)
}

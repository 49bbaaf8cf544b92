//! One request, from its prompt to its last event.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc::{self, UnboundedSender};

use super::sampling::{choose, score};
use super::stops::Stops;
use crate::error::Result;
use crate::model::Lap;
use crate::open::Model;
use crate::request::{Event, Finish, Reply, Request, Stats, Timing, Token};
use crate::text::{Part, Piece, ReplyParser};

pub struct Generation {
    request: Request,
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    /// The first position whose token has not been scored or chosen.
    next: usize,
    parser: ReplyParser,
    stops: Stops,
    calls: usize,
    /// Whether the reply has come to an end of its own.
    is_over: bool,
    pub stats: Stats,
    events: UnboundedSender<Result<Event>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Generation {
    pub fn new(request: Request) -> (Self, Reply) {
        let ((events, receiver), is_cancelled) = (mpsc::unbounded_channel(), Arc::<AtomicBool>::default());
        let reply = Reply { events: receiver, is_cancelled: is_cancelled.clone() };
        let (tokens, parser) = (request.prompt.tokens.clone(), ReplyParser::new(request.prompt.reply));
        let (next, stops, stats) =
            (if request.scores_prompt { 1 } else { tokens.len() }, Stops::default(), Stats::default());
        (Self { request, tokens, next, parser, stops, calls: 0, is_over: false, stats, events, is_cancelled }, reply)
    }

    pub fn send(&self, event: Result<Event>) {
        // A reply that was dropped has cancelled its request.
        let _ = self.events.send(event);
    }

    /// Why there is nothing more to do, if that is so.
    pub fn reason_to_finish(&self, context: usize) -> Option<Finish> {
        let is_scored = self.next == self.tokens.len();
        if self.is_over {
            Some(if self.calls > 0 { Finish::ToolCalls } else { Finish::Stop })
        } else if is_scored && Some(self.generated()) == self.request.max_tokens {
            Some(Finish::MaxTokens)
        } else if is_scored && self.tokens.len() >= context {
            Some(Finish::ContextFull)
        } else {
            self.is_cancelled.load(Ordering::Relaxed).then_some(Finish::Cancelled)
        }
    }

    /// The tokens whose rows need not be run, if their state is at hand.
    pub fn skippable(&self) -> &[u32] {
        &self.tokens[..self.next - 1]
    }

    /// How many of the last of these rows' logits are wanted.
    pub fn logits_wanted(&self, positions: &Range<usize>) -> usize {
        positions.end.saturating_sub(self.next - 1)
    }

    /// Takes the next wanted row's logits: they score a token of the prompt, or lead to a new one.
    pub fn take(&mut self, model: &Model, logits: &[f32]) {
        let token = |id, part| {
            let (logprob, top) = score(logits, id, self.request.top_logprobs);
            Token { id, logprob, top, part }
        };
        if let Some(&id) = self.tokens.get(self.next) {
            self.send(Ok(Event::PromptToken(token(id, Part::Text))));
        } else if self.request.max_tokens == Some(0) {
            return;
        } else {
            let id = choose(logits, &self.request.sampling, &self.tokens, self.prompt_len());
            self.is_over = !self.request.is_endless && model.config.stop_tokens.contains(&id);
            let part = if self.is_over { Part::Markup } else { self.parser.part_of(&model.tokenizer, id) };
            self.send(Ok(Event::Token(token(id, part))));
            self.tokens.push(id);
            if !self.is_over
                && let Some(piece) = self.parser.push(&model.tokenizer, id)
            {
                self.pass_on(piece);
            }
        }
        self.next += 1;
    }

    fn pass_on(&mut self, mut piece: Piece) {
        match &mut piece {
            Piece::Text(text) => {
                *text = self.stops.push(&self.request.stop, text);
                self.is_over |= self.stops.is_met;
                if text.is_empty() {
                    return;
                }
            }
            Piece::Call(_) if self.request.max_calls == Some(0) => return self.is_over = true,
            Piece::Call(_) => {
                self.calls += 1;
                self.is_over |= self.request.max_calls == Some(self.calls);
            }
            Piece::Reasoning(_) => {}
        }
        self.send(Ok(Event::Piece(piece)));
    }

    pub fn finish(mut self, reason: Finish) {
        if let Some(piece) = self.parser.finish().filter(|_| !self.stops.is_met) {
            self.pass_on(piece);
        }
        if let Some(held) = Some(self.stops.finish()).filter(|held| !held.is_empty()) {
            self.send(Ok(Event::Piece(Piece::Text(held))));
        }
        self.send(Ok(Event::Finished(reason, self.stats.clone())));
    }

    /// Counts a sweep over some positions, or as much of it as this request took part in.
    pub fn account(&mut self, positions: &Range<usize>, start: &Lap, laps: &[Lap], end: &Lap) {
        let (is_prefill, stats) = (positions.start < self.prompt_len(), &mut self.stats);
        *(if is_prefill { &mut stats.prefill } else { &mut stats.decode }) += end.ended - start.ended;
        stats.sweeps += 1;
        stats.bytes_read += end.traffic.bytes - start.traffic.bytes;
        for (before, lap) in [start].into_iter().chain(laps).zip(laps) {
            let known =
                stats.profile.iter().position(|timing| (timing.is_prefill, timing.part) == (is_prefill, lap.part));
            let index = known.unwrap_or_else(|| {
                stats.profile.push(Timing { is_prefill, part: lap.part, ..Timing::default() });
                stats.profile.len() - 1
            });
            stats.profile[index].total += lap.ended - before.ended;
            stats.profile[index].waiting += lap.traffic.waited - before.traffic.waited;
        }
    }

    pub fn prompt_len(&self) -> usize {
        self.request.prompt.tokens.len()
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::xtml::Writer;

    #[test]
    fn calls_straight_from_thinking_are_delivered_whatever_blocks_their_tokens_come_in() {
        let (model, long) = (Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap(), "\"é\n".repeat(5000));
        let mut script = Writer::default();
        script.text("go").open("tools", &[]);
        for value in [&long, "x"] {
            script.open("call", &[("tool", "write")]).open("argument", &[("key", "k"), ("type", "string")]);
            script.text(value).close("argument").close("call");
        }
        let script = script.control("<|end_of_msg|>").encode(&model.tokenizer, usize::MAX).unwrap();
        let prompt = model.tokenizer.chat(r#"{"messages": [{"role": "user", "content": "Go"}]}"#).unwrap();
        for block in [1, 7, 64] {
            let ((mut generation, mut reply), mut calls) = (Generation::new(Request::new(prompt.clone())), Vec::new());
            for tokens in script.chunks(block) {
                assert_eq!(generation.reason_to_finish(usize::MAX), None);
                for &token in tokens {
                    let logits: Vec<_> = (0..model.config.vocab_size as u32).map(|id| f32::from(id == token)).collect();
                    generation.take(&model, &logits);
                }
                while let Ok(event) = reply.events.try_recv() {
                    if let Ok(Event::Piece(Piece::Call(call))) = event {
                        calls.push(call.arguments);
                    }
                }
            }
            assert!(calls == [&long, "x"].map(|value| json!({"k": value}).to_string()));
            assert_eq!(generation.reason_to_finish(usize::MAX), Some(Finish::ToolCalls));
        }
    }
}

//! One request, from its prompt to its last event.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc::{self, UnboundedSender};

use super::sampling::choose;
use crate::error::Result;
use crate::model::Lap;
use crate::open::Model;
use crate::request::{Event, Finish, Reply, Request, Stats, Timing};
use crate::text::{Piece, ReplyParser};

pub struct Generation {
    request: Request,
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    parser: ReplyParser,
    has_called: bool,
    pub stats: Stats,
    events: UnboundedSender<Result<Event>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Generation {
    pub fn new(request: Request) -> (Self, Reply) {
        let ((events, receiver), is_cancelled) = (mpsc::unbounded_channel(), Arc::<AtomicBool>::default());
        let reply = Reply { events: receiver, is_cancelled: is_cancelled.clone() };
        let (tokens, parser) = (request.prompt.tokens.clone(), ReplyParser::new(request.prompt.reply));
        (Self { request, tokens, parser, has_called: false, stats: Stats::default(), events, is_cancelled }, reply)
    }

    pub fn send(&self, event: Result<Event>) {
        // A reply that was dropped has cancelled its request.
        let _ = self.events.send(event);
    }

    /// Why there is nothing more to do, if that is so.
    pub fn reason_to_finish(&self, model: &Model, context: usize) -> Option<Finish> {
        if self.generated() > 0 && self.tokens.last().is_some_and(|&last| self.is_stop(model, last)) {
            Some(if self.has_called { Finish::ToolCalls } else { Finish::Stop })
        } else if Some(self.generated()) == self.request.max_tokens {
            Some(Finish::MaxTokens)
        } else if self.tokens.len() >= context {
            Some(Finish::ContextFull)
        } else {
            self.is_cancelled.load(Ordering::Relaxed).then_some(Finish::Cancelled)
        }
    }

    /// Adds the token that the last row's logits lead to.
    pub fn extend(&mut self, model: &Model, logits: &[f32]) {
        let (id, logprob) = choose(logits, &self.request.sampling, self.tokens.len());
        self.tokens.push(id);
        self.send(Ok(Event::Token { id, logprob }));
        if !self.is_stop(model, id)
            && let Some(piece) = self.parser.push(&model.tokenizer, id)
        {
            self.has_called |= matches!(piece, Piece::Call(_));
            self.send(Ok(Event::Piece(piece)));
        }
    }

    pub fn finish(mut self, reason: Finish) {
        if let Some(piece) = self.parser.finish() {
            self.send(Ok(Event::Piece(piece)));
        }
        self.send(Ok(Event::Finished(reason, self.stats.clone())));
    }

    /// Counts a sweep, or as much of one as this request took part in.
    pub fn account(&mut self, start: &Lap, laps: &[Lap], end: &Lap) {
        let (is_prefill, stats) = (self.generated() == 0, &mut self.stats);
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

    fn is_stop(&self, model: &Model, id: u32) -> bool {
        !self.request.is_endless && model.config.stop_tokens.contains(&id)
    }
}

//! One request, from its prompt to its last event.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::mpsc::{self, UnboundedSender};

use super::drafts::{Drafter, NGrams};
use super::guide::Guide;
use super::kept::{Score, Snapshot};
use super::sampling::choose;
use super::scoring::{Scorer, score};
use super::stops::Stops;
use crate::error::{Error, Result};
use crate::model::{Lap, Sequence};
use crate::open::{Model, PlacedImage};
use crate::request::{Event, Finish, Progress, Reply, Request, Stats, Timing, Token};
use crate::text::{Grammars, Part, Piece, ReplyParser};

pub struct Generation {
    request: Request,
    /// In the order of arrival.
    pub number: u64,
    /// The prompt, with a pad for each row of an image, then the reply so far.
    pub tokens: Vec<u32>,
    /// What state is kept under: each token, or in a pad's place a hash of its image.
    pub marks: Vec<u64>,
    pub images: Vec<PlacedImage>,
    pub prompt_len: usize,
    /// The first position whose token has not been scored or chosen.
    next: usize,
    /// Up to there, if the prompt is scored.
    scores: Option<Vec<Score>>,
    pub(super) drafter: Option<Box<dyn Drafter>>,
    /// Until it starts, as a guide takes memory.
    grammars: Option<Arc<Grammars>>,
    guide: Option<Guide>,
    /// Whether it may go on from another request's state.
    reuses_state: bool,
    parser: ReplyParser,
    stops: Stops,
    calls: usize,
    /// Whether the reply has come to an end of its own.
    is_over: bool,
    pub stats: Stats,
    /// `None` after the last event.
    events: Option<UnboundedSender<Result<Event>>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Generation {
    /// The model has checked the request.
    pub fn new(
        model: &Model,
        grammars: Arc<Grammars>,
        request: Request,
        drafts: bool,
        reuses_state: bool,
    ) -> Result<(Self, Reply)> {
        let (tokens, images) = model.lay_out(&request.prompt)?;
        let mut marks: Vec<_> = tokens.iter().copied().map(u64::from).collect();
        for (places, image) in &images {
            marks[places.clone()].fill(u64::from_le_bytes(image.digest.as_chunks().0[0]) | 1 << 63);
        }
        let (events, receiver) = mpsc::unbounded_channel();
        let is_cancelled = Arc::<AtomicBool>::default();
        let reply = Reply { events: receiver, is_cancelled: is_cancelled.clone() };
        let parser = ReplyParser::new(request.prompt.reply);
        let generation = Self {
            number: 0,
            prompt_len: tokens.len(),
            next: if request.scores_prompt { 1 } else { tokens.len() },
            scores: request.scores_prompt.then(Vec::new),
            drafter: drafts.then(|| Box::new(NGrams::after(tokens.len())) as _),
            grammars: Some(grammars),
            guide: None,
            reuses_state,
            stops: Stops::default(),
            calls: 0,
            is_over: false,
            stats: Stats { prompt_tokens: tokens.len(), ..Stats::default() },
            events: Some(events),
            request,
            tokens,
            marks,
            images,
            parser,
            is_cancelled,
        };
        Ok((generation, reply))
    }

    /// As it is admitted.
    pub fn start(&mut self, model: &Model) {
        let Some(grammars) = self.grammars.take() else { return };
        match Guide::new(model, &grammars, &self.request, &self.parser) {
            Ok(guide) => self.guide = guide,
            Err(error) => self.fail(&error),
        }
    }

    pub fn is_private(&self) -> bool {
        self.request.is_private
    }

    fn send(&self, event: Event) {
        // A reply that was dropped has cancelled its request.
        if let Some(events) = &self.events {
            let _ = events.send(Ok(event));
        }
    }

    pub fn report(&self, layer: usize, layers: usize, positions: &Range<usize>) {
        self.send(Event::Progress(Progress { layer, layers, positions: positions.clone(), prompt: self.prompt_len }));
    }

    pub fn fail(&mut self, error: &Error) {
        if let Some(events) = self.events.take() {
            let _ = events.send(Err(error.clone()));
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed) || self.events.is_none()
    }

    /// How many more tokens it may generate.
    pub fn room_left(&self, context: usize) -> usize {
        let end = self.request.max_tokens.map_or(context, |most| context.min(self.prompt_len.saturating_add(most)));
        end.saturating_sub(self.tokens.len())
    }

    /// Why there is nothing more to do, if that is so.
    pub fn reason_to_finish(&self, context: usize) -> Option<Finish> {
        let is_scored = self.next == self.tokens.len();
        if self.is_over {
            Some(if self.calls > 0 { Finish::ToolCalls } else { Finish::Stop })
        } else if is_scored && self.room_left(usize::MAX) == 0 {
            Some(Finish::MaxTokens)
        } else if is_scored && self.tokens.len() >= context {
            Some(Finish::ContextFull)
        } else {
            self.is_cancelled().then_some(Finish::Cancelled)
        }
    }

    /// How many of the last of these rows' logits are wanted.
    pub fn logits_wanted(&self, positions: &Range<usize>) -> usize {
        positions.end.saturating_sub(self.next - 1)
    }

    /// Whether it can go on from the state after these marks.
    pub fn starts_with(&self, marks: &[u64]) -> bool {
        self.reuses_state && self.marks.starts_with(marks)
    }

    /// Whether it starts with these marks, and needs no logits of so many first rows.
    pub fn can_skip(&self, marks: &[u64], rows: usize) -> bool {
        rows < self.next && self.starts_with(marks)
    }

    pub fn can_resume(&self, Snapshot { marks, logits, scores, .. }: &Snapshot) -> bool {
        let is_scored = |scores: &Vec<Score>| scores.iter().all(|(_, top)| top.len() >= self.request.top_logprobs);
        let has_the_rest = || logits.is_some() && (marks.len() == self.next || scores.as_ref().is_some_and(is_scored));
        self.starts_with(marks) && (marks.len() < self.next || has_the_rest())
    }

    /// From a snapshot that it [can](Self::can_resume). That may give it a token.
    pub fn resume(&mut self, model: &Model, Snapshot { sequence, logits, scores, .. }: &Snapshot) -> Sequence {
        self.count_cached(sequence.len);
        for (logprob, top) in scores.iter().flatten().skip(self.next - 1) {
            let score = (*logprob, top[..self.request.top_logprobs].into());
            self.take_score(score);
        }
        if let Some(logits) = logits.as_ref().filter(|_| self.next == sequence.len) {
            self.take(model, logits);
        }
        sequence.clone()
    }

    pub fn count_cached(&mut self, tokens: usize) {
        if self.stats.sweeps == 0 {
            self.stats.cached_tokens = tokens.min(self.prompt_len);
        }
    }

    /// Of a sequence of its own first tokens.
    pub fn snapshot(&self, sequence: Sequence, logits: Option<Arc<[f32]>>) -> Snapshot {
        let scores = self.scores.as_ref().and_then(|scores| Some(scores.get(..sequence.len.checked_sub(1)?)?.into()));
        Snapshot { marks: self.marks[..sequence.len].into(), sequence, logits, scores }
    }

    /// How much of an older request's prompt this one could go on from, were a snapshot taken there.
    pub fn shared_with(&self, senior: &Self) -> usize {
        let pairs = self.marks[..self.prompt_len].iter().zip(&senior.marks[..senior.prompt_len]);
        let common = pairs.take_while(|(a, b)| a == b).count();
        match (&self.scores, &senior.scores) {
            _ if !self.reuses_state => 0,
            (Some(_), Some(_)) if self.request.top_logprobs <= senior.request.top_logprobs => common,
            (Some(_), _) => 0,
            // Only at a prompt's end are there logits.
            _ => common - usize::from(common == self.prompt_len && common < senior.prompt_len),
        }
    }

    /// Guesses at the next tokens, each with its chance. What a grammar forces is certain.
    pub fn draft(&mut self, most: usize) -> Vec<(u32, f32)> {
        let forced = self.guide.as_mut().map(|guide| guide.forced(&self.parser)).unwrap_or_default();
        match &mut self.drafter {
            Some(drafter) if forced.is_empty() => drafter.draft(&self.tokens, most),
            _ => forced.into_iter().take(most).map(|token| (token, 1.0)).collect(),
        }
    }

    /// A scorer for the token at a position, if that is the prompt's.
    pub fn scorer(&self, position: usize) -> Option<Scorer> {
        self.tokens.get(position).map(|&token| Scorer::new(token, self.request.top_logprobs))
    }

    /// Takes the score of the prompt's next token.
    pub fn take_score(&mut self, score: Score) {
        self.emit(Event::PromptToken, self.tokens[self.next], score, Part::Text);
    }

    /// Takes the next wanted row's logits: they score a token of the prompt, or lead to a new one.
    pub fn take(&mut self, model: &Model, logits: &[f32]) {
        let top = self.request.top_logprobs;
        if let Some(&id) = self.tokens.get(self.next) {
            return self.take_score(score(logits, id, top));
        } else if self.request.max_tokens == Some(0) || self.events.is_none() {
            return;
        }
        let sample = |logits: &[f32]| choose(logits, &self.request.sampling, &self.tokens, self.prompt_len);
        let chosen = match &mut self.guide {
            Some(guide) => guide.choose(&self.parser, logits, sample),
            None => Ok(sample(logits)),
        };
        let id = match chosen {
            Ok(id) => id,
            Err(error) => return self.fail(&error),
        };
        self.is_over = !self.request.is_endless && model.config.stop_tokens.contains(&id);
        let part = if self.is_over { Part::Markup } else { self.parser.part_of(&model.tokenizer, id) };
        self.emit(Event::Token, id, score(logits, id, top), part);
        self.tokens.push(id);
        self.marks.push(id.into());
        if !self.is_over
            && let Some(piece) = self.parser.push(&model.tokenizer, id)
        {
            self.pass_on(piece);
        }
        self.guide.iter_mut().for_each(|guide| guide.check_budget(&self.parser));
    }

    fn emit(&mut self, event: fn(Token) -> Event, id: u32, (logprob, top): Score, part: Part) {
        self.scores.iter_mut().for_each(|scores| scores.push((logprob, top.clone())));
        self.send(event(Token { id, logprob, top, part }));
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
            Piece::Call(_) => {
                self.calls += 1;
                self.is_over |= self.request.max_calls.is_some_and(|most| self.calls >= most);
            }
            Piece::Reasoning(_) => {}
        }
        self.send(Event::Piece(piece));
    }

    /// Sends the last events if there is nothing more to do, and returns whether that is so.
    pub fn finish_if_over(&mut self, context: usize) -> bool {
        let Some(reason) = self.reason_to_finish(context) else { return false };
        if let Some(piece) = self.parser.finish().filter(|_| !self.stops.is_met) {
            self.pass_on(piece);
        }
        let held = self.stops.finish();
        if !held.is_empty() {
            self.send(Event::Piece(Piece::Text(held)));
        }
        self.send(Event::Finished(reason, self.stats.clone()));
        true
    }

    /// Counts a step of a sweep that has its rows from some position on.
    pub fn account(&mut self, position: usize, start: &Lap, laps: &[Lap], end: &Lap) {
        let (is_prefill, stats) = (position < self.prompt_len, &mut self.stats);
        *(if is_prefill { &mut stats.prefill } else { &mut stats.decode }) += end.ended - start.ended;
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
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::xtml::Writer;

    #[test]
    fn calls_straight_from_thinking_are_delivered_whatever_blocks_their_tokens_come_in() {
        let (model, long) = (Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap(), "\"é\n".repeat(5000));
        let mut script = Writer::new(&model.tokenizer);
        script.text("go").open("tools", &[]);
        for value in [&long, "x"] {
            script.open("call", &[("tool", "write")]).open("argument", &[("key", "k"), ("type", "string")]);
            script.text(value).close("argument").close("call");
        }
        let script = script.control("<|end_of_msg|>").finish().unwrap();
        let prompt = model.tokenizer.chat(r#"{"messages": [{"role": "user", "content": "Go"}]}"#).unwrap();
        for block in [1, 7, 64] {
            let ((mut generation, mut reply), mut calls) =
                (super::super::tests::generation(&model, Request::new(prompt.clone())), Vec::new());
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

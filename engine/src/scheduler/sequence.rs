//! One request, from its prompt to its last event.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use tokio::sync::mpsc::{self, UnboundedSender};

use super::calibration::Calibration;
use super::constraint::Constraint;
use super::drafts::{Drafter, NGrams, merge};
use super::sampling::choose;
use super::stops::Stops;
use super::{Dealer, Event, Finish, OnLogits, Progress, Reply, Request, Stats, Timing, Token};
use crate::error::{Error, Result};
use crate::image::Image;
use crate::runner::{CacheId, Draft, Logits, Lookup, Score, Snapshot};
use crate::text::{Grammars, Part, Piece, ReplyParser, Tokenizer};
use crate::weights::SpanEnd;

/// With the positions of its pads.
pub type PlacedImage = (Range<usize>, Arc<Image>);

/// What all of an engine's sequences share.
pub struct Decoding {
    pub tokenizer: Arc<Tokenizer>,
    pub stop_tokens: Vec<u32>,
    pub grammars: Grammars,
    pub drafts: bool,
    /// For benchmarks.
    pub dealer: Option<Dealer>,
    /// Whether a sequence may go on from another's snapshot.
    pub reuses_state: bool,
}

pub struct Sequence {
    request: Request,
    decoding: Arc<Decoding>,
    /// In the order of arrival.
    pub number: u64,
    /// The prompt, with a pad for each token of an image, then the reply so far.
    pub tokens: Vec<u32>,
    /// What state is kept under: each token, or in a pad's place a hash of its image.
    pub keys: Vec<u64>,
    pub images: Vec<PlacedImage>,
    /// Of the tokens that have been through the model.
    pub cache: CacheId,
    pub prompt_len: usize,
    /// With the tokens of a reply that it took up.
    pub given_len: usize,
    /// The first position whose token has not been scored or chosen.
    next: usize,
    /// Up to there, if the prompt is scored.
    scores: Option<Vec<Score>>,
    pub(super) drafter: Option<Box<dyn Drafter>>,
    calibration: Calibration,
    dealer: Option<Dealer>,
    constraint: Option<Constraint>,
    parser: ReplyParser,
    stops: Stops,
    calls: usize,
    /// So far, if it is under a grammar.
    answer: String,
    /// Whether the reply has come to an end of its own.
    is_over: bool,
    pub stats: Stats,
    /// `None` after the last event.
    events: Option<UnboundedSender<Result<Event>>>,
    pub cancelled: Arc<AtomicBool>,
}

impl Sequence {
    /// The request has been checked, and its prompt laid out.
    pub fn new(decoding: Arc<Decoding>, request: Request, tokens: Vec<u32>, images: Vec<PlacedImage>) -> (Self, Reply) {
        let mut keys: Vec<_> = tokens.iter().copied().map(u64::from).collect();
        for (pads, image) in &images {
            keys[pads.clone()].fill(u64::from_le_bytes(image.digest.as_chunks().0[0]) | 1 << 63);
        }
        let (events, receiver) = mpsc::unbounded_channel();
        let cancelled = Arc::<AtomicBool>::default();
        let reply = Reply { events: receiver, is_cancelled: cancelled.clone() };
        let parser = ReplyParser::new(request.prompt.reply);
        let sequence = Self {
            number: 0,
            prompt_len: tokens.len(),
            given_len: tokens.len(),
            next: if request.scores_prompt { 1 } else { tokens.len() },
            scores: request.scores_prompt.then(Vec::new),
            drafter: decoding.drafts.then(|| Box::new(NGrams::after(tokens.len())) as _),
            calibration: Calibration::default(),
            dealer: decoding.dealer.clone(),
            cache: CacheId::default(),
            constraint: None,
            stops: Stops::default(),
            calls: 0,
            answer: String::new(),
            is_over: false,
            stats: Stats { prompt_tokens: tokens.len(), ..Stats::default() },
            events: Some(events),
            request,
            tokens,
            keys,
            images,
            parser,
            cancelled,
            decoding,
        };
        (sequence, reply)
    }

    /// As it is admitted, since a constraint takes memory.
    pub fn start(&mut self, context: usize) {
        if self.constraint.is_none() {
            match Constraint::new(&self.decoding, &self.request, &self.parser) {
                Ok(constraint) => self.constraint = constraint,
                Err(error) => self.fail(&error),
            }
        }
        for (id, score) in std::mem::take(&mut self.request.resumed.tokens) {
            if self.reason_to_finish(context).is_some() {
                break;
            }
            match self.constraint.as_mut().map(|constraint| constraint.choose(&self.parser, &[], |_| id)) {
                Some(Err(error)) => self.fail(&error),
                _ => self.push(id, score),
            }
            self.given_len = self.tokens.len();
        }
    }

    /// Whether the tokens from a position on were given to it. The last of a reply that it took up is decoded.
    pub fn is_prefill(&self, position: usize) -> bool {
        position < self.prompt_len.max(self.given_len - 1)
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
        self.cancelled.load(Ordering::Relaxed) || self.events.is_none()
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

    pub fn lookup(&self) -> Lookup<'_> {
        let keys = if self.decoding.reuses_state { &self.keys[..] } else { &[] };
        Lookup { keys, next: self.next, top_logprobs: self.request.top_logprobs, is_private: self.is_private() }
    }

    /// From a snapshot that its lookup accepts. That may give it a token.
    pub fn resume(&mut self, Snapshot { cache, logits, scores, .. }: &Snapshot) {
        self.cache = cache.clone();
        self.count_cached(cache.len);
        for (logprob, top) in scores.iter().flatten().skip(self.next - 1) {
            let score = (*logprob, top[..self.request.top_logprobs].into());
            self.take_score(score);
        }
        if let Some(logits) = logits.as_ref().filter(|_| self.next == cache.len) {
            self.take(&Logits::new(logits.clone()));
        }
    }

    pub fn count_cached(&mut self, tokens: usize) {
        if self.stats.sweeps == 0 {
            self.stats.cached_tokens = tokens.min(self.prompt_len);
        }
    }

    /// From a cache of its own first tokens.
    pub fn snapshot(&self, cache: CacheId, logits: Option<Arc<[f32]>>) -> Snapshot {
        let scores = self.scores.as_ref().and_then(|scores| Some(scores.get(..cache.len.checked_sub(1)?)?.into()));
        Snapshot { keys: self.keys[..cache.len].into(), cache, logits, scores }
    }

    /// How much of an earlier request's prompt this one could go on from, were a snapshot taken there.
    pub fn shared_with(&self, earlier: &Self) -> usize {
        let pairs = self.keys[..self.prompt_len].iter().zip(&earlier.keys[..earlier.prompt_len]);
        let common = pairs.take_while(|(a, b)| a == b).count();
        match (&self.scores, &earlier.scores) {
            _ if !self.decoding.reuses_state => 0,
            (Some(_), Some(_)) if self.request.top_logprobs <= earlier.request.top_logprobs => common,
            (Some(_), _) => 0,
            // Only at a prompt's end are there logits.
            _ => common - usize::from(common == self.prompt_len && common < earlier.prompt_len),
        }
    }

    pub fn wants_a_block(&self) -> bool {
        self.calibration.is_due(self.tokens.len())
    }

    /// A trained drafter's token after some drafts. It is drawn with the noise that the model's own will be.
    pub fn guess(&self, drafts: &[u32], logits: &[f32]) -> u32 {
        choose(logits, None, &self.request.sampling, &[&self.tokens, drafts].concat(), self.prompt_len)
    }

    /// Drafts of the next tokens, given a trained drafter's block or none. What a grammar forces is certain.
    pub fn draft(&mut self, most: usize, mut block: Vec<Draft>) -> Vec<Draft> {
        if !block.is_empty() {
            block = self.dealer.as_ref().map_or(block, Dealer::block);
            block = self.calibration.correct(&self.tokens, block);
        }
        let copied = self.drafter.as_mut().map(|drafter| drafter.draft(&self.tokens, most)).unwrap_or_default();
        let forced = self.constraint.as_mut().map(|constraint| constraint.forced(&self.parser)).unwrap_or_default();
        let mut drafts = merge(forced.into_iter().map(|token| (token, 1.0)).collect(), merge(block, copied));
        drafts.truncate(most);
        drafts
    }

    /// Under emulated acceptance, makes the drafts that are to be checked right or wrong.
    pub fn deal(&mut self, drafts: &mut [u32], context: usize) {
        let left = self.room_left(context);
        if let Some((dealer, block)) = self.dealer.as_mut().zip(self.calibration.block_after(self.tokens.len())) {
            let dealt = dealer.deal(&self.tokens, drafts.len(), left);
            block.iter_mut().zip(&dealt).for_each(|((draft, _), dealt)| *draft = *dealt);
            drafts.iter_mut().zip(dealt).for_each(|(draft, dealt)| *draft = dealt);
        }
    }

    /// Takes the score of the prompt's next token.
    pub fn take_score(&mut self, score: Score) {
        self.emit(Event::PromptToken, self.tokens[self.next], score, Part::Text);
    }

    /// Takes the next logits that it wants: they score a token of the prompt, or lead to a new one.
    pub fn take(&mut self, logits: &Logits) {
        let top = self.request.top_logprobs;
        if let Some(&id) = self.tokens.get(self.next) {
            return self.take_score(logits.score(id, top));
        } else if self.request.max_tokens == Some(0) || self.events.is_none() {
            return;
        }
        let sample =
            |logits: &[f32], highest| choose(logits, highest, &self.request.sampling, &self.tokens, self.prompt_len);
        let chosen = match &mut self.constraint {
            Some(constraint) => constraint.choose(&self.parser, logits, |allowed| sample(allowed, None)),
            None => Ok(sample(logits, Some(logits.softmax.highest))),
        };
        let id = match chosen {
            Ok(id) => id,
            Err(error) => return self.fail(&error),
        };
        let score = logits.score(id, top);
        if let Some(on_token) = self.request.resumed.on_token.as_ref().and_then(Weak::upgrade) {
            on_token(id, &score);
        }
        self.push(id, score);
    }

    fn push(&mut self, id: u32, score: Score) {
        self.is_over = !self.request.is_endless && self.decoding.stop_tokens.contains(&id);
        let part = if self.is_over { Part::Markup } else { self.parser.part_of(&self.decoding.tokenizer, id) };
        self.emit(Event::Token, id, score, part);
        self.tokens.push(id);
        self.keys.push(id.into());
        if !self.is_over
            && let Some(piece) = self.parser.push(&self.decoding.tokenizer, id)
        {
            self.pass_on(piece);
        }
        self.constraint.iter_mut().for_each(|constraint| constraint.check_budget(&self.parser));
    }

    fn emit(&mut self, event: fn(Token) -> Event, id: u32, (logprob, top): Score, part: Part) {
        self.scores.iter_mut().for_each(|scores| scores.push((logprob, top.clone())));
        self.send(event(Token { id, logprob, top, part }));
        self.next += 1;
    }

    fn pass_on(&mut self, mut piece: Piece) {
        match &mut piece {
            Piece::Text(text) => {
                self.answer.extend(self.request.prompt.grammar.as_ref().map(|_| &text[..]));
                *text = self.stops.push(&self.request.stop, text);
                self.is_over |= self.stops.met.is_some();
                if text.is_empty() {
                    return;
                }
            }
            Piece::Call(call) => {
                self.check(Some(&call.name), &call.arguments);
                self.calls += 1;
                self.is_over |= self.request.max_calls.is_some_and(|most| self.calls >= most);
            }
            Piece::Reasoning(_) => {}
        }
        self.send(Event::Piece(piece));
    }

    /// Fails it if a whole answer, or a call of a tool, breaks what its grammar could not enforce.
    fn check(&mut self, tool: Option<&str>, json: &str) {
        if let Some(Err(error)) = self.request.prompt.grammar.as_ref().map(|grammar| grammar.check(tool, json)) {
            self.fail(&error);
        }
    }

    pub fn show_logits(&self, position: usize, first: usize, logits: &[f32]) {
        if let Some(OnLogits(show)) = self.request.on_logits.as_ref().filter(|_| position < self.prompt_len) {
            show(position, first, logits);
        }
    }

    /// Sends the last events if there is nothing more to do, and returns whether that is so.
    pub fn finish_if_over(&mut self, context: usize) -> bool {
        let Some(reason) = self.reason_to_finish(context) else { return false };
        if let Some(piece) = self.parser.finish().filter(|_| self.stops.met.is_none()) {
            self.pass_on(piece);
        }
        let held = self.stops.finish();
        if !held.is_empty() {
            self.send(Event::Piece(Piece::Text(held)));
        }
        if reason == Finish::Stop && self.stops.met.is_none() {
            let answer = std::mem::take(&mut self.answer);
            self.check(None, &answer);
        }
        self.send(Event::Finished(reason, Stats { stop_text: self.stops.met.clone(), ..self.stats.clone() }));
        true
    }

    /// Counts a step of a batch that has its tokens from some position on.
    pub fn account(&mut self, position: usize, start: &SpanEnd, spans: &[SpanEnd], end: &SpanEnd) {
        let is_prefill = self.is_prefill(position);
        let stats = &mut self.stats;
        *(if is_prefill { &mut stats.prefill } else { &mut stats.decode }) += end.ended - start.ended;
        stats.bytes_read += end.counters.bytes - start.counters.bytes;
        for (before, span) in [start].into_iter().chain(spans).zip(spans) {
            let known =
                stats.profile.iter().position(|timing| (timing.is_prefill, timing.part) == (is_prefill, span.part));
            let index = known.unwrap_or_else(|| {
                stats.profile.push(Timing { is_prefill, part: span.part, ..Timing::default() });
                stats.profile.len() - 1
            });
            stats.profile[index].total += span.ended - before.ended;
            stats.profile[index].waiting += span.counters.waited - before.counters.waited;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Model;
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
            let ((mut sequence, mut reply), mut calls) =
                (super::super::tests::sequence(&model, Request::new(prompt.clone())), Vec::new());
            for tokens in script.chunks(block) {
                assert_eq!(sequence.reason_to_finish(usize::MAX), None);
                for &token in tokens {
                    let logits: Vec<_> = (0..model.config.vocab_size as u32).map(|id| f32::from(id == token)).collect();
                    sequence.take(&Logits::new(logits));
                }
                while let Ok(event) = reply.events.try_recv() {
                    if let Ok(Event::Piece(Piece::Call(call))) = event {
                        calls.push(call.arguments);
                    }
                }
            }
            assert!(calls == [&long, "x"].map(|value| json!({"k": value}).to_string()));
            assert_eq!(sequence.reason_to_finish(usize::MAX), Some(Finish::ToolCalls));
        }
    }
}

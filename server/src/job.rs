//! A request from the text of its body to its last frame, whatever its route, and with or without HTTP.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::stream::{self, Stream, StreamExt};
use moonwell_engine::{Event, Finish, Journal, Lease, Progress, Reply, Request};
use serde_json::Value;

use crate::adapter::{Adapter, Caller};
use crate::choice::{Choice, Usage};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::outbox::{Outbox, Sink};
use crate::permits::Permit;
use crate::requests::Choices;
use crate::{Server, memory, unsupported};

/// A choice is admitted with the memory for so many tokens, and takes more as it goes.
const FIRST_TOKENS: usize = 256;

/// Every reply's events as they come, each with its reply's index. Setting `is_cut` brings their ends.
fn interleaved(
    replies: Vec<Reply>,
    is_cut: &AtomicBool,
) -> impl Stream<Item = (usize, moonwell_engine::Result<Event>)> + Unpin {
    stream::select_all(replies.into_iter().enumerate().map(|(index, reply)| {
        Box::pin(stream::unfold(Some(reply), move |reply| async move {
            let mut reply = reply?;
            let event = match reply.next().await {
                Ok(Event::Finished(Finish::Cancelled, stats)) => Ok(Event::Finished(Finish::MaxTokens, stats)),
                event => event,
            };
            if is_cut.load(Relaxed) {
                reply.cancel();
            }
            let is_last = matches!(event, Ok(Event::Finished(..)));
            Some(((index, event), (!is_last).then_some(reply)))
        }))
    }))
}

fn send(sink: Option<&dyn Sink>, frames: &[Value]) {
    sink.into_iter().for_each(|sink| frames.iter().for_each(|frame| sink.send_frame(frame)));
}

/// A reply that has ended well.
pub struct Whole {
    pub body: Value,
    /// For the memory that it takes.
    pub lease: Lease,
    /// To be finished once the reply has been delivered.
    pub journal: Arc<Journal>,
}

pub struct Job<D: Adapter> {
    pub server: Arc<Server>,
    permit: Permit,
    pub adapter: D,
    pub journal: Arc<Journal>,
    choices: Vec<Choice>,
    /// Choices for each prompt.
    n: usize,
    pub wants_stream: bool,
    lease: Lease,
    /// The memory that it has needed so far, less what its client has yet to take, and what each token adds.
    bytes: usize,
    token_bytes: usize,
    progress: Option<Progress>,
    began: Instant,
    has_ended: bool,
}

impl<D: Adapter> Job<D> {
    /// With the requests to submit. The lease grows to all that the job needs.
    pub fn prepare(
        server: Arc<Server>,
        permit: Permit,
        mut lease: Lease,
        body: &str,
        caller: &Caller,
    ) -> Result<(Self, Vec<Request>)> {
        let fields = Fields::within(body, &mut lease)?;
        unsupported::refuse(&fields, D::FORMAT, D::OWN_FIELDS)?;
        let wants_stream = fields.flag("stream", false)?;
        let (adapter, asked) = D::read(body, &fields, &server, caller)?;
        let is_seeded = !fields.at("seed").is_null() || caller.resumed.is_some();
        drop(fields);

        let Choices { each, n } = &asked;
        let logprob = adapter.logprob_bytes();
        let token_bytes = memory::of_token(&each[0], logprob);
        // Its images and its grammar are no larger than twice the body.
        let bytes = 2 * body.len()
            + adapter.echo_bytes()
            + n * each.iter().map(|request| memory::of_choice(request, logprob)).sum::<usize>();
        let with_tokens = |tokens: usize| bytes + asked.len() * tokens.min(server.engine.setup().context) * token_bytes;
        if let Some(tokens) = each[0].max_tokens.filter(|_| logprob > 0) {
            server.engine.allowance().check(with_tokens(tokens))?;
        }
        lease.resize(with_tokens(each[0].max_tokens.unwrap_or(FIRST_TOKENS).min(FIRST_TOKENS)))?;

        let mut requests = asked.requests();
        let journal = server.engine.journal(&mut requests, &caller.owner, is_seeded);
        server.failures.take(&journal.key).map_or(Ok(()), Err)?;
        if let resumed @ 1.. = journal.resumed.iter().sum::<usize>() {
            server.metrics.resumed_tokens.inc_by(resumed as u64);
            log::log!(server.log_level, "{}: going on after {resumed} tokens", D::NAME);
        }
        let choices =
            requests.iter().map(|request| Choice { prompt: request.prompt.tokens().into(), ..Choice::default() });
        let job = Self {
            server,
            permit,
            adapter,
            journal: journal.into(),
            choices: choices.collect(),
            n: *n,
            wants_stream,
            lease,
            bytes,
            token_bytes,
            progress: None,
            began: Instant::now(),
            has_ended: false,
        };
        Ok((job, requests))
    }

    pub async fn whole(mut self, replies: Vec<Reply>) -> Result<Whole> {
        let outcome = self.follow(replies, None).await;
        let usage = outcome.inspect_err(|error| self.end(Some(error)))?;
        let render = move || {
            self.adapter.store(&self.server, usage);
            let body = self.adapter.whole(&self.choices, usage, self.server.engine.model().tokenizer());
            Whole { body, lease: self.give_up_lease(), journal: self.journal.clone() }
        };
        Ok(tokio::task::spawn_blocking(render).await?)
    }

    /// Ends early if nobody is left to receive.
    pub async fn stream(mut self, replies: Vec<Reply>, outbox: Outbox) {
        let outcome = tokio::select! {
            biased;
            () = outbox.closed() => return,
            outcome = self.follow(replies, Some(&outbox)) => outcome,
        };
        outcome.iter().for_each(|usage| self.adapter.store(&self.server, *usage));
        self.end(outcome.as_ref().err());
        send(Some(&outbox), &self.last_frames(&outcome));
        outbox.end(self.give_up_lease());
    }

    pub fn last_frames(&mut self, outcome: &Result<Usage>) -> Vec<Value> {
        match outcome {
            Ok(usage) => self.adapter.last_frames(*usage),
            Err(error) => self.adapter.error_frames(error),
        }
    }

    /// Forgets its tokens, unless it failed through no fault of the request's, so that a retry can go on from them.
    pub fn end(&mut self, error: Option<&ApiError>) {
        self.leave();
        if error.is_none_or(|error| error.is_lasting && error.status.is_client_error()) {
            self.journal.finish();
        }
    }

    /// For a reason other than its client's leaving.
    pub fn leave(&mut self) {
        self.has_ended = true;
    }

    fn give_up_lease(&mut self) -> Lease {
        std::mem::replace(&mut self.lease, self.server.engine.allowance().lease())
    }

    /// Dropping this cancels the replies.
    pub async fn follow(&mut self, replies: Vec<Reply>, sink: Option<&dyn Sink>) -> Result<Usage> {
        let server = self.server.clone();
        let tokenizer = server.engine.model().tokenizer();
        let mut is_closing = server.is_closing.subscribe();
        let is_cut = AtomicBool::new(false);
        let mut events = interleaved(replies, &is_cut);
        send(sink, &self.adapter.first_frames(&self.choices));
        let mut quiet = tokio::time::interval(server.options.keep_alive);
        quiet.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        quiet.reset();
        let outcome = loop {
            tokio::select! {
                next = events.next() => match next {
                    None => break Ok(Usage::of(&self.choices, self.n)),
                    Some((_, Err(error))) => break Err(error.into()),
                    Some((_, Ok(Event::Progress(progress)))) => self.progress = Some(progress),
                    Some((index, Ok(event))) => {
                        if matches!(event, Event::Token(_)) && !self.count_token(index, sink) && !is_cut.swap(true, Relaxed) {
                            log::warn!("{}: cut short, as the memory for replies is full; raise --memory", D::NAME);
                        }
                        self.choices[index].take(&event, |call| self.journal.call_id(index, call));
                        let frames = self.adapter.frames(index, &self.choices[index], &event, tokenizer);
                        if !frames.is_empty() {
                            quiet.reset();
                        }
                        send(sink, &frames);
                    }
                },
                _ = quiet.tick() => sink.into_iter().for_each(|sink| self.keep_alive(sink)),
                () = async { _ = is_closing.wait_for(|is_closing| *is_closing).await } => {
                    break Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down; ask again later"));
                }
            }
        };
        self.record(&outcome);
        outcome
    }

    /// Returns whether there is memory for it.
    fn count_token(&mut self, index: usize, sink: Option<&dyn Sink>) -> bool {
        if self.choices[index].tokens.len() >= self.journal.resumed[index] {
            self.server.metrics.generated_tokens.inc();
        }
        self.bytes += self.token_bytes;
        self.lease.grow_to(self.bytes + sink.map_or(0, |sink| 3 * sink.unsent() / 2))
    }

    fn keep_alive(&mut self, sink: &dyn Sink) {
        let news = match &self.progress {
            None => format!("queued, {} ahead", self.permit.ahead()),
            Some(progress @ Progress { layer, layers, positions, prompt, .. }) => {
                let what = match progress.reply_token() {
                    None => format!("prefill, up to token {} of {prompt}", positions.end),
                    Some(token) => format!("decode, token {token}"),
                };
                format!("{what}, layer {} of {layers}", layer + 1)
            }
        };
        sink.send_idle(&format!(": {news}\n\n"), &mut || self.adapter.idle_frames(&self.choices));
    }

    /// Only counts go to the log, never text.
    fn record(&mut self, outcome: &Result<Usage>) {
        let metrics = &self.server.metrics;
        let seconds = self.began.elapsed().as_secs_f32();
        self.has_ended = true;
        match outcome {
            Ok(Usage { prompt, cached, generated, .. }) => {
                metrics.prompt_tokens.inc_by(*prompt as u64);
                metrics.cached_tokens.inc_by(*cached as u64);
                log::log!(
                    self.server.log_level,
                    "{}: {prompt} tokens in ({cached} cached), {generated} out, in {seconds:.1} s",
                    D::NAME
                );
            }
            Err(error) => {
                metrics.failed.inc();
                log::log!(
                    self.server.log_level,
                    "{} failed after {seconds:.1} s: {}",
                    D::NAME,
                    error.clone().with_cause_shown().message
                );
            }
        }
    }
}

impl<D: Adapter> Drop for Job<D> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.server.metrics.abandoned.inc();
            log::log!(
                self.server.log_level,
                "{}: the client left after {:.1} s",
                D::NAME,
                self.began.elapsed().as_secs_f32()
            );
        }
    }
}

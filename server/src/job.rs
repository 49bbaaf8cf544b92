//! A request from the text of its body to its last frame, whatever its route, and with or without HTTP.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::http::StatusCode;
use axum::response::sse;
use futures_util::stream::{self, Stream, StreamExt};
use moonwell_engine::{Event, Progress, Reply, Request};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::Server;
use crate::choice::{Choice, Usage};
use crate::dialect::Dialect;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::tickets::Ticket;

/// Every reply's events as they come, each with its reply's index.
fn interleaved(replies: Vec<Reply>) -> impl Stream<Item = (usize, moonwell_engine::Result<Event>)> + Unpin {
    stream::select_all(replies.into_iter().enumerate().map(|(index, reply)| {
        Box::pin(stream::unfold(Some(reply), move |reply| async move {
            let mut reply = reply?;
            let event = reply.next().await;
            let is_last = matches!(event, Ok(Event::Finished(..)));
            Some(((index, event), (!is_last).then_some(reply)))
        }))
    }))
}

pub struct Job<D: Dialect> {
    server: Arc<Server>,
    ticket: Ticket,
    dialect: D,
    choices: Vec<Choice>,
    /// Choices for each prompt.
    n: usize,
    pub wants_stream: bool,
    sender: Option<UnboundedSender<sse::Event>>,
    progress: Option<Progress>,
    began: Instant,
    has_ended: bool,
}

impl<D: Dialect> Job<D> {
    /// With the requests to submit.
    pub fn prepare(server: Arc<Server>, ticket: Ticket, body: &str) -> Result<(Self, Vec<Request>)> {
        let fields = Fields::parse(body)?;
        let wants_stream = fields.flag("stream", false)?;
        let n = fields.at("n").as_f64().map_or(1, |n| n as usize);
        let (dialect, requests) = D::read(body, &fields, &server)?;
        let choices = requests
            .iter()
            .map(|request| Choice { prompt: request.prompt.tokens().into(), ..Choice::default() })
            .collect();
        let job = Self {
            server,
            ticket,
            dialect,
            choices,
            n,
            wants_stream,
            sender: None,
            progress: None,
            began: Instant::now(),
            has_ended: false,
        };
        Ok((job, requests))
    }

    pub async fn whole(mut self, replies: Vec<Reply>) -> Result<Value> {
        let usage = self.follow(replies).await?;
        Ok(self.dialect.whole(&self.choices, usage, self.server.engine.model().tokenizer()))
    }

    /// Ends early if nobody is left to receive.
    pub async fn stream(mut self, replies: Vec<Reply>, sender: UnboundedSender<sse::Event>) {
        self.sender = Some(sender.clone());
        let last = tokio::select! {
            outcome = self.follow(replies) => match outcome {
                Ok(usage) => self.dialect.last_frames(usage),
                Err(error) => self.dialect.error_frames(&error),
            },
            () = sender.closed() => return,
        };
        self.send(last);
    }

    fn send(&self, frames: Vec<Value>) {
        let Some(sender) = &self.sender else { return };
        for frame in frames {
            let event =
                frame["type"].as_str().map_or_else(sse::Event::default, |kind| sse::Event::default().event(kind));
            let _ = sender.send(event.data(frame.as_str().map_or_else(|| frame.to_string(), String::from)));
        }
    }

    /// Dropping this cancels the replies.
    async fn follow(&mut self, replies: Vec<Reply>) -> Result<Usage> {
        let server = self.server.clone();
        let tokenizer = server.engine.model().tokenizer();
        let mut is_closing = server.is_closing.subscribe();
        let mut events = interleaved(replies);
        let frames = self.dialect.first_frames(&self.choices);
        self.send(frames);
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
                        server.metrics.generated_tokens.fetch_add(matches!(event, Event::Token(_)).into(), Relaxed);
                        self.choices[index].take(&event);
                        let frames = self.dialect.frames(index, &self.choices[index], &event, tokenizer);
                        if !frames.is_empty() {
                            quiet.reset();
                        }
                        self.send(frames);
                    }
                },
                _ = quiet.tick() => self.keep_alive(),
                () = async { _ = is_closing.wait_for(|is_closing| *is_closing).await } => {
                    break Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down; ask again later"));
                }
            }
        };
        self.record(&outcome);
        outcome
    }

    fn keep_alive(&mut self) {
        let Some(sender) = &self.sender else { return };
        let news = match &self.progress {
            None => format!("queued, {} ahead", self.ticket.ahead()),
            Some(progress @ Progress { layer, layers, positions, prompt, .. }) => {
                let what = match progress.reply_token() {
                    None => format!("prefill, up to token {} of {prompt}", positions.end),
                    Some(token) => format!("decode, token {token}"),
                };
                format!("{what}, layer {} of {layers}", layer + 1)
            }
        };
        let _ = sender.send(sse::Event::default().comment(news));
        let frames = self.dialect.idle_frames();
        self.send(frames);
    }

    /// Only counts go to the log, never text.
    fn record(&mut self, outcome: &Result<Usage>) {
        let (metrics, seconds) = (&self.server.metrics, self.began.elapsed().as_secs_f32());
        self.has_ended = true;
        match outcome {
            Ok(Usage { prompt, cached, generated, .. }) => {
                metrics.prompt_tokens.fetch_add(*prompt as u64, Relaxed);
                metrics.cached_tokens.fetch_add(*cached as u64, Relaxed);
                log::log!(
                    self.server.log_level,
                    "{}: {prompt} tokens in ({cached} cached), {generated} out, in {seconds:.1} s",
                    D::NAME
                );
            }
            Err(error) => {
                metrics.failed.fetch_add(1, Relaxed);
                log::log!(self.server.log_level, "{} failed after {seconds:.1} s: {}", D::NAME, error.message);
            }
        }
    }
}

impl<D: Dialect> Drop for Job<D> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.server.metrics.abandoned.fetch_add(1, Relaxed);
            log::log!(
                self.server.log_level,
                "{}: the client left after {:.1} s",
                D::NAME,
                self.began.elapsed().as_secs_f32()
            );
        }
    }
}

//! A request from its body to its last byte. Each route is a [`Dialect`] of this.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::stream::{self, StreamExt};
use moonwell_engine::{Event, Progress, Reply, Request, Tokenizer};
use serde_json::Value;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::choice::{Choice, Usage};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::tickets::Ticket;
use crate::{Server, Shared};

/// Several times the text of K3's million tokens.
const LARGEST_BODY: usize = 32_000_000;
/// The bytes of all the bodies that are being read. More wait their turn.
pub const ALL_BODIES: usize = 8 * LARGEST_BODY;
const SLOWEST_BODY: Duration = Duration::from_secs(120);
const SLOWEST_READER: Duration = Duration::from_secs(600);

/// A route's wire format. A frame is one event of a stream: an object, or a string to be sent bare.
pub trait Dialect: Sized + Send + 'static {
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

pub async fn handle<D: Dialect>(State(server): Shared, body: Body) -> Result<Response> {
    let (body, room) = read_body(body, &server.room_for_bodies).await?;
    let ticket = server.tickets.take()?;
    // Parsing and tokenizing a large body would hold up every other connection.
    let started = tokio::task::spawn_blocking(move || {
        let (job, requests, is_streamed) = (Job::<D>::prepare(server, ticket, &body), room).0?;
        Ok::<_, ApiError>((job.server.engine.submit_together(requests)?, job, is_streamed))
    });
    let (replies, mut job, is_streamed) =
        started.await.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause))??;
    if !is_streamed {
        return Ok(Json(job.whole(replies).await?).into_response());
    }
    // The job goes at the engine's pace, so a client that reads slowly keeps nothing but its own text waiting.
    let ((sender, backlog), (to_client, mut frames)) = (mpsc::unbounded_channel(), mpsc::channel(64));
    tokio::spawn(forward(backlog, to_client));
    job.sender = Some(sender.clone());
    tokio::spawn(async move {
        let last = tokio::select! {
            outcome = job.follow(replies) => match outcome {
                Ok(usage) => job.dialect.last_frames(usage),
                Err(error) => job.dialect.error_frames(&error),
            },
            () = sender.closed() => return,
        };
        job.send(last);
    });
    let frames = stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok::<_, Infallible>);
    // Or nginx would hold the stream back.
    Ok(([("x-accel-buffering", "no")], Sse::new(frames)).into_response())
}

/// Ends when the client leaves or has long stopped reading, which frees its backlog and ends its job.
async fn forward(mut backlog: UnboundedReceiver<sse::Event>, client: mpsc::Sender<sse::Event>) {
    loop {
        let frame = tokio::select! {
            frame = backlog.recv() => frame,
            () = client.closed() => None,
        };
        let Some(frame) = frame else { return };
        if client.send_timeout(frame, SLOWEST_READER).await.is_err() {
            return;
        }
    }
}

/// With the room that it takes, to be given back once it has been parsed.
async fn read_body(body: Body, room: &Arc<Semaphore>) -> Result<(String, OwnedSemaphorePermit)> {
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 32 MB; shorten it");
    let size = body.size_hint().exact().unwrap_or(LARGEST_BODY as u64);
    if size > LARGEST_BODY as u64 {
        return Err(too_large());
    }
    let room = room.clone().acquire_many_owned(size as u32).await.expect("it is never closed");
    let bytes = tokio::time::timeout(SLOWEST_BODY, axum::body::to_bytes(body, LARGEST_BODY)).await;
    let bytes =
        bytes.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took over two minutes to arrive"))?;
    Ok((moonwell_engine::decode_file(&bytes.map_err(|_| too_large())?)?, room))
}

pub struct Job<D: Dialect> {
    server: Arc<Server>,
    ticket: Ticket,
    dialect: D,
    choices: Vec<Choice>,
    /// Choices for each prompt.
    n: usize,
    sender: Option<UnboundedSender<sse::Event>>,
    progress: Option<Progress>,
    began: Instant,
    has_ended: bool,
}

impl<D: Dialect> Job<D> {
    /// With the requests to submit, and whether a stream is asked for.
    pub fn prepare(server: Arc<Server>, ticket: Ticket, body: &str) -> Result<(Self, Vec<Request>, bool)> {
        let fields = Fields::parse(body)?;
        let (is_streamed, n) =
            (fields.flag("stream")? == Some(true), fields.at("n").as_f64().map_or(1, |n| n as usize));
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
            sender: None,
            progress: None,
            began: Instant::now(),
            has_ended: false,
        };
        Ok((job, requests, is_streamed))
    }

    pub async fn whole(mut self, replies: Vec<Reply>) -> Result<Value> {
        let usage = self.follow(replies).await?;
        Ok(self.dialect.whole(&self.choices, usage, self.server.engine.model().tokenizer()))
    }

    fn send(&self, frames: Vec<Value>) {
        let Some(sender) = &self.sender else { return };
        for frame in frames {
            let event = frame["type"].as_str().into_iter().fold(sse::Event::default(), sse::Event::event);
            let _ = sender.send(event.data(frame.as_str().map_or_else(|| frame.to_string(), String::from)));
        }
    }

    /// Dropping this cancels the replies.
    async fn follow(&mut self, replies: Vec<Reply>) -> Result<Usage> {
        let server = self.server.clone();
        let (tokenizer, mut is_closing) = (server.engine.model().tokenizer(), server.is_closing.subscribe());
        let mut events = stream::select_all(replies.into_iter().enumerate().map(|(index, reply)| {
            Box::pin(stream::unfold(Some(reply), move |reply| async move {
                let mut reply = reply?;
                let event = reply.next().await;
                let is_last = matches!(event, Ok(Event::Finished(..)));
                Some(((index, event), (!is_last).then_some(reply)))
            }))
        }));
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

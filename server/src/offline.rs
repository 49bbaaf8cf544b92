//! The same requests and replies with no HTTP, for `moonwell batch`.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use moonwell_engine::{Engine, Journal, Reply, Request};
use serde_json::Value;

use crate::adapter::{Adapter, Caller};
use crate::chat::Chat;
use crate::completions::Completions;
use crate::error::{ApiError, Result};
use crate::job::{Job, Whole};
use crate::messages::Messages;
use crate::responses::Responses;
use crate::{Defaults, Options, Server};

type Follow = Box<dyn FnOnce(Vec<Reply>) -> BoxFuture<'static, Result<Whole>>>;
/// The requests to submit, how many they are, and what to do with their replies.
type Prepared = (Vec<Request>, usize, Follow);

pub struct Offline(Arc<Server>);

pub struct Answer {
    pub status: u16,
    pub body: Value,
    /// To be finished once the answer has been written.
    pub journal: Option<Arc<Journal>>,
}

impl Offline {
    pub fn new(engine: Arc<Engine>, defaults: Defaults) -> Self {
        let never = std::time::Duration::from_secs(u32::MAX.into());
        let options = Options { defaults, queue: u32::MAX as usize, keep_alive: never, ..Options::default() };
        Self(Arc::new(Server { log_level: log::Level::Debug, is_offline: true, ..Server::new(engine, options) }))
    }

    /// Starts requests together, each a line's id, route and body.
    pub fn start(&self, requests: &[[&str; 3]]) -> Vec<impl Future<Output = Answer> + Send + use<>> {
        let prepare = |[id, route, body]: &[&str; 3]| {
            self.prepare(route, body, &Caller { owner: format!("batch {id}"), resumed: None })
        };
        let mut prepared: Vec<_> = requests.iter().map(prepare).collect();
        let all = prepared.iter_mut().flatten().flat_map(|(requests, ..)| std::mem::take(requests)).collect();
        let mut replies = self.0.engine.submit_together(all).map(Vec::into_iter).map_err(ApiError::from);
        let started = prepared.into_iter().map(|prepared| -> Result<_> {
            let (_, count, follow) = prepared?;
            let replies = replies.as_mut().map_err(|error| error.clone())?;
            Ok(follow(replies.take(count).collect()))
        });
        started.map(answer).collect()
    }

    /// How many tokens have been taken up from journals.
    pub fn resumed_tokens(&self) -> u64 {
        self.0.metrics.resumed_tokens.get()
    }

    fn prepare(&self, route: &str, body: &str, caller: &Caller) -> Result<Prepared> {
        match route {
            Chat::ROUTE => self.prepare_as::<Chat>(body, caller),
            Completions::ROUTE => self.prepare_as::<Completions>(body, caller),
            Responses::ROUTE => self.prepare_as::<Responses>(body, caller),
            Messages::ROUTE => self.prepare_as::<Messages>(body, caller),
            _ => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "url must be {}, {}, {} or {}",
                    Chat::ROUTE,
                    Completions::ROUTE,
                    Responses::ROUTE,
                    Messages::ROUTE
                ),
            )),
        }
    }

    fn prepare_as<D: Adapter>(&self, body: &str, caller: &Caller) -> Result<Prepared> {
        let (job, requests) =
            Job::<D>::prepare(self.0.clone(), self.0.permits.take()?, self.0.engine.allowance().lease(), body, caller)?;
        let count = requests.len();
        Ok((requests, count, Box::new(|replies| job.whole(replies).boxed())))
    }
}

async fn answer(started: Result<BoxFuture<'static, Result<Whole>>>) -> Answer {
    match async { started?.await }.await {
        Ok(Whole { body, journal, .. }) => Answer { status: 200, body, journal: Some(journal) },
        Err(error) => Answer { status: error.status.as_u16(), body: error.with_cause_shown().body(), journal: None },
    }
}

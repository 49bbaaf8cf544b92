//! The same requests and replies with no HTTP, for `moonwell batch`.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use moonwell_engine::{Engine, Reply, Request};
use serde_json::Value;

use crate::adapter::Adapter;
use crate::chat::Chat;
use crate::completions::Completions;
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::responses::Responses;
use crate::{Defaults, Options, Server};

type Follow = Box<dyn FnOnce(Vec<Reply>) -> BoxFuture<'static, Result<Value>>>;
/// The requests to submit, how many they are, and what to do with their replies.
type Prepared = (Vec<Request>, usize, Follow);

pub struct Offline(Arc<Server>);

impl Offline {
    pub fn new(engine: Arc<Engine>, defaults: Defaults) -> Self {
        let never = std::time::Duration::from_secs(u32::MAX.into());
        let options = Options { defaults, queue: u32::MAX as usize, keep_alive: never, ..Options::default() };
        Self(Arc::new(Server { log_level: log::Level::Debug, ..Server::new(engine, options) }))
    }

    /// Starts requests together, each a route and a body. Each future gives a status and a body.
    pub fn start(&self, requests: &[(&str, &str)]) -> Vec<impl Future<Output = (u16, Value)> + Send + use<>> {
        let mut prepared: Vec<_> = requests.iter().map(|(route, body)| self.prepare(route, body)).collect();
        let all = prepared.iter_mut().flatten().flat_map(|(requests, ..)| std::mem::take(requests)).collect();
        let mut replies = self.0.engine.submit_together(all).map(Vec::into_iter).map_err(ApiError::from);
        let started = prepared.into_iter().map(|prepared| -> Result<_> {
            let (_, count, follow) = prepared?;
            let replies = replies.as_mut().map_err(|error| error.clone())?;
            Ok(follow(replies.take(count).collect()))
        });
        started.map(answer).collect()
    }

    fn prepare(&self, route: &str, body: &str) -> Result<Prepared> {
        match route {
            Chat::ROUTE => self.prepare_as::<Chat>(body),
            Completions::ROUTE => self.prepare_as::<Completions>(body),
            Responses::ROUTE => self.prepare_as::<Responses>(body),
            _ => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!("url must be {}, {} or {}", Chat::ROUTE, Completions::ROUTE, Responses::ROUTE),
            )),
        }
    }

    fn prepare_as<D: Adapter>(&self, body: &str) -> Result<Prepared> {
        let (job, requests) =
            Job::<D>::prepare(self.0.clone(), self.0.permits.take()?, self.0.engine.allowance().lease(), body)?;
        let count = requests.len();
        Ok((requests, count, Box::new(|replies| async { Ok(job.whole(replies).await?.0) }.boxed())))
    }
}

async fn answer(started: Result<BoxFuture<'static, Result<Value>>>) -> (u16, Value) {
    match async { started?.await }.await {
        Ok(body) => (200, body),
        Err(error) => (error.status.as_u16(), error.with_cause_shown().body()),
    }
}

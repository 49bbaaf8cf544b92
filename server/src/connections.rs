//! Accepting connections, and closing those that would keep files or memory from the clients that are being served.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use moonwell_engine::Allowance;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{self, AbortHandle, JoinSet};

/// For a request's headers, and the most of anything else that a connection holds at a time.
pub const BUFFER: usize = 32 << 10;
const SLOWEST_READER: Duration = Duration::from_secs(600);
/// When memory is short, a client may not leave so much unread for so long.
const BACKLOG: (usize, Duration) = (256 << 10, Duration::from_secs(2));

/// The first are closed first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It has not yet sent a whole request.
    New,
    Between,
    Answering,
}

pub struct Connection {
    phase: Mutex<(Phase, Instant)>,
    /// The bytes of an answer that the client has yet to take, and since when it has taken none.
    pub unsent: AtomicUsize,
    waiting_since: Mutex<Option<Instant>>,
}

impl Connection {
    pub fn enter(&self, phase: Phase) {
        *self.phase.lock().expect("nothing panics under this lock") = (phase, Instant::now());
    }

    fn phase(&self) -> (Phase, Instant) {
        *self.phase.lock().expect("nothing panics under this lock")
    }

    pub fn set_waiting(&self, is_waiting: bool) {
        *self.waiting_since.lock().expect("nothing panics under this lock") = is_waiting.then(Instant::now);
    }

    fn is_stuck(&self, allowance: &Allowance) -> bool {
        let waited = self.waiting_since.lock().expect("nothing panics under this lock").map(|since| since.elapsed());
        let is_costly = allowance.is_short() && self.unsent.load(Relaxed) > BACKLOG.0;
        waited > Some(if is_costly { BACKLOG.1 } else { SLOWEST_READER })
    }
}

/// Half of the files that may be open, as the engine needs its own, and no more than their buffers have room for.
fn most_connections(requests: usize, allowance: &Allowance) -> usize {
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
    (requests + (allowance.for_newcomers() / 8 / BUFFER).clamp(256, 1024)).min(files / 2)
}

/// Until `stopped` changes, and the connections have ended. `requests` may be under way at once.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    requests: usize,
    allowance: &Allowance,
    mut stopped: watch::Receiver<bool>,
) {
    let most = most_connections(requests, allowance);
    let mut tasks = JoinSet::new();
    let mut open = HashMap::<task::Id, (Arc<Connection>, AbortHandle)>::new();
    loop {
        if open.len() >= most {
            let idle = open.values().filter(|(connection, _)| connection.phase().0 < Phase::Answering);
            idle.min_by_key(|(connection, _)| connection.phase()).inspect(|(_, task)| task.abort());
        }
        tokio::select! {
            accepted = listener.accept(), if open.len() < most => match accepted {
                Ok((stream, _)) => {
                    let phase = Mutex::new((Phase::New, Instant::now()));
                    let connection = Arc::new(Connection { phase, unsent: 0.into(), waiting_since: None.into() });
                    let task = tasks.spawn(converse(stream, router.clone(), connection.clone(), allowance.clone(), stopped.clone()));
                    open.insert(task.id(), (connection, task));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
            Some(ended) = tasks.join_next_with_id() => drop(open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id))),
            () = tokio::time::sleep(Duration::from_millis(100)), if open.len() >= most => {}
            _ = stopped.changed() => break,
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

async fn converse(
    stream: TcpStream,
    router: Router,
    connection: Arc<Connection>,
    allowance: Allowance,
    mut stopped: watch::Receiver<bool>,
) {
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(connection.clone());
        let response = router.call(request);
        let connection = connection.clone();
        async move {
            let response = response.await;
            if connection.phase().0 == Phase::New {
                connection.enter(Phase::Between);
            }
            response
        }
    });
    let mut serving =
        std::pin::pin!(http1::Builder::new().max_buf_size(BUFFER).serve_connection(TokioIo::new(stream), service));
    let mut is_stopping = false;
    while !connection.is_stuck(&allowance) {
        tokio::select! {
            _ = &mut serving => return,
            _ = stopped.changed(), if !is_stopping => {
                is_stopping = true;
                serving.as_mut().graceful_shutdown();
            }
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
    }
}

//! `moonwell serve`: OpenAI's and Anthropic's APIs over HTTP.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use moonwell_engine::Engine;
use moonwell_server::Options;
use tokio::signal::unix::{SignalKind, signal};

use crate::defaults::RequestDefaults;
use crate::listen::ListenOptions;
use crate::options::between;
use crate::start::{StartOptions, announce};
use crate::{INTERRUPTED, say};

#[derive(clap::Args)]
#[command(after_help = "Point a client at http://127.0.0.1:8000/v1, with any model name.")]
pub struct Serve {
    #[command(flatten)]
    listen: ListenOptions,
    /// 0 takes any free port
    #[arg(long, env = "MOONWELL_PORT", default_value = "8000")]
    port: u16,
    /// A web origin whose pages may call the server, such as https://chat.example.com, or *; repeatable
    #[arg(long, env = "MOONWELL_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// How many more requests may wait
    #[arg(long, env = "MOONWELL_QUEUE", value_name = "N", default_value = "64")]
    queue: u16,
    /// The longest that a reply stays silent
    #[arg(long, env = "MOONWELL_KEEP_ALIVE", value_name = "SECONDS", default_value = "5", value_parser = between(0.01, 3600.0))]
    keep_alive: f32,
    /// How long a shutdown waits for the replies under way
    #[arg(long, env = "MOONWELL_GRACE", value_name = "SECONDS", default_value = "25", value_parser = between(0.0, 1e6))]
    grace: f32,
    #[command(flatten)]
    defaults: RequestDefaults,
    #[command(flatten)]
    start: StartOptions,
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        let (listener, options) = self.listen.bind(self.port)?;
        let model = self.start.model()?;
        let mut settings = self.start.settings()?;
        settings.sequences = self.defaults.parallel;
        let engine = Arc::new(Engine::start(model, &settings)?);
        announce(engine.setup(), "");
        let address = listener.local_addr()?;
        let options = Options {
            origins: self.allow_origin,
            defaults: self.defaults.defaults(),
            queue: self.queue.into(),
            keep_alive: Duration::from_secs_f32(self.keep_alive),
            grace: Duration::from_secs_f32(self.grace),
            ..options
        };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let shutdown = on_signal()?;
        runtime.block_on(async {
            say(format_args!("serving {}, with a page at / and the API at http://{address}/v1", engine.model().name()));
            let listener = tokio::net::TcpListener::from_std(listener)?;
            moonwell_server::serve(engine.clone(), listener, options, shutdown).await;
            anyhow::Ok(())
        })?;
        // The engine closes its device within a layer, unless it is waiting for a source that has stalled.
        let (closing, closed) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || drop((runtime, engine, closing)));
        let _ = closed.recv_timeout(Duration::from_secs(2));
        Ok(())
    }
}

/// Comes with the first signal. The second exits, from a thread of its own, whatever the others are waiting for.
fn on_signal() -> Result<impl Future<Output = ()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let (shut_down, shutdown) = tokio::sync::oneshot::channel::<()>();
    std::thread::Builder::new().spawn(move || {
        let mut wait = || {
            runtime.block_on(async {
                tokio::select! { _ = interrupt.recv() => {} _ = terminate.recv() => {} }
            })
        };
        wait();
        say("shutting down once the replies under way end; a second signal does not wait");
        drop(shut_down);
        wait();
        std::process::exit(INTERRUPTED.into());
    })?;
    Ok(async { _ = shutdown.await })
}

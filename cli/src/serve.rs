//! `moonwell serve`: OpenAI's API over HTTP.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use moonwell_engine::Engine;
use moonwell_server::{Defaults, Options};
use tokio::signal::unix::{SignalKind, signal};

use crate::models::RunModelOptions;
use crate::options::{Diagnostics, EngineOptions, StateOptions, between};
use crate::reply::{Think, announce};
use crate::say;

#[derive(clap::Args)]
#[command(after_help = "Point a client at http://127.0.0.1:8000/v1, with any model name and a long timeout.")]
pub struct Serve {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, env = "MOONWELL_HOST", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, env = "MOONWELL_PORT", default_value = "8000")]
    port: u16,
    /// A key that clients must send as a bearer token
    #[arg(long, env = "MOONWELL_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A web origin whose pages may call the server, such as https://chat.example.com, or *; repeatable
    #[arg(long, env = "MOONWELL_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// A name that clients reach this machine by, or *; repeatable
    #[arg(long, env = "MOONWELL_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// How many more requests may wait
    #[arg(long, env = "MOONWELL_QUEUE", value_name = "N", default_value = "64")]
    queue: u16,
    /// The longest that a stream stays silent
    #[arg(long, env = "MOONWELL_KEEP_ALIVE", value_name = "SECONDS", default_value = "5", value_parser = between(0.01, 3600.0))]
    keep_alive: f32,
    /// How long a shutdown waits for the replies under way
    #[arg(long, env = "MOONWELL_GRACE", value_name = "SECONDS", default_value = "25", value_parser = between(0.0, 1e6))]
    grace: f32,
    #[command(flatten)]
    defaults: RequestDefaults,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    model: RunModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    diagnostics: Diagnostics,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Requests")]
pub struct RequestDefaults {
    /// How hard to think, for requests that do not say
    #[arg(long, env = "MOONWELL_THINK", default_value = "max", ignore_case = true)]
    think: Think,
    /// The most tokens of thinking, for requests that do not say
    #[arg(long, env = "MOONWELL_THINK_BUDGET", value_name = "TOKENS")]
    think_budget: Option<usize>,
    /// For requests that do not say
    #[arg(long, env = "MOONWELL_TEMPERATURE", value_name = "T", default_value = "0", value_parser = between(0.0, 100.0))]
    temperature: f32,
    /// A hard cap on the tokens of a reply, to which larger requests are clamped
    #[arg(long, env = "MOONWELL_MAX_TOKENS", value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..))]
    max_tokens: Option<usize>,
    /// The most replies that share each sweep [default: by the memory at hand]
    #[arg(long, env = "MOONWELL_PARALLEL", value_name = "N")]
    pub parallel: Option<usize>,
}

impl RequestDefaults {
    pub fn defaults(&self) -> Defaults {
        Defaults {
            effort: self.think.effort(),
            temperature: self.temperature,
            thinking_budget: self.think_budget,
            max_tokens: self.max_tokens,
        }
    }
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        let api_key = self.api_key.as_deref().map(|key| key.trim().to_owned());
        ensure!(api_key.as_deref() != Some(""), "the API key is empty; give one, or leave the option out");
        // First, so that a port that is taken is known before anything is loaded.
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        let listener = std::net::TcpListener::bind((host, port));
        let listener =
            listener.with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))?;
        listener.set_nonblocking(true)?;

        let (model, mut settings) = (self.model.model()?, self.engine.settings());
        settings.sequences = self.defaults.parallel;
        self.state.apply(&mut settings);
        self.diagnostics.apply(&mut settings)?;
        let engine = Arc::new(Engine::start(model, &settings)?);
        announce(engine.setup(), "");
        let address = listener.local_addr()?;
        if !address.ip().is_loopback() && api_key.is_none() {
            say("warning: anyone who can reach this machine can use the server; set --api-key");
        }
        let options = Options {
            api_key,
            origins: self.allow_origin,
            hosts: [self.allow_host, vec![host.into()]].concat(),
            defaults: self.defaults.defaults(),
            queue: self.queue.into(),
            keep_alive: Duration::from_secs_f32(self.keep_alive),
            grace: Duration::from_secs_f32(self.grace),
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .max_blocking_threads(4)
            .enable_all()
            .build()?;
        let shutdown = on_signal()?;
        runtime.block_on(async {
            say(format_args!("serving {}, with a page at / and the API at http://{address}/v1", engine.model().name()));
            let listener = tokio::net::TcpListener::from_std(listener)?;
            moonwell_server::serve(engine, listener, options, shutdown).await;
            Ok(())
        })
    }
}

/// Comes with the first signal. The second exits, from a thread of its own, whatever the others are waiting for.
fn on_signal() -> Result<impl Future<Output = ()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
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
        std::process::exit(crate::run::INTERRUPTED.into());
    })?;
    Ok(async { _ = shutdown.await })
}

//! `moonwell worker`: a share of the model, for another machine's commands.

use anyhow::Result;
use moonwell_engine::worker::{self, Owner};
use moonwell_engine::{Access, Model, PullOrder, Share};

use crate::models::{RunModelOptions, home};
use crate::options::EngineOptions;
use crate::pull::Pull;
use crate::say;
use crate::workers::address;

#[derive(clap::Args)]
#[command(after_help = "Every machine needs the same MOONWELL_CLUSTER_KEY.\n\n\
    Example: moonwell worker --listen 0.0.0.0:7000\n\
    Then, on the other machine: moonwell pull --worker THIS-MACHINE:7000")]
pub struct Worker {
    /// Where to wait for the other machine; 0.0.0.0 is every network of this one
    #[arg(long, env = "MOONWELL_LISTEN", value_name = "HOST:PORT")]
    listen: String,
    #[command(flatten)]
    model: RunModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Owner for Worker {
    fn model(&self) -> Result<Model, String> {
        self.model.for_a_leader().map_err(|error| format!("{error:#}"))
    }

    fn pull(&self, share: Share, order: PullOrder) -> Result<(), String> {
        Pull::of_share(self.model.source.clone(), share, order).execute().map_err(|error| format!("{error:#}"))
    }
}

impl Worker {
    pub fn execute(self) -> Result<()> {
        let (address, access) = (address(self.listen.trim())?, Access::from_variables()?);
        let name = self.model.for_a_leader()?.name();
        let worker = worker::Worker::listen(&address, &access, self.engine.settings(), home().path().into())?;
        say(format_args!("waiting at {address}, with {name}"));
        loop {
            if let Err(error) = worker.serve_one(&self) {
                say(format_args!("warning: {error}"));
            }
        }
    }
}

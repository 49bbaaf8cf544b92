//! `moonwell share`: the model's files, for another machine to pull.

use anyhow::{Result, ensure};
use moonwell_engine::Awake;
use moonwell_engine::install::Shareable;
use moonwell_storage::size;

use crate::listen::ListenOptions;
use crate::meter::Meter;
use crate::models::ModelOptions;
use crate::say;

#[derive(clap::Args)]
#[command(after_help = "Example: moonwell share --host 0.0.0.0 --api-key KEY\n\
    Then, on the other machine: moonwell pull --model http://key:KEY@THIS-MACHINE:8001")]
pub struct Share {
    #[command(flatten)]
    listen: ListenOptions,
    /// 0 takes any free port
    #[arg(long, default_value = "8001")]
    port: u16,
    #[command(flatten)]
    model: ModelOptions,
}

impl Share {
    pub fn execute(self) -> Result<()> {
        let (listener, options) = self.listen.bind(self.port)?;
        let install = self.model.open(&self.model.required_choice()?)?;
        let model = install.model()?;
        let _awake = Awake::keep();
        let meter = Meter::new();
        let Shareable { source, files, left_out } =
            install.shareable(&model, |bytes, total| meter.advance(bytes, total))?;
        drop(meter);
        let has_shards = files.keys().any(|name| name.ends_with(".safetensors"));
        ensure!(has_shards, "no shard of {} is all here; run `moonwell pull --full` first", model.name());
        if left_out > 0 {
            say(format_args!(
                "warning: leaving out {left_out} shards that are not all here, so others can use this only as a --mirror"
            ));
        }

        let mut address = listener.local_addr()?.to_string();
        if listener.local_addr()?.ip().is_loopback() {
            say("only this machine can reach it; --host 0.0.0.0 lets others in");
        } else if listener.local_addr()?.ip().is_unspecified() {
            address = format!("THIS-MACHINES-IP:{}", listener.local_addr()?.port());
        }
        let bytes = size(files.values().map(|(size, _)| size).sum());
        let login = if options.api_key.is_some() { "key:KEY@" } else { "" };
        tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
            say(format_args!(
                "sharing {bytes} of {}; to get it: moonwell pull --model http://{login}{address}",
                model.name()
            ));
            moonwell_server::share(source, files, tokio::net::TcpListener::from_std(listener)?, options).await;
            Ok(())
        })
    }
}

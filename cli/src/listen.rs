//! Where a server listens, and who may ask.

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use moonwell_server::Options;

use crate::say;

#[derive(clap::Args)]
pub struct ListenOptions {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, env = "MOONWELL_HOST", default_value = "127.0.0.1")]
    host: String,
    /// A key that clients must send
    #[arg(long, env = "MOONWELL_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A name that clients reach this machine by, or *; repeatable
    #[arg(long, env = "MOONWELL_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
}

impl ListenOptions {
    /// It comes first, so that a port that is taken is known before anything is loaded.
    pub fn bind(&self, port: u16) -> Result<(TcpListener, Options)> {
        let api_key = self.api_key.as_deref().map(|key| key.trim().to_owned());
        ensure!(api_key.as_deref() != Some(""), "the API key is empty; give one, or leave the option out");
        let host = self.host.trim_matches(['[', ']']);
        let remedy = || format!("cannot listen on {host}:{port}; choose another --host or --port");
        let listener = TcpListener::bind((host, port)).with_context(remedy)?;
        listener.set_nonblocking(true)?;
        if !listener.local_addr()?.ip().is_loopback() && api_key.is_none() {
            say("warning: anyone who can reach this machine can use the server; set --api-key");
        }
        let hosts = [&self.allow_host[..], &[host.into()]].concat();
        Ok((listener, Options { api_key, hosts, ..Options::default() }))
    }
}

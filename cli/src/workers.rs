//! `--worker`: the other machines that a command is to use.

use anyhow::{Result, ensure};
use moonwell_engine::{Access, Cluster, Link};

use crate::models::home;
use crate::options::parse_network_rate;

const MOST: usize = 31;
/// Thunderbolt, or a fast Ethernet.
pub const USUAL_LINK: Link = Link { rate: 1.25e9, latency: 3e-4 };

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Several machines")]
pub struct WorkerOptions {
    /// A machine that runs `moonwell worker`, to take a share of the model; repeatable. All need MOONWELL_CLUSTER_KEY
    #[arg(long, env = "MOONWELL_WORKER", value_name = "HOST:PORT", value_delimiter = ',')]
    pub worker: Vec<String>,
}

impl WorkerOptions {
    pub fn cluster(&self) -> Result<Option<Cluster>> {
        let named = self.worker.iter().map(|worker| worker.trim()).filter(|worker| !worker.is_empty());
        let mut workers: Vec<_> = named.map(address).collect::<Result<_>>()?;
        // Their order decides their shares.
        workers.sort();
        if workers.is_empty() {
            return Ok(None);
        }
        ensure!(workers.len() <= MOST, "there can be at most {MOST} workers");
        for (index, worker) in workers.iter().enumerate() {
            ensure!(!workers[..index].contains(worker), "--worker {worker} is given twice; name each machine once");
        }
        Ok(Some(Cluster {
            workers,
            access: Access::from_variables()?,
            home: home().path().into(),
            emulated_link: None,
        }))
    }
}

/// Zenoh would take more from an address than a host and a port.
pub fn address(text: &str) -> Result<String> {
    let is_name = |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_address = text.rsplit_once(':').is_some_and(|(host, port)| {
        port.parse::<u16>().is_ok_and(|port| port > 0)
            && (is_name(host) || text.parse::<std::net::SocketAddrV6>().is_ok())
    });
    let shown = moonwell_storage::without_secrets(text);
    ensure!(is_address, "{shown} is not a host and a port; give one such as 192.168.1.20:7000 or studio.local:7000");
    Ok(text.to_lowercase())
}

/// As in `10Gbit/s:0.3ms`.
pub fn parse_link(text: &str) -> Result<Link, &'static str> {
    let Some((rate, latency)) = text.split_once(':') else {
        return Ok(Link { rate: parse_network_rate(text)? as f64, ..USUAL_LINK });
    };
    let milliseconds = latency.trim().strip_suffix("ms").and_then(|number| number.trim().parse::<f64>().ok());
    let milliseconds = milliseconds.filter(|it| (0.0..=1000.0).contains(it)).ok_or("give a latency such as 0.3ms")?;
    Ok(Link { rate: parse_network_rate(rate)? as f64, latency: milliseconds / 1e3 })
}

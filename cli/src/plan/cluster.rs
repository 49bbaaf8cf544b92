//! `plan --worker`: the forecast for several machines together.

use anyhow::{Result, bail};
use moonwell_engine::bench::{Forecast, Hardware, MachineForecast};
use moonwell_engine::{Link, Model, Settings};
use moonwell_storage::size;
use serde_json::json;

use super::Plan;
use crate::bench::figure;
use crate::print;
use crate::workers::USUAL_LINK;

impl Plan {
    pub(super) fn with_workers(&self, hardware: Hardware, model: &Model, settings: &Settings) -> Result<Hardware> {
        let named = &self.workers.worker;
        if named.iter().all(|worker| !worker.contains('@')) {
            let Some(cluster) = self.workers.cluster()? else { return Ok(hardware) };
            return Ok(hardware.with_cluster(model, &cluster, self.worker_link)?);
        }
        let described = named.iter().map(|text| Some((text.clone(), self.described.worker(text, settings)?)));
        let Some(described) = described.collect() else {
            bail!("give each --worker as HOST:PORT, or describe each by its RAM and its drive, as in 64GiB@6.6GB/s");
        };
        Ok(hardware.with_workers(described, self.worker_link.unwrap_or(USUAL_LINK)))
    }

    pub(super) fn print_cluster(
        &self,
        model: &str,
        machines: &[MachineForecast],
        link: Link,
        forecasts: Vec<Forecast>,
        has_drafter: bool,
    ) -> Result<()> {
        if self.json {
            return print(json!({
                "model": model, "machines": machines, "link": link, "prefill_tokens": self.prefill, "spines": forecasts,
            }));
        }
        let [rate, latency] = [8.0 * link.rate / 1e9, 1e3 * link.latency].map(figure);
        print(format_args!("{model} on {} machines, linked at {rate} Gbit/s and {latency} ms\n", machines.len()))?;
        print(
            "| Machine | Devices | Layers | Experts of each layer | Disk, with the packed spine |\n|---|---|--:|--:|--:|",
        )?;
        for MachineForecast { name, devices, layers, experts_of_a_layer, disk_bytes } in machines {
            let (devices, disk) = (devices.join(", "), size(*disk_bytes));
            print(format_args!("| {name} | {devices} | {layers} | {experts_of_a_layer} | {disk} |"))?;
        }
        self.print_spines(forecasts, has_drafter)
    }
}

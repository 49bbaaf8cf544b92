//! Which install to pull: what each takes of the drives and the network, and how fast it will be.

use serde::Serialize;

use super::Hardware;
use crate::error::Result;
use crate::install::Model;
use crate::weights::SpineForm;

/// Assumed, as none is published: for each effort of thinking, the tokens of a reply with its thinking.
pub const TYPICAL_REPLIES: [(&str, usize); 4] = [("off", 300), ("low", 600), ("high", 2000), ("max", 5000)];
/// The tokens of a question, with the chat's own.
const TYPICAL_PROMPT: usize = 100;
/// Packing takes time and room, so it must gain this much.
const WORTH_PACKING: f64 = 1.05;

/// Sizes are bytes.
#[derive(Debug, Serialize)]
pub struct InstallForecast {
    /// `full` or `stream`.
    pub install: &'static str,
    #[serde(serialize_with = "by_name")]
    pub spine: SpineForm,
    /// At the most, while it is pulled.
    pub disk_bytes: u64,
    pub fits: bool,
    pub download_bytes: u64,
    pub download_seconds: f64,
    /// With drafts, where they pay.
    pub seconds_per_token: f64,
    /// Of a streaming install, once cached experts have filled the home's drive.
    pub seconds_per_token_when_cached: Option<f64>,
    pub prompt_seconds: f64,
}

fn by_name<S: serde::Serializer>(form: &SpineForm, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_str(form.name())
}

impl InstallForecast {
    pub fn reply_seconds(&self, tokens: usize) -> f64 {
        self.prompt_seconds + tokens as f64 * self.seconds_per_token
    }
}

impl Hardware {
    /// Of the exact spines, were there room.
    pub fn quickest(&self, model: &Model, is_full: bool, network: f64) -> Result<SpineForm> {
        let seconds = |form| self.install_with(model, form, is_full, network, 0).map(|own| own.seconds_per_token);
        let pays = WORTH_PACKING * seconds(SpineForm::Packed)? < seconds(SpineForm::Bf16)?;
        Ok(if pays && !model.is_small() { SpineForm::Packed } else { SpineForm::Bf16 })
    }

    /// With the quickest spine that fits. `stored` bytes of the model are local already.
    pub fn install(&self, model: &Model, is_full: bool, network: f64, stored: u64) -> Result<InstallForecast> {
        let quickest = self.install_with(model, self.quickest(model, is_full, network)?, is_full, network, stored)?;
        if quickest.fits { Ok(quickest) } else { self.install_with(model, SpineForm::Bf16, is_full, network, stored) }
    }

    fn install_with(
        &self,
        model: &Model,
        spine: SpineForm,
        is_full: bool,
        network: f64,
        stored: u64,
    ) -> Result<InstallForecast> {
        let forecast_with = |on_disk: f64| {
            let mut hardware = self.clone();
            hardware.streaming = (!is_full).then_some((on_disk, network));
            let forecast = hardware.forecast(model, spine, TYPICAL_PROMPT)?;
            let drafted = forecast.with_drafts.as_ref().map_or(f64::MAX, |drafted| drafted.seconds_per_token);
            Result::Ok((forecast.seconds_per_token.min(drafted), forecast))
        };
        let (seconds_per_token, forecast) = forecast_with(0.0)?;
        let experts = forecast.full_disk_bytes - forecast.streaming_disk_bytes;
        let drafter = model.drafter.as_ref().map_or(0, |drafter| drafter.bytes());
        let download_bytes = (model.bytes - if is_full { 0 } else { experts } + drafter).saturating_sub(stored);
        // A shard lies beside its pieces while it is assembled.
        let largest_shard = model.shards.iter().filter_map(|shard| Some(model.origin.describe(shard).ok()?.size)).max();
        let assembling = largest_shard.filter(|_| download_bytes > 0).unwrap_or(0);
        let own = if is_full { forecast.full_disk_bytes + assembling } else { forecast.streaming_disk_bytes };
        let disk_bytes = own + drafter + own / 1000;
        let room: u64 = self.drives.iter().map(|drive| drive.room).sum();
        let cache = self.drives.iter().map(|drive| drive.room.saturating_sub(drive.floor + disk_bytes)).min();
        let on_disk = cache.filter(|_| !is_full && self.drives.len() == 1).map(|bytes| bytes as f64 / experts as f64);
        let when_cached = on_disk.filter(|share| (1e-3..1.0).contains(share)).map(forecast_with).transpose()?;
        Ok(InstallForecast {
            install: if is_full { "full" } else { "stream" },
            spine,
            disk_bytes,
            fits: disk_bytes <= room,
            download_bytes,
            download_seconds: download_bytes as f64 / network,
            seconds_per_token,
            seconds_per_token_when_cached: when_cached.map(|(seconds, _)| seconds),
            prompt_seconds: forecast.prefill_seconds,
        })
    }
}

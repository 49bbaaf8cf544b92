//! `moonwell bench`: speed beside the limit that the same run measures.

use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use serde_json::json;

use crate::models::ModelOptions;
use crate::options::EngineOptions;
use crate::{print, say};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The matrix kernels, on seeded weights in the model's shapes
    Kernels,
    /// Decoding and prefill
    Model,
}

#[derive(clap::Args)]
pub struct Bench {
    /// Measure one part alone
    #[arg(long)]
    only: Option<Part>,
    /// Tokens in the timed prompt
    #[arg(long, value_name = "TOKENS", default_value = "128", value_parser = count())]
    prefill: usize,
    /// Tokens in the timed reply
    #[arg(long, value_name = "TOKENS", default_value = "16", value_parser = count())]
    decode: usize,
    /// Each figure is the median of this many
    #[arg(long, value_name = "N", default_value = "5", value_parser = count())]
    rounds: usize,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

fn count() -> RangedU64ValueParser<usize> {
    (1..=1 << 20).into()
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let model = Arc::new(self.model.model()?);
        let bench = moonwell_engine::bench::Bench::new(model, &self.engine.settings(), self.rounds)?;
        say(format_args!("measuring {}", bench.device()));
        bench.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
        let (mut setup, mut measurements) = (bench.device().to_owned(), Vec::new());
        if self.only != Some(Part::Model) {
            measurements.extend(bench.kernels()?);
        }
        if self.only != Some(Part::Kernels) {
            let (summary, more) = bench.model(self.prefill, self.decode)?;
            setup = summary;
            measurements.extend(more);
        }

        if self.json {
            return print(json!({"device": bench.device(), "setup": setup, "measurements": measurements}));
        }
        print(format_args!("{setup}\n\n| What | Result | Limit | Share |\n|---|--:|--:|--:|"))?;
        for row in measurements {
            let [result, limit] = [row.result, row.limit].map(|value| {
                let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
                format!("{value:.decimals$} {}", row.unit)
            });
            let share = 100.0 * row.result / row.limit;
            print(format_args!("| {} | {result} | {limit} ({}) | {share:.0}% |", row.name, row.limited_by))?;
        }
        Ok(())
    }
}

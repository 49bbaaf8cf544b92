//! `moonwell batch`: many requests offline, as many at once as memory allows.

mod lines;
mod patience;
mod results;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use moonwell_engine::{Engine, decode_file};
use moonwell_server::Offline;
use tokio::task::JoinSet;

use self::lines::{Line, Shard};
use self::patience::Patience;
use self::results::Results;
use crate::defaults::RequestDefaults;
use crate::meter::Meter;
use crate::models::RunModelOptions;
use crate::options::{Diagnostics, EngineOptions, between};
use crate::say;
use crate::start::announce;

/// Five times what OpenAI takes.
const LARGEST_INPUT: u64 = 1_000_000_000;

#[derive(clap::Args)]
#[command(after_help = "Example: moonwell batch requests.jsonl --output results.jsonl\n\
    Stop it at any time: run again, it goes on, and tries the lines that failed again.")]
pub struct Batch {
    /// A request on each line, in OpenAI's batch format; - is standard input
    input: PathBuf,
    /// A result on each line, in the order in which they finish
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Take only one slice of the lines, such as 2/8
    #[arg(long, env = "MOONWELL_SHARD", value_name = "I/N", default_value = "1/1")]
    shard: Shard,
    /// How long to pause in all, while storage fails and no line is answered
    #[arg(long, env = "MOONWELL_PATIENCE", value_name = "SECONDS", default_value = "3600", value_parser = between(0.0, 1e7))]
    patience: f32,
    #[command(flatten)]
    defaults: RequestDefaults,
    #[command(flatten)]
    model: RunModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    diagnostics: Diagnostics,
}

impl Batch {
    pub fn execute(self) -> Result<()> {
        // One line's bad bytes must not stop the others.
        let decode = |bytes: Vec<u8>| Ok(decode_file(&bytes).map_or(bytes, String::into_bytes));
        let text = crate::input::read_within(&self.input, LARGEST_INPUT, decode)?;
        let mut lines = lines::parse(&text);
        let fault = lines.first().and_then(|line| line.request.as_ref().err()).map_or("it is empty", String::as_str);
        ensure!(
            lines.iter().any(|line| line.request.is_ok()),
            "no line of {} is a request ({fault}); see OpenAI's batch format",
            self.input.display()
        );
        let model = self.model.named_model()?;
        let name = self.output.display();
        let mut results =
            Results::open(&self.output, self.shard).with_context(|| format!("cannot use {name} as the output"))?;
        lines.retain(|line| self.shard.has(line.number));
        let total = lines.len();
        lines.retain(|line| line.custom_id.as_ref().is_none_or(|id| !results.done.contains(id)));
        let mut good = Vec::new();
        for line in &lines {
            match &line.request {
                Ok(_) => good.push(line),
                Err(fault) => results.write(line, Err(fault))?,
            }
        }

        let mut refused = lines.len() - good.len();
        if !good.is_empty() {
            let mut settings = self.engine.settings();
            settings.sequences = self.defaults.parallel;
            settings.expect_batch(good.iter().map(|line| line.replies()).sum());
            self.diagnostics.apply(&mut settings)?;
            let engine = Arc::new(Engine::start(model, &settings)?);
            announce(engine.setup(), &format!("; {} of {total} lines to do", good.len()));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            refused += runtime.block_on(self.answer_all(engine, &good, &mut results))?;
        }
        say(format_args!("{} of {total} lines are answered in {name}, and {refused} have errors", total - refused));
        Ok(())
    }

    /// Returns how many were refused.
    async fn answer_all(&self, engine: Arc<Engine>, lines: &[&Line<'_>], results: &mut Results) -> Result<usize> {
        // Those that wait show the scheduler which starts will be wanted again.
        let window = 2 * engine.setup().sequences + 16;
        let offline = Offline::new(engine.clone(), self.defaults.defaults());
        let mut unsent: VecDeque<_> = (0..lines.len()).collect();
        let mut running = JoinSet::new();
        let mut patience = Patience::new(Duration::from_secs_f32(self.patience));
        let meter = Meter::of_lines();
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        let mut refused = 0;
        let mut failure = None;
        while !running.is_empty() || (!unsent.is_empty() && failure.is_none()) {
            tokio::select! {
                () = patience.pause(), if running.len() < window && !unsent.is_empty() && failure.is_none() => {
                    let indexes: Vec<_> = unsent.drain(..unsent.len().min(window - running.len())).collect();
                    let requests = indexes.iter().flat_map(|&index| &lines[index].request).map(|(route, body)| (&route[..], *body));
                    for (answer, index) in offline.start(&requests.collect::<Vec<_>>()).into_iter().zip(indexes) {
                        running.spawn(async move { (index, answer.await) });
                    }
                }
                Some(joined) = running.join_next() => {
                    let (index, (status, body)) = joined?;
                    if status >= 500 {
                        let message = body["error"]["message"].as_str().unwrap_or_default().to_owned();
                        if patience.bears(&message) {
                            unsent.push_front(index);
                            continue;
                        }
                        failure = Some(message);
                    } else if status == 200 {
                        patience.renew();
                    }
                    refused += usize::from(status != 200);
                    results.write(lines[index], Ok((status, body)))?;
                    meter.advance(1, lines.len() as u64);
                }
                _ = ticks.tick() => meter.show_work(&engine.activity(false), lines.len() as u64),
            }
        }
        failure.map_or(Ok(refused), |message| Err(anyhow::anyhow!("{message}. Run the command again, and it goes on")))
    }
}

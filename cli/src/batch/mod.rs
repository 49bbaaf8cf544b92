//! `moonwell batch`: many requests offline, as many at once as memory allows.

mod backoff;
mod input;
mod lines;
mod results;
mod tasks;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use moonwell_engine::{Engine, Model};
use moonwell_server::{Answer, LARGEST_BODY, Offline};
use tokio::task::JoinSet;

use self::backoff::Backoff;
use self::input::Input;
use self::lines::{Line, Shard};
use self::results::Results;
use self::tasks::{TASK_BYTES, Tasks};
use crate::defaults::RequestDefaults;
use crate::meter::Meter;
use crate::options::{between, path};
use crate::say;
use crate::start::{StartOptions, announce};

/// The input's table, and its longest line, may each take a part in so many of `--memory`.
const INPUT_SHARE: u64 = 16;

#[derive(clap::Args)]
#[command(after_help = "Example: moonwell batch requests.jsonl --output results.jsonl\n\
    Stop it at any time: run again, it goes on, and tries the lines that failed again.")]
pub struct Batch {
    /// A question on each line, or requests in OpenAI's batch format; - is standard input
    #[arg(value_parser = path())]
    input: PathBuf,
    /// A result on each line, in the order in which they finish
    #[arg(long, short, value_name = "FILE", value_parser = path())]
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
    start: StartOptions,
}

impl Batch {
    pub fn execute(self) -> Result<()> {
        let from = crate::input::name(&self.input);
        let to = self.output.display();
        if self.output.starts_with("/dev/stdout") {
            crate::closed::check_stdout()?;
        }
        let room = self.start.load.engine.memory.unwrap_or(u64::MAX) / INPUT_SHARE;
        let unreadable = || format!("cannot read {from}");
        let input = Input::open(&self.input, LARGEST_BODY.min(room as usize)).with_context(unreadable)?;
        check_format(&input, &from)?;
        let model = self.start.load.named_model(self.start.load.engine.takes_a_drafter())?;
        let mut tasks = Tasks::new(&self.setup(&model)?, self.shard);
        let mut total = 0;
        for line in input.lines()? {
            let line = line.with_context(unreadable)?;
            tasks.add(&line, room / TASK_BYTES).with_context(unreadable)?;
            total += usize::from(self.shard.has(line.number));
        }
        let results = Results::open(&self.output, self.shard, &mut tasks);
        let mut results = results.with_context(|| format!("cannot use {to} as the output"))?;

        let (left, replies) = tasks.left();
        let pending = input.lines()?.filter_map(|line| line.map(|line| tasks.pending(line)).transpose());
        let mut work = Work { pending: Box::new(pending.fuse()), tasks: &tasks, results: &mut results };
        if left > 0 {
            let mut settings = self.start.settings()?;
            settings.sequences = self.defaults.parallel;
            settings.expect_batch(replies);
            let engine = Arc::new(Engine::start(model, &settings)?);
            announce(engine.setup(), &format!("; {left} of {total} lines to do"));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            runtime.block_on(self.answer_all(engine, &mut work, left as u64))?;
        }
        ensure!(work.next()?.is_none(), "{from} has changed while in use; run the command again");

        drop(work);
        let Results { errors, cut_short, .. } = results;
        say(format_args!("{} of {total} lines are answered in {to}, and {errors} have errors", total - errors));
        if cut_short > 0 {
            say(format_args!("{cut_short} of the answers were cut short, by max_tokens, --max-tokens or the context"));
        }
        Ok(())
    }

    /// All that a result depends on, but for its request.
    fn setup(&self, model: &Model) -> Result<String> {
        let settings = self.start.load.engine.settings();
        let defaults = self.defaults.defaults();
        let thinking = defaults.thinking.map(|effort| effort.name());
        let setup = serde_json::json!([
            [model.identity()?, model.spine().name(), settings.approximates],
            [thinking, defaults.thinking_budget, defaults.temperature, defaults.max_tokens, settings.context],
        ]);
        Ok(setup.to_string())
    }

    async fn answer_all(&self, engine: Arc<Engine>, work: &mut Work<'_>, total: u64) -> Result<()> {
        // Those that wait show the scheduler which starts will be wanted again.
        let widest = 2 * engine.setup().sequences + 16;
        let mut window = widest;
        let mut held_bytes = 0;
        let offline = Offline::new(engine.clone(), self.defaults.defaults());
        let mut unsent = VecDeque::new();
        let mut running = JoinSet::new();
        let mut backoff = Backoff::new(Duration::from_secs_f32(self.patience));
        let meter = Meter::of("lines");
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        let mut failure = None;
        let mut has_resumed = false;
        loop {
            while unsent.len() + running.len() < window
                && held_bytes <= engine.allowance().for_newcomers() / 8
                && let Some(line) = work.next()?
            {
                held_bytes += line.len();
                unsent.push_back(line);
            }
            let has_more = !unsent.is_empty() && failure.is_none();
            if running.is_empty() && !has_more {
                return failure.map_or(Ok(()), |message| {
                    Err(anyhow::anyhow!("{message}. Run the command again, and it goes on"))
                });
            }
            tokio::select! {
                () = backoff.pause(), if has_more && running.len() < window => {
                    let lines: Vec<_> = unsent.drain(..unsent.len().min(window - running.len())).collect();
                    let is_alone = running.len() + lines.len() == 1;
                    let requests: Vec<_> = lines.iter().filter_map(Line::parts).collect();
                    for (answer, line) in offline.start(&requests).into_iter().zip(lines) {
                        running.spawn(async move { (line, is_alone, answer.await) });
                    }
                    if offline.resumed_tokens() > 0 && !std::mem::replace(&mut has_resumed, true) {
                        say("going on with the replies that were interrupted");
                    }
                }
                Some(joined) = running.join_next() => {
                    let (line, was_alone, Answer { status, body, journal }) = joined?;
                    let message = body["error"]["message"].as_str().unwrap_or_default();
                    // It fits once others have ended.
                    let must_wait = status == 429 && !was_alone;
                    window = if must_wait { running.len().max(1) } else { widest.min(window + 1) };
                    if must_wait || (status >= 500 && backoff.bears(message)) {
                        unsent.push_front(line);
                        continue;
                    } else if status >= 500 {
                        failure = Some(message.to_owned());
                    } else if status == 200 {
                        backoff.renew();
                    }
                    held_bytes -= line.len();
                    work.results.write(&line, work.tasks.fingerprint(&line), Ok((status, body)))?;
                    journal.inspect(|journal| journal.finish());
                    meter.advance(1, total);
                }
                _ = ticks.tick() => meter.show_work(&engine.activity(false), total),
            }
        }
    }
}

/// Before anything is loaded or written.
fn check_format(input: &Input, name: &str) -> Result<()> {
    let mut fault = None;
    for line in input.lines()? {
        let line = line.with_context(|| format!("cannot read {name}"))?;
        match &line.request {
            Ok(_) => return Ok(()),
            Err(own) => fault = fault.or_else(|| Some(format!("{}: {own}", line.place()))),
        }
    }
    anyhow::bail!(
        "no line of {name} is a request ({}); see OpenAI's batch format",
        fault.unwrap_or("it is empty".into())
    )
}

struct Work<'a> {
    pending: Box<dyn Iterator<Item = std::io::Result<Line>> + 'a>,
    tasks: &'a Tasks,
    results: &'a mut Results,
}

impl Work<'_> {
    /// The next line that is a request. Those that are not get their errors on the way.
    fn next(&mut self) -> Result<Option<Line>> {
        while let Some(line) = self.pending.next().transpose()? {
            match &line.request {
                Ok(_) => return Ok(Some(line)),
                Err(fault) => self.results.write(&line, None, Err(fault))?,
            }
        }
        Ok(None)
    }
}

//! `moonwell score`: how likely the model finds a text.

mod against;
mod logits;
mod text;

use std::collections::VecDeque;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use moonwell_engine::{Engine, Event, Model, Prompt, Reply, Request, Settings, SpineForm, Token};
use serde_json::json;

use self::against::{Comparison, LIKELIEST, Recording};
use self::logits::Logits;
use self::text::Text;
use crate::meter::Meter;
use crate::options::path;
use crate::start::{LoadOptions, announce};
use crate::{input, print};

const DEFAULT_WINDOW: usize = 2048;
/// A sweep takes at most a row for so many bytes of the model, or else so many rows. By then its time goes on
/// arithmetic, and more would only take memory.
const ENOUGH_ROWS: (u64, usize) = (16_000_000, 4096);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Lossy {
    Int8,
    Approx,
}

#[derive(clap::Args)]
#[command(after_help = "Example: moonwell score book.txt --against int8")]
pub struct Score {
    /// A text of any length; - is standard input
    #[arg(value_parser = path())]
    file: PathBuf,
    /// The most tokens that the model sees at once [default: 2048]
    #[arg(long, value_name = "TOKENS", value_parser = RangedU64ValueParser::<usize>::from(2..))]
    window: Option<usize>,
    /// How far each window starts after the last; a smaller one gives more context, and takes longer [default: the
    /// window less one]
    #[arg(long, value_name = "TOKENS", value_parser = RangedU64ValueParser::<usize>::from(1..))]
    stride: Option<usize>,
    /// Also write every logit, as safetensors
    #[arg(long, value_name = "FILE", value_parser = path())]
    logits: Option<PathBuf>,
    /// Also run a lossy mode, and say how far it is from the exact model
    #[arg(long, value_name = "MODE", ignore_case = true)]
    against: Option<Lossy>,
    /// Print one JSON object, with each token and its logprob
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadOptions,
}

/// Positions in the text.
#[derive(Clone, Copy)]
struct Window {
    start: usize,
    /// The first that no earlier window has scored.
    first_new: usize,
    end: usize,
}

struct Scoring<'a> {
    text: &'a Text,
    window: usize,
    stride: usize,
    top_logprobs: usize,
}

impl Scoring<'_> {
    fn windows(&self) -> impl Iterator<Item = Window> {
        let at = |start: usize, first_new| Window { start, first_new, end: self.text.len.min(start + self.window) };
        let next = move |last: &Window| (last.end < self.text.len).then(|| at(last.start + self.stride, last.end));
        std::iter::successors(Some(at(0, 1)), next)
    }

    fn start(&self, model: Model, mut settings: Settings) -> Result<Engine> {
        let enough = ((model.sizes().0 / ENOUGH_ROWS.0) as usize).max(ENOUGH_ROWS.1);
        settings.expect_batch(self.windows().count().min(settings.sweep_rows.unwrap_or(enough).div_ceil(self.window)));
        settings.sequences = None;
        settings.context = Some(self.window);
        settings.keeps_state = false;
        settings.drafts = false;
        let engine = Engine::start(model, &settings)?;
        announce(engine.setup(), "");
        Ok(engine)
    }

    /// Shows each token but the first, in order. Returns how many sweeps that took.
    fn run(
        &self,
        engine: &Engine,
        logits: Option<&Arc<Logits>>,
        mut show: impl FnMut(&Token) -> Result<()>,
    ) -> Result<u64> {
        let meter = Meter::of("tokens");
        let total = self.text.len as u64 - 1;
        let mut windows = self.windows();
        let mut running = VecDeque::<(Window, Reply)>::new();
        loop {
            // Twice what runs at once, so that no sweep waits for this thread.
            let more: Vec<_> = windows.by_ref().take(2 * engine.setup().sequences - running.len()).collect();
            let requests = more.iter().map(|&window| {
                let mut request = Request::new(Prompt::raw(self.text.tokens(window.start..window.end)?));
                request.max_tokens = Some(0);
                request.scores_prompt = true;
                request.top_logprobs = self.top_logprobs;
                request.on_logits = logits.map(|logits| logits.writer(window));
                Ok(request)
            });
            running.extend(more.iter().copied().zip(engine.submit_together(requests.collect::<Result<_>>()?)?));
            let Some((window, mut reply)) = running.pop_front() else { return Ok(engine.activity(false).sweeps) };
            let mut position = window.start;
            loop {
                match reply.wait()? {
                    Event::PromptToken(token) => {
                        position += 1;
                        (position >= window.first_new).then(|| show(&token)).transpose()?;
                    }
                    Event::Progress(_) => meter.show_work(&engine.activity(false), total),
                    Event::Finished(..) => break,
                    _ => {}
                }
            }
            logits.iter().try_for_each(|logits| logits.check())?;
            meter.advance((window.end - window.first_new) as u64, total);
        }
    }
}

impl Score {
    pub fn execute(self) -> Result<()> {
        crate::closed::check_stdout()?;
        let model = self.load.model(false)?;
        let text = Text::read(&self.file, model.tokenizer());
        let text = text.with_context(|| format!("cannot read {}", input::name(&self.file)))?;
        let window = self.window.unwrap_or(DEFAULT_WINDOW.min(model.longest_context()));
        let stride = self.stride.unwrap_or(window - 1);
        ensure!(stride < window, "--stride must be less than the window of {window}, or tokens would be left out");
        ensure!(window <= model.longest_context(), "--window can be at most {}", model.longest_context());
        let top_logprobs = self.against.map_or(0, |_| LIKELIEST.min(model.sizes().1));
        let scoring = Scoring { text: &text, window: window.min(text.len), stride, top_logprobs };
        let create = |path: &PathBuf| {
            let is_text = path.canonicalize().is_ok_and(|path| self.file.canonicalize().is_ok_and(|text| text == path));
            ensure!(!is_text, "--logits names the text itself; name another file");
            Logits::create(path, &text, model.sizes().1).with_context(|| format!("cannot write {}", path.display()))
        };
        let logits = self.logits.as_ref().map(create).transpose()?.map(Arc::new);
        let mut comparison = self.against.map(|lossy| self.record(lossy, &model, &scoring)).transpose()?;

        let engine = scoring.start(model, self.load.settings()?)?;
        let mut out = BufWriter::new(std::io::stdout());
        if self.json {
            let mut separator = r#"{"tokens":["#;
            for tokens in text.pieces() {
                tokens?
                    .iter()
                    .try_for_each(|token| write!(out, "{}{token}", std::mem::replace(&mut separator, ",")))?;
            }
            write!(out, r#"],"logprobs":[null"#)?;
        }
        let mut sum = 0.0;
        let sweeps = scoring.run(&engine, logits.as_ref(), |token| {
            sum += f64::from(token.logprob);
            self.json.then(|| write!(out, ",{}", token.logprob)).transpose()?;
            comparison.iter_mut().try_for_each(|comparison| comparison.add(token))
        })?;
        logits.iter().try_for_each(|logits| logits.finish())?;

        let scored = text.len - 1;
        let perplexity = (-sum / scored as f64).exp();
        let mode = if self.against == Some(Lossy::Int8) { "int8" } else { "approx" };
        if !self.json {
            print(format_args!("perplexity {perplexity:.4}, over {scored} tokens in windows of {window}"))?;
            return comparison.iter().try_for_each(|comparison| print(comparison.summary(mode)));
        }
        let rest = json!({
            "perplexity": perplexity, "window": window, "stride": stride, "sweeps": sweeps,
            "against": comparison.map(|comparison| comparison.json(mode)), "model": engine.model().name(),
            "spine": engine.model().spine().name(), "approx": engine.setup().is_approximate,
        });
        writeln!(out, "],{}", &rest.to_string()[1..])?;
        Ok(out.flush()?)
    }

    /// It goes first, as it is what may turn out not to be there.
    fn record(&self, lossy: Lossy, exact: &Model, scoring: &Scoring) -> Result<Comparison> {
        let mut settings = self.load.engine.settings();
        let is_exact = exact.spine() != SpineForm::Int8 && !settings.approximates;
        ensure!(is_exact, "--against compares with the exact model; give --spine bf16, and no --approx");
        ensure!(
            self.load.workers.worker.is_empty(),
            "--against needs the whole model on one machine; leave out --worker"
        );
        settings.approximates = lossy == Lossy::Approx;
        let model = self.load.source.with_spine(if settings.approximates { exact.spine() } else { SpineForm::Int8 })?;
        let engine = scoring.start(model, settings)?;
        ensure!(lossy == Lossy::Int8 || engine.setup().is_approximate, "there is nothing to compare; run it on a GPU");
        let mut recording = Recording::new()?;
        scoring.run(&engine, None, |token| recording.add(token))?;
        recording.compare()
    }
}

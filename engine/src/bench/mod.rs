//! Measurements for `moonwell bench` and `moonwell plan`, which alone may call this. Each result comes with its limit,
//! and is the median of several rounds.

mod forecast;
mod hardware;
mod installs;
mod kernels;
mod limit;
mod probe;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub use forecast::{Drafted, Forecast, MachineForecast, Upgrade};
pub use hardware::{Description, Hardware};
pub use installs::{InstallForecast, TYPICAL_REPLIES};
pub use probe::Bandwidths;

pub use crate::weights::USUAL_ACCEPTANCE;

use self::hardware::FORMS;
use self::limit::{Demand, Replay, Sizes};
pub(crate) use self::probe::Probe;
use crate::api::{Engine, Settings, Workers, open_backend_for};
use crate::backend::cpu;
use crate::error::Result;
use crate::install::Model;
use crate::random::noise;
use crate::runner::shapes;
use crate::scheduler::{Event, Record, Request, Timing};
use crate::text::Prompt;
use crate::weights::{MOST_HELPED_TOKENS, Machine, Plan};

const ROUNDS: usize = 5;
/// Unless rounds are asked for, none begins after this.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, serde::Serialize)]
pub struct Measurement {
    pub name: String,
    pub result: f64,
    pub limit: f64,
    pub unit: &'static str,
    pub limited_by: &'static str,
    /// For the whole model: what was read from storage, and the share of the time that was spent waiting for weights.
    pub bytes_per_token: Option<f64>,
    pub waiting: Option<f64>,
    /// The weights that the CPU multiplied for a GPU.
    pub cpu_bytes_per_token: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub emulated_acceptance: Option<Acceptance>,
}

/// What became of the drafts of the last round.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Acceptance {
    pub sweeps: usize,
    pub checked: usize,
    pub kept: usize,
    /// How many of those that were checked the rates would keep.
    pub due: f32,
}

impl Measurement {
    fn new(name: String, result: f64, limit: f64, unit: &'static str, limited_by: &'static str) -> Self {
        let (bytes_per_token, waiting, cpu_bytes_per_token, emulated_acceptance) = Default::default();
        Self {
            name,
            result,
            limit,
            unit,
            limited_by,
            bytes_per_token,
            waiting,
            cpu_bytes_per_token,
            emulated_acceptance,
        }
    }
}

/// What to put through the whole engine. Counts are tokens, and 0 leaves that part out.
pub struct Trial {
    pub prompt: usize,
    pub decoded: usize,
    /// Decoded before the timed ones, to fill the caches.
    pub warm_up: usize,
    /// Replies decoded at once, each to a prompt of its own.
    pub streams: usize,
    /// Runs the drafter, and then makes its drafts right at these cumulative rates. Without them there are no drafts.
    pub acceptance: Option<Vec<f32>>,
}

pub struct Report {
    pub setup: String,
    pub bandwidths: Bandwidths,
    pub measurements: Vec<Measurement>,
    /// Of the last round.
    pub profile: Vec<Timing>,
}

pub struct Bench {
    model: Arc<Model>,
    settings: Settings,
    rounds: Option<usize>,
    probe: Probe,
    pub warnings: Vec<String>,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The medians of what `round` returns.
fn medians<const N: usize>(rounds: usize, round: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let samples = std::iter::repeat_with(round).take(rounds.max(1)).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| median(samples.iter().map(|sample| sample[index]))))
}

impl Model {
    fn probe(&self, settings: &Settings, warnings: &mut Vec<String>) -> Result<Probe> {
        settings.check()?;
        // Every form of the spine is timed, and not only the model's own.
        let forms = FORMS.map(|form| (form.usual_format(0), self.config.hidden_size));
        let shapes = shapes(&self.config, &self.catalog, settings.page).with_matrices(forms);
        let backend = open_backend_for(&shapes, self, settings, warnings)?;
        let matching = backend.info().matching_cpu.clone();
        let mut probe = Probe::new(backend, settings.memory.into_iter().chain(settings.budget().gpu_memory).min())?;
        if let Some(arithmetic) = matching {
            let cpu = cpu::open_with(&arithmetic, settings.thread_count())?;
            probe.helper = Some(Probe::new(cpu.into(), settings.memory)?.into());
        }
        probe.link_rate = settings.link_rate;
        Ok(probe)
    }

    /// For a sweep of so many rows, of which only some go through the head.
    fn operations(&self, rows: usize, heads: usize) -> u64 {
        let head = self.config.vocab_size * self.config.hidden_size;
        let head = if self.catalog.has_head() { head } else { 0 };
        2 * (rows * (self.catalog.weights_of_a_row() - head) + heads * head) as u64
    }
}

impl Bench {
    pub fn new(model: Arc<Model>, settings: &Settings, rounds: Option<usize>) -> Result<Self> {
        let mut warnings = Vec::new();
        let probe = model.probe(settings, &mut warnings)?;
        Ok(Self { model, settings: settings.clone(), rounds, probe, warnings })
    }

    pub fn device(&self) -> &str {
        &self.probe.backend.info().name
    }

    pub fn kernels(&self) -> Result<Vec<Measurement>> {
        self.probe.kernels(&self.model.config, self.rounds.unwrap_or(ROUNDS))
    }

    /// Decoding and prefill through the whole engine, once the weights are loaded as far as they fit.
    pub fn model(self, trial: &Trial) -> Result<Report> {
        let model = &self.model;
        let (recorder, records) = mpsc::channel();
        // The warm-up's last sweep may give this many of the tokens that were to be timed.
        let spare = trial.acceptance.as_ref().filter(|_| trial.warm_up > 0).map_or(0, Vec::len);
        let mut settings =
            self.settings.expecting(trial.prompt, trial.warm_up + trial.decoded + spare + 1, trial.streams);
        settings.recorder = Some(recorder);
        settings.drafts = trial.acceptance.is_some();
        settings.acceptance = trial.acceptance.clone();
        let machine = Machine::here(self.probe.backend.info(), settings.thread_count());
        let is_resident = model.plan(&machine, &settings).is_ok_and(|plan| plan.holds_all(&model.catalog));
        let experts_of_a_token = model.catalog.experts.len() * model.catalog.top_k * model.catalog.expert_bytes;
        let of_workers: f64 = Workers::connect(settings.cluster.as_ref())?.storage_rates()?.iter().sum();
        let storage = of_workers + model.storage_rate(experts_of_a_token)?;
        let mut bandwidths = self.probe.bandwidths(storage)?;
        // Unless memory is to spare, the probe's would come out of the weights'.
        let probe = is_resident.then_some(self.probe).map(Probe::without_helper);

        let engine = Engine::start(model.clone(), &settings)?;
        let members = &engine.setup().members;
        let rooms = members.iter().map(|member| {
            let (host, device) = Plan::budgets(&member.machine, &member.budget);
            let room = (host + device.unwrap_or(0)).min(member.budget.weight_memory.unwrap_or(u64::MAX));
            [room, device.unwrap_or(room).min(room)]
        });
        let [room, room_on_device] = rooms.fold([0; 2], |[a, b], [c, d]| [a + c, b + d]);
        let [spine, expert] = [model.catalog.spine_bytes(), model.catalog.expert_bytes].map(|bytes| bytes as u64);
        let sizes = Sizes { spine, expert, room, room_on_device };
        let replay = Replay::new(sizes, model.catalog.experts.len());
        let mut runner =
            Runner { engine, records, replay, acceptance: settings.acceptance, prompts: 0, profile: Vec::new() };
        // One token loads the spine, and on a GPU with room for all, a layer's experts. Elsewhere those take a prompt.
        let longest = trial.prompt.max(trial.warm_up + trial.decoded);
        let more = std::iter::repeat_n(1, model.catalog.experts.len()).chain([longest]).filter(|_| is_resident);
        for prompt in [1].into_iter().chain(more) {
            runner.run(1, prompt, 1, 0, &bandwidths)?;
        }

        let began = Instant::now();
        let mut rounds = [Vec::new(), Vec::new()];
        for round in 0..self.rounds.unwrap_or(ROUNDS) {
            if round > 0 && self.rounds.is_none() && began.elapsed() > TIME_LIMIT {
                break;
            }
            runner.profile.clear();
            let parts = [(trial.decoded, trial.streams, 1, 1 + trial.warm_up), (trial.prompt, 1, trial.prompt, 0)];
            for (rounds, (tokens, streams, prompt, untimed)) in
                rounds.iter_mut().zip(parts).filter(|(_, part)| part.0 > 0)
            {
                if let Some(probe) = &probe {
                    bandwidths = Bandwidths { cpu: bandwidths.cpu, ..probe.bandwidths(storage)? };
                }
                let reply = if untimed > 0 { untimed + tokens + spare } else { 1 };
                rounds.push(runner.run(streams, prompt, reply, untimed, &bandwidths)?);
            }
        }
        let measurements = rounds.into_iter().filter_map(|rounds| {
            let of = |figure: fn(&Measurement) -> Option<f64>| median(rounds.iter().filter_map(figure));
            let last = rounds.last()?.clone();
            let bytes_per_token = Some(of(|round| round.bytes_per_token));
            let waiting = Some(of(|round| round.waiting));
            Some(Measurement {
                result: of(|r| Some(r.result)),
                limit: of(|r| Some(r.limit)),
                bytes_per_token,
                waiting,
                ..last
            })
        });
        let setup = runner.engine.setup().summary.clone();
        let profile = runner.profile;
        Ok(Report { setup, bandwidths, measurements: measurements.collect(), profile })
    }
}

struct Runner {
    engine: Engine,
    records: mpsc::Receiver<Record>,
    replay: Replay,
    acceptance: Option<Vec<f32>>,
    prompts: u64,
    profile: Vec<Timing>,
}

impl Runner {
    /// Generates from new prompts, and measures all but the sweeps of each reply's first few tokens.
    fn run(
        &mut self,
        streams: usize,
        prompt: usize,
        reply: usize,
        untimed: usize,
        bandwidths: &Bandwidths,
    ) -> Result<Measurement> {
        let model = self.engine.model();
        let requests = (self.prompts..).take(streams).map(|index| {
            // Rising ids are what the synthetic model takes for fluent text.
            let ids = (noise(4, index) >> 32..).map(|id| (id % model.config.vocab_size as u64) as u32);
            Request {
                max_tokens: Some(reply),
                is_endless: true,
                ..Request::new(Prompt::raw(ids.take(prompt).collect()))
            }
        });
        self.prompts += streams as u64;
        for (stream, mut reply) in self.engine.submit_together(requests.collect())?.into_iter().enumerate() {
            let stats = loop {
                if let Event::Finished(_, stats) = reply.wait()? {
                    break stats;
                }
            };
            self.profile
                .extend(stats.profile.into_iter().filter(|timing| stream == 0 && timing.is_prefill == (untimed == 0)));
        }

        let records: Vec<_> = self.records.try_iter().collect();
        let mut demand = Demand::default();
        let chosen = |record: &Record| record.drafts.iter().map(|[_, kept]| 1 + kept).sum::<usize>();
        let totals = records.iter().scan(0, |total, record| Some(std::mem::replace(total, *total + chosen(record))));
        let (before, timed) = records.split_at(totals.take_while(|&total| total < untimed * streams).count());
        before.iter().for_each(|record| self.replay.add(&record.routes, &mut Demand::default()));
        let rows: usize = timed.iter().map(|record| record.rows).sum();
        let tokens = if untimed == 0 { rows } else { timed.iter().map(chosen).sum() };
        if untimed == 0 {
            // However many sweeps it took, a prompt could be one.
            let layer = |layer: usize| timed.iter().flat_map(|record| &record.routes[layer]).copied().collect();
            self.replay.add(&(0..model.catalog.experts.len()).map(layer).collect::<Vec<_>>(), &mut demand);
        } else {
            timed.iter().for_each(|record| self.replay.add(&record.routes, &mut demand));
        }
        demand.operations = model.operations(rows, if untimed == 0 { 1 } else { rows });

        // From the end of the sweep before, so that sampling counts too.
        let start = before.last().map_or(&timed[0].start, |last| &last.end);
        let end = &timed[timed.len() - 1].end;
        let seconds = (end.ended - start.ended).as_secs_f64();
        // Every member has pipes like this one's.
        let members = self.engine.setup().members.len() as f64;
        let Bandwidths { storage, upload, cpu, memory, peak } = *bandwidths;
        let cpu = cpu.filter(|_| rows <= MOST_HELPED_TOKENS * timed.len());
        let [upload, cpu] = [upload, cpu].map(|rate| rate.map(|rate| members * rate));
        let all = Bandwidths { storage, upload, cpu, memory: members * memory, peak: members * peak };
        let (least, limited_by) = demand.seconds(&all);
        let name = match (untimed, streams, timed.len()) {
            (0, _, 1) => format!("prefill, {tokens} tokens, 1 sweep"),
            (0, _, sweeps) => format!("prefill, {tokens} tokens, {sweeps} sweeps"),
            (_, 1, _) => format!("decode, {tokens} tokens"),
            (.., sweeps) => format!("decode, {streams} streams, {sweeps} sweeps"),
        };
        let drafts = || timed.iter().flat_map(|record| &record.drafts);
        let emulated_acceptance = self.acceptance.as_ref().filter(|_| untimed > 0).map(|rates| Acceptance {
            sweeps: timed.len(),
            checked: drafts().map(|[checked, _]| checked).sum(),
            kept: drafts().map(|[_, kept]| kept).sum(),
            due: drafts().flat_map(|[checked, _]| rates.iter().take(*checked)).sum(),
        });
        Ok(Measurement {
            emulated_acceptance,
            cpu_bytes_per_token: cpu.map(|_| (end.counters.helped - start.counters.helped) as f64 / tokens as f64),
            bytes_per_token: Some((end.counters.bytes - start.counters.bytes) as f64 / tokens as f64),
            waiting: Some((end.counters.waited - start.counters.waited).as_secs_f64() / seconds),
            ..Measurement::new(name, tokens as f64 / seconds, tokens as f64 / least, "tokens/s", limited_by)
        })
    }
}

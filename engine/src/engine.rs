//! Starting an engine, and handing it requests.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::activity::{Activity, Board};
use crate::backend::gpu::Gpu;
use crate::backend::{Backend, Shapes, Tier, cpu};
use crate::checkpoint::Config;
use crate::error::{Error, Result, size};
use crate::open::Model;
use crate::request::{Reply, Request};
use crate::scheduler::{self, Generation, Queue, Scheduler};
use crate::settings::{Device, Settings, SpineForm};
use crate::weights::Plan;

/// The CPU has answered with a model of fewer bytes than this before a GPU has compiled its kernels.
const SMALL_MODEL: usize = 32 << 20;

/// A model on a device, served by a thread of its own. Dropping it waits for the replies that are still wanted.
pub struct Engine {
    model: Arc<Model>,
    setup: Setup,
    board: Arc<Board>,
    drafts: bool,
    queue: Option<mpsc::Sender<Vec<Generation>>>,
    thread: Option<JoinHandle<()>>,
}

/// What an engine chose when it started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    pub device: String,
    /// One line for people: the device, the memory plan and the way of reading.
    pub summary: String,
    /// What the user should hear about, such as a safe path that was taken.
    pub warnings: Vec<String>,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// The most requests that run at once.
    pub sequences: usize,
    /// The most tokens in one image.
    pub image_tokens: usize,
    /// The bytes of weights other than the embedding that were read to get ready.
    pub bytes_read: u64,
}

impl Engine {
    pub fn start(model: impl Into<Arc<Model>>, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let (model, settings) = (model.into(), settings.clone());
        let ((queue, requests), (report, started)) = (mpsc::channel(), mpsc::channel());
        let (board, drafts) = (Arc::<Board>::default(), settings.drafts);
        let (served, posted) = (model.clone(), board.clone());
        // A back end's handles stay on the thread that made them.
        let thread = std::thread::Builder::new().name("engine".into()).spawn(move || {
            let (first, setup) = match prepare(served.clone(), &settings, posted.clone()) {
                Ok(prepared) => prepared,
                Err(error) => return report.send(Err(error)).unwrap_or(()),
            };
            let (requests, settings) = (Queue::new(requests), Settings { context: Some(setup.context), ..settings });
            let _ = report.send(Ok(setup));
            scheduler::serve(first, requests, || {
                let (scheduler, setup) = prepare(served.clone(), &settings, posted.clone())?;
                log::warn!(
                    "started again after a failure: {}",
                    [vec![setup.summary], setup.warnings].concat().join("; ")
                );
                Ok(scheduler)
            });
        });
        let thread = thread.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        let setup = started.recv().map_err(|_| Error::Device("the engine failed while starting".into()))??;
        Ok(Self { model, setup, board, drafts, queue: Some(queue), thread: Some(thread) })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// The map of the experts takes a moment to make.
    #[doc(hidden)]
    pub fn activity(&self, with_experts: bool) -> Activity {
        let experts = if with_experts { self.board.experts(&self.model) } else { Vec::new() };
        Activity { experts, ..self.board.activity().clone() }
    }

    /// Refuses what [`submit`](Self::submit) would. Its images are decoded for that, once their sizes have passed.
    pub fn check(&self, request: &Request) -> Result<()> {
        let ((tokens, images), Setup { context, image_tokens: most, .. }) =
            (self.model.lay_out(&request.prompt)?, &self.setup);
        if tokens.len() + usize::from(request.max_tokens != Some(0)) > *context {
            return Err(Error::TooLong { tokens: tokens.len(), context: *context });
        } else if let Some((places, image)) = images.iter().find(|(places, _)| places.len() > *most) {
            let (tokens, remedy) = (places.len(), "shrink it, or raise --sweep-rows or --memory");
            return Err(Error::Request(format!(
                "the {image:?} is {tokens} tokens, and there is room to see {most}; {remedy}"
            )));
        }
        self.model.check(request)?;
        images.iter().try_for_each(|(_, image)| image.check(self.model.tower()?.config.patch_size))
    }

    pub fn submit(&self, request: Request) -> Result<Reply> {
        Ok(self.submit_together(vec![request])?.remove(0))
    }

    /// They reach the scheduler at once, so none starts a sweep without the others. One that is refused stops them all.
    pub fn submit_together(&self, requests: Vec<Request>) -> Result<Vec<Reply>> {
        requests.iter().try_for_each(|request| self.check(request))?;
        let generations = requests.into_iter().map(|request| Generation::new(&self.model, request, self.drafts));
        let (generations, replies) = generations.collect::<Result<_>>()?;
        // If the thread has died, the replies say so.
        if let Some(queue) = &self.queue {
            let _ = queue.send(generations);
        }
        Ok(replies)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.queue = None;
        // A driver may crash if the process exits while this thread is still closing the device.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn prepare(model: Arc<Model>, settings: &Settings, board: Arc<Board>) -> Result<(Scheduler, Setup)> {
    let mut warnings = Vec::new();
    let is_small = settings.device == Device::Auto && model.catalog.bytes() < SMALL_MODEL;
    let settings = &Settings { device: if is_small { Device::Cpu } else { settings.device }, ..settings.clone() };
    let backend = open_backend(&shapes(&model.config, model.spine), settings, &mut warnings)?;
    let device = backend.info().name.clone();
    if model.spine == SpineForm::Int8 {
        warnings.push("the int8 spine is lossy, so this is not exactly the published model; --spine bf16 is".into());
    }
    let (pass, plan) = model.load(backend, settings)?;
    warnings.extend(plan.warnings.iter().cloned());
    let summary = summary(&model, &device, &plan);
    let (context, sequences, image_tokens) = (plan.work.context, plan.work.sequences, plan.work.image_tokens);
    let setup =
        Setup { device, summary, warnings, context, sequences, image_tokens, bytes_read: pass.weights.traffic().bytes };
    Ok((Scheduler::new(model, (pass, plan), settings, board)?, setup))
}

pub(crate) fn open_backend(
    shapes: &Shapes,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Rc<dyn Backend>> {
    let backend = choose_backend(shapes, settings, warnings)?;
    if backend.info().is_approximate() {
        warnings.push("--approx multiplies prompts in 16 bits, so results are not exact".into());
    } else if settings.approximates {
        warnings.push("--approx changes nothing here, as this device has no matrix units that moonwell can use".into());
    }
    Ok(backend)
}

fn choose_backend(shapes: &Shapes, settings: &Settings, warnings: &mut Vec<String>) -> Result<Rc<dyn Backend>> {
    let cpu = cpu::open(settings.thread_count())?;
    if settings.device == Device::Cpu {
        return Ok(cpu.into());
    }
    let checked = Gpu::find(settings.device == Device::Gpu, settings.approximates).and_then(|gpu| {
        let Some(mut gpu) = gpu else { return Ok(None) };
        warnings.extend(gpu.self_check(&*cpu, shapes)?);
        gpu.approximate(&*cpu, shapes)?;
        Ok(Some(gpu))
    });
    match (checked, settings.device) {
        (Ok(Some(gpu)), _) => return Ok(Rc::new(gpu)),
        (Ok(None), Device::Gpu) => {
            return Err(Error::Device("no GPU was found; install its Vulkan driver, or use --device cpu".into()));
        }
        (Err(error), Device::Gpu) => return Err(error),
        (Err(error), _) => warnings.push(format!("running on the CPU, because {error}")),
        (Ok(None), _) => {}
    }
    Ok(cpu.into())
}

/// Small shapes that still reach every kernel, and every variant of one, that the model will use.
pub(crate) fn shapes(config: &Config, spine: SpineForm) -> Shapes {
    Shapes {
        pieces: vec![1, 4, 30, 1, 94],
        width: 1320,
        outputs: 20,
        expert_widths: [config.expert_width(), config.moe_intermediate_size].map(|width| width.next_multiple_of(32)),
        heads: 2,
        head_dim: config.kda.head_dim,
        experts: config.num_experts,
        chosen: config.num_experts_per_token,
        converted: SpineForm::CONVERTED
            .into_iter()
            .filter(|form| *form == spine)
            .map(|form| form.usual_format(0))
            .collect(),
    }
}

fn summary(model: &Model, device: &str, plan: &Plan) -> String {
    let mut memory = format!("{} of memory", size(plan.host_budget));
    if let Some(budget) = plan.device_budget {
        memory += &format!(" and {} on the GPU", size(budget));
    }
    let resident = plan.spine_in(Some(Tier::Device)) + plan.spine_in(Some(Tier::Host));
    let form = if model.spine == SpineForm::Bf16 { String::new() } else { format!("{} ", model.spine.name()) };
    let experts = model.catalog.expert_count();
    let parts = [
        Some(format!("{} on {device}", model.source)),
        Some(memory),
        Some(format!("{} of the {} {form}spine resident", size(resident), size(resident + plan.spine_in(None)))),
        Some(format!("room for {} of {experts} experts", plan.experts())),
        Some(format!("context {}", plan.work.context)),
        (plan.work.sequences > 1).then(|| format!("{} requests at once", plan.work.sequences)),
        model.source.method(),
        (plan.spine_slots.host == 1).then(|| "no reading ahead".into()),
        plan.guesses.then(|| "guessing experts ahead".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

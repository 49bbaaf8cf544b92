//! Starting an engine, and handing it requests.

use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use moonwell_storage::hexadecimal;
use sha2::{Digest, Sha256};

use crate::activity::{Activity, Board};
use crate::allowance::Allowance;
use crate::backend::gpu::Gpu;
use crate::backend::{Backend, Tier, cpu};
use crate::error::{Error, Result, size};
use crate::image::Image;
use crate::model::shapes;
use crate::open::Model;
use crate::request::{Reply, Request};
use crate::scheduler::{self, Generation, Queue, Scheduler};
use crate::settings::{Device, Settings, SpineForm};
use crate::text::Grammars;
use crate::weights::{Plan, RequestMemory};

/// The CPU has answered with a model of fewer bytes than this before a GPU has compiled its kernels.
const SMALL_MODEL: usize = 32 << 20;

/// A model on a device, served by a thread of its own. Dropping it waits for the replies that are still wanted.
pub struct Engine {
    model: Arc<Model>,
    setup: Setup,
    board: Arc<Board>,
    drafts: bool,
    reuses_state: bool,
    allowance: Allowance,
    grammars: Arc<Grammars>,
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
    /// Whether prompts are multiplied in 16 bits.
    pub is_approximate: bool,
    /// Names the spine and `approximates`, and changes whenever the same request could give other bits.
    pub fingerprint: String,
    /// How long a GPU's self-check took.
    pub self_check: Duration,
    requests: RequestMemory,
}

impl Engine {
    pub fn start(model: impl Into<Arc<Model>>, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let (model, settings) = (model.into(), settings.clone());
        let ((queue, requests), (report, started)) = (mpsc::channel(), mpsc::channel());
        let (board, drafts) = (Arc::<Board>::default(), settings.drafts);
        let reuses_state = settings.trace.is_none();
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
        let compiling = setup.requests.held / 4;
        let allowance = Allowance::new(setup.requests.held - compiling);
        let (tokenizer, config) = (model.tokenizer.clone(), &model.config);
        let stop = config.stop_tokens.first().copied();
        let grammars = Grammars::new(tokenizer, config.vocab_size, stop, compiling, allowance.clone()).into();
        Ok(Self {
            model,
            setup,
            board,
            drafts,
            reuses_state,
            allowance,
            grammars,
            queue: Some(queue),
            thread: Some(thread),
        })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// What a front end may hold for requests and their replies.
    #[doc(hidden)]
    pub fn allowance(&self) -> &Allowance {
        &self.allowance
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
        request.prompt.grammar.iter().try_for_each(|grammar| self.grammars.compile(grammar).map(drop))?;
        images.iter().try_for_each(|(_, image)| self.check_image(image))
    }

    fn check_image(&self, image: &Image) -> Result<()> {
        let patch = self.model.tower()?.config.patch_size;
        let [needed, room] = [image.decoding_bytes(patch), self.setup.requests.decoding].map(|bytes| bytes as u64);
        if needed > room {
            let (needed, room) = (size(needed), size(room));
            return Err(Error::Request(format!(
                "decoding the {image:?} takes {needed}, and there is room for {room}; shrink it, or raise --memory"
            )));
        }
        image.check(patch)
    }

    pub fn submit(&self, request: Request) -> Result<Reply> {
        Ok(self.submit_together(vec![request])?.remove(0))
    }

    /// They reach the scheduler at once, so none starts a sweep without the others. One that is refused stops them all.
    pub fn submit_together(&self, requests: Vec<Request>) -> Result<Vec<Reply>> {
        requests.iter().try_for_each(|request| self.check(request))?;
        let generations = requests.into_iter().map(|request| {
            Generation::new(&self.model, self.grammars.clone(), request, self.drafts, self.reuses_state)
        });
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
    let backend = open_backend(&model, settings, &mut warnings)?;
    let device = backend.info().name.clone();
    if model.spine == SpineForm::Int8 {
        warnings.push("the int8 spine is lossy, so this is not exactly the published model; --spine bf16 is".into());
    }
    let (pass, plan) = model.load(backend, settings)?;
    warnings.extend(plan.warnings.iter().cloned());
    let summary = summary(&model, &device, &plan);
    let info = pass.backend.info();
    let arithmetic = hexadecimal(&Sha256::digest(format!("{} {}", model.identity()?, info.arithmetic))[..6]);
    let setup = Setup {
        device,
        summary,
        warnings,
        context: plan.work.context,
        sequences: plan.work.sequences,
        image_tokens: plan.work.image_tokens,
        bytes_read: pass.weights.traffic().bytes,
        is_approximate: info.is_approximate(),
        fingerprint: format!(
            "{}{}-{arithmetic}",
            model.spine.name(),
            if info.is_approximate() { "-approx" } else { "" }
        ),
        self_check: info.self_check,
        requests: plan.requests,
    };
    Ok((Scheduler::new(model, (pass, plan), settings, board)?, setup))
}

pub(crate) fn open_backend(model: &Model, settings: &Settings, warnings: &mut Vec<String>) -> Result<Rc<dyn Backend>> {
    let backend = choose_backend(model, settings, warnings)?;
    if backend.info().is_approximate() {
        warnings.push("--approx multiplies prompts in 16 bits, so results are not exact".into());
    } else if settings.approximates {
        warnings.push("--approx changes nothing here, as this device has no matrix units that moonwell can use".into());
    }
    Ok(backend)
}

fn choose_backend(model: &Model, settings: &Settings, warnings: &mut Vec<String>) -> Result<Rc<dyn Backend>> {
    if settings.device != Device::Cpu {
        let shapes = shapes(&model.config, &model.catalog, settings.page);
        match (Gpu::start(settings.device == Device::Gpu, settings.approximates, &shapes), settings.device) {
            (Ok(Some((gpu, warning))), _) => {
                warnings.extend(warning);
                return Ok(Rc::new(gpu));
            }
            (Ok(None), Device::Gpu) => {
                return Err(Error::Device("no GPU was found; install its Vulkan driver, or use --device cpu".into()));
            }
            (Err(error), Device::Gpu) => return Err(error),
            (Err(error), _) => warnings.push(format!("running on the CPU, because {error}")),
            (Ok(None), _) => {}
        }
    }
    Ok(cpu::open(settings.thread_count())?.into())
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

//! Starting an engine, and handing it requests.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use moonwell_storage::store::Home;

use super::serve::serve;
use super::start::prepare;
use super::{Archive, Settings, Setup};
use crate::allowance::Allowance;
use crate::error::{Error, Result, no_thread, size};
use crate::image::Image;
use crate::install::Model;
use crate::runner::States;
use crate::scheduler::{Activity, Dealer, Decoding, Monitor, Queue, Reply, Request, Sequence};
use crate::text::Grammars;

/// Asking the store about every expert takes a while, and the answers change slowly.
const SURVEY_LASTS: Duration = Duration::from_secs(10);
/// For how many days journals and stored responses are kept.
const JOURNAL_DAYS: u64 = 7;
const RESPONSE_DAYS: u64 = 30;
/// Where they stay off the disk, each kind has a part in so many of the memory for requests, and at least this much.
const ARCHIVE_SHARE: (usize, usize) = (32, 1 << 20);

/// A model on a device, served by a thread of its own. Dropping it waits for the replies that are still wanted.
pub struct Engine {
    model: Arc<Model>,
    setup: Setup,
    monitor: Arc<Monitor>,
    /// Where each expert is stored, and when that was found.
    survey: Mutex<Option<(Vec<Vec<u8>>, Instant)>>,
    allowance: Allowance,
    decoding: Arc<Decoding>,
    pub(super) journals: Arc<Archive>,
    responses: Archive,
    queue: Option<mpsc::Sender<Vec<Sequence>>>,
    thread: Option<JoinHandle<()>>,
}

/// A back end's handles stay on the thread that made them, so all of it is set up there.
fn run(
    model: &Model,
    mut settings: Settings,
    monitor: &Arc<Monitor>,
    queue: Queue,
    report: mpsc::Sender<Result<Setup>>,
) {
    let (mut first, setup) = match prepare(model, &settings) {
        Ok(prepared) => prepared,
        Err(error) => return report.send(Err(error)).unwrap_or(()),
    };
    first.monitor = monitor.clone();
    settings.context = Some(setup.context);
    let _ = report.send(Ok(setup));
    serve(first, queue, || {
        let (mut scheduler, setup) = prepare(model, &settings)?;
        scheduler.monitor = monitor.clone();
        log::warn!("started again after a failure: {}", [vec![setup.summary], setup.warnings].concat().join("; "));
        Ok(scheduler)
    });
}

impl Engine {
    pub fn start(model: impl Into<Arc<Model>>, settings: &Settings) -> Result<Self> {
        settings.check()?;
        let model = model.into();
        let monitor = Arc::<Monitor>::default();
        let (queue, arrivals) = mpsc::channel();
        let (report, started) = mpsc::channel();
        let thread = std::thread::Builder::new().name("engine".into()).spawn({
            let model = model.clone();
            let settings = settings.clone();
            let monitor = monitor.clone();
            move || run(&model, settings, &monitor, Queue::new(arrivals), report)
        });
        let thread = thread.map_err(no_thread)?;
        let setup = started.recv().map_err(|_| Error::Device("the engine failed while starting".into()))??;
        let compiling = setup.requests.held / 4;
        let archived = setup.requests.held / ARCHIVE_SHARE.0;
        let allowance = Allowance::new(setup.requests.held - compiling - 2 * archived);
        let home = settings.state_home.clone().filter(|_| settings.keeps_state).map(Home::at);
        let archive = |kind, days| {
            let disk = home.as_ref().map(|home| States::logs(home, &model.anchor, kind));
            Archive::new(disk, days, archived.max(ARCHIVE_SHARE.1))
        };
        Ok(Self {
            decoding: model.decoding(settings, compiling, allowance.clone()).into(),
            journals: archive("journals", JOURNAL_DAYS).into(),
            responses: archive("responses", RESPONSE_DAYS),
            survey: Mutex::default(),
            queue: Some(queue),
            thread: Some(thread),
            model,
            setup,
            monitor,
            allowance,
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

    #[doc(hidden)]
    pub fn responses(&self) -> &Archive {
        &self.responses
    }

    /// The map of the experts takes a moment to make.
    #[doc(hidden)]
    pub fn activity(&self, with_experts: bool) -> Activity {
        let experts = if with_experts { self.monitor.experts(self.survey()) } else { Vec::new() };
        Activity { experts, ..self.monitor.activity().clone() }
    }

    fn survey(&self) -> Vec<Vec<u8>> {
        let mut survey = moonwell_storage::lock(&self.survey);
        survey.take_if(|(_, taken)| taken.elapsed() > SURVEY_LASTS);
        let Model { source, catalog, .. } = &*self.model;
        let layers = catalog.experts.iter().map(|experts| {
            let is_local = experts.iter().map(|spans| source.is_local() || spans[0].is_held_by(&**source));
            is_local.map(|is_local| if is_local { b'd' } else { b'r' }).collect()
        });
        survey.get_or_insert_with(|| (layers.collect(), Instant::now())).0.clone()
    }

    /// Refuses what [`submit`](Self::submit) would. Its images are decoded for that, once their sizes have passed.
    pub fn check(&self, request: &Request) -> Result<()> {
        let (tokens, images) = self.model.lay_out(&request.prompt)?;
        let Setup { context, image_tokens: most, .. } = &self.setup;
        if tokens.len() + usize::from(request.max_tokens != Some(0)) > *context {
            return Err(Error::TooLong { tokens: tokens.len(), context: *context });
        } else if let Some((places, image)) = images.iter().find(|(places, _)| places.len() > *most) {
            return Err(Error::Request(format!(
                "the {image:?} is {} tokens, and there is room to see {most}; shrink it, or raise --sweep-rows or --memory",
                places.len()
            )));
        }
        self.model.check(request)?;
        request.prompt.grammar.iter().try_for_each(|grammar| self.decoding.grammars.compile(grammar).map(drop))?;
        images.iter().try_for_each(|(_, image)| self.check_image(image))
    }

    #[doc(hidden)]
    pub fn check_image(&self, image: &Image) -> Result<()> {
        let patch = self.model.tower()?.config.patch_size;
        let [needed, room] = [image.decoding_bytes(patch), self.setup.requests.decoding];
        if needed > room {
            let [needed, room] = [needed, room].map(|bytes| size(bytes as u64));
            return Err(Error::Request(format!(
                "decoding the {image:?} takes {needed}, and there is room for {room}; shrink it, or raise --memory"
            )));
        }
        image.check(patch)
    }

    pub fn submit(&self, request: Request) -> Result<Reply> {
        Ok(self.submit_together(vec![request])?.remove(0))
    }

    /// They reach the scheduler at once, so none starts a batch without the others. One that is refused stops them all.
    pub fn submit_together(&self, requests: Vec<Request>) -> Result<Vec<Reply>> {
        requests.iter().try_for_each(|request| self.check(request))?;
        let sequences = requests.into_iter().map(|request| {
            let (tokens, images) = self.model.lay_out(&request.prompt)?;
            Ok(Sequence::new(self.decoding.clone(), request, tokens, images))
        });
        let (sequences, replies) = sequences.collect::<Result<_>>()?;
        // If the thread has died, the replies say so.
        if let Some(queue) = &self.queue {
            let _ = queue.send(sequences);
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

impl Model {
    /// Compiling a grammar takes up to `compiling` bytes, and what is compiled comes out of the allowance.
    pub(crate) fn decoding(&self, settings: &Settings, compiling: usize, allowance: Allowance) -> Decoding {
        let stop_tokens = self.config.stop_tokens.clone();
        let stop = stop_tokens.first().copied();
        let grammars = Grammars::new(self.tokenizer.clone(), self.config.vocab_size, stop, compiling, allowance);
        let reuses_state = settings.trace.is_none();
        let dealer = settings.acceptance.as_ref().map(|rates| Dealer::new(rates, self.config.vocab_size));
        Decoding {
            tokenizer: self.tokenizer.clone(),
            stop_tokens,
            grammars,
            drafts: settings.drafts,
            dealer,
            reuses_state,
        }
    }
}

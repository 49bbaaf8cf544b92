//! The scheduler, driven a layer at a time.

use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use super::drafts::Drafter;
use super::*;
use crate::allowance::Allowance;
use crate::api::{prepare, serve};
use crate::backend::seeded::Seeded;
use crate::backend::tests::gpu;
use crate::backend::{Backend, cpu};
use crate::runner::with_drafter;
use crate::support::deadline::{DEADLINE, block_on, wait_until};
use crate::{Error, Install, Location, Model, Prompt, Settings, support};

struct Rig {
    model: Arc<Model>,
    scheduler: Scheduler,
    queue: Queue,
    arrivals: Sender<Vec<Sequence>>,
    began: Instant,
}

/// Each token with the bits of its log-probability, and of the likeliest tokens'.
type Output = Vec<(u32, Vec<u32>)>;

struct Client {
    reply: Reply,
    output: Output,
    ending: Option<(Finish, Stats)>,
    /// The layers of its prompt that it has been told of.
    prefill_layers: usize,
}

impl Client {
    /// Returns whether the reply has ended.
    fn listen(&mut self) -> bool {
        while let Ok(event) = self.reply.events.try_recv() {
            match event.unwrap() {
                Event::Token(token) | Event::PromptToken(token) => {
                    let logprobs = token.top.iter().map(|(_, logprob)| logprob).chain([&token.logprob]);
                    self.output.push((token.id, logprobs.map(|logprob| logprob.to_bits()).collect()));
                }
                Event::Progress(at) => self.prefill_layers += usize::from(at.positions.start < at.prompt),
                Event::Finished(finish, stats) => self.ending = Some((finish, stats)),
                Event::Piece(_) => {}
            }
        }
        self.ending.is_some()
    }

    fn stats(&self) -> &Stats {
        &self.ending.as_ref().unwrap().1
    }
}

fn model(preset: &str) -> Arc<Model> {
    Arc::new(Model::open(Arc::new(moonwell_storage::Folder::open(support::fixture(preset)).unwrap())).unwrap())
}

/// With no drafts.
pub fn sequence(model: &Model, request: Request) -> (Sequence, Reply) {
    let decoding = model.decoding(&Settings { drafts: false, ..Settings::default() }, 1 << 26, Allowance::new(1 << 30));
    let (tokens, images) = model.lay_out(&request.prompt).unwrap();
    Sequence::new(decoding.into(), request, tokens, images)
}

fn on_cpu() -> Rc<dyn Backend> {
    cpu::open(1).unwrap().into()
}

/// With short pages, so that snapshots and drafts meet their ends.
fn settings(sequences: usize, home: Option<&Path>) -> Settings {
    Settings {
        sequences: Some(sequences),
        state_home: home.map(Into::into),
        context: Some(400),
        page: 16,
        ..Settings::default()
    }
}

fn request(tokens: &[u32], reply: usize) -> Request {
    Request { max_tokens: Some(reply), is_endless: true, ..Request::new(Prompt::raw(tokens.into())) }
}

fn text(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

impl Rig {
    fn new(model: &Arc<Model>, backend: &Rc<dyn Backend>, settings: &Settings) -> Self {
        let (arrivals, receiver) = mpsc::channel();
        let scheduler = match settings.cluster {
            Some(_) => prepare(model, settings).map(|(scheduler, _)| scheduler),
            None => model.scheduler(model.load(backend.clone(), settings).unwrap(), settings),
        };
        Self {
            model: model.clone(),
            scheduler: scheduler.unwrap(),
            queue: Queue::new(receiver),
            arrivals,
            began: Instant::now(),
        }
    }

    fn submit(&self, request: &Request, drafter: Option<Box<dyn Drafter>>) -> Client {
        let (mut sequence, reply) = self::sequence(&self.model, request.clone());
        sequence.drafter = drafter;
        self.arrivals.send(vec![sequence]).unwrap();
        Client { reply, output: Vec::new(), ending: None, prefill_layers: 0 }
    }

    fn tick(&mut self) -> bool {
        assert!(self.began.elapsed() < DEADLINE, "the scheduler never comes to an end");
        self.scheduler.tick(&mut self.queue).unwrap()
    }

    fn finish<const N: usize>(&mut self, mut clients: [Client; N]) -> [Client; N] {
        while self.tick() {}
        assert!(clients.iter_mut().all(Client::listen));
        clients
    }

    fn answer(&mut self, request: &Request) -> Client {
        let [client] = self.finish([self.submit(request, None)]);
        client
    }

    /// Alone, cold and with no drafts.
    fn plain(model: &Arc<Model>, backend: &Rc<dyn Backend>) -> Self {
        Self::new(model, backend, &Settings { keeps_state: false, ..settings(1, None) })
    }
}

/// Knows the true tokens, and spoils the one at a place that `wrong` chooses.
struct Oracle<F> {
    tokens: Vec<u32>,
    wrong: F,
}

impl<F: FnMut() -> usize + Send> Drafter for Oracle<F> {
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<(u32, f32)> {
        let (wrong, rest) = ((self.wrong)(), self.tokens[tokens.len()..].iter().take(most.min(6)));
        rest.enumerate().map(|(index, token)| (token ^ u32::from(index == wrong), 1.0)).collect()
    }
}

fn whole_text(request: &Request, output: &Output) -> Vec<u32> {
    let reply = &output[output.len() - request.max_tokens.unwrap()..];
    request.prompt.tokens.iter().copied().chain(reply.iter().map(|(token, _)| *token)).collect()
}

fn oracle(
    request: &Request,
    output: &Output,
    wrong: impl FnMut() -> usize + Send + 'static,
) -> Option<Box<dyn Drafter>> {
    Some(Box::new(Oracle { tokens: whole_text(request, output), wrong }))
}

/// Requests that start as earlier ones and their replies do, or are the very same.
fn relatives(plain: &mut Rig, dice: &mut Seeded, count: usize) -> Vec<(Request, Output)> {
    let mut all: Vec<(Request, Output)> = Vec::new();
    for _ in 0..count {
        let mut tokens = match all.get(dice.below(all.len() + 1)) {
            Some((request, _)) if dice.below(3) == 0 => request.prompt.tokens.clone(),
            Some((request, output)) => whole_text(request, output),
            None => vec![5],
        };
        tokens.truncate(if dice.below(3) == 0 { 1 + dice.below(120) } else { 120 });
        // 514 ends a message.
        let more = [0, 0, 3, 45][dice.below(4)];
        tokens.extend((0..more).map(|_| if dice.below(12) == 0 { 514 } else { dice.below(512) as u32 }));
        let mut request = request(&tokens, dice.below(14));
        (request.scores_prompt, request.top_logprobs) = (dice.below(3) == 0, dice.below(3));
        (request.sampling.temperature, request.sampling.seed) = (dice.below(2) as f32, dice.below(3) as u64);
        let output = plain.answer(&request).output;
        all.push((request, output));
    }
    all
}

fn turmoil_changes_no_bit(backend: &Rc<dyn Backend>, seeds: std::ops::Range<u64>, lives: usize, workers: usize) {
    // Cached tokens, accepted and rejected drafts, cancellations, requests that gave way, and prefills taken up again.
    let mut seen = [0; 6];
    for seed in seeds.start..8 * seeds.end {
        // Giving way is rare, and depends on how long sweeps take.
        if seed >= seeds.end && !seen.contains(&0) {
            break;
        }
        let preset = ["k3-tiny", "linear-tiny", "k31-tiny"][seed as usize % 3];
        let (model, home, dice) = (model(preset), tempfile::tempdir().unwrap(), &mut Seeded::new(seed));
        let drafted = (preset != "linear-tiny").then(|| with_drafter(preset, &support::fixture("dspark-tiny")));
        let (cases, layers) = (relatives(&mut Rig::plain(&model, backend), dice, 10), model.config.num_hidden_layers);
        let cluster = (workers > 0).then(|| crate::worker::tests::cluster(&model, workers, home.path()));
        for life in 0..lives {
            let sweep_rows = [None, Some(24), Some(150)][dice.below(3)];
            // Each finds the state that the other saved.
            let model = drafted.as_ref().filter(|_| life % 3 != 1).map_or(&model, |(drafted, _)| drafted);
            let (cluster, weight_memory) = (cluster.clone(), cluster.as_ref().map(|_| 1_500_000));
            let settings = Settings { cluster, weight_memory, ..settings(2 + dice.below(4), Some(home.path())) };
            let mut rig = Rig::new(model, backend, &Settings { sweep_rows, state_size: 2_000_000, ..settings });
            let plan = &mut rig.scheduler.plan;
            if life % 2 == 1 {
                (plan.workspace.live_bytes, plan.workspace.snapshots) = (plan.footprint.state(2, 110), dice.below(3));
            }
            let (mut clients, mut unsent): (Vec<(usize, Client)>, _) = (Vec::new(), 10);
            while rig.tick() || unsent > 0 || clients.iter_mut().any(|(_, client)| !client.listen()) {
                seen[4] += rig.queue.waiting.iter().filter(|sequence| sequence.stats.sweeps > 0).count();
                let mut arrival = (unsent > 0 && dice.below(8) == 0).then(|| dice.below(cases.len()));
                unsent -= usize::from(arrival.is_some());
                if let Some((case, client)) =
                    clients.get(dice.below(40 * clients.len())).filter(|(_, client)| client.ending.is_none())
                {
                    client.reply.cancel();
                    rig.tick();
                    arrival = Some(*case);
                }
                if let Some(case) = arrival {
                    let mut own = Seeded::new(dice.below(1000) as u64);
                    let drafter = oracle(&cases[case].0, &cases[case].1, move || own.below(8));
                    clients.push((case, rig.submit(&cases[case].0, drafter.filter(|_| dice.below(4) > 0))));
                }
                clients.iter_mut().for_each(|(_, client)| _ = client.listen());
            }
            for (case, mut client) in clients {
                assert!(client.listen());
                let (expected, (finish, stats)) = (&cases[case].1, client.ending.unwrap());
                let is_cancelled = finish == Finish::Cancelled;
                assert!(
                    if is_cancelled { expected.starts_with(&client.output) } else { client.output == *expected },
                    "seed {seed}, case {case}"
                );
                let has_resumed = !is_cancelled && client.prefill_layers % layers > 0;
                let counts = [
                    stats.cached_tokens,
                    stats.accepted,
                    stats.drafted - stats.accepted,
                    is_cancelled.into(),
                    0,
                    has_resumed.into(),
                ];
                seen.iter_mut().zip(counts).for_each(|(seen, count)| *seen += count);
            }
        }
    }
    println!("{seen:?}");
    assert!(seen.iter().all(|count| *count > 0), "something was never tried: {seen:?}");
}

#[test]
fn turmoil_changes_no_bit_on_the_cpu() {
    turmoil_changes_no_bit(&on_cpu(), 0..24, 4, 0);
}

#[cfg(feature = "cluster")]
#[test]
fn turmoil_changes_no_bit_over_three_machines() {
    turmoil_changes_no_bit(&on_cpu(), 0..3, 4, 2);
}

#[test]
fn turmoil_changes_no_bit_on_the_gpu() {
    gpu().into_iter().for_each(|gpu| turmoil_changes_no_bit(&(Rc::new(gpu) as _), 0..3, 2, 0));
}

/// In tests the CPU's new buffers are full of NaNs, so state that is read before it is written would show.
#[test]
fn a_draft_rejected_at_any_place_changes_no_bit_and_costs_no_read() {
    let (model, _home) = with_drafter("k3-tiny", &support::fixture("dspark-tiny"));
    let (backend, request) = (on_cpu(), request(&text(7, 13), 22));
    let expected = Rig::plain(&model, &backend).answer(&request).output;
    for wrong in 0..7 {
        // A read ahead may end after the last sweep, and then counts for no request.
        let streaming = Settings { weight_memory: Some(0), read_ahead: false, ..settings(1, None) };
        let mut rig = Rig::new(&model, &backend, &streaming);
        let [client] = rig.finish([rig.submit(&request, oracle(&request, &expected, move || wrong))]);
        assert!(
            client.output == expected && client.stats().sweeps == 1 + 21usize.div_ceil(wrong + 1),
            "{wrong}: {:?}",
            client.stats()
        );
        let read = rig.scheduler.runner.now().counters.bytes
            - Rig::plain(&model, &backend).scheduler.runner.now().counters.bytes;
        assert_eq!(read, client.stats().bytes_read, "something was read between sweeps");
    }
}

fn demo() -> Arc<Model> {
    Install::open(&crate::registry(), &Location::new(crate::DEMO)).unwrap().model().unwrap().into()
}

fn exam(model: &Model) -> impl Iterator<Item = Request> {
    let questions =
        support::json_lines(support::tests_folder().join("reference/demo/exam.jsonl")).into_iter().step_by(30);
    questions.map(|question| Request::new(model.tokenizer.chat(&question["request"].to_string()).unwrap()))
}

#[test]
fn the_demos_drafter_alone_gives_over_two_and_a_half_tokens_a_sweep_and_changes_no_bit_in_company() {
    let (model, backend) = (demo(), on_cpu());
    let settings = |sequences| Settings { weight_memory: Some(0), context: Some(2000), ..settings(sequences, None) };
    let mut plain = Rig::new(&model, &backend, &Settings { drafts: false, ..settings(1) });
    for (temperature, sequences) in [(0.0, 1), (1.0, 4)] {
        let sampled = |request| Request { sampling: Sampling { temperature, ..Sampling::default() }, ..request };
        let requests: Vec<_> = exam(&model).map(sampled).collect();
        let mut rig = Rig::new(&model, &backend, &settings(sequences));
        let clients: [_; 30] = rig.finish(std::array::from_fn(|index| rig.submit(&requests[index], None)));
        assert!(clients.iter().zip(&requests).all(|(client, request)| client.output == plain.answer(request).output));
        let tokens: usize = clients.iter().map(|client| client.output.len()).sum();
        let sweeps: usize = clients.iter().map(|client| client.stats().sweeps).sum();
        println!("{tokens} tokens in {sweeps} sweeps, at a temperature of {temperature}");
        assert!(2 * tokens >= 5 * sweeps);
    }
}

#[test]
fn saved_state_carries_the_drafters_cache_and_is_used_without_it() {
    let (model, backend) = (demo(), on_cpu());
    let asked = exam(&model).find(|request| (60..200).contains(&request.prompt.tokens.len())).unwrap();
    let after_a_run = |first_drafts, then_drafts| {
        let home = tempfile::tempdir().unwrap();
        let start = |drafts| Rig::new(&model, &backend, &Settings { drafts, ..settings(1, Some(home.path())) });
        let first = start(first_drafts).answer(&asked);
        let again = start(then_drafts).answer(&asked);
        assert!(again.output == first.output && again.stats().cached_tokens == asked.prompt.tokens.len());
        [first, again].map(|client| (client.stats().drafted, client.stats().accepted))
    };
    let [cold, resumed] = after_a_run(true, true);
    let [_, without_context] = after_a_run(false, true);
    assert!(
        resumed == cold && without_context != cold && without_context.1 > 0,
        "{cold:?} {resumed:?} {without_context:?}"
    );
    assert_eq!(after_a_run(true, false)[1], (0, 0));
}

#[test]
fn a_start_that_requests_share_is_prefilled_once() {
    let (model, backend) = (model("k3-tiny"), on_cpu());
    let mut settings = settings(4, None);
    settings.expect_batch(5);
    let mut rig = Rig::new(&model, &backend, &settings);
    let requests = [1, 2, 3, 1, 4].map(|own| request(&[text(100, 70), vec![own; 40]].concat(), 2));
    let clients = rig.finish(requests.each_ref().map(|request| rig.submit(request, None)));
    assert_eq!(clients.each_ref().map(|client| client.stats().cached_tokens), [0, 70, 70, 110, 70]);
    assert!(clients[2].output == Rig::plain(&model, &backend).answer(&requests[2]).output);
}

#[test]
fn a_reply_goes_on_during_a_long_prefill() {
    let mut rig = Rig::new(&model("k3-tiny"), &on_cpu(), &settings(2, None));
    let (mut reply, mut long) = (rig.submit(&request(&[1], 390), None), rig.submit(&request(&text(2, 300), 1), None));
    while !long.listen() {
        rig.tick();
    }
    reply.listen();
    assert!(reply.output.len() > 1 && long.stats().sweeps == 1);
}

#[test]
fn a_client_that_keeps_leaving_at_six_tenths_of_its_prefill_gets_there() {
    let (model, backend, long) = (model("k3-tiny"), on_cpu(), request(&text(2, 200), 2));
    let mut rig = Rig::new(&model, &backend, &settings(2, None));
    let attempt = |rig: &mut Rig| {
        let mut client = rig.submit(&long, None);
        while !client.listen() {
            rig.tick();
            client.listen();
            (client.prefill_layers >= 5).then(|| client.reply.cancel());
        }
        rig.answer(&request(&[9, 9], 2));
        client
    };
    assert_eq!(attempt(&mut rig).ending.unwrap().0, Finish::Cancelled);
    let second = attempt(&mut rig);
    assert!(second.prefill_layers == 4 && second.output == Rig::plain(&model, &backend).answer(&long).output);

    // With room for the other request's snapshots and little more, what is suspended goes first.
    let mut rig = Rig::new(&model, &backend, &settings(1, None));
    let plan = &mut rig.scheduler.plan;
    (plan.workspace.live_bytes, plan.workspace.snapshots) = (plan.footprint.state(1, 210), 0);
    assert_eq!([(); 2].map(|()| attempt(&mut rig).prefill_layers), [5, 5]);
}

#[test]
fn a_retry_finds_its_prefill_though_snapshots_fill_the_memory() {
    let (mut rig, long) = (Rig::new(&model("k3-tiny"), &on_cpu(), &settings(1, None)), request(&text(2, 200), 1));
    rig.scheduler.plan.workspace.snapshots = 2;
    (300..320).for_each(|first| drop(rig.answer(&request(&text(first, 5), 1))));
    let mut leaver = rig.submit(&long, None);
    while !leaver.listen() && leaver.prefill_layers < 5 {
        rig.tick();
    }
    leaver.reply.cancel();
    rig.finish([leaver]);
    assert_eq!(rig.answer(&long).prefill_layers, 4);
}

#[test]
fn a_suspended_prefill_is_not_charged_again_for_pages_that_a_snapshot_has() {
    let mut rig = Rig::new(&model("k3-tiny"), &on_cpu(), &settings(1, None));
    rig.answer(&request(&text(2, 320), 1));
    let longer = request(&text(2, 380), 1);
    let mut leaver = rig.submit(&longer, None);
    while !leaver.listen() && leaver.prefill_layers < 5 {
        rig.tick();
    }
    leaver.reply.cancel();
    rig.finish([leaver]);
    // Room for those two, and for another request with its snapshot.
    let plan = &mut rig.scheduler.plan;
    plan.workspace.live_bytes = plan.footprint.state(4, 400);
    plan.workspace.snapshots = 0;
    rig.answer(&request(&[9, 9], 1));
    assert_eq!(rig.answer(&longer).prefill_layers, 4);
}

#[test]
fn the_snapshots_of_others_never_carry_a_reply_past_its_end() {
    let (model, backend, first) = (model("k3-tiny"), on_cpu(), request(&text(2, 5), 2));
    let whole = whole_text(&first, &Rig::plain(&model, &backend).answer(&first).output);
    let mut rig = Rig::new(&model, &backend, &settings(3, None));
    let clients = rig.finish([5, 6, 7].map(|len| rig.submit(&request(&whole[..len], 2), None)));
    assert_eq!(clients.map(|client| client.output.len()), [2; 3]);
}

#[test]
fn saved_state_is_private_capped_and_never_trusted_when_damaged_or_foreign() {
    use std::os::unix::fs::PermissionsExt;
    let (home, backend, asked) = (tempfile::tempdir().unwrap(), on_cpu(), request(&text(2, 40), 1));
    let files = || {
        std::fs::read_dir(home.path().join("states/files"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect::<Vec<_>>()
    };
    let (tiny, settings) = (model("k3-tiny"), settings(1, Some(home.path())));
    let expected = Rig::plain(&tiny, &backend).answer(&asked).output;
    let cached_after_a_restart = || {
        let client = Rig::new(&tiny, &backend, &settings).answer(&asked);
        assert!(client.output == expected);
        client.stats().cached_tokens
    };
    assert_eq!([(); 2].map(|()| cached_after_a_restart()), [0, 40]);
    let [file] = &files()[..] else { panic!("{:?}", files()) };
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    let sound = std::fs::read(file).unwrap();
    let flipped = |at: usize| [&sound[..at], &[!sound[at]], &sound[at + 1..]].concat();
    for damaged in
        [flipped(0), flipped(sound.len() / 2), flipped(sound.len() - 1), sound[..sound.len() - 4].into(), Vec::new()]
    {
        std::fs::write(file, damaged).unwrap();
        assert_eq!([(); 2].map(|()| cached_after_a_restart()), [0, 40]);
    }

    let portable = cpu::open_each(1).unwrap().pop().unwrap().into();
    for (model, backend) in [(&model("linear-tiny"), &backend), (&tiny, &portable)] {
        assert_eq!(Rig::new(model, backend, &settings).answer(&asked).stats().cached_tokens, 0);
    }
    let mut rig = Rig::new(&tiny, &backend, &Settings { state_size: 5 * sound.len() as u64 / 2, ..settings });
    (100..104).for_each(|first| drop(rig.answer(&request(&text(first, 40), 1))));
    assert_eq!(files().len(), 2);
}

/// It was saved on the portable kernels, which every machine has, when their sums had another order.
#[test]
fn saved_state_of_an_earlier_arithmetic_is_passed_over() {
    let (home, portable) =
        (support::copy_of(&support::fixture("home-1")), cpu::open_each(1).unwrap().pop().unwrap().into());
    let location = Location { home: home.path().into(), ..Location::new("owner/model") };
    let offline = moonwell_storage::Registry::with_variables([("HF_HUB_OFFLINE", "1")]);
    let model = Arc::new(Install::open(&offline, &location).unwrap().model().unwrap());
    let (asked, settings) =
        (Request { scores_prompt: true, top_logprobs: 1, ..request(&text(1, 33), 1) }, settings(1, Some(home.path())));
    let client = Rig::new(&model, &portable, &Settings { page: Settings::default().page, ..settings }).answer(&asked);
    let cold = Settings { keeps_state: false, ..Settings::default() };
    assert!(
        client.stats().cached_tokens == 0 && client.output == Rig::new(&model, &portable, &cold).answer(&asked).output
    );
}

#[test]
fn a_lost_gpu_fails_the_request_in_flight_and_the_next_gets_a_new_one() {
    let (Some(_), model) = (gpu(), model("k3-tiny")) else { return };
    let ((sender, receiver), (tell, devices), served) = (mpsc::channel(), mpsc::channel(), model.clone());
    let engine = std::thread::spawn(move || {
        let start = || {
            let (gpu, settings) =
                (gpu().unwrap(), Settings { context: Some(9999), sweep_rows: Some(8), ..Settings::default() });
            tell.send(gpu.raw_device()).unwrap();
            served.scheduler(served.load(Rc::new(gpu), &settings)?, &settings)
        };
        serve(start().unwrap(), Queue::new(receiver), start);
    });
    // After the second token, on the engine's thread: wgpu's `destroy` can deadlock with another that drops a buffer.
    let (device, tokens) = (devices.recv_timeout(DEADLINE).unwrap(), AtomicUsize::new(0));
    let lose: Arc<OnToken> = Arc::new(move |_, _| {
        if tokens.fetch_add(1, Ordering::Relaxed) == 1 {
            device.destroy();
            // This frees its buffers, though the logits are still in use.
            device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        }
    });
    let submit = |on_token| {
        let resumed = Resumed { on_token, ..Resumed::default() };
        let (sequence, reply) = sequence(&model, Request { resumed, ..request(&[267], 9000) });
        sender.send(vec![sequence]).map(|()| reply).unwrap()
    };
    let next_token = |reply: &mut Reply| loop {
        if let Event::Token(token) = block_on(reply.next())? {
            return Ok::<_, Error>(token.logprob);
        }
    };
    let (mut doomed, mut waiting) = (submit(Some(Arc::downgrade(&lose))), submit(None));
    let expected = next_token(&mut doomed).unwrap();
    let error = std::iter::repeat_with(|| next_token(&mut doomed)).find_map(Result::err).unwrap();
    assert!(error.to_string().starts_with("the GPU failed"), "{error}");
    assert_eq!(next_token(&mut waiting).unwrap(), expected);
    drop((waiting, sender));
    wait_until("the engine ends", || engine.is_finished());
    engine.join().unwrap();
}

#[test]
fn a_suspended_prefill_is_passed_over_once_a_snapshot_is_further_on() {
    let mut rig = Rig::new(&model("k3-tiny"), &on_cpu(), &settings(2, None));
    let (start, longer) = (request(&text(2, 200), 1), request(&text(2, 205), 1));
    let mut leaver = rig.submit(&longer, None);
    while !leaver.listen() && leaver.prefill_layers < 2 {
        rig.tick();
    }
    leaver.reply.cancel();
    rig.finish([leaver]);
    rig.answer(&start);
    assert_eq!(rig.answer(&longer).stats().cached_tokens, 200);
}

//! This machine's members. A back end's handles stay on the thread that made them, so each has a thread of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};

use super::{Settings, open_backend};
use crate::backend::{Backend, Info};
use crate::cluster::{Envelope, Message, Outbox, Peers};
use crate::error::{Error, Result, no_thread};
use crate::install::Model;
use crate::runner::Stage;
use crate::weights::{Budget, Executor, Footprint, Machine, Member, Partition, Plan, Workspace};

/// What the leader has decided.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub partition: Partition,
    pub footprint: Footprint,
    /// The number of a machine's first member.
    pub first: usize,
}

/// A member's word that it has set up its share.
#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub workspace: Workspace,
    pub summary: String,
    pub warnings: Vec<String>,
}

struct Order {
    member: Member,
    assignment: Assignment,
    peers: Peers,
    /// How the leader is to be told whose failure it was.
    name: String,
    ready: Sender<Result<Ready>>,
}

/// A device that is open, and waits for its share.
pub struct Waiting {
    pub info: Info,
    order: Sender<Order>,
    thread: JoinHandle<()>,
}

fn broke_down() -> Error {
    Error::Device("a device's driver broke down".into())
}

impl Waiting {
    /// With the first of the settings' GPUs.
    pub fn open(model: &Model, settings: &Settings, warnings: &mut Vec<String>) -> Result<Self> {
        let (report, opened) = mpsc::channel();
        let (order, orders) = mpsc::channel();
        let (model, settings) = (model.clone(), settings.clone());
        let thread = std::thread::Builder::new().name("member".into()).spawn(move || {
            let mut warnings = Vec::new();
            let backend = open_backend(&model, &settings, &mut warnings);
            let _ = report.send(backend.clone().map(|backend| (backend.info().clone(), warnings)));
            if let (Ok(backend), Ok(order)) = (backend, orders.recv()) {
                work(&model, backend, order);
            }
        });
        let thread = thread.map_err(no_thread)?;
        let (info, own) = opened.recv().map_err(|_| broke_down())??;
        warnings.extend(own);
        Ok(Self { info, order, thread })
    }

    /// Returns once the device is closed.
    pub fn close(self) {
        drop(self.order);
        let _ = self.thread.join();
    }
}

fn work(model: &Model, backend: Rc<dyn Backend>, Order { member, assignment, peers, name, ready }: Order) {
    let model = model.with_share(assignment.partition.share(peers.me..peers.me + 1));
    let loaded = Plan::new(&model.catalog, &assignment.footprint, &member.machine, &member.budget).and_then(|plan| {
        let ex = Executor::new(backend, model.source.clone(), model.catalog.clone(), model.config.clone(), &plan)?;
        Ok((ex, plan))
    });
    let (mut ex, plan) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => return ready.send(Err(error)).unwrap_or(()),
    };
    let summary = format!("{name} with {}", model.holdings(&plan).join(", "));
    let _ = ready.send(Ok(Ready { workspace: plan.workspace, summary, warnings: plan.warnings }));
    ex.join(peers, &assignment.partition);
    let peers = ex.peers.clone().expect("it has just joined them");
    // wgpu panics on some failures of a device.
    let outcome = catch_unwind(AssertUnwindSafe(|| Stage::new(ex, &model.network).serve()));
    if let Err(error) = outcome.unwrap_or_else(|_| Err(broke_down())) {
        let failure = Message::Failed { cause: format!("{name}: {error}"), is_transient: error.is_transient() };
        peers.send(peers.leader(), failure);
    }
}

/// Shares this machine's memory among its devices, by the memory that each has of its own.
pub fn divide(devices: &[&Info], settings: &Settings, budget: Budget) -> Vec<Member> {
    let machine = Machine::here(devices[0], settings.thread_count());
    let members = devices.iter().zip(settings.gpus_memory()).map(|(&device, gpu_memory)| Member {
        machine: Machine { device: device.clone(), ..machine.clone() },
        budget: Budget { gpu_memory, ..budget },
    });
    let mut members: Vec<_> = members.collect();
    if members.len() > 1 {
        let budgets: Vec<_> = members.iter().map(|member| Plan::budgets(&member.machine, &member.budget)).collect();
        let host = budget.memory.unwrap_or(budgets.iter().map(|(host, _)| *host).min().unwrap_or(0));
        let own: Vec<_> = budgets.iter().map(|(host, device)| device.unwrap_or(*host) as f64).collect();
        for (member, size) in members.iter_mut().zip(&own) {
            let part = |all: u64| (all as f64 * size / own.iter().sum::<f64>()) as u64;
            // Each plan counts what the process holds already.
            member.budget.memory = Some(part(host.saturating_sub(machine.in_use)) + machine.in_use);
            member.budget.weight_memory = budget.weight_memory.map(part);
        }
    }
    members
}

/// The ways to so many members of this machine, and their ends of them.
pub fn inboxes(count: usize) -> (Vec<Outbox>, Vec<Receiver<Envelope>>) {
    (0..count).map(|_| mpsc::channel()).map(|(sender, inbox)| (Outbox::Here(sender), inbox)).unzip()
}

/// Has each device set up its share, and then serve until it is told to end. `place` is for messages.
pub fn start(
    devices: Vec<(Waiting, Member, Receiver<Envelope>)>,
    assignment: &Assignment,
    outboxes: &[Outbox],
    place: &str,
) -> (Vec<JoinHandle<()>>, Result<Vec<Ready>>) {
    let started = devices.into_iter().zip(assignment.first..).map(|((device, member, inbox), number)| {
        let (ready, answer) = mpsc::channel();
        let peers = Peers::new(number, outboxes.into(), inbox);
        let name = format!("{}{place}", device.info.name);
        let _ = device.order.send(Order { member, assignment: assignment.clone(), peers, name, ready });
        (device.thread, answer)
    });
    let (threads, answers): (Vec<_>, Vec<_>) = started.unzip();
    (threads, answers.into_iter().map(|answer| answer.recv().unwrap_or_else(|_| Err(broke_down()))).collect())
}

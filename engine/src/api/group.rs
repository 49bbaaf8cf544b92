//! The leader's gathering of its members: the workers' first, then this machine's other GPUs, and then its own device.

use moonwell_storage::store::Home;

use super::division::{Division, Divisions, numbers};
use super::members::{self, Assignment, Ready, Waiting};
use super::planning::Other;
use super::workers::{Cluster, PullOrder, Request, Terms, Workers};
use super::{Device, Settings, open_backend};
use crate::backend::Info;
use crate::cluster::{Envelope, Message, Outbox, Peers, forward};
use crate::error::{Result, no_thread};
use crate::install::Model;
use crate::weights::{Footprint, Means, Member, Partition, Plan, Share, SpineForm};

pub struct Group {
    workers: Workers,
    waiting: Vec<Waiting>,
    /// Each machine's, this one's last.
    pub machines: Vec<Vec<Member>>,
}

impl Cluster {
    /// Has each worker begin to pull its share. Returns them, with all the shares, this machine's last.
    pub fn pull(&self, model: &Model, settings: &Settings, order: PullOrder) -> Result<(Workers, Vec<Share>)> {
        let settings = &Settings { cluster: Some(self.clone()), ..settings.for_model(model) };
        let own = open_backend(model, settings, &mut Vec::new())?;
        let mut group = Group::gather(model, settings, own.info(), &mut Vec::new())?;
        let divisions = Divisions::of(&Home::at(self.home.clone()), model);
        let before = divisions.pulled()?.filter(|before| group.has(model, self, before));
        let division = before.map_or_else(|| group.divide(model, self), Ok)?;
        divisions.set_pulled(&division)?;
        group.workers.ask(|worker| Request::Pull(Division { worker: Some(worker), ..division.clone() }, order))?;
        let shares = numbers(&division.devices).map(|members| division.partition.share(members)).collect();
        Ok((std::mem::replace(&mut group.workers, Workers(Vec::new())), shares))
    }
}

impl Terms {
    pub fn of(model: &Model, settings: &Settings) -> Result<Self> {
        let (is_int8, approximates) = (model.spine == SpineForm::Int8, settings.approximates);
        Ok(Self { model: model.fingerprint()?, is_int8, approximates })
    }
}

/// Opens the GPUs after the first. One that nobody named is left out if it fails.
pub fn open_others(
    model: &Model,
    settings: &Settings,
    first: &Info,
    warnings: &mut Vec<String>,
) -> Result<Vec<Waiting>> {
    let mut others = Vec::new();
    for gpu in settings.other_gpus(model, first) {
        match Waiting::open(model, &Settings { device: Device::Gpu, gpus: vec![gpu], ..settings.clone() }, warnings) {
            Ok(device) => others.push(device),
            Err(error) if settings.gpus.is_empty() => warnings.push(format!("leaving out GPU {gpu}: {error}")),
            Err(error) => return Err(error),
        }
    }
    Ok(others)
}

/// What each member brings, given each machine's members and storage.
pub fn means(machines: &[Vec<Member>], rates: &[f64]) -> Vec<Means> {
    let each = machines.iter().zip(rates).flat_map(|(members, rate)| {
        let rooms: Vec<_> = members.iter().map(|member| Plan::room(member) as f64).collect();
        let all = rooms.iter().sum::<f64>().max(1.0);
        rooms.into_iter().map(move |room| Means { room, rate: rate * room.max(1.0) / all })
    });
    each.collect()
}

impl Group {
    pub fn gather(model: &Model, settings: &Settings, own: &Info, warnings: &mut Vec<String>) -> Result<Self> {
        let workers = Workers::connect(settings.cluster.as_ref())?;
        if !workers.0.is_empty() {
            let terms = Terms::of(model, settings)?;
            workers.ask(|_| Request::Join(terms.clone(), settings.budget()))?;
        }
        let waiting = open_others(model, settings, own, warnings)?;
        let devices: Vec<_> = [own].into_iter().chain(waiting.iter().map(|device| &device.info)).collect();
        let mut here = members::divide(&devices, settings, settings.budget());
        here.rotate_left(1);
        let mut group = Self { workers, waiting, machines: Vec::new() };
        for (worker, (members, own)) in group.workers.0.iter().zip(group.workers.answers::<(_, Vec<String>)>()?) {
            group.machines.push(members);
            warnings.extend(own.iter().map(|warning| format!("{}: {warning}", worker.name())));
        }
        group.machines.push(here);
        Ok(group)
    }

    fn devices(&self) -> Vec<usize> {
        self.machines.iter().map(Vec::len).collect()
    }

    pub fn is_alone(&self) -> bool {
        self.devices() == [1]
    }

    /// As it was pulled, or else as it last ran with this much memory.
    pub fn partition_to_run(&self, model: &Model, cluster: Option<&Cluster>) -> Result<Partition> {
        let Some(cluster) = cluster else { return Ok(Partition::new(&model.catalog, &means(&self.machines, &[1.0]))) };
        let divisions = Divisions::of(&Home::at(cluster.home.clone()), model);
        let memory = self.machines.iter().flatten().map(|Member { machine, budget }| {
            let caps = [budget.memory, budget.gpu_memory, budget.weight_memory];
            format!(" {} {:?}", machine.ram, caps.map(|cap| cap.map(|bytes| bytes >> 28)))
        });
        let machines = cluster.workers.join(" ") + &memory.collect::<String>();
        let mut kept = [divisions.pulled()?, divisions.of_run(&machines)?].into_iter().flatten();
        if let Some(division) = kept.find(|kept| self.has(model, cluster, kept)) {
            return Ok(division.partition);
        }
        let division = self.divide(model, cluster)?;
        divisions.set_of_run(machines, division.clone()).map(|()| division.partition)
    }

    /// Whether it has the members that a model was divided among.
    fn has(&self, model: &Model, cluster: &Cluster, division: &Division) -> bool {
        let Division { workers, worker, devices, .. } = division;
        *workers == cluster.workers && worker.is_none() && *devices == self.devices() && division.fits(model)
    }

    fn divide(&self, model: &Model, cluster: &Cluster) -> Result<Division> {
        let rates = [self.workers.storage_rates()?, vec![model.drive_rate(&cluster.home)?]].concat();
        let partition = Partition::new(&model.catalog, &means(&self.machines, &rates));
        Ok(Division { workers: cluster.workers.clone(), worker: None, devices: self.devices(), partition })
    }

    /// The leader's share of the model, and its settings for planning that beside the others'.
    pub fn leaders_part(&self, model: &Model, settings: &Settings, partition: &Partition) -> (Model, Settings) {
        let here = numbers(&self.devices()).last().unwrap_or_default();
        let others = self.machines.iter().flatten().enumerate().map(|(number, member)| Other {
            catalog: model.catalog.with_share(partition.share(number..number + 1)).into(),
            member: member.clone(),
            shares_drives: here.contains(&number),
        });
        let mut others: Vec<_> = others.collect();
        let budget = others.pop().expect("the leader is a member").member.budget;
        let settings = Settings { others, ..settings.clone() }.spending(&budget);
        (model.with_share(partition.share(here.end - 1..here.end)), settings)
    }

    /// Has the others set up their shares. Returns the leader's way to them, with what each has said.
    pub fn start(
        mut self,
        partition: &Partition,
        footprint: Footprint,
        cluster: Option<&Cluster>,
    ) -> Result<(Peers, Vec<Ready>)> {
        let numbers: Vec<_> = numbers(&self.devices()).collect();
        let assignment =
            |machine: usize| Assignment { partition: partition.clone(), footprint, first: numbers[machine].start };
        let addresses = cluster.map_or(&[][..], |cluster| &cluster.workers);
        self.workers.ask(|worker| Request::Run(assignment(worker), addresses[worker].clone()))?;

        let (here, mut inboxes) = members::inboxes(self.waiting.len() + 1);
        let remote = self.workers.0.iter().zip(&numbers);
        let remote = remote.flat_map(|(worker, members)| vec![Outbox::Remote(worker.sender().clone()); members.len()]);
        let outboxes: Vec<_> = remote.chain(here).collect();
        let leader = outboxes.len() - 1;
        // From here on, dropping this ends them all.
        let mut peers = Peers::new(leader, outboxes.clone(), inboxes.pop().expect("the leader has one"));
        let devices = self.waiting.drain(..).zip(self.machines.pop().unwrap_or_default()).zip(inboxes);
        let devices = devices.map(|((device, member), inbox)| (device, member, inbox)).collect();
        let (threads, ready) = members::start(devices, &assignment(addresses.len()), &outboxes, "");
        peers.threads = threads;
        let ready = self.workers.answers::<Vec<Ready>>()?.into_iter().flatten().chain(ready?).collect();

        for worker in self.workers.0.drain(..) {
            let outboxes = outboxes.clone();
            let listen = move || {
                let cause = forward(&worker, &outboxes).err().map_or(String::new(), |error| error.to_string());
                let message = Message::Failed { cause, is_transient: true };
                let _ = outboxes[leader].send(Envelope { from: leader, to: leader, message });
            };
            std::thread::Builder::new().name("receive".into()).spawn(listen).map_err(no_thread)?;
        }
        Ok((peers, ready))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.waiting.drain(..).for_each(Waiting::close);
    }
}

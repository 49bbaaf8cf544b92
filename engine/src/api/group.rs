//! The leader's gathering of its members: the workers' first, then this machine's other GPUs, and then its own device.

use std::ops::Range;

use moonwell_storage::store::{BlobStore, Home};
use serde::{Deserialize, Serialize};

use super::members::{self, Assignment, Ready, Waiting};
use super::planning::Other;
use super::workers::{Cluster, PullOrder, Request, Terms, Workers};
use super::{Device, Settings, open_backend};
use crate::backend::Info;
use crate::cluster::{Envelope, Message, Outbox, Peers, forward};
use crate::error::{Error, Result};
use crate::install::Model;
use crate::weights::{Footprint, Means, Member, Partition, Plan, Share, SpineForm};

/// How a model was divided. It is kept, as each machine stores only its share, and unlike devices give unlike bits.
#[derive(Serialize, Deserialize)]
struct Record {
    workers: Vec<String>,
    /// How many members each machine has.
    devices: Vec<usize>,
    partition: Partition,
}

pub struct Group {
    workers: Workers,
    waiting: Vec<Waiting>,
    /// Each machine's, this one's last.
    pub machines: Vec<Vec<Member>>,
}

/// A pull's shares hold for every run.
fn pulled(home: &Home, model: &Model) -> BlobStore {
    home.blob_store_for("clusters", &model.anchor)
}

impl Cluster {
    /// `occasion` is empty for a pull.
    fn records(&self, model: &Model, occasion: &str) -> BlobStore {
        let home = Home::at(self.home.clone());
        if occasion.is_empty() {
            return pulled(&home, model);
        }
        home.blob_store_for("clusters", &format!("{} {} {occasion}", model.anchor, self.workers.join(" ")))
    }

    /// The workers that the model was last pulled with, if any.
    pub fn pulled_with(home: &Home, model: &Model) -> Result<Option<Vec<String>>> {
        Ok(pulled(home, model).label::<Record>()?.map(|record| record.workers))
    }

    /// For a model that is now pulled with none.
    pub fn forget(home: &Home, model: &Model) -> Result<()> {
        Ok(Self::pulled_with(home, model)?.map_or(Ok(()), |_| pulled(home, model).remove())?)
    }

    /// This machine's, if the model has been pulled for these workers.
    pub fn pulled_share(&self, model: &Model) -> Result<Option<Share>> {
        let record = self.records(model, "").label::<Record>()?.filter(|it| it.workers == self.workers);
        let record = record.filter(|it| it.partition.fits(&model.catalog, it.devices.iter().sum()));
        Ok(record.and_then(|it| Some(it.partition.share(numbers(&it.devices).last()?))))
    }

    /// Has each worker begin to pull its share. Returns them, with all the shares, this machine's last.
    pub fn pull(&self, model: &Model, settings: &Settings, order: PullOrder) -> Result<(Workers, Vec<Share>)> {
        let settings = &Settings { cluster: Some(self.clone()), ..settings.for_model(model) };
        let own = open_backend(model, settings, &mut Vec::new())?;
        let mut group = Group::gather(model, settings, own.info(), &mut Vec::new())?;
        let partition = group.partition(model, Some((self, &[""])))?;
        let shares: Vec<_> = numbers(&group.devices()).map(|members| partition.share(members)).collect();
        group.workers.ask(|worker| Request::Pull(shares[worker].clone(), order))?;
        Ok((std::mem::replace(&mut group.workers, Workers(Vec::new())), shares))
    }
}

/// Of each machine's members.
fn numbers(devices: &[usize]) -> impl Iterator<Item = Range<usize>> {
    devices.iter().scan(0, |first, count| Some(std::mem::replace(first, *first + count)..*first))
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

    /// For a run: as it was pulled, or else as it last was with this much memory.
    pub fn partition_to_run(&self, model: &Model, settings: &Settings) -> Result<Partition> {
        let memory = self.machines.iter().flatten().map(|Member { machine, budget }| {
            format!(
                "{} {:?}",
                machine.ram,
                [budget.memory, budget.gpu_memory, budget.weight_memory].map(|it| it.map(|it| it >> 28))
            )
        });
        let occasions = ["", &memory.collect::<String>()];
        self.partition(model, settings.cluster.as_ref().map(|cluster| (cluster, &occasions[..])))
    }

    /// That of the first occasion that has one. A new one is kept under the last.
    fn partition(&self, model: &Model, kept: Option<(&Cluster, &[&str])>) -> Result<Partition> {
        let Some((cluster, occasions)) = kept else {
            return Ok(Partition::new(&model.catalog, &means(&self.machines, &[1.0])));
        };
        let records: Vec<_> = occasions.iter().map(|occasion| cluster.records(model, occasion)).collect();
        let devices = self.devices();
        for record in &records {
            match record.label::<Record>()?.filter(|it| it.workers == cluster.workers) {
                Some(it) if it.devices == devices && it.partition.fits(&model.catalog, devices.iter().sum()) => {
                    return Ok(it.partition);
                }
                _ => {}
            }
        }
        self.workers.ask(|_| Request::StorageRate)?;
        let own = model.drive_rate(&cluster.home)?;
        let rates = [self.workers.answers()?, vec![own]].concat();
        let partition = Partition::new(&model.catalog, &means(&self.machines, &rates));
        let record = Record { workers: cluster.workers.clone(), devices, partition };
        records[records.len() - 1].set_label(&record)?;
        Ok(record.partition)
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
            let started = std::thread::Builder::new().name("receive".into()).spawn(listen);
            started.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        }
        Ok((peers, ready))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.waiting.drain(..).for_each(Waiting::close);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support;

    #[test]
    fn the_first_format_of_a_clusters_record_is_read() {
        let model = Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap();
        let home = support::copy_of(&support::fixture("cluster-1"));
        let access = crate::Access::new(&"k".repeat(16), Default::default()).unwrap();
        let cluster =
            Cluster { workers: vec!["other:7000".into()], access, home: home.path().into(), emulated_link: None };
        let share = cluster.pulled_share(&model).unwrap().unwrap();
        let owned: Vec<_> = (0..16).filter(|&expert| share.experts[expert]).collect();
        assert_eq!((share.layers, share.has_head, owned), (2..6, true, vec![1, 3, 6, 8, 11, 14]));
    }
}

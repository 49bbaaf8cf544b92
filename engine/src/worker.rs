//! `moonwell worker`: serving one leader at a time, with the model and the devices that this machine's owner chose.

use std::path::PathBuf;

use moonwell_storage::store::Home;
use serde::Serialize;

use crate::api::members::{self, Assignment, Waiting};
use crate::api::{Divisions, PullOrder, Request, Settings, Terms, open_others, version};
use crate::bench::Hardware;
use crate::cluster::{Access, Connection, Envelope, Listener, Message, Outbox, decode, encode, forward};
use crate::error::{Error, Result};
use crate::install::Model;
use crate::weights::{Budget, Member, Share};

/// What the command line does for a worker. Errors are for the leader's user.
pub trait Owner {
    /// Afresh for each leader, as the last may have pulled more of it.
    fn model(&self) -> std::result::Result<Model, String>;

    fn pull(&self, share: Share, order: PullOrder) -> std::result::Result<(), String>;
}

pub struct Worker {
    listener: Listener,
    settings: Settings,
    home: PathBuf,
}

/// One leader's.
struct Session<'a> {
    worker: &'a Worker,
    connection: Connection,
    model: std::result::Result<Model, String>,
    devices: Vec<(Waiting, Member)>,
}

impl Worker {
    pub fn listen(address: &str, access: &Access, settings: Settings, home: PathBuf) -> Result<Self> {
        settings.check()?;
        Ok(Self { listener: Listener::bind(address, access)?, settings, home })
    }

    /// Waits for a leader, and works for it until it ends or is lost.
    pub fn serve_one(&self, owner: &dyn Owner) -> Result<()> {
        let connection = self.listener.accept();
        let (theirs, ours) = (connection.receive()?, version());
        let _ = connection.sender().send(ours.clone().into());
        if theirs != ours.as_bytes() {
            let theirs = String::from_utf8_lossy(&theirs);
            return Err(Error::Unsupported(format!("refusing a leader that has moonwell {theirs}, as this is {ours}")));
        }
        let mut session = Session { worker: self, connection, model: owner.model(), devices: Vec::new() };
        let outcome = session.serve(owner);
        session.devices.into_iter().for_each(|(device, _)| device.close());
        outcome
    }
}

fn another(model: &Model) -> Error {
    Error::Request(format!("it has another model, {}; give it the same with --model", model.public_name()))
}

impl Session<'_> {
    fn serve(&mut self, owner: &dyn Owner) -> Result<()> {
        // A leader that only pulls or plans just leaves.
        while let Ok(request) = self.connection.receive() {
            let Worker { settings, home, .. } = self.worker;
            let model = self.model.clone().map_err(Error::Request);
            match decode(&request).ok_or_else(|| Error::Device("the leader sent what is not a request".into()))? {
                Request::Join(terms, budget) => {
                    let joined = model.and_then(|model| self.join(&model, &terms, budget));
                    self.answer(joined)
                }
                Request::StorageRate => self.answer(model.and_then(|model| model.drive_rate(home))),
                Request::Measure(widths) => self.answer(model.and_then(|model| match model.widths() == widths {
                    true => Hardware::measure_worker(&model, settings, home),
                    false => Err(another(&model)),
                })),
                Request::Echo(_) => self.answer(Ok(())),
                Request::Pull(division, order) => self.answer(model.and_then(|model| {
                    let share = division.share(&model).ok_or_else(|| another(&model))?;
                    Divisions::of(&Home::at(home.clone()), &model).set_pulled(&division)?;
                    owner.pull(share, order).map_err(Error::Request)
                })),
                Request::Run(assignment, address) => return self.run(&assignment, &address),
            }?;
        }
        Ok(())
    }

    fn answer<T: Serialize>(&self, answer: Result<T>) -> Result<()> {
        let answer =
            answer.map_err(|error| error.to_string()).inspect_err(|cause| log::warn!("told the leader: {cause}"));
        encode(&answer).map(|bytes| _ = self.connection.sender().send(bytes))
    }

    fn join(&mut self, model: &Model, theirs: &Terms, leaders: Budget) -> Result<(Vec<Member>, Vec<String>)> {
        let settings = &self.worker.settings.for_model(model);
        let ours = Terms::of(model, settings)?;
        if ours.model != theirs.model {
            return Err(another(model));
        }
        let options =
            [("--spine int8", ours.is_int8 != theirs.is_int8), ("--approx", ours.approximates != theirs.approximates)];
        if let Some((option, _)) = options.into_iter().find(|(_, differs)| *differs) {
            return Err(Error::Request(format!(
                "its arithmetic differs, as only one has {option}; give both or neither"
            )));
        }
        let mut warnings = Vec::new();
        let mut devices = vec![Waiting::open(model, settings, &mut warnings)?];
        devices.extend(open_others(model, settings, &devices[0].info, &mut warnings)?);
        let budget = settings.budget().for_work(&leaders);
        let members = members::divide(&devices.iter().map(|device| &device.info).collect::<Vec<_>>(), settings, budget);
        self.devices = devices.into_iter().zip(members.clone()).collect();
        Ok((members, warnings))
    }

    fn run(&mut self, assignment: &Assignment, address: &str) -> Result<()> {
        let (here, inboxes) = members::inboxes(self.devices.len());
        let mut outboxes = vec![Outbox::Remote(self.connection.sender().clone()); assignment.partition.members()];
        outboxes.splice(assignment.first..assignment.first + here.len(), here.clone());
        let devices = self.devices.drain(..).zip(inboxes).map(|((device, member), inbox)| (device, member, inbox));
        let (threads, ready) = members::start(devices.collect(), assignment, &outboxes, &format!(" at {address}"));
        ready.iter().flatten().for_each(|ready| log::info!("working as {}", ready.summary));

        let _awake = crate::api::Awake::keep();
        // A leader may exit before its last word has left, so its going is no fault.
        if let Err(cause) = self.answer(ready).and_then(|()| forward(&self.connection, &outboxes)) {
            log::info!("{cause}");
        }
        for outbox in here {
            outbox.send(Envelope { from: 0, to: 0, message: Message::End })?;
        }
        threads.into_iter().for_each(|thread| _ = thread.join());
        Ok(())
    }
}

#[cfg(test)]
pub mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use super::*;
    use crate::Cluster;

    impl Owner for Arc<Model> {
        fn model(&self) -> std::result::Result<Model, String> {
            Ok(Model::clone(self))
        }

        fn pull(&self, _: Share, _: PullOrder) -> std::result::Result<(), String> {
            Err("it is local".into())
        }
    }

    /// Of threads, with unequal room.
    pub fn cluster(model: &Arc<Model>, workers: usize, home: &Path) -> Cluster {
        let access = Access::new(&"k".repeat(16), crate::support::deadline::DEADLINE).unwrap();
        let workers = (1..=workers as u64).map(|number| {
            let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
            let settings = Settings { threads: Some(1), weight_memory: Some(number * 900_000), ..Settings::default() };
            let (worker, model) = (Worker::listen(&address, &access, settings, home.into()).unwrap(), model.clone());
            std::thread::spawn(move || std::iter::repeat_with(|| worker.serve_one(&model)).for_each(drop));
            address
        });
        Cluster { workers: workers.collect(), access, home: home.into(), emulated_link: None }
    }

    #[cfg(feature = "cluster")]
    #[test]
    fn another_version_is_refused_by_name() {
        let model = Model::open(crate::registry().open(crate::DEMO).unwrap()).unwrap().into();
        let cluster = cluster(&model, 1, tempfile::tempdir().unwrap().path());
        let error = crate::Workers::connect_as(Some(&cluster), "0.0.9").err().unwrap().to_string();
        assert!(
            error.contains(&format!("{} has moonwell {}, and this is 0.0.9", cluster.workers[0], version())),
            "{error}"
        );
        assert!(crate::Workers::connect(Some(&cluster)).is_ok());
    }
}

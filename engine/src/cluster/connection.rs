//! A leader's connection to one worker, over Zenoh: encrypted messages in order, and the news that it has ended.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use moonwell_storage::{Throttle, hexadecimal, lock, parallel};
use serde_json::{Value, json};
use zenoh::qos::CongestionControl;
use zenoh::query::{Query, Queryable};
use zenoh::sample::SampleKind;
use zenoh::{Session, Wait};

use super::encryption::{Cipher, Hello, Secret};
use super::message::LARGEST;
use super::{Access, KEY_VARIABLE, Link};
use crate::error::{Error, Result};
use crate::progress;

const HELLO: &str = "moonwell/hello";
/// Messages that may wait to be sent before the sender is held up, and hellos that may wait for an answer.
const WAITING: usize = 8;
/// An end that has nothing to say sends an empty message so many times within its patience.
const SIGNS_OF_LIFE: u32 = 10;
/// And at least this often, as the other end may have less patience than this one.
const LONGEST_SILENCE: Duration = Duration::from_millis(500);

pub struct Connection {
    name: String,
    sender: SyncSender<Vec<u8>>,
    /// Each with when it is due. `None` once the other end has gone.
    arrivals: Receiver<Option<(Instant, Vec<u8>)>>,
    patience: Duration,
}

/// For benchmarks: one direction of a slower link.
struct Delay(Throttle, Duration);

fn due(delay: Option<&Delay>, bytes: usize) -> Instant {
    delay.map_or_else(Instant::now, |Delay(throttle, latency)| throttle.enter(bytes) + *latency)
}

fn sleep_until(due: Instant) {
    thread::sleep(due.saturating_duration_since(Instant::now()));
}

/// It finds nobody by itself, and listens only where it is told to.
fn open(mode: &str, [connect, listen]: [Option<&str>; 2], patience: Duration) -> zenoh::Result<Session> {
    let endpoints = |address: Option<&str>| Value::from_iter(address.map(|address| format!("tcp/{address}")));
    let lease = patience.as_millis() / 2;
    let queue = json!({"size": {"data": 16}, "congestion_control": {"block": {"wait_before_close": 1000 * lease}}});
    let config = json!({
        "mode": mode,
        "connect": {"endpoints": endpoints(connect), "timeout_ms": 0, "exit_on_failure": true},
        "listen": {"endpoints": endpoints(listen)},
        "scouting": {"multicast": {"enabled": false}, "gossip": {"enabled": false}},
        "timestamping": {"enabled": false},
        "transport": {
            // With one queue, declarations arrive before the messages that follow them.
            "unicast": {"qos": {"enabled": false}, "open_timeout": lease, "max_sessions": 32},
            "link": {"tx": {"lease": lease, "queue": queue}, "rx": {"max_message_size": LARGEST + 4096}},
        },
    });
    zenoh::open(zenoh::Config::from_json5(&config.to_string())?).wait()
}

/// Zenoh's messages are for its developers, and end with a place in its source.
fn cause(error: &zenoh::Error) -> String {
    error.to_string().split(" at /").next().unwrap_or_default().trim_end_matches('!').replace(['[', ']'], "")
}

fn parse(bytes: &[u8]) -> Option<Hello> {
    bytemuck::try_pod_read_unaligned(bytes).ok()
}

impl Connection {
    /// To each of some workers. `link` is emulated.
    pub fn open_all(addresses: &[String], access: &Access, link: Option<Link>) -> Result<Vec<Self>> {
        let secret = Secret::of(&access.key);
        let delay =
            || link.map(|it| Arc::new(Delay(Throttle::new(it.rate as u64), Duration::from_secs_f64(it.latency))));
        let delays = [delay(), delay()];
        parallel::map(addresses.len(), addresses, |address| {
            Self::call(address, &secret, access.patience, delays.clone())
        })
    }

    fn call(address: &str, secret: &Secret, patience: Duration, delays: [Option<Arc<Delay>>; 2]) -> Result<Self> {
        let name = format!("the worker at {address}");
        let unreachable = |_| {
            Error::Device(format!(
                "cannot reach {name}; start `moonwell worker` there, and check its --listen and firewall"
            ))
        };
        let session = open("client", [Some(address), None], patience).map_err(unreachable)?;
        let handshake =
            secret.handshake(None).ok_or_else(|| Error::Device("the system gives no random numbers".into()))?;
        let hello = handshake.hello;
        let ask = || session.get(HELLO).payload(hello.as_flattened()).timeout(patience).wait().ok()?.recv().ok();
        // A worker that is just starting takes connections a moment before it takes questions.
        let reply = ask().or_else(|| {
            thread::sleep(LONGEST_SILENCE);
            ask()
        });
        let answer = reply.and_then(|reply| Some(parse(&reply.result().ok()?.payload().to_bytes())));
        let busy =
            || Error::Device(format!("{name} does not answer; it may be finishing a pull, or serving another command"));
        let ciphers = answer.ok_or_else(busy)?.and_then(|answer| handshake.finish(&answer));
        let ciphers = ciphers.ok_or_else(|| Error::Request(format!("{name} has another {KEY_VARIABLE}")))?;
        Self::start(session, name.clone(), (&hello, ["leader", "worker"]), ciphers, patience, delays)
            .map_err(unreachable)
    }

    /// Each end publishes under the leader's public key and its own name, and is alive while it has a token there.
    fn start(
        session: Session,
        name: String,
        (hello, ends): (&Hello, [&str; 2]),
        [mut sealer, opener]: [Cipher; 2],
        patience: Duration,
        [outward, inward]: [Option<Arc<Delay>>; 2],
    ) -> zenoh::Result<Self> {
        let [own, other] = ends.map(|end| format!("moonwell/{}/{end}", hexadecimal(&hello[0][..16])));
        let (arrive, arrivals) = mpsc::channel();
        let (depart, opener) = (arrive.clone(), Mutex::new(opener));
        let watcher = session.liveliness().declare_subscriber(&other).history(true).callback(move |sample| {
            if sample.kind() == SampleKind::Delete {
                let _ = depart.send(None);
            }
        });
        let subscriber = session.declare_subscriber(&other).callback(move |sample| {
            if let Some(message) = lock(&opener).open(sample.payload().to_bytes().into()) {
                let _ = arrive.send(Some((due(inward.as_deref(), message.len()), message)));
            }
        });
        let declared = (watcher.wait()?, subscriber.wait()?, session.liveliness().declare_token(&own).wait()?);
        let publisher =
            session.declare_publisher(own).congestion_control(CongestionControl::Block).express(true).wait()?;

        let (sender, waiting) = mpsc::sync_channel::<Vec<u8>>(WAITING);
        let (pass, sealed) = mpsc::sync_channel(1);
        thread::Builder::new().name("seal".into()).spawn(move || {
            let mut seen = 0;
            loop {
                let message = match waiting.recv_timeout(LONGEST_SILENCE.min(patience / SIGNS_OF_LIFE)) {
                    Ok(message) => message,
                    Err(RecvTimeoutError::Timeout) if progress::is_made(&mut seen) => Vec::new(),
                    Err(RecvTimeoutError::Timeout) => continue,
                    Err(RecvTimeoutError::Disconnected) => break,
                };
                let _ = pass.send((due(outward.as_deref(), message.len()), sealer.seal(message)));
            }
        })?;
        thread::Builder::new().name("send".into()).spawn(move || {
            for (due, message) in sealed {
                sleep_until(due);
                // A failure shows as the other end's going.
                let _ = publisher.put(message).wait();
            }
            drop((publisher, declared, session));
        })?;
        Ok(Self { name, sender, arrivals, patience })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The connection lasts until this and all its clones are dropped.
    pub fn sender(&self) -> &SyncSender<Vec<u8>> {
        &self.sender
    }

    pub fn receive(&self) -> Result<Vec<u8>> {
        let name = &self.name;
        loop {
            match self.arrivals.recv_timeout(self.patience) {
                Ok(Some((_, message))) if message.is_empty() => {}
                Ok(Some((due, message))) => {
                    sleep_until(due);
                    return Ok(message);
                }
                Ok(None) => return Err(Error::Device(format!("{name} has stopped, frozen or lost its network"))),
                Err(_) => {
                    let seconds = self.patience.as_secs_f32();
                    return Err(Error::Device(format!(
                        "{name} has been stuck for {seconds} s; check its GPU and drives"
                    )));
                }
            }
        }
    }
}

pub struct Listener {
    session: Session,
    _queryable: Queryable<()>,
    hellos: Receiver<(Instant, Query)>,
    secret: Secret,
    patience: Duration,
}

impl Listener {
    pub fn bind(address: &str, access: &Access) -> Result<Self> {
        let failed =
            |error| Error::Device(format!("cannot listen on {address}: {}; try another --listen", cause(&error)));
        let session = open("router", [None, Some(address)], access.patience).map_err(failed)?;
        let (sender, hellos) = mpsc::sync_channel(WAITING);
        let queryable =
            session.declare_queryable(HELLO).callback(move |query| _ = sender.try_send((Instant::now(), query)));
        let _queryable = queryable.wait().map_err(failed)?;
        Ok(Self { session, _queryable, hellos, secret: Secret::of(&access.key), patience: access.patience })
    }

    /// Waits for a leader that has the key.
    pub fn accept(&self) -> Connection {
        let recent = self.hellos.iter().filter(|(arrived, _)| arrived.elapsed() < self.patience);
        recent
            .map(|(_, query)| query)
            .find_map(|query| self.answer(&query))
            .expect("the queryable lasts as long as we do")
    }

    fn answer(&self, query: &Query) -> Option<Connection> {
        let hello = parse(&query.payload()?.to_bytes())?;
        let handshake = self.secret.handshake(Some(&hello))?;
        let answer = handshake.hello;
        let Some(ciphers) = handshake.finish(&hello) else {
            log::warn!("refusing a leader that has another {KEY_VARIABLE}");
            // With nothing that a guess at the key could be tried on.
            return query.reply(HELLO, "").wait().ok().and(None);
        };
        let (session, ends) = (self.session.clone(), (&hello, ["worker", "leader"]));
        let connection =
            Connection::start(session, "the leader".into(), ends, ciphers, self.patience, [None, None]).ok()?;
        query.reply(HELLO, answer.as_flattened()).wait().ok().map(|()| connection)
    }
}

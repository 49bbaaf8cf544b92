//! Idle sleep, with a stand-in for logind on a bus of our own.

use std::io::PipeReader;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use super::*;
use crate::harness::program;

/// Sleep is blocked for as long as the other end of a pipe is open.
struct Logind(Sender<(String, PipeReader)>);

#[zbus::interface(name = "org.freedesktop.login1.Manager")]
impl Logind {
    fn inhibit(&self, what: &str, who: &str, why: &str, mode: &str) -> zbus::zvariant::OwnedFd {
        let (reader, writer) = std::io::pipe().unwrap();
        self.0.send((format!("{what} {who} {why} {mode}"), reader)).unwrap();
        OwnedFd::from(writer).into()
    }
}

#[test]
fn idle_sleep_is_blocked_while_working_and_only_then() {
    let Some(mut daemon) = program("dbus-daemon") else { return };
    let folder = tempfile::tempdir().unwrap();
    let address = format!("unix:path={}/bus", folder.path().display());
    let mut bus =
        Process::spawn(daemon.args(["--session", "--print-address", "--address", &address]).stdout(Stdio::piped()));
    BufReader::new(bus.child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let (sender, locks) = mpsc::channel();
    let logind =
        zbus::blocking::connection::Builder::address(&*address).unwrap().name("org.freedesktop.login1").unwrap();
    let _logind = logind.serve_at("/org/freedesktop/login1", Logind(sender)).unwrap().build().unwrap();

    let server = Served::start(moonwell().arg("serve").env("DBUS_SYSTEM_BUS_ADDRESS", &address));
    assert!(locks.recv_timeout(Duration::from_millis(2500)).is_err());
    let working = server.post(COMPLETIONS, &endless(json!({})));
    let (asked, lock) = locks.recv_timeout(DEADLINE).unwrap();
    assert_eq!(asked, "idle moonwell working block");
    rustix::io::ioctl_fionbio(&lock, true).unwrap();
    let is_blocked = || (&lock).read(&mut [0]).is_err();
    std::thread::sleep(Duration::from_millis(200));
    assert!(is_blocked());
    drop(working);
    wait_until("sleep is allowed", || !is_blocked());
}

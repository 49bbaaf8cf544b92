//! The signals that would end the process, for a command that has something to print first.
#![allow(unsafe_code)]

use std::io;
use std::task::Poll;

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, c_int};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub const INTERRUPT: c_int = SIGINT;
const OTHERS: [c_int; 7] = [SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];

pub struct Signals(Vec<(c_int, Signal)>);

/// As `nohup` leaves SIGHUP, which catching it would undo.
fn is_ignored(number: c_int) -> bool {
    // SAFETY: a `sigaction` may be all zeros, and with no new action the call only writes the present one into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    /// Ctrl-C, and perhaps the others.
    pub fn catch(with_others: bool) -> io::Result<Self> {
        let others = OTHERS.into_iter().filter(|&number| with_others && !is_ignored(number));
        let caught =
            [INTERRUPT].into_iter().chain(others).map(|number| Ok((number, signal(SignalKind::from(number))?)));
        caught.collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> c_int {
        std::future::poll_fn(|context| {
            let came = self.0.iter_mut().find_map(|(number, own)| own.poll_recv(context).is_ready().then_some(*number));
            came.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

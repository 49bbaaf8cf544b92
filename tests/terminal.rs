//! What a person sees, through a real pseudo-terminal and an emulator of its screen.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::OFlags;
use rustix::process::{Signal, ioctl_tiocsctty, setsid};
use rustix::pty;

use crate::harness::{Finish, Process, run, tiny_stopping_at};

pub struct Terminal {
    pub process: Process,
    keyboard_and_screen: File,
    emulator: vt100::Parser,
}

#[allow(unsafe_code)]
fn in_own_session(command: &mut Command) -> &mut Command {
    let take_terminal = || Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?);
    // SAFETY: between fork and exec it makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(take_terminal) }
}

impl Terminal {
    pub fn open(mut command: Command) -> Self {
        let (rows, columns) = (200, 400);
        let ours = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC).unwrap();
        pty::grantpt(&ours).and_then(|()| pty::unlockpt(&ours)).unwrap();
        let name = pty::ptsname(&ours, Vec::new()).unwrap();
        let theirs = || File::options().read(true).write(true).open(name.to_str().unwrap()).unwrap();
        command.env("TERM", "xterm").env_remove("NO_COLOR").stdin(theirs()).stdout(theirs()).stderr(theirs());
        let size = rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        rustix::termios::tcsetwinsize(theirs(), size).unwrap();
        // In a session of its own, so that the terminal controls it and turns Ctrl-C into a signal.
        let process = Process::spawn(in_own_session(&mut command));
        Self { process, keyboard_and_screen: ours.into(), emulator: vt100::Parser::new(rows, columns, 0) }
    }

    /// Takes in what the program writes next. `false` once it has exited.
    pub fn advance(&mut self) -> bool {
        let mut bytes = [0; 4096];
        let count = self.keyboard_and_screen.read(&mut bytes).unwrap_or(0);
        self.emulator.process(&bytes[..count]);
        count > 0
    }

    pub fn type_in(&mut self, keys: &str) {
        self.keyboard_and_screen.write_all(keys.as_bytes()).unwrap();
    }

    pub fn wait_for(&mut self, text: &str) {
        while !self.emulator.screen().contents().contains(text) {
            assert!(self.advance(), "it ended without showing {text:?}:\n{}", self.emulator.screen().contents());
        }
    }

    /// Waits for a fresh prompt, types at it, and waits for some text.
    pub fn ask(&mut self, keys: &str, text: &str) {
        let is_prompting =
            |screen: &vt100::Screen| screen.bracketed_paste() && screen.contents().trim_end().ends_with("\n>");
        while !is_prompting(self.emulator.screen()) {
            assert!(self.advance(), "it ended without a prompt:\n{}", self.emulator.screen().contents());
        }
        self.type_in(keys);
        self.wait_for(text);
    }

    pub fn is_dim(&self, text: &str) -> bool {
        let screen = self.emulator.screen();
        let place = screen.rows(0, 400).zip(0..).find_map(|(line, row)| Some((row, line.find(text)? as u16)));
        place.and_then(|(row, column)| screen.cell(row, column)).unwrap().dim()
    }

    /// The screen once the program has exited.
    pub fn last_screen(mut self) -> String {
        while self.advance() {}
        self.process.child.wait().unwrap();
        self.emulator.screen().contents()
    }
}

#[test]
fn a_slow_sweep_shows_a_bar_that_leaves_no_mark_in_the_text() {
    // A trace that nobody reads makes the engine stall once its pipe is full.
    let (model, words) = (tiny_stopping_at(&[]), "--tokens 267 --max-new 200");
    let pipe = model.path().join("trace");
    Command::new("mkfifo").arg(&pipe).succeeds();
    let mut command = run(model.path(), words);
    command.arg("--trace").arg(&pipe);
    // Opened so, it does not wait for a writer.
    let mut trace = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&pipe).unwrap();
    let mut terminal = Terminal::open(command);
    terminal.wait_for(" of 9, token ");
    rustix::fs::fcntl_setfl(&trace, OFlags::empty()).unwrap();
    std::io::copy(&mut trace, &mut std::io::sink()).unwrap();

    let text = |screen: String| screen.split_once('\n').unwrap().1.trim_end().to_owned();
    assert_eq!(text(terminal.last_screen()), text(Terminal::open(run(model.path(), words)).last_screen()));
}

#[test]
fn ctrl_c_still_prints_the_json() {
    let model = tiny_stopping_at(&[]);
    let mut terminal = Terminal::open(run(model.path(), "--tokens 267 --json"));
    terminal.wait_for("context");
    terminal.process.signal(Signal::INT);
    assert!(terminal.last_screen().contains(r#""finish_reason":"cancelled""#));
}

#[test]
fn the_models_control_characters_reach_a_pipe_but_not_a_terminal() {
    let (model, words) = (tiny_stopping_at(&[]), "--tokens 267 --max-new 300 --temperature 9 --seed 1");
    let piped = run(model.path(), words).succeeds().out;
    let is_command = |c: &char| c.is_control() && !['\n', '\r', '\t'].contains(c);
    assert!(piped.chars().any(|c| is_command(&c)));
    let screen = Terminal::open(run(model.path(), words)).last_screen();
    assert_eq!(screen.matches('?').count(), piped.matches('?').count() + piped.chars().filter(is_command).count());
}

#[test]
fn a_file_that_cannot_be_read_or_written_ends_no_chat() {
    let mut command = crate::harness::moonwell();
    command.args(["chat", "--no-history"]);
    let mut terminal = Terminal::open(command);
    terminal.wait_for("> ");
    terminal.ask("/image missing.png\r", "missing.png");
    terminal.ask("/save /no/such/folder/chat.md\r", "cannot write");
    terminal.ask("/think\r", "thinking is max");
}

//! The `moonwell` command: flags, progress and printing. Text goes to standard output, all else to standard error.

mod bench;
mod chat;
mod convert;
mod deltafin;
mod input;
mod meter;
mod models;
mod options;
mod plan;
mod progress;
mod pull;
mod reply;
mod run;
mod serve;
mod tokenize;
mod transcript;
mod upkeep;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

/// Run Kimi K3 exactly on one laptop or workstation.
#[derive(Parser)]
#[command(name = "moonwell", version, max_term_width = 100)]
enum Command {
    /// Complete raw text, or with --chat answer it
    Run(Box<run::Run>),
    /// Hold a conversation in the terminal
    Chat(chat::Chat),
    /// Serve OpenAI's API over HTTP
    Serve(serve::Serve),
    /// Download a model into the store; K3 unless another is named
    Pull(pull::Pull),
    /// Make a model and its mirrors the default, copying nothing
    Use(upkeep::Use),
    /// Show what is local
    Status(upkeep::Status),
    /// Check what is local, and repair the store
    Verify(upkeep::Verify),
    /// Delete a model's downloads
    Remove(upkeep::Remove),
    /// Turn standard input into a JSON array of token ids
    Tokenize(tokenize::Tokenize),
    /// Build a smaller spine in the store
    Convert(convert::Convert),
    /// Forecast what will fit and how fast it will be; for K3 unless another model is named
    Plan(plan::Plan),
    /// Measure speed against this machine's limits
    Bench(bench::Bench),
}

/// Writes a line to standard error. Nothing can be done if that fails.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "moonwell: {line}");
}

fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Passes on what our own libraries log. Others' may hold signed addresses.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("moonwell")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            say(format_args!("{}{}", if record.level() <= log::Level::Warn { "warning: " } else { "" }, record.args()));
        }
    }

    fn flush(&self) {}
}

fn dispatch() -> Result<ExitCode> {
    let _ = log::set_logger(&Logger).map(|()| log::set_max_level(log::LevelFilter::Info));
    let matches = deltafin::add_defaults(Command::command())?.get_matches();
    match Command::from_arg_matches(&matches)? {
        Command::Run(run) => return run.execute(),
        Command::Chat(command) => command.execute(),
        Command::Serve(command) => command.execute(),
        Command::Pull(command) => command.execute(),
        Command::Use(command) => command.execute(),
        Command::Status(command) => command.execute(),
        Command::Verify(command) => command.execute(),
        Command::Remove(command) => command.execute(),
        Command::Tokenize(command) => command.execute(),
        Command::Convert(command) => command.execute(),
        Command::Plan(command) => command.execute(),
        Command::Bench(command) => command.execute(),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    dispatch().unwrap_or_else(|error| {
        // Whoever was reading, such as `head`, has all that they wanted.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

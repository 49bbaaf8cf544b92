//! The `moonwell` command: flags, progress and printing. Text goes to standard output, all else to standard error.

mod bench;
mod deltafin;
mod input;
mod options;
mod progress;
mod run;
mod tokenize;
mod transcript;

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
    /// Turn standard input into a JSON array of token ids
    Tokenize(tokenize::Tokenize),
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

fn dispatch() -> Result<ExitCode> {
    let matches = deltafin::add_defaults(Command::command())?.get_matches();
    match Command::from_arg_matches(&matches)? {
        Command::Run(run) => run.execute(),
        Command::Tokenize(tokenize) => tokenize.execute().map(|()| ExitCode::SUCCESS),
        Command::Bench(bench) => bench.execute().map(|()| ExitCode::SUCCESS),
    }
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

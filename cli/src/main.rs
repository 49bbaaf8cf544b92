//! The `moonwell` command: flags, progress and printing. Text goes to standard output, all else to standard error.

mod ask;
mod batch;
mod bench;
mod chat;
mod choose;
mod closed;
mod convert;
mod defaults;
mod deltafin;
mod doctor;
mod ignored;
mod input;
mod listen;
mod meter;
mod models;
mod options;
mod plan;
mod process;
mod progress;
mod pull;
mod remove;
mod reply;
mod run;
mod score;
mod serve;
mod share;
mod signals;
mod start;
mod status;
mod tokenize;
mod transcript;
mod verify;
mod worker;
mod workers;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, FromArgMatches, Parser};

const K3: &str = "hf://moonshotai/Kimi-K3";
/// What shells report for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;
/// And for one whose reader has left.
const BROKEN_PIPE: u8 = 141;

const EXAMPLES: &str = "Examples:
  moonwell run --chat \"What is 17 + 25?\"    Try the tiny built-in model
  moonwell plan                             See how K3 would run here
  moonwell pull && moonwell chat            Download K3, and talk to it";

/// Run Kimi K3 exactly on your own laptops and workstations.
#[derive(Parser)]
#[command(name = "moonwell", version, max_term_width = 100, after_help = EXAMPLES)]
enum Command {
    /// Complete raw text, or with --chat answer it
    Run(Box<run::Run>),
    /// Hold a conversation in the terminal
    Chat(chat::Chat),
    /// Serve OpenAI's and Anthropic's APIs over HTTP
    Serve(serve::Serve),
    /// Answer a file of requests, many at once
    Batch(batch::Batch),
    /// Give the perplexity of a text, and the logprob of each of its tokens
    Score(score::Score),
    /// Download a model and its drafter into the store; K3 unless another is named
    Pull(pull::Pull),
    /// Serve the model's files, for another machine to pull
    Share(share::Share),
    /// Take a share of the model, for another machine's commands; K3 unless another is named
    Worker(worker::Worker),
    /// Make a model and its mirrors the default, copying nothing
    Use(choose::Use),
    /// Show what is local
    Status(status::Status),
    /// Check what is local, and repair the store
    Verify(verify::Verify),
    /// Delete a model's downloads
    Remove(remove::Remove),
    /// Turn standard input into a JSON array of token ids
    Tokenize(tokenize::Tokenize),
    /// Build a smaller spine in the store
    Convert(convert::Convert),
    /// Forecast what will fit and how fast it will be; for K3 unless another model is named
    Plan(plan::Plan),
    /// Measure speed against this machine's limits
    Bench(bench::Bench),
    /// Check that this machine runs the model rightly, and print a report to pass on
    Doctor(doctor::Doctor),
    /// Print a script that completes moonwell's commands and options in a shell
    #[command(after_help = "Example, for ~/.bashrc: source <(moonwell completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Writes a line to standard error. Nothing can be done if that fails.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "moonwell: {line}");
}

fn print(line: impl std::fmt::Display) -> Result<()> {
    closed::check_stdout()?;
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

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // Not straight to standard output, where a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "moonwell", &mut script);
    print(String::from_utf8(script)?.trim_end())
}

/// clap repeats what it cannot place, which may be an address with a password.
fn exit_without_secrets(mut error: clap::Error) -> ! {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
        if let Some(ContextValue::String(typed)) = error.get(kind) {
            let shown = moonwell_storage::without_secrets(typed);
            if shown != *typed {
                error.remove(ContextKind::Suggested);
                error.insert(kind, ContextValue::String(shown));
            }
        }
    }
    error.exit()
}

fn dispatch() -> Result<ExitCode> {
    let _ = log::set_logger(&Logger).map(|()| log::set_max_level(log::LevelFilter::Info));
    let matches = ignored::hide(deltafin::add_defaults(Command::command())?).try_get_matches();
    let matches = matches.and_then(|matches| ignored::refuse(&matches).map(|()| matches));
    let matches = matches.unwrap_or_else(|error| exit_without_secrets(error));
    match Command::from_arg_matches(&matches)? {
        Command::Run(run) => return run.execute(),
        Command::Doctor(command) => return command.execute(matches.subcommand().expect("it is `doctor`").1),
        Command::Chat(command) => command.execute(matches.subcommand().expect("it is `chat`").1),
        Command::Serve(command) => command.execute(),
        Command::Batch(command) => command.execute(),
        Command::Score(command) => command.execute(),
        Command::Pull(command) => command.execute(),
        Command::Share(command) => command.execute(),
        Command::Worker(command) => command.execute(),
        Command::Use(command) => command.execute(),
        Command::Status(command) => command.execute(),
        Command::Verify(command) => command.execute(),
        Command::Remove(command) => command.execute(),
        Command::Tokenize(command) => command.execute(),
        Command::Convert(command) => command.execute(),
        Command::Plan(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Completions { shell } => print_completions(shell),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    process::prepare();
    dispatch().unwrap_or_else(|error| {
        // Whoever was reading, such as `head`, has all that they wanted, and needs no message.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return BROKEN_PIPE.into();
        }
        say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

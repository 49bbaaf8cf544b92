//! Flags that a command would ignore, and so refuses. A variable is meant for whichever commands can use it.

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

/// Commands, their options, and why.
const NEVER: &[(&str, &str, &str)] = &[
    ("pull verify remove tokenize plan share", "cache_size", "give it to `use`, or the commands that run the model"),
    ("verify remove tokenize share", "keep_free", "give it to the commands that run or pull the model"),
    ("verify remove tokenize", "limit_rate", "give it to the commands that run or pull the model"),
    ("serve batch", "profile", "use it with run, chat or bench"),
    ("score", "profile draft drafter", "it generates nothing"),
    ("score", "context", "use --window"),
    ("plan", "draft", "it forecasts with drafts and without"),
    ("bench", "draft", "it has drafts only with --acceptance"),
    ("verify remove tokenize convert share", "drafter", "give it to the commands that run or pull the model"),
    ("bench", "drafter", "only the synthetic model's own can be measured, with --acceptance"),
    ("doctor", "drafter", "it checks the model alone"),
    ("worker", "drafter draft context sweep_rows", "give it to the command that has --worker"),
    ("plan", "approx", "its speeds are for exact arithmetic"),
];

const NOT_SAMPLED: &str = "nothing is sampled; add --temperature 1";

type Condition = fn(&ArgMatches) -> bool;

const WHEN: &[(&str, &str, Condition, &str)] = &[
    ("run", "think think_budget", |given| !given.get_flag("chat"), "raw text has no thinking; add --chat"),
    ("run", "top_p seed", |given| !is_set(given, "temperature"), NOT_SAMPLED),
    ("chat", "top_p seed", |given| !is_set(given, "temperature") && !is_flag(given, "resume"), NOT_SAMPLED),
    (
        "run chat serve batch",
        "state_size",
        |given| is(given, "state", "memory") || is(given, "state", "off"),
        "no state goes to disk",
    ),
    (
        "run chat serve batch score bench plan worker",
        "gpu gpu_memory cpu_help",
        |given| is(given, "device", "cpu"),
        "no GPU is used",
    ),
    ("doctor", "mirror cache_size keep_free limit_rate", |given| !is_flag(given, "model"), "add --model"),
    ("plan", "upload_rate", |given| is_flag(given, "ram") && !is_flag(given, "vram"), "add --vram"),
    ("plan", "device threads gpu to", |given| is_flag(given, "ram"), "--ram describes another machine"),
    (
        "bench",
        "prefill",
        |given| is(given, "only", "kernels") || is(given, "only", "decode"),
        "--only leaves prefill out",
    ),
    (
        "bench",
        "decode warm_up streams acceptance",
        |given| is(given, "only", "kernels") || is(given, "only", "prefill"),
        "--only leaves decoding out",
    ),
    ("bench", "trace profile worker", |given| is(given, "only", "kernels"), "--only leaves the model out"),
];

pub fn is_flag(given: &ArgMatches, option: &str) -> bool {
    given.value_source(option) == Some(ValueSource::CommandLine)
}

fn is_set(given: &ArgMatches, option: &str) -> bool {
    given.value_source(option).is_some_and(|source| source != ValueSource::DefaultValue)
}

fn is(given: &ArgMatches, option: &str, value: &str) -> bool {
    is_flag(given, option)
        && given.get_raw(option).is_some_and(|mut raw| raw.any(|raw| raw.eq_ignore_ascii_case(value)))
}

/// Takes out of each command's help what it never uses.
pub fn hide(mut command: Command) -> Command {
    for (commands, options, _) in NEVER {
        for name in commands.split(' ') {
            let hide =
                |arg: clap::Arg| if options.split(' ').any(|id| arg.get_id() == id) { arg.hide(true) } else { arg };
            command = command.mut_subcommand(name, |command| command.mut_args(hide));
        }
    }
    command
}

pub fn refuse(matches: &ArgMatches) -> Result<(), clap::Error> {
    let Some((name, given)) = matches.subcommand() else { return Ok(()) };
    let always: Condition = |_| true;
    let rules = NEVER
        .iter()
        .map(|&(commands, options, reason)| (commands, options, always, reason))
        .chain(WHEN.iter().copied());
    for (_, options, holds, reason) in rules.filter(|(commands, ..)| commands.split(' ').any(|command| command == name))
    {
        if let Some(option) = options.split(' ').find(|option| is_flag(given, option)).filter(|_| holds(given)) {
            let message = format!("`{name}` would ignore --{}: {reason}\n", option.replace('_', "-"));
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        }
    }
    Ok(())
}

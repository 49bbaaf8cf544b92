//! `moonwell convert`: a smaller spine, kept in the store.

use anyhow::Result;
use moonwell_engine::{Awake, Install, Model, SpineForm};
use moonwell_storage::size;

use crate::meter::Meter;
use crate::models::ModelOptions;
use crate::options::{SPINES, one_of, parse_size};
use crate::say;

/// A band before and after, and the process without any.
const WORKER_BYTES: u64 = 150_000_000;
const PROCESS_BYTES: u64 = 400_000_000;
pub const USUAL_MEMORY: u64 = 2_000_000_000;

#[derive(clap::Args)]
#[command(
    after_help = "Stop it at any time: run again, it goes on. Later commands use a packed spine, and an int8 one only if asked."
)]
pub struct Convert {
    /// The form to build
    #[arg(long = "spine", value_name = "SPINE", default_value = "packed", ignore_case = true, value_parser = one_of(&SPINES[2..]))]
    form: SpineForm,
    /// A ceiling for the whole process [default: 2GB]
    #[arg(long, env = "MOONWELL_MEMORY", value_name = "SIZE", default_value_t = USUAL_MEMORY, hide_default_value = true, value_parser = parse_size)]
    memory: u64,
    #[command(flatten)]
    model: ModelOptions,
}

impl Convert {
    pub fn execute(self) -> Result<()> {
        let install = self.model.open(&self.model.required_choice()?)?;
        build(&install, &self.model.agreed_model(&install, None)?, self.form, self.memory)
    }
}

pub fn build(install: &Install, model: &Model, form: SpineForm, memory: u64) -> Result<()> {
    let _awake = Awake::keep();
    // One more than the cores, as each also waits for the drive.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = (memory.saturating_sub(PROCESS_BYTES) / WORKER_BYTES).clamp(1, cores.min(9) as u64 + 1);
    let meter = Meter::new();
    let [before, after] = install.convert(model, form, workers as usize, |bytes, total| meter.advance(bytes, total))?;
    drop(meter);
    let name = form.name();
    let share = 100.0 * after as f64 / before as f64;
    let usage = match form {
        SpineForm::Int8 => {
            "it is not exact, so it is used only with --spine int8, or after `moonwell use --spine int8`"
        }
        _ => "it is now the default",
    };
    say(format_args!("the {name} spine is {}, {share:.1}% of {}; {usage}", size(after), size(before)));
    Ok(())
}

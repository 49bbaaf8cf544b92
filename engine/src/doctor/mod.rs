//! Checks for `moonwell doctor`, which alone may call this. What they find goes into bug reports, so it holds no paths.

mod devices;
mod known;

use std::path::Path;

use moonwell_storage::drives::{reads_directly, time};
use moonwell_storage::store::free_space;
use sysinfo::{CpuRefreshKind, System};

pub use self::devices::devices;
pub use self::known::{known_outputs, known_rows};
use crate::api::Settings;
use crate::backend::cpu;
use crate::error::{Result, size};
use crate::scheduler::{Event, Reply, Request, Token};
use crate::text::Prompt;
use crate::weights::Machine;

/// Bytes of a read that is tried.
const SAMPLE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It costs speed, or proves nothing.
    Warning,
    Failed,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Finding {
    pub subject: String,
    pub check: String,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<&'static str>,
}

/// Is told of each finding as it is made.
pub type Report<'a> = &'a mut dyn FnMut(Finding);

/// A status, what was found, and what to do about it.
struct Verdict(Status, String, Option<&'static str>);

impl Verdict {
    fn ok(detail: impl ToString) -> Self {
        Self(Status::Ok, detail.to_string(), None)
    }

    fn warning(detail: impl ToString, remedy: &'static str) -> Self {
        Self(Status::Warning, detail.to_string(), Some(remedy))
    }

    fn failed(detail: impl ToString, remedy: &'static str) -> Self {
        Self(Status::Failed, detail.to_string(), Some(remedy))
    }

    fn of(self, subject: &str, check: &str) -> Finding {
        Finding { subject: subject.into(), check: check.into(), status: self.0, detail: self.1, remedy: self.2 }
    }
}

pub fn machine(report: Report) -> Result<()> {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let chip = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
    let threads = Settings::default().thread_count();
    let machine = Machine::here(cpu::open(1)?.info(), threads);
    let name = System::long_os_version().unwrap_or_default();
    let facts = [
        ("system", format!("{name}, kernel {}", System::kernel_version().unwrap_or_default())),
        ("processor", format!("{chip} ({}), {threads} threads", std::env::consts::ARCH)),
        ("memory", format!("{}, of which {} can be spared now", size(machine.ram), size(machine.safe_ceiling()))),
    ];
    facts.into_iter().for_each(|(check, fact)| report(Verdict::ok(fact).of("machine", check)));
    Ok(())
}

/// Writes a file there for a moment.
pub fn drive(name: &str, folder: &Path, report: Report) {
    let speed = || {
        let free = free_space(folder)?;
        Ok(Verdict::ok(format!("{}/s, with {} free", size(time(folder, None, free / 4)?), size(free))))
    };
    report(on_drive(folder, speed()).of(name, "speed"));
    let read = reads_directly(folder, &mut vec![0; SAMPLE]).map(|is_direct| match is_direct {
        true => Verdict::ok("they work"),
        false => Verdict::warning(
            "its file system refuses them, so weights are copied through the page cache",
            "keep the model on ext4, XFS or APFS, on a local drive",
        ),
    });
    report(on_drive(folder, read).of(name, "direct reads"));
}

pub fn missing_drive(name: &str, report: Report) {
    report(Verdict::failed("it is missing", "connect it; `moonwell status` names it").of(name, "connection"));
}

fn on_drive(folder: &Path, outcome: moonwell_storage::Result<Verdict>) -> Verdict {
    outcome.unwrap_or_else(|error| {
        let cause = error.to_string().replace(&folder.display().to_string(), "it");
        Verdict::failed(cause, "plug it in, and see that you can write to it; `moonwell status` names the folders")
    })
}

fn request(prompt: &[u32], reply: usize) -> Request {
    Request { max_tokens: Some(reply), is_endless: true, ..Request::new(Prompt::raw(prompt.into())) }
}

/// Those of its prompt first, if that is scored.
fn tokens(mut reply: Reply) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    loop {
        match reply.wait()? {
            Event::PromptToken(token) | Event::Token(token) => tokens.push(token),
            Event::Finished(..) => return Ok(tokens),
            _ => {}
        }
    }
}

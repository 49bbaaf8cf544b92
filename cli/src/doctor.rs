//! `moonwell doctor`: whether this machine runs the model rightly, as a report to pass on.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, Args};
use moonwell_engine::SpineForm;
use moonwell_engine::doctor::{self, Finding, Report, Status};
use moonwell_storage::size;
use moonwell_storage::store::{Choice, drive_of};
use serde_json::json;

use crate::ignored::is_flag;
use crate::models::{ModelOptions, home};
use crate::options::EngineOptions;
use crate::{K3, print, say};

#[derive(Args)]
#[command(after_help = "Example, to check the real weights too: moonwell doctor --model K3")]
#[command(mut_arg("model", |model| model.help("Also hold this copy of K3 to other engines' outputs; K3 is Moonshot's")))]
pub struct Doctor {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Doctor {
    pub fn execute(self, given: &ArgMatches) -> Result<ExitCode> {
        // First, so that any question is asked before the wait.
        let model = is_flag(given, "model").then(|| self.agreed_model()).transpose()?;
        let settings = EngineOptions::from_variables()?.settings();
        let version = env!("CARGO_PKG_VERSION");
        let mut findings: Vec<Finding> = Vec::new();
        // As they come, in case a driver brings the process down.
        let report: Report = &mut |finding| {
            if !self.json {
                let is_new = findings.last().is_none_or(|last| last.subject != finding.subject);
                let title = if findings.is_empty() { format!("moonwell {version}\n") } else { String::new() };
                let _ = print(format_args!("{title}{}", lines(&finding, is_new)));
            }
            findings.push(finding);
        };
        doctor::machine(report)?;
        let home = home();
        doctor::drive("the store's drive", home.path(), report);
        // A store that cannot be read is for `status` to explain.
        let stores = home.stores().unwrap_or_default();
        let others = stores.iter().flat_map(|store| store.roots().into_iter().skip(1));
        let mut is_connected = BTreeMap::<_, bool>::new();
        others.for_each(|root| *is_connected.entry(drive_of(&root).to_owned()).or_insert(true) &= root.is_dir());
        for ((folder, is_connected), name) in is_connected.iter().zip((2..).map(|number| format!("drive {number}"))) {
            if *is_connected { doctor::drive(&name, folder, report) } else { doctor::missing_drive(&name, report) }
        }
        doctor::devices(home.path(), report)?;
        let outcome = model.map_or(Ok(()), |model| {
            say("running the known prompts, which takes 12 sweeps of the model");
            doctor::known_outputs(model, &settings, report)
        });

        let failures = findings.iter().filter(|finding| finding.status == Status::Failed).count();
        let has_passed = failures == 0 && outcome.is_ok();
        if self.json {
            print(json!({"version": version, "passed": has_passed, "findings": findings}))?;
        } else if outcome.is_ok() {
            print(if has_passed {
                "\nNo check failed.".into()
            } else {
                format!("\n{failures} of the checks failed.")
            })?;
        }
        outcome?;
        Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn agreed_model(&self) -> Result<moonwell_engine::Model> {
        let mut choice = self.model.required_choice()?;
        if choice.model.eq_ignore_ascii_case("K3") && !Path::new(&choice.model).exists() {
            choice = Choice { model: K3.into(), ..choice };
        }
        let install = self.model.open_with(&choice, SpineForm::Auto, false)?;
        let model = install.model()?;
        if let Some(coverage) = install.coverage(&model).filter(|coverage| coverage.missing > 0) {
            let most = coverage.missing.min(coverage.missing_spine + doctor::known_rows() as u64 * coverage.each_token);
            self.model.confirm(&format!("the known prompts will download up to about {}", size(most)))?;
        }
        Ok(model)
    }
}

fn lines(Finding { subject, check, status, detail, remedy }: &Finding, has_heading: bool) -> String {
    let heading = if has_heading { format!("\n{subject}\n") } else { String::new() };
    let status = match status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
    };
    let remedy = remedy.map(|remedy| format!("\n{:11}remedy: {remedy}", "")).unwrap_or_default();
    format!("{heading}  {status:9}{check}: {detail}{remedy}")
}

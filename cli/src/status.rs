//! `moonwell status`: what is local.

use anyhow::Result;
use clap::Args;
use moonwell_engine::install::{PUBLISHED, Spines};
use moonwell_engine::{Divisions, States};
use moonwell_storage::size;
use moonwell_storage::store::drive_of;
use serde_json::json;

use crate::models::{default_choice, home, limits_of, shown};
use crate::print;
use crate::pull::describe_drive;

#[derive(Args)]
pub struct Status {
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn execute(self) -> Result<()> {
        let home = home();
        let choice = default_choice()?;
        let default = choice.as_ref().map(shown);
        let limits = choice.as_ref().map(limits_of).unwrap_or_default();
        let spine = choice.and_then(|choice| choice.spine);
        let stores = home.stores()?;
        let mut models = Vec::new();
        let mut text = format!(
            "store: {}\ndefault model: {}",
            home.path().display(),
            default.as_ref().map_or("none".into(), |all| all.join(", with "))
        );
        text.extend(spine.iter().map(|spine| format!(", on its {spine} spine")));
        text += &limits;
        for store in &stores {
            let identity = store.identity();
            let folders = store.roots();
            let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
            text += &format!("\n\n{identity}\n  in {}\n  ", folders.join("\n  and "));
            let mut drives = Vec::new();
            for drive in store.drives()? {
                let bytes = store.bytes_on(&drive.folder);
                let is_missing = store.roots().iter().any(|root| drive_of(root) == drive.folder && !root.is_dir());
                let held = if is_missing { "it is missing".into() } else { format!("it has {}", size(bytes)) };
                if drive.rate > 0 {
                    text += &format!("{}; {held}\n  ", describe_drive(&drive));
                }
                let rate = Some(drive.rate).filter(|&rate| rate > 0);
                let folder = drive.folder.to_string_lossy();
                drives.push(json!({"folder": folder, "share": drive.share, "rate": rate, "bytes": bytes, "missing": is_missing}));
            }
            match store.usage() {
                Ok(usage) => {
                    let missing = usage.total - usage.pulled - usage.cached;
                    let [total, pulled, cached, lacking] = [usage.total, usage.pulled, usage.cached, missing].map(size);
                    text += &match missing {
                        0 => format!("complete: {total}"),
                        _ if PUBLISHED.iter().any(|published| published.drafter == identity) => {
                            format!("{pulled} pulled of a drafter, which needs no embedding of its own")
                        }
                        _ if Divisions::at(&home, &identity).pulled().is_ok_and(|it| it.is_some()) => {
                            format!("{pulled} pulled and {cached} cached, of {total} that several machines share")
                        }
                        _ => format!("{pulled} pulled and {cached} cached, of {total}; {lacking} to go"),
                    };
                    models.push(json!({"model": identity, "folders": folders, "drives": drives, "total": usage.total, "pulled": usage.pulled, "cached": usage.cached}));
                }
                Err(error) => {
                    text += &error.to_string();
                    models.push(
                        json!({"model": identity, "folders": folders, "drives": drives, "error": error.to_string()}),
                    );
                }
            }
        }
        let mut spines = Vec::new();
        for Spines { model, forms, bytes, blob_store } in Spines::all(&home)? {
            let names = if forms.is_empty() { "unfinished".into() } else { forms.join(", ") };
            text += &format!("\n\nconverted spines of {model}\n  {names}: {}", size(bytes));
            let mut drives = Vec::new();
            for drive in blob_store.listed_drives()? {
                let bytes = blob_store.bytes_on(&drive.folder);
                let share = drive.spine_share().min(1.0);
                text += &format!(
                    "\n  {}: {:.0}% of the row blocks; it has {}",
                    drive.folder.display(),
                    100.0 * share,
                    size(bytes)
                );
                drives.push(json!({"folder": drive.folder.to_string_lossy(), "share": share, "bytes": bytes}));
            }
            spines.push(json!({"model": model, "forms": forms, "bytes": bytes, "drives": drives}));
        }
        let states = States::of(&home).bytes();
        if states > 0 {
            text += &format!("\n\nsaved states: {}", size(states));
        }
        if self.json {
            let default = default.map(|all| json!({"model": all[0], "mirrors": all[1..], "spine": spine}));
            print(
                json!({"home": home.path().to_string_lossy(), "default": default, "models": models, "spines": spines, "states": states}),
            )?;
        } else {
            print(text)?;
        }
        Ok(stores.iter().try_for_each(|store| store.check_drives())?)
    }
}

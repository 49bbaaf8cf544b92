//! `moonwell status`: what is local.

use anyhow::Result;
use clap::Args;
use moonwell_engine::States;
use moonwell_engine::install::{PUBLISHED, Spines};
use moonwell_storage::size;
use serde_json::json;

use crate::models::{default_choice, home, shown};
use crate::print;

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
        let spine = choice.and_then(|choice| choice.spine);
        let stores = home.stores()?;
        let mut models = Vec::new();
        let mut text = format!(
            "store: {}\ndefault model: {}",
            home.path().display(),
            default.as_ref().map_or("none".into(), |all| all.join(", with "))
        );
        text.extend(spine.iter().map(|spine| format!(", on its {spine} spine")));
        for store in &stores {
            let identity = store.identity();
            let folders = store.roots();
            let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
            text += &format!("\n\n{identity}\n  in {}\n  ", folders.join("\n  and "));
            match store.usage() {
                Ok(usage) => {
                    let missing = usage.total - usage.pulled - usage.cached;
                    let [total, pulled, cached, lacking] = [usage.total, usage.pulled, usage.cached, missing].map(size);
                    text += &match missing {
                        0 => format!("complete: {total}"),
                        _ if PUBLISHED.iter().any(|published| published.drafter == identity) => {
                            format!("{pulled} pulled of a drafter, which needs no embedding of its own")
                        }
                        _ => format!("{pulled} pulled and {cached} cached, of {total}; {lacking} to go"),
                    };
                    models.push(json!({"model": identity, "folders": folders, "total": usage.total, "pulled": usage.pulled, "cached": usage.cached}));
                }
                Err(error) => {
                    text += &error.to_string();
                    models.push(json!({"model": identity, "folders": folders, "error": error.to_string()}));
                }
            }
        }
        let mut spines = Vec::new();
        for Spines { model, forms, bytes, .. } in Spines::all(&home)? {
            let names = if forms.is_empty() { "unfinished".into() } else { forms.join(", ") };
            text += &format!("\n\nconverted spines of {model}\n  {names}: {}", size(bytes));
            spines.push(json!({"model": model, "forms": forms, "bytes": bytes}));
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

//! `moonwell use`, `status`, `verify` and `remove`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use moonwell_engine::install::Spines;
use moonwell_engine::{STATES, registry};
use moonwell_storage::size;
use moonwell_storage::store::{Choice, Recorded};
use serde_json::json;

use crate::meter::Meter;
use crate::models::{ModelOptions, default_choice, home, remember};
use crate::{deltafin, print, say};

#[derive(Args)]
#[command(after_help = "Example: moonwell use --model /Volumes/A/k3 --mirror /Volumes/B/k3")]
pub struct Use {
    #[command(flatten)]
    model: ModelOptions,
}

impl Use {
    pub fn execute(self) -> Result<()> {
        let choice = self.model.fresh_choice()?;
        let install = self.model.open(&choice)?;
        install.model()?;
        install.check_mirrors()?;
        remember(&choice)?;
        say(format_args!("the default model is now {}", shown(&choice).join(", with ")));
        Ok(())
    }
}

/// A choice's addresses, without their secrets, even if their drives are unplugged.
fn shown(choice: &Choice) -> Vec<String> {
    let registry = registry();
    let show = |address: &String| match registry.open(address) {
        Ok(source) => source.to_string(),
        Err(error) => format!("a source that fails ({error})"),
    };
    [&choice.model].into_iter().chain(&choice.mirrors).map(show).collect()
}

#[derive(Args)]
pub struct Status {
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn execute(self) -> Result<()> {
        let (home, default) = (home(), default_choice()?.map(|choice| shown(&choice)));
        let stores = home.stores()?;
        let mut models = Vec::new();
        let mut text = format!(
            "store: {}\ndefault model: {}",
            home.path().display(),
            default.as_ref().map_or("none".into(), |all| all.join(", with "))
        );
        for store in &stores {
            let (identity, folders) = (store.identity(), store.roots());
            let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
            text += &format!("\n\n{identity}\n  in {}\n  ", folders.join("\n  and "));
            match store.usage() {
                Ok(usage) => {
                    let missing = usage.total - usage.pulled - usage.cached;
                    let [total, pulled, cached, lacking] = [usage.total, usage.pulled, usage.cached, missing].map(size);
                    text += &match missing {
                        0 => format!("complete: {total}"),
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
        let states: u64 = home.shelf(STATES).entries().iter().map(|file| file.size).sum();
        text.extend((states > 0).then(|| format!("\n\nsaved states: {}", size(states))));
        if self.json {
            let default = default.map(|all| json!({"model": all[0], "mirrors": all[1..]}));
            print(
                json!({"home": home.path().to_string_lossy(), "default": default, "models": models, "spines": spines, "states": states}),
            )?;
        } else {
            print(text)?;
        }
        Ok(stores.iter().try_for_each(|store| store.check_drives())?)
    }
}

#[derive(Args)]
#[command(after_help = "Example: moonwell verify --record --model /Volumes/A/k3")]
pub struct Verify {
    /// Take checksums of your own folders, which later reads are held to; nothing is written into them
    #[arg(long)]
    record: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Verify {
    pub fn execute(self) -> Result<()> {
        let (install, meter) = (self.model.open(&self.model.required_choice()?)?, Meter::new());
        let report = install.verify(self.record, |bytes, total| meter.advance(bytes, total))?;
        drop(meter);
        print(format_args!("checked {}", size(report.checked)))?;
        let unproved = if self.record {
            "are recorded as they are now"
        } else {
            "match the checksums taken when they were stored"
        };
        for (files, what) in [
            (&report.proved, "match their published sha256".into()),
            (
                &report.unproved,
                format!(
                    "{unproved}, but are not proved to be the published ones: they are partial, or no source gives a sha256"
                ),
            ),
            (&report.unchecked, "have no checksums to check; `moonwell verify --record` takes some".into()),
            (&report.repaired, format!("were damaged, and are repaired: {}", report.repaired.join(", "))),
        ] {
            if !files.is_empty() {
                print(format_args!("{} of the files {what}", files.len()))?;
            }
        }
        report.faults.iter().try_for_each(print)?;
        ensure!(report.faults.is_empty(), "{} of the files are damaged and could not be repaired", report.faults.len());
        install.model()?;
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "Example: moonwell remove --cache")]
pub struct Remove {
    /// Only the cache of experts, keeping what was pulled
    #[arg(long)]
    cache: bool,
    /// Only the spines that `convert` built
    #[arg(long, conflicts_with = "cache")]
    spines: bool,
    /// Only the saved states, of every model
    #[arg(long, conflicts_with_all = ["cache", "spines"])]
    states: bool,
    #[command(flatten)]
    model: ModelOptions,
}

impl Remove {
    pub fn execute(self) -> Result<()> {
        if self.states {
            return Ok(home().shelf(STATES).remove().inspect(|()| say("removed the saved states"))?);
        }
        let (choice, home, registry) = (self.model.required_choice()?, home(), registry());
        let (mut stores, mut folders) = (Vec::new(), Vec::new());
        for address in [&choice.model].into_iter().chain(&choice.mirrors).map(|address| deltafin::redirect(address)) {
            match registry.folder(&address) {
                Some(path) => folders.extend(Recorded::open(&home, path)),
                // Only the first remote copy has a store.
                None if stores.is_empty() => stores.push(home.find(&*registry.open(&address)?)?),
                None => {}
            }
        }
        let (store, name) = (stores.pop().flatten(), shown(&choice).swap_remove(0));
        let is_this = |default: &Choice| {
            let stored =
                registry.open(&deltafin::redirect(&default.model)).ok().and_then(|source| home.find(&*source).ok()?);
            default.model == choice.model
                || shown(default)[0] == name
                || stored.zip(store.as_ref()).is_some_and(|(a, b)| a.identity() == b.identity())
        };
        let is_default = home.default_choice()?.is_some_and(|default| is_this(&default));
        let folder = registry.folder(&choice.model).and_then(|path| path.canonicalize().ok());
        let names = [
            Some(name.clone()),
            store.as_ref().map(|store| store.identity()),
            folder.map(|path| path.display().to_string()),
        ];
        let spines = Spines::all(&home)?.into_iter().find(|spines| names.contains(&Some(spines.model.clone())));
        if self.spines {
            let spines = spines.with_context(|| format!("no spine has been converted from {name}"))?;
            spines.shelf.remove()?;
            say(format_args!("removed {} of converted spines", size(spines.bytes)));
            return Ok(());
        }
        if let Some(store) = &store {
            let usage = store.usage()?;
            if self.cache {
                store.clear_cache()?;
                say(format_args!("removed {} of cached experts", size(usage.cached)));
            } else {
                self.model.confirm(&format!(
                    "this deletes the {} stored of {}",
                    size(usage.pulled + usage.cached),
                    store.identity()
                ))?;
                store.remove()?;
                home.allow(&store.identity(), false)?;
            }
        }
        let mut has_removed = store.is_some();
        if !self.cache {
            has_removed |= spines.map(|spines| spines.shelf.remove()).transpose()?.is_some();
            for folder in folders {
                has_removed |= folder.forget()?;
            }
            if is_default {
                home.set_default(None)?;
            }
            has_removed |= is_default;
        }
        ensure!(has_removed, "nothing is stored of {name}; `moonwell status` lists what is");
        if !self.cache {
            say(format_args!("forgot {name}; folders of your own are untouched"));
        }
        Ok(())
    }
}

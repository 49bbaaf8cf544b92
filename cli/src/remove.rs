//! `moonwell remove`: deleting what the store holds of a model.

use anyhow::{Context, Result, ensure};
use clap::Args;
use moonwell_engine::install::Spines;
use moonwell_engine::{STATES, registry};
use moonwell_storage::size;
use moonwell_storage::store::{Choice, Home, Recorded, Store};

use crate::models::{ModelOptions, home, shown};
use crate::{deltafin, say};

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

/// What the store's folder has of one model.
struct Traces {
    name: String,
    store: Option<Store>,
    /// The checksums that were taken of the user's own folders.
    folders: Vec<Recorded>,
    spines: Option<Spines>,
    is_default: bool,
}

impl Traces {
    fn find(home: &Home, choice: &Choice) -> Result<Self> {
        let registry = registry();
        let (mut folders, mut remotes) = (Vec::new(), Vec::new());
        for address in [&choice.model].into_iter().chain(&choice.mirrors).map(|address| deltafin::redirect(address)) {
            match registry.folder(&address) {
                Some(path) => folders.extend(Recorded::open(home, path)),
                None => remotes.push(address),
            }
        }
        let store_of = |address: &str| -> Result<_> { Ok(home.find(&*registry.open(address)?)?) };
        // Only the first remote copy has a store.
        let store = remotes.first().map_or(Ok(None), |address| store_of(address))?;
        let identity = store.as_ref().map(Store::identity);
        let name = shown(choice).swap_remove(0);

        let is_default = home.default_choice()?.is_some_and(|default| {
            let its_store = store_of(&deltafin::redirect(&default.model)).ok().flatten();
            default.model == choice.model
                || shown(&default)[0] == name
                || its_store.is_some_and(|store| Some(store.identity()) == identity)
        });
        let folder = registry.folder(&choice.model).and_then(|path| path.canonicalize().ok());
        let names = [Some(name.clone()), identity, folder.map(|path| path.display().to_string())];
        let spines = Spines::all(home)?.into_iter().find(|spines| names.contains(&Some(spines.model.clone())));
        Ok(Self { name, store, folders, spines, is_default })
    }
}

fn nothing_stored(name: &str) -> String {
    format!("nothing is stored of {name}; `moonwell status` lists what is")
}

impl Remove {
    pub fn execute(self) -> Result<()> {
        let home = home();
        if self.states {
            home.shelf(STATES).remove()?;
            say("removed the saved states");
            return Ok(());
        }
        let traces = Traces::find(&home, &self.model.required_choice()?)?;
        if self.spines {
            let spines = traces.spines.with_context(|| format!("no spine has been converted from {}", traces.name))?;
            spines.shelf.remove()?;
            say(format_args!("removed {} of converted spines", size(spines.bytes)));
        } else if self.cache {
            let store = traces.store.with_context(|| nothing_stored(&traces.name))?;
            let cached = store.usage()?.cached;
            store.clear_cache()?;
            say(format_args!("removed {} of cached experts", size(cached)));
        } else {
            self.remove_all(&home, traces)?;
        }
        Ok(())
    }

    fn remove_all(&self, home: &Home, Traces { name, store, folders, spines, is_default }: Traces) -> Result<()> {
        let mut has_removed = store.is_some() || spines.is_some() || is_default;
        if let Some(store) = store {
            let usage = store.usage()?;
            let stored = size(usage.pulled + usage.cached);
            self.model.confirm(&format!("this deletes the {stored} stored of {}", store.identity()))?;
            store.remove()?;
            home.allow(&store.identity(), false)?;
        }
        if let Some(spines) = spines {
            spines.shelf.remove()?;
        }
        for folder in folders {
            has_removed |= folder.forget()?;
        }
        if is_default {
            home.set_default(None)?;
        }
        ensure!(has_removed, nothing_stored(&name));
        say(format_args!("forgot {name}; folders of your own are untouched"));
        Ok(())
    }
}

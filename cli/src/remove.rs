//! `moonwell remove`: deleting what the store holds of a model.

use anyhow::{Context, Result, ensure};
use clap::Args;
use moonwell_engine::install::{Published, Spines};
use moonwell_engine::{Divisions, States, registry};
use moonwell_storage::store::{Choice, Home, Recorded, Seen, Store};
use moonwell_storage::{address_of_copy, quoted, size};

use crate::models::{ModelOptions, anchored, connected_home, shown};
use crate::{deltafin, say};

/// Saved states of up to this size were quick to work out. One of K3's is larger.
const CHEAP_STATES: u64 = 100_000_000;

#[derive(Args)]
#[command(after_help = "Example: moonwell remove --cache")]
pub struct Remove {
    /// Only the cache of experts, keeping what was pulled
    #[arg(long)]
    cache: bool,
    /// Only the spines that `convert` built
    #[arg(long, conflicts_with = "cache")]
    spines: bool,
    /// Only the saved states: of every model, unless one is named
    #[arg(long, conflicts_with_all = ["cache", "spines"])]
    states: bool,
    #[command(flatten)]
    model: ModelOptions,
}

/// What the store's folder has of one model.
struct Traces {
    name: String,
    store: Option<Store>,
    /// The checksums of the user's own folders, and those that were taken of any copy as it was read.
    folders: Vec<Recorded>,
    seen: Vec<Seen>,
    spines: Option<Spines>,
    states: States,
    divisions: Vec<Divisions>,
    /// The default choice, if that is this model.
    default: Option<Choice>,
    /// The address of what `pull --to` made of its folder. That may by now be the only copy, so it has to be named itself.
    copy: Option<String>,
}

impl Traces {
    fn find(home: &Home, choice: &Choice) -> Result<Self> {
        let registry = registry();
        let mut folders = Vec::new();
        let mut remotes = Vec::new();
        for address in choice.addresses().map(deltafin::redirect) {
            let snapshot = registry.snapshot(&address).map(|(_, folder)| folder);
            folders.extend(registry.folder(&address).or(snapshot).map(|path| Recorded::of(home, &path)).transpose()?);
            remotes.extend(registry.folder(&address).is_none().then(|| registry.open(&address)).transpose()?);
        }
        // Only the first remote copy has a store.
        let store = remotes.first().map(|remote| home.find_stored(&**remote, choice)).transpose()?.flatten();
        let name = shown(choice).swap_remove(0);

        // The model's own copy goes by one of these in its spines and its states.
        let own_folder = registry.folder(&choice.model).or_else(|| Some(registry.snapshot(&choice.model)?.1));
        let own_folder = own_folder.map(|path| Recorded::of(home, &path)).transpose()?;
        let own_store = store.as_ref().filter(|_| registry.folder(&choice.model).is_none());
        let address = own_store.map_or(name.clone(), Store::identity);
        let anchors: Vec<_> = own_folder.iter().map(Recorded::to_string).chain([address]).collect();

        let default = home.default_choice()?.filter(|default| {
            let key = |address: &str| registry.open(&deltafin::redirect(address)).map(|source| source.key()).ok();
            let is_stored_here =
                key(&default.model).zip(own_store).is_some_and(|(key, store)| store.addresses().contains(&key));
            default.model == choice.model
                || is_stored_here
                || key(&default.model).is_some_and(|other| Some(other) == key(&choice.model))
        });
        let mut copy = own_folder.map(|folder| address_of_copy(folder.path()));
        if let Some(address) = &copy
            && home.find_stored(&*registry.open(address)?, &Choice::of(address))?.is_none()
        {
            copy = None;
        }
        let keys = folders.iter().map(Recorded::to_string).chain(remotes.iter().map(|remote| remote.key()));
        let keys = keys.chain(store.iter().flat_map(Store::addresses)).chain(
            deltafin::root().filter(|_| own_store.is_some()).map(|root| moonwell_engine::install::deltafin_key(&root)),
        );
        Ok(Self {
            seen: keys.map(|key| Seen::of(home, &key)).filter(Seen::exists).collect(),
            spines: Spines::all(home)?.into_iter().find(|spines| anchors.contains(&spines.model)),
            states: States::of(home).of_model(&anchors),
            divisions: anchors.iter().map(|anchor| Divisions::at(home, anchor)).collect(),
            folders: folders.into_iter().filter(Recorded::exists).collect(),
            name,
            store,
            default,
            copy,
        })
    }

    fn kept_copy(&self) -> Option<String> {
        let advice = |copy| format!("the store keeps its copy, which `moonwell remove --model {copy}` deletes");
        self.copy.as_ref().map(quoted).map(advice)
    }

    fn nothing_stored(&self) -> String {
        match self.kept_copy() {
            Some(advice) => format!("nothing is stored under the name {}; {advice}", self.name),
            None => format!("nothing is stored of {}; `moonwell status` lists what is", self.name),
        }
    }
}

impl Remove {
    pub fn execute(self) -> Result<()> {
        let home = connected_home()?;
        if self.states && !self.model.is_named() {
            return self.remove_states(States::of(&home));
        }
        let choice = self.model.required_choice()?;
        let traces = Traces::find(&home, &choice)?;
        if self.states {
            self.remove_states(traces.states)
        } else if self.spines {
            self.remove_spines(&home, traces)
        } else if self.cache {
            self.remove_cache(&traces)
        } else {
            self.remove_all(&home, traces)?;
            // One that the user named may be another model's too.
            let own = Published::named(&anchored(&choice.model)).map(|published| Choice::of(published.drafter));
            let drafter = own.map(|own| Traces::find(&home, &own)).transpose()?;
            drafter.filter(|traces| traces.store.is_some()).map_or(Ok(()), |traces| self.remove_all(&home, traces))
        }
    }

    fn remove_states(&self, states: States) -> Result<()> {
        let bytes = states.bytes();
        if bytes > CHEAP_STATES {
            self.model.confirm(&format!("this deletes {} of saved states", size(bytes)))?;
        }
        states.remove()?;
        say(format_args!("removed {} of saved states", size(bytes)));
        Ok(())
    }

    fn remove_spines(&self, home: &Home, Traces { name, spines, default, .. }: Traces) -> Result<()> {
        let spines = spines.with_context(|| format!("no spine has been converted from {name}"))?;
        let _turn = spines.blob_store.take_turn()?;
        self.model
            .confirm(&format!("this deletes {} of spines that were converted from {name}", size(spines.bytes)))?;
        spines.blob_store.remove()?;
        if let Some(default) = default.filter(|default| default.spine.is_some()) {
            home.set_default(Some(&Choice { spine: None, ..default }))?;
        }
        say(format_args!("removed {} of converted spines", size(spines.bytes)));
        Ok(())
    }

    fn remove_cache(&self, traces: &Traces) -> Result<()> {
        let store = traces.store.as_ref().with_context(|| traces.nothing_stored())?;
        let locked = store.lock()?;
        let cached = store.usage()?.cached;
        if cached > 0 {
            self.model.confirm(&format!("this deletes {} of cached experts of {}", size(cached), store.identity()))?;
        }
        locked.clear_cache()?;
        say(format_args!("removed {} of cached experts", size(cached)));
        Ok(())
    }

    fn remove_all(&self, home: &Home, traces: Traces) -> Result<()> {
        let Traces { name, store, folders, seen, spines, states, divisions, default, .. } = &traces;
        let locked = store.as_ref().map(Store::lock).transpose()?;
        let _turn = spines.as_ref().map(|spines| spines.blob_store.take_turn()).transpose()?;
        let usage = store.as_ref().map(Store::usage).transpose()?;
        let costly = [
            usage.map(|usage| format!("the {} stored", size(usage.pulled + usage.cached))),
            spines.as_ref().map(|spines| format!("{} of converted spines", size(spines.bytes))),
            (!folders.is_empty()).then(|| "the recorded checksums".into()),
            (states.bytes() > CHEAP_STATES).then(|| format!("{} of saved states", size(states.bytes()))),
        ];
        let costly: Vec<_> = costly.into_iter().flatten().collect();
        ensure!(
            !costly.is_empty() || !seen.is_empty() || states.bytes() > 0 || default.is_some(),
            traces.nothing_stored()
        );
        if !costly.is_empty() {
            self.model.confirm(&format!("of {name}, this deletes {}", costly.join(", and ")))?;
        }

        // The store goes last, as it is what finds the rest again should this be cut short.
        states.remove()?;
        divisions.iter().try_for_each(Divisions::remove)?;
        spines.iter().try_for_each(|spines| spines.blob_store.remove())?;
        folders.iter().try_for_each(Recorded::remove)?;
        seen.iter().try_for_each(Seen::remove)?;
        if let Some((store, locked)) = store.as_ref().zip(locked) {
            let roots = store.roots();
            locked.remove()?;
            home.allow(&store.identity(), false)?;
            for root in roots.iter().filter(|root| root.exists()) {
                say(format_args!("left {}, which has files that moonwell did not write", root.display()));
            }
        }
        if default.is_some() {
            home.set_default(None)?;
        }
        say(format_args!("forgot {name}; folders of your own are untouched"));
        traces.kept_copy().into_iter().for_each(say);
        Ok(())
    }
}

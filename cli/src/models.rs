//! Which model a command means, and asking before much of it is downloaded.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use moonwell_engine::{DEMO, Install, Location, Model, SpineForm, registry};
use moonwell_storage::size;
use moonwell_storage::store::{Choice, Home};

use crate::options::{parse_rate, parse_size};
use crate::{deltafin, say};

pub const K3: &str = "hf://moonshotai/Kimi-K3";
/// Nobody is asked about a download of up to this.
const SMALL_DOWNLOAD: u64 = 10_000_000_000;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A folder, owner/repo on Hugging Face, or an hf, http, https, s3, gs or az address, or demo [default: the last one
    /// pulled or used, else demo]
    #[arg(long, env = "MOONWELL_MODEL", hide_env_values = true, value_name = "SOURCE")]
    model: Option<String>,
    /// Another copy, whole or partial; repeatable [env: MOONWELL_MIRROR, with commas between them]
    #[arg(long, value_name = "SOURCE")]
    mirror: Vec<String>,
    /// A cap on the experts cached on disk; 0 keeps none
    #[arg(long, env = "MOONWELL_CACHE_SIZE", value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// What the cache leaves free [default: a tenth of the drive]
    #[arg(long, env = "MOONWELL_KEEP_FREE", value_name = "SIZE", value_parser = parse_size)]
    keep_free: Option<u64>,
    /// A cap on reads from storage, such as 50MB/s
    #[arg(long, env = "MOONWELL_LIMIT_RATE", value_name = "RATE", value_parser = parse_rate)]
    pub limit_rate: Option<u64>,
    /// Answer yes, without being asked
    #[arg(long, short, env = "MOONWELL_YES", value_parser = BoolishValueParser::new())]
    yes: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Spine {
    /// The one that `convert` built last, else bf16
    Auto,
    /// As published
    Bf16,
    /// Three quarters of the size, and the same bits out
    Packed,
    /// Half of the size, and not exact
    Int8,
}

/// For the commands that generate.
#[derive(Args)]
pub struct RunModelOptions {
    #[command(flatten)]
    source: ModelOptions,
    /// The form in which all but the experts are read
    #[arg(long, env = "MOONWELL_SPINE", default_value = "auto", ignore_case = true, help_heading = "Model")]
    spine: Spine,
}

impl RunModelOptions {
    pub fn model(&self) -> Result<Model> {
        self.chosen_model(&self.source.choice_or_demo()?)
    }

    /// For work that it would be a pity to have done by the demo.
    pub fn named_model(&self) -> Result<Model> {
        self.chosen_model(&self.source.required_choice()?)
    }

    fn chosen_model(&self, choice: &Choice) -> Result<Model> {
        let spine = [SpineForm::Auto, SpineForm::Bf16, SpineForm::Packed, SpineForm::Int8][self.spine as usize];
        self.source.agreed_model(&self.source.open_with(choice, spine)?)
    }
}

/// The home that the user has named, if any.
fn named_home() -> Option<PathBuf> {
    let named = env::var_os("MOONWELL_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| Some(deltafin::root()?.join("moonwell")))
}

pub fn home() -> Home {
    Home::at(named_home().unwrap_or_else(|| Location::new("").home))
}

/// The default model. A home that has been named must be there, or its drive is probably unplugged.
pub fn default_choice() -> Result<Option<Choice>> {
    let must_exist = named_home().map(|home| deltafin::root().filter(|root| home.starts_with(root)).unwrap_or(home));
    if let Some(folder) = must_exist.filter(|folder| !folder.is_dir()) {
        bail!("the store's folder {} is missing; connect its drive, or create it", folder.display());
    }
    Ok(home().default_choice()?)
}

impl ModelOptions {
    fn mirrors(&self) -> Vec<String> {
        let listed = env::var("MOONWELL_MIRROR").unwrap_or_default();
        let listed = listed.split(',').map(str::trim).filter(|mirror| !mirror.is_empty()).map(String::from);
        if self.mirror.is_empty() { listed.collect() } else { self.mirror.clone() }
    }

    /// The model that is named, or else the default one, with its mirrors unless others are named.
    fn choice(&self) -> Result<Option<Choice>> {
        let (mirrors, alone) = (self.mirrors(), |model: &str| Choice { model: model.into(), mirrors: Vec::new() });
        let choice = match self.model.as_deref().filter(|model| !model.is_empty()) {
            Some(model) => {
                let default = home().default_choice().ok().flatten();
                default.filter(|default| default.model == anchored(model)).or(Some(alone(model)))
            }
            None => default_choice()?.or_else(|| (deltafin::has_k3() || !mirrors.is_empty()).then(|| alone(K3))),
        };
        Ok(choice.map(|choice| if mirrors.is_empty() { choice } else { Choice { mirrors, ..choice } }))
    }

    /// Like [`required_choice`](Self::required_choice), but a model that is named has only the mirrors that are.
    pub fn fresh_choice(&self) -> Result<Choice> {
        let choice = self.required_choice()?;
        Ok(if self.model.is_some() { Choice { mirrors: self.mirrors(), ..choice } } else { choice })
    }

    pub fn choice_or(&self, model: &str) -> Result<Choice> {
        Ok(self.choice()?.unwrap_or(Choice { model: model.into(), mirrors: Vec::new() }))
    }

    pub fn required_choice(&self) -> Result<Choice> {
        self.choice()?.context("no model is named; give --model SOURCE, or get K3 with `moonwell pull`")
    }

    /// With the published spine.
    pub fn open(&self, choice: &Choice) -> Result<Install> {
        self.open_with(choice, SpineForm::Bf16)
    }

    fn open_with(&self, choice: &Choice, spine: SpineForm) -> Result<Install> {
        let mut location = Location::new(deltafin::redirect(&choice.model));
        location.mirrors = choice.mirrors.iter().map(|mirror| deltafin::redirect(mirror)).collect();
        (location.home, location.spine) = (home().path().into(), spine);
        (location.cache_size, location.keep_free) = (self.cache_size, self.keep_free);
        (location.limit_rate, location.deltafin) = (self.limit_rate, deltafin::root());
        Ok(Install::open(&registry(), &location)?)
    }

    /// With nothing named or pulled, the built-in model.
    pub fn choice_or_demo(&self) -> Result<Choice> {
        Ok(self.choice()?.unwrap_or_else(|| {
            say(format_args!("this is {DEMO}, a tiny built-in model, not K3; `moonwell pull` gets K3"));
            Choice { model: DEMO.into(), mirrors: Vec::new() }
        }))
    }

    /// The model, for generating: the user hears what it will download, and the first time must agree.
    pub fn agreed_model(&self, install: &Install) -> Result<Model> {
        let model = install.model()?;
        let Some(coverage) = install.coverage(&model) else { return Ok(model) };
        let [total, missing, spine, token] =
            [coverage.total, coverage.missing, coverage.missing_spine, coverage.each_token].map(size);
        let room = install
            .stored()
            .map(|stored| stored.cache.room())
            .transpose()?
            .filter(|&room| room < coverage.missing_spine);
        let catch = room.map(|room| {
            format!(", but the drive has room for only {}, so the rest may be downloaded for every token", size(room))
        });
        let (identity, is_pooled) = (install.identity(), install.stored().is_none());
        if (if is_pooled { coverage.total } else { coverage.missing }) > SMALL_DOWNLOAD
            && !install.home().allows(&identity)
        {
            self.confirm(&match is_pooled {
                true => format!("reads of the {total} of {identity} will be shared with remote mirrors, at every token"),
                false => format!("running {identity} will download {spine} up front, then about {token} a token, up to {missing} in all{}", catch.unwrap_or_default()),
            })?;
            install.home().allow(&identity, true)?;
        }
        if let Some(cache) = install.stored().map(|stored| &stored.cache) {
            cache.trim()?;
        }
        if coverage.missing > 0 {
            let local = size(coverage.total - coverage.missing);
            say(format_args!(
                "{local} of {total} is local, so a token downloads about {token}; `moonwell pull --full` gets the other {missing}"
            ));
        }
        Ok(model)
    }

    /// Fails unless the user agrees to what is about to happen.
    pub fn confirm(&self, what: &str) -> Result<()> {
        if self.yes {
            say(what);
            return Ok(());
        }
        ensure!(io::stdin().is_terminal() && io::stderr().is_terminal(), "{what}; add --yes to go ahead");
        write!(io::stderr(), "moonwell: {what}. Go ahead? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&&answer.trim().to_lowercase()[..]), "stopped, as the answer was not yes");
        Ok(())
    }
}

/// An address in a form that means the same from any folder.
pub fn anchored(address: &str) -> String {
    let registry = registry();
    match registry.folder(address) {
        Some(folder) => std::path::absolute(&folder).unwrap_or(folder).to_string_lossy().into_owned(),
        None if address.contains("://") => address.trim().into(),
        None => registry
            .open(address)
            .ok()
            .map(|source| source.to_string())
            .filter(|shown| shown.starts_with("hf://"))
            .unwrap_or(address.into()),
    }
}

pub fn remember(choice: &Choice) -> Result<()> {
    let mirrors = choice.mirrors.iter().map(|mirror| anchored(mirror)).collect();
    Ok(home().set_default(Some(&Choice { model: anchored(&choice.model), mirrors }))?)
}

/// A choice's addresses, without their secrets, even if their drives are unplugged.
pub fn shown(choice: &Choice) -> Vec<String> {
    let registry = registry();
    let show = |address: &String| match registry.open(address) {
        Ok(source) => source.to_string(),
        Err(error) => format!("a source that fails ({error})"),
    };
    [&choice.model].into_iter().chain(&choice.mirrors).map(show).collect()
}

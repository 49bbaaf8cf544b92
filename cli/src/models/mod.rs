//! Which model a command means.

mod consent;
mod remembered;

use std::env;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::BoolishValueParser;
use moonwell_engine::{Cluster, DEMO, Drafter, Install, Location, Model, SpineForm, registry};
use moonwell_storage::store::Choice;

pub use self::remembered::{anchored, connected_home, default_choice, drafter_of, home, limits_of, remember, shown};
use crate::options::{SPINES, one_of, parse_rate, parse_size};
use crate::{K3, deltafin, say};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A folder, owner/repo on Hugging Face, or an hf, http, https, s3, gs or az address, or demo [default: the last one
    /// pulled or used; with none, pull, plan and worker take K3, and run, chat, serve, bench and tokenize take demo]
    #[arg(long, env = "MOONWELL_MODEL", hide_env_values = true, value_name = "SOURCE")]
    model: Option<String>,
    /// Another copy, whole or partial; repeatable [env: MOONWELL_MIRROR, with commas between them]
    #[arg(long, value_name = "SOURCE")]
    mirror: Vec<String>,
    /// A trained drafter, which changes only the speed, or none [default: the one given to `pull` or `use`, else the
    /// model's own]
    #[arg(long, env = "MOONWELL_DRAFTER", hide_env_values = true, value_name = "SOURCE")]
    drafter: Option<String>,
    /// A cap on the experts cached on disk; 0 keeps none
    #[arg(long, env = "MOONWELL_CACHE_SIZE", value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// What the cache leaves free [default: a tenth of the drive]
    #[arg(long, env = "MOONWELL_KEEP_FREE", value_name = "SIZE", value_parser = parse_size)]
    keep_free: Option<u64>,
    /// A cap on reads from storage, such as 50MB/s
    #[arg(long, env = "MOONWELL_LIMIT_RATE", value_name = "RATE", value_parser = parse_rate)]
    limit_rate: Option<u64>,
    /// Answer yes, without being asked
    #[arg(long, short, env = "MOONWELL_YES", value_parser = BoolishValueParser::new())]
    yes: bool,
}

/// For the commands that generate.
#[derive(Args)]
pub struct RunModelOptions {
    #[command(flatten)]
    pub source: ModelOptions,
    /// The form in which all but the experts are read [default: the one given to `use`, else auto]
    #[arg(long, env = "MOONWELL_SPINE", ignore_case = true, value_parser = one_of(SPINES), help_heading = "Model")]
    spine: Option<SpineForm>,
}

impl RunModelOptions {
    pub fn model(&self, has_drafter: bool, cluster: Option<&Cluster>) -> Result<Model> {
        self.source.agreed_model(&self.open(&self.source.choice_or_demo()?, has_drafter)?, cluster)
    }

    /// For work that it would be a pity to have done by the demo.
    pub fn named_model(&self, has_drafter: bool, cluster: Option<&Cluster>) -> Result<Model> {
        self.source.agreed_model(&self.open(&self.source.required_choice()?, has_drafter)?, cluster)
    }

    /// The same model in another form, with no drafter.
    pub fn with_spine(&self, spine: SpineForm) -> Result<Model> {
        let choice = self.source.choice_or(DEMO)?;
        self.source.agreed_model(&self.source.open_with(&choice, spine, false)?, None)
    }

    /// On a worker. It is the leader's user who is asked about downloads.
    pub fn for_a_leader(&self) -> Result<Model> {
        Ok(self.open(&self.source.choice_or(K3)?, false)?.model()?)
    }

    fn open(&self, choice: &Choice, has_drafter: bool) -> Result<Install> {
        let remembered =
            SPINES.iter().find(|(name, ..)| choice.spine.as_deref() == Some(name)).map(|(_, form, _)| *form);
        self.source.open_with(choice, self.spine.or(remembered).unwrap_or_default(), has_drafter)
    }
}

impl ModelOptions {
    fn mirrors(&self) -> Vec<String> {
        let listed = env::var("MOONWELL_MIRROR").unwrap_or_default();
        let listed = listed.split(',').map(str::trim).filter(|mirror| !mirror.is_empty()).map(String::from);
        if self.mirror.is_empty() { listed.collect() } else { self.mirror.clone() }
    }

    /// The model that is named, or else the default one, with its mirrors unless others are named.
    fn choice(&self) -> Result<Option<Choice>> {
        let mirrors = self.mirrors();
        let choice = match self.model.as_deref().filter(|model| !model.is_empty()) {
            Some(model) => {
                let default = home().default_choice().ok().flatten();
                default.filter(|default| default.model == anchored(model)).or(Some(Choice::of(model)))
            }
            None => default_choice()?.or_else(|| (deltafin::has_k3() || !mirrors.is_empty()).then(|| Choice::of(K3))),
        };
        let choice = choice.map(|choice| if mirrors.is_empty() { choice } else { Choice { mirrors, ..choice } });
        Ok(choice.map(|choice| self.with_drafter(choice)))
    }

    fn with_drafter(&self, choice: Choice) -> Choice {
        Choice { drafter: self.drafter.clone().filter(|drafter| !drafter.is_empty()).or(choice.drafter), ..choice }
    }

    /// Like [`required_choice`](Self::required_choice), but a model that is named has only the mirrors and drafter that are.
    pub fn fresh_choice(&self) -> Result<Choice> {
        let choice = self.required_choice()?;
        let fresh = self.with_drafter(Choice { mirrors: self.mirrors(), ..Choice::of(&choice.model) });
        Ok(if self.model.is_some() { fresh } else { choice })
    }

    /// With the storage options that are given, in place of those that it remembers.
    pub fn with_limits(&self, choice: Choice) -> Choice {
        Choice {
            cache_size: self.cache_size.or(choice.cache_size),
            keep_free: self.keep_free.or(choice.keep_free),
            limit_rate: self.limit_rate.or(choice.limit_rate),
            ..choice
        }
    }

    /// Whether the command line says more of the model than the default choice does.
    pub fn names_sources(&self) -> bool {
        self.is_named() || !self.mirror.is_empty() || self.drafter.is_some()
    }

    pub fn is_named(&self) -> bool {
        self.model.as_deref().is_some_and(|model| !model.is_empty())
    }

    pub fn choice_or(&self, model: &str) -> Result<Choice> {
        Ok(self.choice()?.unwrap_or_else(|| self.with_drafter(Choice::of(model))))
    }

    pub fn required_choice(&self) -> Result<Choice> {
        self.choice()?.context("no model is named; give --model SOURCE, or get K3 with `moonwell pull`")
    }

    /// With the published spine, and no drafter.
    pub fn open(&self, choice: &Choice) -> Result<Install> {
        self.open_with(choice, SpineForm::Bf16, false)
    }

    pub fn open_with(&self, choice: &Choice, spine: SpineForm, has_drafter: bool) -> Result<Install> {
        let mut location = Location::new(deltafin::redirect(&choice.model));
        location.mirrors = choice.mirrors.iter().map(|mirror| deltafin::redirect(mirror)).collect();
        location.home = home().path().into();
        location.spine = spine;
        location.drafter = if has_drafter { drafter_of(choice) } else { Drafter::None };
        Choice {
            cache_size: location.cache_size,
            keep_free: location.keep_free,
            limit_rate: location.limit_rate,
            ..
        } = self.with_limits(choice.clone());
        location.deltafin = deltafin::root();
        Ok(Install::open(&registry(), &location)?)
    }

    /// With nothing named or pulled, the built-in model.
    pub fn choice_or_demo(&self) -> Result<Choice> {
        Ok(self.choice()?.unwrap_or_else(|| {
            say(format_args!("this is {DEMO}, a tiny built-in model, not K3; `moonwell pull` gets K3"));
            self.with_drafter(Choice::of(DEMO))
        }))
    }
}

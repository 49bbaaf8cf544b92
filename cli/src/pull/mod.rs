//! `moonwell pull`: choosing an install that fits, and downloading it.

mod drafter;
mod drives;
mod packing;

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use moonwell_engine::install::{Offer, Selection};
use moonwell_engine::{
    Awake, Cluster, Divisions, Drafter, Error, Install, Model, PullOrder, Share, SpineForm, Workers,
};
use moonwell_storage::store::{Choice, Cost};
use moonwell_storage::{Source, address_of_copy, size};
use serde_json::json;

pub use self::drives::describe as describe_drive;
use self::drives::{Changes, places};
use crate::meter::Meter;
use crate::models::{ModelOptions, drafter_of, remember};
use crate::options::{EngineOptions, SPINES, one_of, worker_flags};
use crate::workers::WorkerOptions;
use crate::{K3, convert, print, say};

#[derive(clap::Args)]
#[command(after_help = "With neither --full nor --stream, it takes everything if that fits, and else the spine.\n\
    Stop it at any time, and run it again to go on.\n\n\
    Example: moonwell pull --to /Volumes/A --to /Volumes/B")]
pub struct Pull {
    /// Everything, so that runs need no network (K3: 1.56 TB)
    #[arg(long, conflicts_with = "stream")]
    full: bool,
    /// Only the spine (K3: 114 GB); experts then arrive on demand
    #[arg(long)]
    stream: bool,
    /// Only these layers, counted from 0, such as 1-40 or 3,7-9
    #[arg(long, value_name = "RANGES", value_delimiter = ',', value_parser = parse_layers)]
    layers: Vec<RangeInclusive<u32>>,
    /// A folder on a drive to lay the model over, beside those that have it already; repeatable. A model in a folder of
    /// your own is copied
    #[arg(long, value_name = "DIR", value_parser = crate::options::path())]
    to: Vec<PathBuf>,
    /// Move all that this drive has to the others, or if it is missing, fetch that again; repeatable
    #[arg(long, value_name = "DIR", value_parser = crate::options::path())]
    drop: Vec<PathBuf>,
    /// The spine to leave; auto packs it where `plan` says that pays
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = one_of(&SPINES[..3]), conflicts_with = "layers")]
    spine: SpineForm,
    /// Only print what each install would cost
    #[arg(long)]
    dry_run: bool,
    /// Print that as one JSON object, in bytes
    #[arg(long, requires = "dry_run")]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    workers: WorkerOptions,
    /// On a worker.
    #[arg(skip)]
    share: Option<Share>,
}

fn parse_layers(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("give layers such as 1-40, or 3,7-9")
}

/// To the byte as well, since a rounded figure could be too little.
fn to_free(cost: &Cost) -> String {
    format!("free {} ({} bytes)", size(cost.shortfall()), cost.shortfall())
}

fn carry_out(install: &Install, offer: &Offer, from: &dyn Source, changes: &Changes) -> Result<()> {
    let _awake = Awake::keep();
    let meter = Meter::new();
    Ok(install.pull(offer, from, &changes.dropped, |bytes| meter.advance(bytes, offer.cost.missing + offer.moved))?)
}

impl Pull {
    pub fn of_share(model: ModelOptions, share: Share, PullOrder { full, stream, spine }: PullOrder) -> Self {
        let (layers, to, drop, workers) = Default::default();
        Self { full, stream, layers, to, drop, spine, dry_run: false, json: false, model, workers, share: Some(share) }
    }

    pub fn execute(self) -> Result<()> {
        let cluster = self.workers.cluster()?;
        ensure!(
            cluster.is_none() || (!self.dry_run && self.layers.is_empty()),
            "--worker goes with neither --layers nor --dry-run; `moonwell plan --worker` shows each machine's share"
        );
        let changes = Changes::named(&self.to, &self.drop)?;
        let (choice, install) = self.open()?;
        if !self.dry_run {
            changes.give_up_missing(&install, &self.model)?;
            changes.take_over(&install, &self.model)?;
        }
        let mut model = install.model()?;
        let is_for_all = self.layers.is_empty() && self.share.is_none();
        let drafter = install.drafter_address(&model, &drafter_of(&choice)).filter(|_| is_for_all);
        // One that was named is refused before days of downloading.
        if let Some(address) = drafter.as_ref().filter(|_| matches!(drafter_of(&choice), Drafter::At(_)))
            && let Err(error @ Error::Unsupported(_)) = install.of_drafter(address).and_then(|own| own.drafter(&model))
        {
            return Err(error.into());
        }
        let pulling = cluster.map(|cluster| self.start_workers(&cluster, &model)).transpose()?;
        if let Some(share) = self.share.clone().or_else(|| Some(pulling.as_ref()?.1.clone())) {
            model = model.with_share(share);
        }
        let Some(form) = self.pull_model(&choice, &install, &model, &changes)? else { return Ok(()) };
        if is_for_all && pulling.is_none() {
            Divisions::of(install.home(), &model).forget_pull()?;
        }
        let limit_rate = self.model.with_limits(choice).limit_rate;
        if let Some(address) = drafter
            && let Err(error) = drafter::pull(&install, &model, &address, &changes, limit_rate)
        {
            say(format_args!("warning: going on without a drafter, which changes only the speed: {error:#}"));
        }
        for form in packing::to_build(&install, &model, form)? {
            say(format_args!("building the {} spine", form.name()));
            convert::build(&install, &model, form, convert::USUAL_MEMORY)?;
        }
        if let Some((workers, _)) = pulling {
            say("waiting for the workers, which each show their own progress");
            workers.wait()?;
        }
        let workers = worker_flags(&self.workers.worker);
        let next =
            if self.share.is_some() { String::new() } else { format!("; try `moonwell run{workers} --chat Hello`") };
        say(format_args!("done: {} is the default model{next}", install.identity()));
        Ok(())
    }

    /// Returns them, and this machine's share.
    fn start_workers(&self, cluster: &Cluster, model: &Model) -> Result<(Workers, Share)> {
        let order = PullOrder { full: self.full, stream: self.stream, spine: self.spine };
        let (workers, mut shares) = cluster.pull(model, &EngineOptions::from_variables()?.settings(), order)?;
        let names = cluster.workers.iter().map(String::as_str).chain(["this machine"]);
        names.zip(&shares).for_each(|(name, share)| say(format_args!("{name} takes {share}")));
        Ok((workers, shares.remove(cluster.workers.len())))
    }

    /// With `--to`, a model that is all in the user's own folders gives way to the store's copy of them.
    fn open(&self) -> Result<(Choice, Install)> {
        let choice = self.model.choice_or(K3)?;
        let install = self.model.open(&choice)?;
        let mut copies: Vec<_> = install.own_folders().into_iter().map(address_of_copy).collect();
        if self.to.is_empty() || install.stored().is_some() || copies.is_empty() {
            return Ok((choice, install));
        }
        let choice = Choice { model: copies.remove(0), mirrors: copies, spine: None, ..choice };
        self.model.open(&choice).map(|install| (choice, install))
    }

    /// Returns the spine that it has left room for, unless it was only to count.
    fn pull_model(
        &self,
        choice: &Choice,
        install: &Install,
        model: &Model,
        changes: &Changes,
    ) -> Result<Option<SpineForm>> {
        match install.stored() {
            Some(stored) if !self.dry_run => {
                stored.refresh()?;
                install.check_mirrors()?;
            }
            Some(_) => {}
            None => say(format_args!("there is nothing to download: {} is local and whole", install.identity())),
        }
        let from = install.source(model);
        let mut drives = changes.drives(install)?;
        let offer = |drives: &[_], has_experts, form| {
            let selection = Selection { has_experts, layers: self.layers.clone() };
            install.offer((model, from), &selection, form, (drives, &changes.dropped))
        };
        let full = offer(&drives, true, self.spine)?.cost;
        let stream = offer(&drives, false, self.spine)?.cost;
        let is_full = self.full || (!self.stream && (full.shortfall() == 0 || full.missing == 0));
        if self.dry_run {
            return self.print_costs(&install.identity(), [full, stream], is_full).map(|()| None);
        }

        let elsewhere = "or add another drive with --to DIR";
        let places = places(&drives);
        if !is_full && !self.stream {
            say(format_args!("the full install does not fit; for that, {} on {places}, {elsewhere}", to_free(&full)));
        }
        let (name, cost) = if is_full { ("the full install", full) } else { ("the spine", stream) };
        let name = if self.layers.is_empty() { name.into() } else { format!("part of {name}") };
        let [space, free] = [cost.space, cost.free].map(size);
        ensure!(
            cost.shortfall() == 0,
            "{name} needs {space} more on {places}, with {free} free; {}, {elsewhere}",
            to_free(&cost)
        );
        changes.confirm(install, &self.model)?;

        drives::time(&mut drives, model)?;
        let mut form = self.spine;
        if form == SpineForm::Auto && self.layers.is_empty() {
            let limit_rate = self.model.with_limits(choice.clone()).limit_rate;
            form = packing::best(install, model, &mut drives, is_full, limit_rate);
            let packed = offer(&drives, is_full, form)?.cost;
            if packed.shortfall() > 0 {
                say(format_args!("a packed spine would be quicker; for that, {} and pull again", to_free(&packed)));
                form = SpineForm::Bf16;
            }
        }
        if install.stored().is_some() {
            install.home().allow(&install.identity(), true)?;
        }
        remember(choice)?;
        let Some(stored) = install.stored() else { return Ok(Some(form)) };
        let offer = offer(&drives, is_full, form)?;
        announce(&format!("{name} of {stored}"), &offer, stored.to_string().starts_with(&address_of_copy("".as_ref())));
        carry_out(install, &offer, from, changes)?;
        let usage = stored.store.usage()?;
        say(format_args!("the store has {} of {}", size(usage.pulled + usage.cached), size(usage.total)));
        Ok(Some(form))
    }

    fn print_costs(&self, model: &str, [full, stream]: [Cost; 2], is_full: bool) -> Result<()> {
        if self.json {
            let chosen = if is_full { "full" } else { "stream" };
            return print(json!({"model": model, "chosen": chosen, "full": full, "stream": stream}));
        }
        print(format_args!("{model}\n{:10}{:>12}{:>12}{:>12}{:>12}", "", "size", "download", "needs", "drive has"))?;
        for (name, cost, is_chosen) in [("--full", full, is_full), ("--stream", stream, !is_full)] {
            let columns =
                [cost.wanted, cost.download, cost.space, cost.free].map(|bytes| format!("{:>12}", size(bytes)));
            let verdict = if cost.shortfall() > 0 { to_free(&cost) } else { "fits".into() };
            print(format_args!("{name:10}{}  {verdict}{}", columns.concat(), if is_chosen { "; chosen" } else { "" }))?;
        }
        Ok(())
    }
}

fn announce(name: &str, Offer { cost, drives, moved, .. }: &Offer, is_copy: bool) {
    let download = if is_copy { 0 } else { cost.download };
    let more = [(cost.missing - download, "copy"), (*moved, "move")].into_iter().filter(|(bytes, _)| *bytes > 0);
    let more: String = more.map(|(bytes, verb)| format!(", and {} to {verb}", size(bytes))).collect();
    say(format_args!(
        "pulling {name} ({}) into {}: {} to download{more}",
        size(cost.wanted),
        places(drives),
        size(download)
    ));
    if drives.len() > 1 {
        drives.iter().for_each(|drive| say(describe_drive(drive)));
    }
}

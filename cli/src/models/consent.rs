//! Asking before much is downloaded or deleted.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use moonwell_engine::{Cluster, Division, Divisions, Install, Model};
use moonwell_storage::size;

use super::ModelOptions;
use crate::options::worker_flags;
use crate::say;

/// Nobody is asked about a download of up to this.
const SMALL_DOWNLOAD: u64 = 10_000_000_000;

impl ModelOptions {
    /// The model, for generating: the user hears what it will download, and the first time must agree.
    pub fn agreed_model(&self, install: &Install, cluster: Option<&Cluster>) -> Result<Model> {
        let model = install.model()?;
        let workers = cluster.map_or(&[][..], |cluster| &cluster.workers);
        let pulled = Divisions::of(install.home(), &model).pulled()?;
        let is_as_pulled = |division: &&Division| division.worker.is_none() && division.workers == workers;
        let share = pulled.as_ref().filter(is_as_pulled).and_then(|it| Some(model.with_share(it.share(&model)?)));
        let Some(coverage) = install.coverage(share.as_ref().unwrap_or(&model)) else { return Ok(model) };
        let [total, missing, spine, token] =
            [coverage.total, coverage.missing, coverage.missing_spine, coverage.each_token].map(size);
        let identity = install.identity();
        let named = worker_flags(workers);
        if let Some(division) = pulled.filter(|division| coverage.missing > 0 && !is_as_pulled(&division)) {
            let how = match division.worker {
                Some(_) => "as a worker; use it from the leader".into(),
                None => format!("as pulled with{}; name the same workers", worker_flags(&division.workers)),
            };
            bail!(
                "this machine has only its share of {identity}, {how}, or divide it afresh with `moonwell pull{named}`, \
                 which also builds a --spine"
            );
        }
        let (download, what) = match install.stored() {
            Some(stored) => {
                let mut what = format!("running {identity} will download {spine} up front");
                what += &format!(", then about {token} a token, up to {missing} in all");
                let room = stored.cache.room()?;
                if room < coverage.missing_spine {
                    what += &format!(", but the drive has room for only {}", size(room));
                    what += ", so the rest may be downloaded for every token";
                }
                (coverage.missing, what)
            }
            None => (
                coverage.total,
                format!("reads of the {total} of {identity} will be shared with remote mirrors, at every token"),
            ),
        };
        if download > SMALL_DOWNLOAD && !install.home().allows(&identity) {
            self.confirm(&what)?;
            install.home().allow(&identity, true)?;
        }
        if let Some(stored) = install.stored() {
            stored.cache.trim()?;
        }
        if coverage.missing > 0 {
            let local = size(coverage.total - coverage.missing);
            say(format_args!(
                "{local} of {total} is local, so a token downloads about {token}; `moonwell pull --full{named}` gets the other {missing}"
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

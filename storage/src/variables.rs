//! The environment, as a value, so that what is chosen from it can be tested.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Result};

/// Values are trimmed, and an empty one counts as unset.
#[derive(Clone, Default)]
pub struct Variables(BTreeMap<String, String>);

impl<K: Into<String>, V: AsRef<str>> FromIterator<(K, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|(name, value)| (name.into(), value.as_ref().trim().to_owned()));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }
}

/// A path that starts with `~` as the shell would have it. No shell sees to that after `=`, in quotes or in a `.env`.
pub fn expand_home(path: impl Into<PathBuf>) -> PathBuf {
    under(std::env::home_dir(), path.into())
}

fn under(home: Option<PathBuf>, path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&value.to_lowercase()[..]))
    }

    /// With their names in lower case. No key or name starts with `~/`, so a value that does is a path.
    pub fn starting_with(&self, prefix: &str) -> BTreeMap<String, String> {
        let matching = self.0.iter().filter(|(name, _)| name.starts_with(prefix));
        matching.map(|(name, value)| (name.to_lowercase(), self.expand(value).to_string_lossy().into_owned())).collect()
    }

    /// A variable's path, which may start with `~/`.
    pub fn path_or(&self, name: &str, default: PathBuf) -> PathBuf {
        self.get(name).map_or(default, |path| self.expand(path))
    }

    pub fn expand(&self, path: &str) -> PathBuf {
        under(self.get("HOME").map(PathBuf::from), path.into())
    }

    /// How long a server may stay silent.
    pub fn timeout(&self) -> Result<Duration> {
        let seconds = self.get("MOONWELL_TIMEOUT").unwrap_or("20").parse().ok().filter(|s| (0.01..=3600.0).contains(s));
        let remedy = || Error::bad_address("MOONWELL_TIMEOUT", "set it to a number of seconds, from 0.01 to 3600");
        seconds.map(Duration::from_secs_f64).ok_or_else(remedy)
    }
}

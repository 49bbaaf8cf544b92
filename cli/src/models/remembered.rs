//! The store's folder, and the default model that is remembered there.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};
use moonwell_engine::{Drafter, Location, registry};
use moonwell_storage::size;
use moonwell_storage::store::{Choice, Home};

use crate::deltafin;

/// The home that the user has named, if any.
fn named_home() -> Option<PathBuf> {
    let named = env::var_os("MOONWELL_HOME").filter(|path| !path.is_empty()).map(moonwell_storage::expand_home);
    named.or_else(|| Some(deltafin::root()?.join("moonwell")))
}

pub fn home() -> Home {
    Home::at(named_home().unwrap_or_else(|| Location::new("").home))
}

/// A home that has been named must be there, or its drive is probably unplugged.
pub fn connected_home() -> Result<Home> {
    let must_exist = named_home().map(|home| deltafin::root().filter(|root| home.starts_with(root)).unwrap_or(home));
    if let Some(folder) = must_exist.filter(|folder| !folder.is_dir()) {
        bail!("the store's folder {} is missing; connect its drive, or create it", folder.display());
    }
    Ok(home())
}

pub fn default_choice() -> Result<Option<Choice>> {
    Ok(connected_home()?.default_choice()?)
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

pub fn drafter_of(choice: &Choice) -> Drafter {
    match choice.drafter.as_deref() {
        None => Drafter::Auto,
        Some(word) if word.trim().eq_ignore_ascii_case("auto") => Drafter::Auto,
        Some(word) if word.trim().eq_ignore_ascii_case("none") => Drafter::None,
        Some(address) => Drafter::At(address.into()),
    }
}

pub fn remember(choice: &Choice) -> Result<()> {
    let mirrors = choice.mirrors.iter().map(|mirror| anchored(mirror)).collect();
    let drafter = match drafter_of(choice) {
        Drafter::At(address) => Some(anchored(&address)),
        Drafter::None => Some("none".into()),
        _ => None,
    };
    Ok(home().set_default(Some(&Choice { model: anchored(&choice.model), mirrors, drafter, ..choice.clone() }))?)
}

/// A choice's addresses, without their secrets, even if their drives are unplugged.
pub fn shown(choice: &Choice) -> Vec<String> {
    let registry = registry();
    let show = |address: &str| match registry.open(address) {
        Ok(source) => source.to_string(),
        Err(error) => format!("a source that fails ({error})"),
    };
    choice.addresses().map(show).collect()
}

/// The storage options that a choice remembers, as they would be typed.
pub fn limits_of(choice: &Choice) -> String {
    let options = [
        ("cache-size", choice.cache_size, ""),
        ("keep-free", choice.keep_free, ""),
        ("limit-rate", choice.limit_rate, "/s"),
    ];
    let typed = options.iter().filter_map(|(name, bytes, unit)| Some(format!(", --{name} {}{unit}", size((*bytes)?))));
    typed.collect()
}

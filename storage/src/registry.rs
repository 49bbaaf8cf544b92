//! From an address to its source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::copied::{self, Copied};
use crate::remote::{Cloud, Hub, Repository, Served, Web};
use crate::store::open_folder;
use crate::variables::Variables;
use crate::{Error, Result, Source};

type Opener = Arc<dyn Fn(&str) -> Result<Arc<dyn Source>> + Send + Sync>;

/// Knows folders, `hf://`, `http://`, `https://`, `s3://`, `gs://` and `az://`, and takes more.
#[derive(Clone)]
pub struct Registry {
    variables: Variables,
    added: BTreeMap<String, Opener>,
}

impl Default for Registry {
    /// Takes tokens, keys and endpoints from this process's environment.
    fn default() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self::with_variables(std::env::vars_os().filter_map(text))
    }
}

enum Kind<'a> {
    Added(&'a Opener),
    Folder(PathBuf),
    Copied(PathBuf),
    Hub(Repository),
    Url(String),
}

impl Registry {
    /// Takes them from these variables instead.
    pub fn with_variables(variables: impl IntoIterator<Item = (impl Into<String>, impl AsRef<str>)>) -> Self {
        Self { variables: variables.into_iter().collect(), added: BTreeMap::new() }
    }

    /// Sends `scheme`, and addresses that start with `scheme:`, to `open`. It gets the whole address.
    pub fn register(&mut self, scheme: &str, open: impl Fn(&str) -> Result<Arc<dyn Source>> + Send + Sync + 'static) {
        self.added.insert(scheme.to_lowercase(), Arc::new(open));
    }

    /// The bare source, with no retries and no cache. Opening uses no network.
    pub fn open(&self, address: &str) -> Result<Arc<dyn Source>> {
        Ok(match self.kind(address)? {
            Kind::Added(open) => open(address)?,
            Kind::Folder(path) => open_folder(&path)?,
            Kind::Copied(path) => Arc::new(Copied::new(path)),
            Kind::Hub(repository) => Arc::new(Served::new(Hub::open(repository, &self.variables)?)),
            Kind::Url(scheme) => match &scheme[..] {
                "http" | "https" => Arc::new(Served::new(Web::open(address.trim(), &self.variables)?)),
                "s3" | "gs" | "az" => Arc::new(Cloud::open(address.trim(), &self.variables)?),
                _ => {
                    let known = "name a folder, owner/repo, or an hf, http, https, s3, gs or az address";
                    return Err(Error::bad_address(format!("{scheme}://"), known));
                }
            },
        })
    }

    /// The folder that an address names, if it names one.
    #[doc(hidden)]
    pub fn folder(&self, address: &str) -> Option<PathBuf> {
        if let Ok(Kind::Folder(path)) = self.kind(address) { Some(path) } else { None }
    }

    /// For an address on the hub: the pinned address and the folder of what Hugging Face's own tools have downloaded.
    #[doc(hidden)]
    pub fn snapshot(&self, address: &str) -> Option<(String, PathBuf)> {
        if let Ok(Kind::Hub(repository)) = self.kind(address) { repository.snapshot(&self.variables) } else { None }
    }

    /// How long a server may stay silent.
    #[doc(hidden)]
    pub fn timeout(&self) -> Result<std::time::Duration> {
        self.variables.timeout()
    }

    fn kind(&self, address: &str) -> Result<Kind<'_>> {
        let (scheme, rest) = address.trim().split_once(':').unwrap_or((address, ""));
        let scheme = scheme.to_lowercase();
        if let Some(open) = self.added.get(&scheme) {
            return Ok(Kind::Added(open));
        }
        let path = self.variables.expand(address);
        // `models/k3` is a path if there is a `models` here, even should `k3` be missing.
        let is_path = path.is_absolute() || address.split('/').next().is_some_and(|first| Path::new(first).exists());
        Ok(match (&scheme[..], rest.strip_prefix("//"), Repository::parse(address.trim())) {
            ("file", Some(path), _) => {
                Kind::Folder(percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned().into())
            }
            (copied::SCHEME, ..) if rest.starts_with('/') => Kind::Copied(rest.into()),
            _ if is_path => Kind::Folder(path),
            (_, _, Some(repository)) => Kind::Hub(repository),
            ("hf", Some(_), None) => return Err(Error::bad_address("hf://", "write hf://owner/repo[@revision]")),
            (_, Some(_), None) => Kind::Url(scheme),
            (_, None, None) => Kind::Folder(path),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them_and_shown_without_secrets() {
        let registry = Registry::with_variables([("AZURE_STORAGE_ACCOUNT_NAME", "account")]);
        for (written, shown) in [
            ("moonshotai/Kimi-K3", "hf://moonshotai/Kimi-K3"),
            (" moonshotai/Kimi-K3/ ", "hf://moonshotai/Kimi-K3"),
            ("hf://moonshotai/Kimi-K3@refs/pr/3", "hf://moonshotai/Kimi-K3@refs/pr/3"),
            ("https://huggingface.co/moonshotai/Kimi-K3?library=transformers", "hf://moonshotai/Kimi-K3"),
            ("huggingface.co/moonshotai/Kimi-K3/tree/main", "hf://moonshotai/Kimi-K3"),
            ("https://hf.co/moonshotai/Kimi-K3/blob/v1.0/config.json", "hf://moonshotai/Kimi-K3@v1.0"),
            ("HTTP://me:secret@nas:8080/k3/?signature=secret", "http://nas:8080/k3"),
            ("s3://bucket/models/k3/", "s3://bucket/models/k3"),
            ("gs://bucket", "gs://bucket"),
            ("az://container/k3", "az://container/k3 at account"),
            ("src/remote", "src/remote"),
            ("file:///", "/"),
        ] {
            assert_eq!(registry.open(written).unwrap().to_string(), shown);
        }
        for bad in [
            "ftp://me:secret@host/k3",
            "hf://secret",
            "http://me:secret@/k3",
            "s3://me:secret@b/k3",
            "s3://my bucket",
            "src/no",
        ] {
            let message = registry.open(bad).err().unwrap().to_string();
            assert!(message.starts_with("cannot use") && !message.contains("secret"), "{message}");
        }
        let pasted = Registry::with_variables([("GOOGLE_SERVICE_ACCOUNT", r#"{"private_key": "secret"}"#)]);
        assert!(!pasted.open("gs://bucket").err().unwrap().to_string().contains("secret"));
    }
}

//! A repository's name on the Hugging Face hub, and what Hugging Face's own tools keep on this machine.

use std::path::PathBuf;
use std::{fmt, fs};

use crate::check_name;
use crate::variables::Variables;

#[derive(Clone)]
pub struct Repository {
    pub owner: String,
    pub name: String,
    pub revision: String,
}

pub fn is_hexadecimal(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_commit(revision: &str) -> bool {
    is_hexadecimal(revision, 40)
}

fn hub_home(variables: &Variables) -> PathBuf {
    let caches = variables.path_or("XDG_CACHE_HOME", variables.expand("~/.cache"));
    variables.path_or("HF_HOME", caches.join("huggingface"))
}

/// From a variable, or else as `hf auth login` saved it.
pub fn token(variables: &Variables) -> Option<String> {
    let file = variables.path_or("HF_TOKEN_PATH", hub_home(variables).join("token"));
    let token = variables.get("HF_TOKEN").or(variables.get("HUGGING_FACE_HUB_TOKEN")).map(String::from);
    let token = token.or_else(|| Some(fs::read_to_string(file).ok()?.trim().to_owned()));
    token.filter(|token| !token.is_empty() && !variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

impl Repository {
    /// `owner/repo`, `hf://owner/repo`, either with `@revision`, or the address of one of its pages.
    pub fn parse(address: &str) -> Option<Self> {
        let bare = address.trim_start_matches("https://").trim_start_matches("www.");
        let (path, revision) = match bare.strip_prefix("huggingface.co/").or(bare.strip_prefix("hf.co/")) {
            Some(page) => match page.split(['?', '#']).next()?.split('/').collect::<Vec<_>>()[..] {
                [owner, name, "tree" | "blob" | "resolve" | "commit", revision, ..] => ([owner, name], revision),
                [owner, name] | [owner, name, ""] => ([owner, name], "main"),
                _ => return None,
            },
            None => {
                let rest = address.strip_prefix("hf://").unwrap_or(address).trim_end_matches('/');
                let (path, revision) = rest.split_once('@').unwrap_or((rest, "main"));
                (path.split_once('/')?.into(), revision)
            }
        };
        let is_name = |name: &str| {
            !name.is_empty()
                && !name.starts_with('.')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let revision = percent_encoding::percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let [owner, name] = path.map(String::from);
        let is_valid = path.into_iter().all(is_name) && check_name(&revision).is_ok();
        is_valid.then_some(Self { owner, name, revision })
    }

    pub fn at(&self, commit: String) -> Self {
        Self { revision: commit, ..self.clone() }
    }

    /// The pinned address and the folder of a snapshot in the cache of Hugging Face's own tools.
    pub fn snapshot(&self, variables: &Variables) -> Option<(String, PathBuf)> {
        let cache = variables.path_or("HUGGINGFACE_HUB_CACHE", hub_home(variables).join("hub"));
        let cache = variables.path_or("HF_HUB_CACHE", cache);
        let folder = cache.join(format!("models--{}--{}", self.owner, self.name));
        let named = fs::read_to_string(folder.join("refs").join(&self.revision)).map(|commit| commit.trim().into());
        let commit = named.into_iter().chain([self.revision.clone()]).find(|commit| is_commit(commit))?;
        let snapshot = folder.join("snapshots").join(&commit);
        snapshot.is_dir().then(|| (self.at(commit).to_string(), snapshot))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hf://{}/{}", self.owner, self.name)?;
        if self.revision == "main" { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

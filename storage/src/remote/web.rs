use reqwest::Url;
use sha2::{Digest, Sha256};

use super::http::{Http, header, joined, take_login};
use super::site::{Located, Site};
use crate::variables::Variables;
use crate::{Error, Result, hexadecimal, without_secrets};

/// Files under an address on any HTTP server that serves ranges. It needs no listing.
///
/// A name and password in the address become basic authentication, and a query is sent with each file.
pub struct Web {
    base: Url,
    http: Http,
    key: String,
}

/// Comes before a hash of an address's query, which may be a secret.
const QUERY: &str = " with query ";

/// A source's [key](crate::Source::key), less what its query adds.
pub fn without_query(key: &str) -> &str {
    key.split_once(QUERY).map_or(key, |(address, _)| address)
}

impl Web {
    pub fn open(address: &str, variables: &Variables) -> Result<Self> {
        let mut base = Url::parse(address).map_err(|cause| Error::bad_address("the HTTP address", cause))?;
        let credential = take_login(&mut base);
        let place = format!("{}{}", base.origin().ascii_serialization(), base.path().trim_end_matches('/'));
        let key = match base.query().filter(|query| !query.is_empty()) {
            Some(query) => format!("{place}{QUERY}{}", hexadecimal(&Sha256::digest(query)[..8])),
            None => place.clone(),
        };
        // In `user:123/abc@host`, the start of a password has been taken for a port.
        let is_misread = credential.is_none() && base.port().is_some() && address.contains('@');
        let place = if is_misread { without_secrets(address) } else { place };
        Ok(Self { http: Http::new(place, base.clone(), credential, variables)?, base, key })
    }
}

impl Site for Web {
    fn http(&self) -> &Http {
        &self.http
    }

    fn key(&self) -> String {
        self.key.clone()
    }

    /// Only `moonwell share` has one.
    fn list(&self) -> Result<Vec<String>> {
        let answer = self.http.get(&self.base, None).ok();
        let answer = answer.filter(|answer| answer.status() == 200 && header(answer, "server") == Some("moonwell"));
        let Some(answer) = answer else { return Ok(Vec::new()) };
        let entries: Vec<serde_json::Value> = serde_json::from_slice(&self.http.body(answer)?).unwrap_or_default();
        Ok(entries.iter().filter_map(|entry| Some(entry["path"].as_str()?.into())).collect())
    }

    fn locate(&self, file: &str) -> Result<Located> {
        // With no range, or a server that redirects might sign its address for that range alone.
        let url = self.http.head(&joined(&self.base, file.split('/')), |_| false)?.url().clone();
        Ok(Located::new(self.probe(file, &url)?, url))
    }
}

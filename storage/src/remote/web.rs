use base64::Engine as _;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::http::{Http, joined};
use super::site::{Located, Site};
use crate::variables::Variables;
use crate::{Error, Result};

/// Files under an address on any HTTP server that serves ranges. It needs no listing.
///
/// A name and password in the address become basic authentication, and a query is sent with each file.
pub struct Web {
    base: Url,
    http: Http,
}

impl Web {
    pub fn open(address: &str, variables: &Variables) -> Result<Self> {
        let mut base = Url::parse(address).map_err(|cause| Error::bad_address("the HTTP address", cause))?;
        let login = format!("{}:{}", base.username(), base.password().unwrap_or_default());
        let login = (login != ":").then(|| percent_decode_str(&login).collect::<Vec<_>>());
        let credential = login.map(|login| format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(login)));
        let _ = (base.set_username(""), base.set_password(None));
        let place = format!("{}{}", base.origin().ascii_serialization(), base.path().trim_end_matches('/'));
        Ok(Self { http: Http::new(place, base.clone(), credential, variables)?, base })
    }
}

impl Site for Web {
    fn http(&self) -> &Http {
        &self.http
    }

    fn locate(&self, file: &str) -> Result<Located> {
        // With no range, or a server that redirects might sign its address for that range alone.
        let url = self.http.head(&joined(&self.base, file.split('/')), |_| false)?.url().clone();
        Ok(Located::new(self.probe(file, &url)?, url))
    }
}

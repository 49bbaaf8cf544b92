//! A model's repository on the Hugging Face hub, at one commit.

use std::sync::OnceLock;

use reqwest::{Response, Url};
use serde::Deserialize;

use super::http::{Http, header, joined, redirect, take_login, words};
use super::repository::{Repository, is_commit, is_hexadecimal, token};
use super::site::{Located, Site};
use super::web_address;
use crate::variables::Variables;
use crate::{Error, FileInfo, Result};

const HUB: &str = "https://huggingface.co";
const MOST_PAGES: usize = 100;

pub struct Hub {
    repository: Repository,
    endpoint: Url,
    /// The hub itself. An endpoint that is a mirror may send us on to it.
    upstream: Url,
    http: Http,
    commit: OnceLock<String>,
    is_offline: bool,
}

impl Hub {
    pub fn open(repository: Repository, variables: &Variables) -> Result<Self> {
        let endpoint = web_address(variables.get("HF_ENDPOINT").unwrap_or(HUB));
        let mut endpoint =
            endpoint.ok_or_else(|| Error::bad_address("HF_ENDPOINT", "set it to an https:// address"))?;
        let login = take_login(&mut endpoint);
        let own = variables.clone();
        // `hf auth login` rewrites its file as its token expires.
        let bearer = move || token(&own).map(|token| format!("Bearer {token}"));
        let mut http = Http::new(repository.to_string(), endpoint.clone(), login.clone().or_else(&bearer), variables)?;
        if login.is_none() {
            http.renew = Some(Box::new(bearer));
        }
        let revision = &repository.revision;
        Ok(Self {
            http,
            commit: if is_commit(revision) { OnceLock::from(revision.clone()) } else { OnceLock::new() },
            is_offline: variables.is_on("HF_HUB_OFFLINE"),
            repository,
            endpoint,
            upstream: Url::parse(HUB).expect("it is an address"),
        })
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Result<Url> {
        if self.is_offline {
            let reason = "HF_HUB_OFFLINE is set, and not all that is needed is local; unset it";
            return Err(Error::refused(&self.repository, reason));
        }
        Ok(joined(&self.endpoint, segments))
    }

    /// The hub's last answer about a file, and the commit that it named.
    fn resolve(&self, revision: &str, file: &str) -> Result<(Response, Option<String>)> {
        let Repository { owner, name, .. } = &self.repository;
        let url = self.url([owner, name, "resolve", revision].into_iter().chain(file.split('/')))?;
        let mut commit = None;
        let answer = self.http.head(&url, |answer| {
            commit = commit.take().or(header(answer, "x-repo-commit").map(String::from));
            let is_hub = |next: &Url| self.http.is_home(next) || next.origin() == self.upstream.origin();
            header(answer, "x-linked-etag").is_some() || redirect(answer).is_some_and(|next| !is_hub(&next))
        })?;
        Ok((answer, commit))
    }

    /// Asked once, so that every file is of one commit even if the branch moves.
    fn commit(&self) -> Result<String> {
        // The answer names the commit whether or not the file is there.
        const ANY_FILE: &str = "config.json";
        const NO_COMMIT: &str = "the server names no commit for it; check the name, and HF_ENDPOINT";
        if let Some(commit) = self.commit.get() {
            return Ok(commit.clone());
        }
        let (answer, commit) = self.resolve(&self.repository.revision, ANY_FILE)?;
        if let Some(commit) = commit.filter(|commit| is_commit(commit)) {
            return Ok(self.commit.get_or_init(|| commit).clone());
        }
        match self.explain(ANY_FILE, &answer) {
            error if answer.status().as_u16() >= 400 && !matches!(error, Error::NotFound { .. }) => Err(error),
            _ => Err(Error::refused(&self.repository, NO_COMMIT)),
        }
    }

    fn page(&self, url: &Url) -> Result<(Vec<Entry>, Option<Url>)> {
        let answer = self.http.get(url, None)?;
        // These are how some mirrors say that they have no such route.
        if matches!(answer.status().as_u16(), 400 | 403 | 405 | 501) && header(&answer, "x-error-code").is_none() {
            return Err(Error::not_found("its list of files", &self.repository));
        } else if !answer.status().is_success() {
            return Err(self.explain("its list of files", &answer));
        }
        let links = header(&answer, "link").unwrap_or_default().split(',');
        let next = links.filter(|link| link.contains("rel=\"next\"")).find_map(|link| {
            // A mirror's link may point at the hub itself, so only its query is taken.
            let (query, _) = link.split_once('?')?.1.split_once('>')?;
            let mut next = url.clone();
            next.set_query(Some(query));
            Some(next)
        });
        let body = self.http.body(answer)?;
        let entries = serde_json::from_slice(&body)
            .map_err(|_| Error::unavailable(&self.repository, "its list of files is garbled"))?;
        Ok((entries, next))
    }
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
}

impl Site for Hub {
    fn http(&self) -> &Http {
        &self.http
    }

    fn locate(&self, file: &str) -> Result<Located> {
        let (answer, _) = self.resolve(&self.commit()?, file)?;
        let number = |name| header(&answer, name).and_then(|text| text.parse::<u64>().ok());
        let (url, size) = match redirect(&answer) {
            Some(signed) => (signed, number("x-linked-size")),
            None if answer.status().is_success() => {
                (answer.url().clone(), number("x-linked-size").or(number("content-length")))
            }
            None => return Err(self.explain(file, &answer)),
        };
        let size = size.map_or_else(|| self.probe(file, &url).map(|info| info.size), Ok)?;
        // Only a large file's id is its sha256, and only a large file has a linked size.
        let id = header(&answer, "x-linked-etag").map(|id| id.trim_start_matches("W/").trim_matches('"'));
        let sha256 = id.filter(|id| number("x-linked-size").is_some() && is_hexadecimal(id, 64)).map(String::from);
        Ok(Located::new(FileInfo { sha256, ..FileInfo::new(size) }, url))
    }

    fn explain(&self, file: &str, answer: &Response) -> Error {
        let Repository { owner, name, revision } = &self.repository;
        let said = words(answer);
        let log_in = if self.http.has_credential() { "check HF_TOKEN" } else { "set HF_TOKEN, or run `hf auth login`" };
        let reason = match (header(answer, "x-error-code"), answer.status().as_u16()) {
            (Some("GatedRepo"), _) => {
                format!("the model is gated; ask for access at huggingface.co/{owner}/{name}, then {log_in}")
            }
            (Some("RevisionNotFound"), _) => {
                format!("there is no revision {revision}; name a branch, a tag or a commit")
            }
            (None, 401) if ["invalid credentials", "token"].iter().any(|sign| said.to_lowercase().contains(sign)) => {
                format!("the hub rejects the token{said}; renew HF_TOKEN or unset it, or run `hf auth login`")
            }
            (Some("RepoNotFound"), _) | (None, 401) if self.http.is_home(answer.url()) => {
                format!("there is no such folder here, and no such model on the hub{said}; if it is private, {log_in}")
            }
            _ => return self.http.explain(file, answer),
        };
        Error::refused(&self.repository, reason)
    }

    fn list(&self) -> Result<Vec<String>> {
        let Repository { owner, name, .. } = &self.repository;
        let mut url = self.url(["api", "models", owner, name, "tree", &self.commit()?])?;
        url.set_query(Some("recursive=true"));
        let mut names = Vec::new();
        for _ in 0..MOST_PAGES {
            let (entries, next) = match self.page(&url) {
                // Some mirrors serve only the files.
                Err(Error::NotFound { .. }) => return Ok(Vec::new()),
                page => page?,
            };
            names.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
            let Some(next) = next else { return Ok(names) };
            url = next;
        }
        Err(Error::refused(
            &self.repository,
            format!("its list of files has over {MOST_PAGES} pages; check that it is a model"),
        ))
    }

    fn pinned(&self) -> Result<Option<String>> {
        Ok(Some(self.repository.at(self.commit()?).to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::mpsc::{Receiver, channel};

    use super::*;
    use crate::Source;
    use crate::remote::Served;

    /// A server on loopback that has one answer, and the requests that it gets, in lower case.
    fn serve(status_and_headers: String) -> (Url, Receiver<String>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Url::parse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
        let (sender, requests) = channel();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(|line| line.unwrap());
                let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                sender.send(request.join("\n").to_lowercase()).unwrap();
                let answer = format!("HTTP/1.1 {status_and_headers}\r\nConnection: close\r\n\r\n");
                stream.write_all(answer.as_bytes()).unwrap();
            }
        });
        (url, requests)
    }

    #[test]
    fn a_mirror_is_followed_to_the_hub_alone_and_the_token_is_not_sent_on() {
        let (commit, sha256) = ("c".repeat(40), "5".repeat(64));
        let (hub, at_hub) = serve(format!(
            "302 Found\r\nLocation: /signed\r\nX-Repo-Commit: {commit}\r\nX-Linked-Etag: {sha256}\r\nX-Linked-Size: 99"
        ));
        let (mirror, at_mirror) = serve(format!("308 Permanent Redirect\r\nLocation: {hub}moved"));
        let open = |upstream: &Url| {
            let variables = [("HF_ENDPOINT", mirror.as_str()), ("HF_TOKEN", "secret")].into_iter().collect();
            let site = Hub::open(Repository::parse("owner/model").unwrap(), &variables).unwrap();
            Served::new(Hub { upstream: upstream.clone(), ..site })
        };

        let source = open(&hub);
        assert_eq!(source.pinned().unwrap(), Some(format!("hf://owner/model@{commit}")));
        assert_eq!(source.describe("shard").unwrap(), FileInfo { sha256: Some(sha256), ..FileInfo::new(99) });
        let have_token =
            |requests: &Receiver<String>| requests.try_iter().map(|text| text.contains("secret")).collect::<Vec<_>>();
        assert_eq!(have_token(&at_mirror), [true, true]);
        assert_eq!(have_token(&at_hub), [false, false]);

        // Now the same redirect leads to a server that is not the hub.
        assert!(open(&mirror).pinned().unwrap_err().to_string().contains("names no commit"));
        assert_eq!(at_hub.try_iter().count(), 0);
    }
}

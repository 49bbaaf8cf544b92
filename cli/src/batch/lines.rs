//! The requests of a batch, in OpenAI's JSON Lines.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, ensure};
use moonwell_storage::decode_file;
use moonwell_storage::size;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::input;

/// Five times what OpenAI takes.
const LARGEST_INPUT: u64 = 1_000_000_000;

/// Every so manyth line, from one on.
#[derive(Clone, Copy)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let shard =
            numbers.filter(|(index, count)| (1..=*count).contains(index)).map(|(index, count)| Self { index, count });
        shard.ok_or("give this slice's number, counted from 1, and how many there are, such as 2/8")
    }
}

impl Shard {
    pub fn has(self, line: usize) -> bool {
        line % self.count == self.index % self.count
    }
}

pub struct Line {
    /// From 1.
    pub number: usize,
    pub custom_id: Option<String>,
    /// Its route and body, or what is wrong with it.
    pub request: Result<(String, String), String>,
}

/// It is read twice and never held whole: once to see what there is to do, and again as the work goes on.
pub struct Input {
    file: File,
    longest_line: usize,
}

impl Input {
    pub fn open(path: &Path, longest_line: usize) -> Result<Self> {
        let mut file = input::open(path)?;
        if !file.metadata()?.is_file() {
            // It has no name, and only its owner could open it.
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file.take(LARGEST_INPUT + 1), &mut copy)?;
            file = copy;
        }
        ensure!(file.metadata()?.len() <= LARGEST_INPUT, "it is over the limit of 1 GB; split it");
        Ok(Self { file, longest_line })
    }

    pub fn lines(&self) -> io::Result<impl Iterator<Item = io::Result<Line>>> {
        (&self.file).rewind()?;
        let lines = input::lines(&self.file, self.longest_line).zip(1..);
        let filled = lines.filter(|(line, _)| !matches!(line, Ok(Some(text)) if text.trim_ascii().is_empty()));
        Ok(filled.map(|(text, number)| {
            let too_long =
                || format!("it is over the limit of {}; shorten it, or raise --memory", size(self.longest_line as u64));
            let parsed = text?.ok_or_else(too_long).and_then(|text| Line::parse(&text, number));
            Ok(parsed.unwrap_or_else(|fault| Line { number, custom_id: None, request: Err(fault) }))
        }))
    }
}

impl Line {
    fn parse(text: &[u8], number: usize) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            custom_id: Option<&'a RawValue>,
            url: Option<&'a RawValue>,
            body: Option<&'a RawValue>,
        }
        let text = decode_file(text).map_err(|_| "it is not UTF-8; save the file as that")?;
        let fields: Fields =
            serde_json::from_str(&text).map_err(|cause| format!("it is not one JSON object: {cause}"))?;
        let string = |field: Option<&RawValue>| serde_json::from_str::<String>(field?.get()).ok();
        let custom_id = string(fields.custom_id).ok_or("it needs a custom_id, which is a string")?;
        let request = string(fields.url).zip(fields.body.map(|body| body.get().into()));
        Ok(Self { number, custom_id: Some(custom_id), request: request.ok_or("it needs a url and a body".into()) })
    }

    /// Its id, route and body, if it is a request.
    pub fn parts(&self) -> Option<[&str; 3]> {
        let (route, body) = self.request.as_ref().ok()?;
        Some([self.custom_id.as_ref()?, route, body])
    }

    pub fn len(&self) -> usize {
        self.request.as_ref().map_or(0, |(_, body)| body.len())
    }

    /// How many it asks for, roughly.
    pub fn replies(&self) -> usize {
        #[derive(Default, Deserialize)]
        struct Body<'a> {
            #[serde(borrow)]
            prompt: Option<&'a RawValue>,
            n: Option<u16>,
        }
        let body: Body = self.request.iter().find_map(|(_, body)| serde_json::from_str(body).ok()).unwrap_or_default();
        let is_several =
            |list: &&str| list.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '[']));
        let prompts = body
            .prompt
            .map(RawValue::get)
            .filter(is_several)
            .and_then(|list| serde_json::from_str::<Vec<IgnoredAny>>(list).ok());
        prompts.map_or(1, |prompts| prompts.len()) * usize::from(body.n.unwrap_or(1))
    }
}

//! The requests of a batch, in OpenAI's JSON Lines.

use std::collections::HashSet;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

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

pub struct Line<'a> {
    /// From 1.
    pub number: usize,
    pub custom_id: Option<String>,
    /// Its route and body, or what is wrong with it.
    pub request: Result<(String, &'a str), String>,
}

impl Line<'_> {
    /// How many it asks for, roughly.
    pub fn replies(&self) -> usize {
        let body: Value = self.request.iter().find_map(|(_, body)| serde_json::from_str(body).ok()).unwrap_or_default();
        let prompts = body["prompt"].as_array().filter(|_| !body["prompt"][0].is_number()).map_or(1, Vec::len);
        prompts * body["n"].as_u64().unwrap_or(1).min(256) as usize
    }
}

pub fn parse(text: &[u8]) -> Vec<Line<'_>> {
    let lines = text.split(|&byte| byte == b'\n').zip(1..).filter(|(text, _)| !text.trim_ascii().is_empty());
    let mut seen = HashSet::new();
    lines.map(|(text, number)| parse_line(text, number, &mut seen)).collect()
}

fn parse_line<'a>(text: &'a [u8], number: usize, seen: &mut HashSet<String>) -> Line<'a> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        #[serde(default)]
        custom_id: Value,
        #[serde(default)]
        url: Value,
        #[serde(borrow)]
        body: Option<&'a RawValue>,
    }
    let fields =
        str::from_utf8(text).map_err(|_| "it is not UTF-8; save the file as that".to_owned()).and_then(|text| {
            // Files that were joined may each have brought a byte-order mark.
            let text = text.trim_start_matches('\u{feff}');
            serde_json::from_str(text).map_err(|cause| format!("it is not one JSON object: {cause}"))
        });
    let Fields { custom_id, url, body } = match fields {
        Ok(fields) => fields,
        Err(fault) => return Line { number, custom_id: None, request: Err(fault) },
    };
    let (custom_id, request) = match (custom_id, url, body) {
        (Value::String(id), ..) if !seen.insert(id.clone()) => {
            (None, Err(format!("its custom_id {id:?} is an earlier line's too")))
        }
        (Value::String(id), Value::String(url), Some(body)) => (Some(id), Ok((url, body.get()))),
        (Value::String(id), ..) => (Some(id), Err("it needs a url and a body".into())),
        _ => (None, Err("it needs a custom_id, which is a string".into())),
    };
    Line { number, custom_id, request }
}

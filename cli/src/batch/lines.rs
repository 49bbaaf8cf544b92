//! One request of a batch: a line in OpenAI's or Anthropic's form, a bare body, or a question.

use std::str::FromStr;

use moonwell_storage::decode_file;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

const CHAT: &str = "/v1/chat/completions";

/// What a file's lines are.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Requests,
    /// Requests, which were the items of an array or spread over lines, and are numbered as such.
    Items,
    Questions,
}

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
    pub form: Form,
    /// From 1.
    pub number: usize,
    pub custom_id: Option<String>,
    /// Its route and body, or what is wrong with it.
    pub request: Result<(String, String), String>,
}

#[derive(Default, Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    url: Option<String>,
    body: Option<&'a RawValue>,
    params: Option<&'a RawValue>,
    messages: Option<IgnoredAny>,
    input: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
}

impl Fields<'_> {
    fn id(&self) -> Result<Option<String>, String> {
        match self.custom_id.or(self.id).map(RawValue::get) {
            Some(number) if number.parse::<f64>().is_ok() => Ok(Some(number.into())),
            text => text
                .map(serde_json::from_str)
                .transpose()
                .map_err(|_| "its custom_id must be a text or a number".into()),
        }
    }

    /// `line` is their text, which may be the body itself.
    fn request(&self, line: &str) -> Result<(String, String), String> {
        let wrapped = self.body.or(self.params).map(RawValue::get);
        let body: Fields = serde_json::from_str(wrapped.unwrap_or(line)).unwrap_or_default();
        let route = match (&self.url, body.messages, body.input, body.prompt) {
            (Some(_), None, None, None) if wrapped.is_none() => return Err("it has a url and no body".into()),
            (Some(url), ..) => route_of(url),
            _ if self.params.is_some() => "/v1/messages".into(),
            (_, Some(_), None, None) => CHAT.into(),
            (_, None, Some(_), None) => "/v1/responses".into(),
            (_, None, None, Some(_)) if wrapped.is_some() => "/v1/completions".into(),
            (_, None, None, Some(_)) => {
                return Err("its prompt may be a question, or raw text to continue; use messages, or add a url".into());
            }
            _ => return Err("it needs messages, or a url and a body".into()),
        };
        Ok((route, wrapped.unwrap_or(line).into()))
    }
}

/// Whatever host or base it has, if any.
fn route_of(url: &str) -> String {
    let path = format!("/{}", url.split('?').next().unwrap_or_default().trim().trim_matches('/'));
    let known =
        ["/chat/completions", "/completions", "/responses", "/messages"].into_iter().find(|end| path.ends_with(end));
    known.map_or(url.into(), |end| format!("/v1{end}"))
}

fn asking(question: &str) -> Result<(String, String), String> {
    if question.contains('\0') {
        return Err("it has NUL characters, so it is not text, or not UTF-8; save it as UTF-8".into());
    }
    Ok((CHAT.into(), json!({"messages": [{"role": "user", "content": question}]}).to_string()))
}

impl Line {
    pub fn new(form: Form, number: usize, text: Result<Vec<u8>, String>) -> Self {
        let mut line = Self { form, number, custom_id: None, request: Err(String::new()) };
        line.request = text.and_then(|text| line.parse(&text));
        line
    }

    fn parse(&mut self, text: &[u8]) -> Result<(String, String), String> {
        let text = decode_file(text).map_err(|_| "it is not UTF-8; save the file as that")?;
        let own_id = self.place().replace(' ', "-");
        let question = if self.form == Form::Questions {
            Some(text.trim().into())
        } else {
            serde_json::from_str::<String>(&text).ok()
        };
        if let Some(question) = question {
            self.custom_id = Some(own_id);
            return asking(&question);
        }
        let fields =
            serde_json::from_str::<Fields>(&text).map_err(|cause| format!("it is not one JSON object: {cause}"))?;
        self.custom_id = Some(fields.id()?.unwrap_or(own_id));
        fields.request(&text)
    }

    pub fn place(&self) -> String {
        format!("{} {}", if self.form == Form::Items { "item" } else { "line" }, self.number)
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

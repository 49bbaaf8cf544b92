//! A chat, and its log in the store. `docs/storage.md` has the format.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use indicatif::HumanDuration;
use moonwell_engine::Image;
use moonwell_engine::conversation::{Content, Conversation, Message, Role};
use moonwell_storage::store::{Log, Logs};
use serde::{Deserialize, Serialize};

use crate::ask::ReplyOptions;
use crate::transcript::defuse;
use crate::{models, say};

const VERSION: u32 = 1;
const TITLE_CHARACTERS: usize = 60;

/// A line of the log.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Begin {
        version: u32,
        model: String,
    },
    Settings(ReplyOptions),
    /// It takes the place of one that has no answer. Images are files, in base64.
    User {
        text: String,
        images: Vec<String>,
    },
    Assistant {
        text: String,
        reasoning: String,
    },
    /// Takes the last message back.
    Undo,
}

pub struct SavedChat {
    pub id: String,
    pub model: String,
    pub options: ReplyOptions,
    pub messages: Vec<Message>,
    is_kept: bool,
    log: Option<Log>,
    /// Nothing is written before the first message, nor while the drive is full.
    unwritten: Vec<Change>,
}

fn logs() -> Logs {
    Logs::on_disk(&models::home(), "chats")
}

fn new_id() -> String {
    format!("{:08x}", getrandom::u32().expect("the system has a source of randomness"))
}

fn changes(lines: &[String]) -> impl Iterator<Item = Change> {
    lines.iter().map_while(|line| serde_json::from_str(line).ok())
}

/// A line for each, the latest first.
pub fn list() -> Vec<String> {
    let logs = logs();
    let lines = logs.entries().into_iter().filter_map(|entry| {
        let lines = logs.read(&entry.name).lines;
        let first = changes(&lines).find_map(|change| match change {
            Change::User { text, .. } => Some(text),
            _ => None,
        })?;
        let words = first.split_whitespace().flat_map(|word| word.chars().chain([' ']));
        let title = defuse(String::from_iter(words.take(TITLE_CHARACTERS)).trim_end(), true);
        let age = format!("{} ago", HumanDuration(entry.used.elapsed().unwrap_or_default()));
        Some(format!("{}  {age:>14}  {title}", entry.name))
    });
    lines.collect()
}

impl SavedChat {
    pub fn new(model: String, options: ReplyOptions, is_kept: bool) -> Self {
        let unwritten =
            vec![Change::Begin { version: VERSION, model: model.clone() }, Change::Settings(options.clone())];
        Self { id: new_id(), model, options, messages: Vec::new(), is_kept, log: None, unwritten }
    }

    /// The latest whose id starts so.
    pub fn resume(start: &str, is_kept: bool) -> Result<Self> {
        let logs = logs();
        let mut found = logs.entries();
        found.retain(|entry| entry.name.starts_with(start) && entry.size > 0);
        let listing = "`moonwell chat --list` shows the chats";
        ensure!(start.is_empty() || found.len() < 2, "the ids of several chats start with {start:?}; {listing}");
        let id = match found.into_iter().next() {
            Some(entry) => entry.name,
            None if start.is_empty() => bail!("there is no chat to resume; leave --resume out"),
            None => bail!("there is no chat {start:?}; {listing}"),
        };
        let (log, found) = if is_kept {
            let claimed =
                logs.claim(&id)?.with_context(|| format!("chat {id} is open in another moonwell; leave it"))?;
            (Some(claimed.0), claimed.1)
        } else {
            (None, logs.read(&id))
        };
        let all: Vec<_> = changes(&found.lines).collect();
        let (model, options) = match &all[..] {
            [Change::Begin { version: VERSION, model }, Change::Settings(options), ..] => (model, options),
            [Change::Begin { version, .. }, ..] if *version != VERSION => {
                bail!("chat {id} has format {version}; upgrade moonwell")
            }
            _ => bail!("chat {id} is damaged from its start; {listing}"),
        };
        let mut chat = Self::new(model.clone(), options.clone(), is_kept);
        all.iter().try_for_each(|change| chat.apply(change))?;
        if found.is_damaged || all.len() < found.lines.len() {
            // What follows the damage may still be of use to a person, so it is not written over.
            say(format_args!("warning: chat {id} is damaged; what comes before the damage goes on as {}", chat.id));
            return Ok(Self { unwritten: all, ..chat });
        }
        Ok(Self { id, log, unwritten: Vec::new(), ..chat })
    }

    pub fn is_saved(&self) -> bool {
        self.log.is_some()
    }

    pub fn is_unanswered(&self) -> bool {
        self.messages.last().is_some_and(|last| last.role == Role::User)
    }

    pub fn conversation(&self) -> Conversation {
        let mut conversation = self.options.conversation();
        conversation.messages.extend(self.messages.iter().cloned());
        conversation
    }

    fn apply(&mut self, change: &Change) -> Result<()> {
        match change {
            Change::Begin { .. } => {}
            Change::Settings(options) => self.options = options.clone(),
            Change::User { text, images } => {
                let image = |file| Ok(Content::Image(Arc::new(Image::new(BASE64_STANDARD.decode(file)?)?)));
                let content = images.iter().map(image).chain([Ok(Content::Text(text.clone()))]);
                let message = Message { content: content.collect::<Result<_>>()?, ..Message::default() };
                self.messages.pop_if(|last| last.role == Role::User);
                self.messages.push(message);
            }
            Change::Assistant { text, reasoning } => {
                self.messages.push(Message { reasoning: reasoning.clone(), ..Message::new(Role::Assistant, text) });
            }
            Change::Undo => drop(self.messages.pop()),
        }
        Ok(())
    }

    /// A chat that cannot be written goes on all the same, and is written once it can be.
    pub fn change(&mut self, change: Change) -> Result<()> {
        self.apply(&change)?;
        if self.is_kept {
            self.unwritten.push(change);
            if let Err(error) = self.write() {
                say(format_args!("warning: the chat is not saved, but /save can write it elsewhere: {error}"));
            }
        }
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        while self.log.is_none() && !self.messages.is_empty() {
            self.log = logs().claim(&self.id)?.filter(|(_, found)| found.lines.is_empty()).map(|(log, _)| log);
            if self.log.is_none() {
                self.id = new_id();
            }
        }
        let Some(log) = &mut self.log else { return Ok(()) };
        while let Some(change) = self.unwritten.first() {
            log.append(&serde_json::to_string(change)?)?;
            self.unwritten.remove(0);
        }
        Ok(log.flush()?)
    }

    pub fn markdown(&self) -> String {
        let conversation = self.conversation();
        let sections = conversation.messages.iter().map(|message| {
            let heading = match message.role {
                Role::System => "System",
                Role::Assistant => "Assistant",
                _ => "User",
            };
            let thinking: String = message.reasoning.lines().map(|line| format!("> {line}\n")).collect();
            let gap = if thinking.is_empty() { "" } else { "\n" };
            format!("## {heading}\n\n{thinking}{gap}{}\n", text_of(message))
        });
        sections.collect::<Vec<_>>().join("\n")
    }
}

pub fn text_of(message: &Message) -> String {
    let parts = message.content.iter().map(|part| match part {
        Content::Text(text) => text.clone(),
        Content::Image(image) => format!("[{image:?}]\n"),
    });
    parts.collect()
}

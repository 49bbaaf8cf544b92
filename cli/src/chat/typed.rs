//! What is typed or piped into a chat: messages, and commands.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Cmd, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::{input, models};

pub enum Typed {
    Message(String),
    /// Its name, and the rest of its line.
    Command(String, String),
}

/// As [`input::lines`] gives it.
type Line = io::Result<Option<Vec<u8>>>;

pub struct Keyboard {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    /// `None` on a terminal.
    piped: Option<Box<dyn Iterator<Item = Line>>>,
}

impl Typed {
    /// A path or a comment, such as `/etc/hosts` or `/* a */`, is no command. Nor is anything after two slashes.
    fn of(text: String) -> Self {
        let (first, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
        let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_?".contains(c));
        if let Some(name) = first.strip_prefix('/').filter(is_name) {
            Self::Command(name.to_lowercase(), rest.trim().into())
        } else if first.strip_prefix("//").filter(is_name).is_some() {
            Self::Message(text.replacen('/', "", 1))
        } else {
            Self::Message(text)
        }
    }
}

/// As it is typed, or as a terminal writes a file that is dropped on it.
pub fn path(typed: &str) -> PathBuf {
    let unquoted = ['"', '\''].iter().find_map(|&quote| typed.strip_prefix(quote)?.strip_suffix(quote));
    let mut is_escaped = false;
    let unescaped = typed.chars().filter(|&c| {
        is_escaped = c == '\\' && !is_escaped;
        !is_escaped
    });
    moonwell_storage::expand_home(PathBuf::from(unquoted.map_or_else(|| unescaped.collect(), String::from)))
}

impl Keyboard {
    pub fn open(keeps_history: bool, longest_line: usize) -> Result<Self> {
        let is_typed = io::stdin().is_terminal();
        let mut editor = DefaultEditor::new()?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        // History is a convenience, and no reason to stop.
        let history = if is_typed && keeps_history { models::home().file("history").ok() } else { None };
        if let Some(path) = &history {
            let _ = editor.load_history(path);
        }
        let piped = (!is_typed).then(|| Box::new(input::lines(io::stdin(), longest_line)) as _);
        Ok(Self { editor, history, piped })
    }

    pub fn is_terminal(&self) -> bool {
        self.piped.is_none()
    }

    /// `None` at the end.
    pub fn next(&mut self) -> Result<Option<Typed>> {
        loop {
            let Some(text) = self.line()? else { return Ok(None) };
            if !text.trim().is_empty() {
                return Ok(Some(Typed::of(text)));
            }
        }
    }

    fn line(&mut self) -> Result<Option<String>> {
        if let Some(piped) = &mut self.piped {
            let text = |line: Option<Vec<u8>>| input::prompt_text(&line.context("a line is too long")?);
            return piped.next().transpose()?.map(text).transpose().context("cannot read standard input");
        }
        let text = match self.editor.readline("> ") {
            Err(ReadlineError::Interrupted) => String::new(),
            Err(ReadlineError::Eof) => return Ok(None),
            text => text?,
        };
        if self.editor.add_history_entry(&text)?
            && let Some(path) = &self.history
        {
            let _ = self.editor.append_history(path);
        }
        Ok(Some(text))
    }
}

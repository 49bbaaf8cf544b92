//! `moonwell chat`: a conversation in the terminal.

mod saved;
mod typed;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use clap::ArgMatches;
use moonwell_engine::conversation::{Conversation, Role};
use moonwell_engine::{Engine, Image, Prompt, Request};

use self::saved::{Change, SavedChat, text_of};
use self::typed::{Keyboard, Typed};
use crate::ask::ReplyOptions;
use crate::options::FOR_OWNER;
use crate::reply::Follower;
use crate::start::StartOptions;
use crate::transcript::defuse;
use crate::{ignored, input, print, say};

const KEYS: &str =
    "Enter sends, and Alt-Enter starts a new line. Ctrl-C ends a reply; /help lists commands; Ctrl-D or /exit leaves.";
const COMMANDS: &str = "Commands:
  /new                        Start afresh
  /chats                      List the saved chats
  /resume [ID]                Go on with one
  /retry                      Ask for the last reply again
  /think [off|low|high|max]   Show or set how hard to think
  /image FILE                 Add an image to the next message
  /save FILE                  Write this chat as Markdown
  /exit                       Leave
To send a message that starts like a command, double its slash.";

#[derive(clap::Args)]
#[command(after_help = format!("{KEYS}\n\n{COMMANDS}"))]
pub struct Chat {
    /// Go on with a saved chat, with its settings [default: the latest]
    #[arg(long, value_name = "ID", num_args = 0..=1, default_missing_value = "")]
    resume: Option<String>,
    /// List the saved chats, the latest first
    #[arg(long, conflicts_with = "resume")]
    list: bool,
    /// Do not keep the chat or what you type, nor save state on disk unless --state says so
    #[arg(long, env = "MOONWELL_NO_HISTORY", value_parser = clap::builder::BoolishValueParser::new())]
    no_history: bool,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    start: StartOptions,
}

struct Conversing<'a> {
    command: &'a Chat,
    given: &'a ArgMatches,
    engine: &'a Engine,
    follower: Follower,
    keyboard: Keyboard,
    chat: SavedChat,
    /// For the next message, in base64.
    images: Vec<String>,
    /// What `/save` last wrote of this chat, and so may write over.
    saved_to: Option<PathBuf>,
}

fn list() -> Result<()> {
    let lines = saved::list();
    if lines.is_empty() {
        say("no chat has been saved");
    }
    lines.iter().try_for_each(print)
}

impl Chat {
    pub fn execute(self, given: &ArgMatches) -> Result<()> {
        if self.list {
            return crate::models::connected_home().and_then(|_| list());
        }
        let model = self.start.model()?;
        model.check(&self.reply.request(Prompt::raw(vec![0])))?;
        let chat = match &self.resume {
            Some(id) => self.resumed(id, given)?,
            None => self.fresh(model.name()),
        };
        let mut settings = self.start.settings()?;
        // A saved state reveals its prompt as surely as the history does.
        if self.no_history && !ignored::is_flag(given, "state") {
            settings.state_home = None;
        }
        settings.expect_typing();
        let engine = &Engine::start(model, &settings)?;
        chat.options.announce(engine.setup(), chat.options.seed());
        let keyboard = Keyboard::open(!self.no_history, self.start.largest_input() as usize)?;
        let follower = Follower::new(true)?;
        Conversing { command: &self, given, engine, follower, keyboard, chat, images: Vec::new(), saved_to: None }.run()
    }

    fn fresh(&self, model: String) -> SavedChat {
        SavedChat::new(model, self.reply.with_seed(self.reply.seed()), !self.no_history)
    }

    fn resumed(&self, id: &str, given: &ArgMatches) -> Result<SavedChat> {
        let mut chat = SavedChat::resume(id.trim(), !self.no_history)?;
        let options = chat.options.with_flags_of(&self.reply, |option| ignored::is_flag(given, option))?;
        if options != chat.options {
            chat.change(Change::Settings(options))?;
        }
        Ok(chat)
    }
}

impl Conversing<'_> {
    fn run(mut self) -> Result<()> {
        if self.keyboard.is_terminal() {
            say(KEYS);
        }
        let mut outcome = if self.command.resume.is_some() { self.go_on() } else { Ok(()) };
        loop {
            match outcome {
                // The conversation so far is sound. Only a failure to print comes with no context.
                Err(error) if self.keyboard.is_terminal() && !error.deref().is::<std::io::Error>() => {
                    say(format_args!("error: {error:#}"));
                }
                outcome => outcome?,
            }
            outcome = match self.keyboard.next()? {
                Some(Typed::Message(text)) => self.send(text),
                Some(Typed::Command(name, rest)) if name != "exit" && name != "quit" => self.obey(&name, &rest),
                _ => break,
            };
        }
        if self.keyboard.is_terminal() && self.chat.is_saved() {
            say(format_args!("to go on: moonwell chat --resume {}", self.chat.id));
        }
        Ok(())
    }

    fn obey(&mut self, name: &str, rest: &str) -> Result<()> {
        match (name, rest) {
            ("help" | "?", _) => say(format_args!("{KEYS}\n{COMMANDS}")),
            ("new" | "clear", "") => self.switch_to(self.command.fresh(self.engine.model().name())),
            ("chats", "") => list()?,
            ("resume", id) if self.chat.is_saved() && self.chat.id.starts_with(id) => self.go_on()?,
            ("resume", id) => {
                self.switch_to(self.command.resumed(id, self.given)?);
                self.go_on()?;
            }
            ("retry", "") => self.retry()?,
            ("think", effort) => {
                if !effort.is_empty() {
                    self.chat.change(Change::Settings(self.chat.options.with_effort(effort)?))?;
                }
                let effort = self.chat.conversation().thinking;
                say(format_args!("thinking is {}", effort.map_or("off", |effort| effort.name())));
            }
            ("image" | "save", "") => bail!("/{name} needs a file, as in: /{name} FILE"),
            ("image", file) => self.attach(file)?,
            ("save", file) => self.save(typed::path(file))?,
            ("new" | "clear" | "chats" | "retry", _) => bail!("/{name} takes nothing after it"),
            _ => say(format_args!("/{name} is no command, and was not sent; see /help, or send it as //{name}")),
        }
        Ok(())
    }

    fn switch_to(&mut self, chat: SavedChat) {
        self.chat = chat;
        self.images.clear();
        self.saved_to = None;
    }

    /// With a chat that has been resumed.
    fn go_on(&mut self) -> Result<()> {
        say(format_args!("going on with chat {}", self.chat.id));
        if self.chat.model != self.engine.model().name() {
            say(format_args!("warning: it began with another model, {}", self.chat.model));
        }
        for message in self.chat.messages.iter().filter(|_| self.keyboard.is_terminal()) {
            let text = defuse(&text_of(message), true);
            print(if message.role == Role::User { format!("> {text}") } else { text + "\n" })?;
        }
        if self.chat.is_unanswered() { self.answer() } else { Ok(()) }
    }

    fn send(&mut self, text: String) -> Result<()> {
        self.chat.change(Change::User { text, images: std::mem::take(&mut self.images) })?;
        match self.request(&self.chat.conversation()) {
            // It would fail every later turn too. The Up key brings it back.
            Err(error) => self.chat.change(Change::Undo).and(Err(error)),
            Ok(_) => self.answer(),
        }
    }

    fn retry(&mut self) -> Result<()> {
        ensure!(!self.chat.messages.is_empty(), "there is nothing to retry; send a message first");
        if !self.chat.is_unanswered() {
            // The answer stays if no other can be had.
            let mut question = self.chat.conversation();
            question.messages.pop();
            self.request(&question)?;
            self.chat
                .change(Change::Settings(self.chat.options.with_seed(self.chat.options.seed().wrapping_add(1))))?;
            self.chat.change(Change::Undo)?;
        }
        self.answer()
    }

    fn request(&self, conversation: &Conversation) -> Result<Request> {
        let prompt = self.engine.model().tokenizer().render(conversation, self.engine.setup().context)?;
        let request = self.chat.options.request(prompt);
        Ok(self.engine.check(&request).map(|()| request)?)
    }

    fn answer(&mut self) -> Result<()> {
        let request = self.request(&self.chat.conversation())?;
        let outcome = self.follower.follow(self.engine, request, self.chat.options.wants_its_seed(), |_| ())?;
        let reasoning = outcome.reasoning.clone().unwrap_or_default();
        self.chat.change(Change::Assistant { text: outcome.text.clone(), reasoning })?;
        outcome.mark_delivered();
        if self.keyboard.is_terminal() { print("") } else { Ok(()) }
    }

    fn attach(&mut self, typed: &str) -> Result<()> {
        let path = typed::path(typed);
        ensure!(!input::is_stdin(&path), "/image needs a file, and standard input is the chat's");
        let (encoded, image) = input::read_file(&path, self.command.start.largest_input(), |file| {
            Ok((BASE64_STANDARD.encode(&file), Image::new(file)?))
        })?;
        self.engine.check_image(&image)?;
        self.images.push(encoded);
        say(format_args!("the {image:?} goes with your next message"));
        Ok(())
    }

    fn save(&mut self, path: PathBuf) -> Result<()> {
        let is_ours = self.saved_to.as_ref() == Some(&path);
        let mut options = File::options();
        options.write(true).create(true).truncate(true).create_new(!is_ours).mode(FOR_OWNER);
        match options.open(&path).and_then(|mut file| file.write_all(self.chat.markdown().as_bytes())) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                bail!("{} is there already; name another file", path.display())
            }
            written => written.with_context(|| format!("cannot write {}", path.display()))?,
        }
        say(format_args!("wrote {}", path.display()));
        self.saved_to = Some(path);
        Ok(())
    }
}

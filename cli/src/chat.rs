//! `moonwell chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use moonwell_engine::conversation::{Conversation, Message, Role};
use moonwell_engine::{Engine, Prompt};
use rustyline::error::ReadlineError;
use rustyline::{Cmd, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::ask::ReplyOptions;
use crate::reply::Follower;
use crate::start::StartOptions;
use crate::{input, models, say};

const HELP: &str =
    "Enter sends, and Alt-Enter starts a new line. Ctrl-C ends a reply; /new starts afresh; Ctrl-D or /exit leaves.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Chat {
    /// Do not keep what you type for later conversations, nor save state on disk unless --state says so
    #[arg(long, env = "MOONWELL_NO_HISTORY", value_parser = clap::builder::BoolishValueParser::new())]
    no_history: bool,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    start: StartOptions,
}

impl Chat {
    /// `is_state_given` says that `--state` is among the flags.
    pub fn execute(self, is_state_given: bool) -> Result<()> {
        let model = self.start.model()?;
        model.check(&self.reply.request(Prompt::raw(vec![0])))?;
        let mut settings = self.start.settings()?;
        // A saved state reveals its prompt as surely as the history does.
        if self.no_history && !is_state_given {
            settings.state_home = None;
        }
        settings.expect_typing();
        let engine = Engine::start(model, &settings)?;
        self.reply.announce(engine.setup());
        self.converse(&engine)
    }

    fn converse(&self, engine: &Engine) -> Result<()> {
        let follower = Follower::new(true)?;
        let is_typed = io::stdin().is_terminal();
        let mut editor = DefaultEditor::new()?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        // History is a convenience, and no reason to stop.
        let history = if is_typed && !self.no_history { models::home().file("history").ok() } else { None };
        if let Some(path) = &history {
            let _ = editor.load_history(path);
        }
        if is_typed {
            say(HELP);
        }
        let mut piped = input::lines(io::stdin(), self.start.largest_input() as usize);
        let mut conversation = self.reply.conversation();
        loop {
            let text = if is_typed {
                match editor.readline("> ") {
                    Err(ReadlineError::Interrupted) => continue,
                    Err(ReadlineError::Eof) => return Ok(()),
                    text => text?,
                }
            } else {
                let Some(line) = piped.next().transpose()? else { return Ok(()) };
                line.context("a line is too long")
                    .and_then(|line| input::prompt_text(&line))
                    .context("cannot read standard input")?
            };
            match text.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/help" => say(HELP),
                "/new" | "/clear" => conversation = self.reply.conversation(),
                _ => {
                    editor.add_history_entry(&text)?;
                    if let Some(path) = &history {
                        let _ = editor.append_history(path);
                    }
                    conversation.messages.push(Message::new(Role::User, text));
                    match self.answer(engine, &follower, &conversation) {
                        Ok(answer) => conversation.messages.push(answer),
                        // The conversation so far is sound, and the Up key brings the message back.
                        Err(error) if is_typed && error.is::<moonwell_engine::Error>() => {
                            conversation.messages.pop();
                            say(format_args!("error: {error}"));
                        }
                        Err(error) => return Err(error),
                    }
                    if is_typed {
                        crate::print("")?;
                    }
                }
            }
        }
    }

    fn answer(&self, engine: &Engine, follower: &Follower, conversation: &Conversation) -> Result<Message> {
        let prompt = engine.model().tokenizer().render(conversation, engine.setup().context)?;
        let outcome = follower.follow(engine, self.reply.request(prompt), || ())?;
        Ok(Message { reasoning: outcome.reasoning.unwrap_or_default(), ..Message::new(Role::Assistant, outcome.text) })
    }
}

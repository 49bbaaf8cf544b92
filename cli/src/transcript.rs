//! Prints a reply as it comes: the answer on standard output, and the thinking, dimmed, on standard error.

use std::io::{self, IsTerminal, Write};

use console::style;
use moonwell_engine::Piece;

#[derive(Default)]
pub struct Transcript {
    is_thinking: bool,
    is_thinking_mid_line: bool,
    is_answer_mid_line: bool,
}

/// The model's text must not be able to command the terminal.
pub fn defuse(text: &str, is_terminal: bool) -> String {
    if !is_terminal {
        return text.into();
    }
    text.replace('\r', "").replace(|c: char| c.is_control() && c != '\n' && c != '\t', "?")
}

impl Transcript {
    pub fn print(&mut self, piece: &Piece) -> io::Result<()> {
        match piece {
            Piece::Reasoning(text) => {
                let heading = if std::mem::replace(&mut self.is_thinking, true) { "" } else { "Thinking: " };
                let text = format!("{heading}{}", defuse(text, io::stderr().is_terminal()));
                self.is_thinking_mid_line = !text.ends_with('\n');
                // Nobody may be listening, and the answer is still wanted.
                let _ = write!(io::stderr(), "{}", style(text).dim().for_stderr());
                Ok(())
            }
            Piece::Text(text) => self.answer(text),
            Piece::Call(call) => self.answer(&format!("{}({})\n", call.name, call.arguments)),
            _ => Ok(()),
        }
    }

    /// Whether something written to standard error would land in the middle of a line.
    pub fn is_mid_line(&self) -> bool {
        self.is_thinking_mid_line || (self.is_answer_mid_line && io::stdout().is_terminal())
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.end_thinking();
        if self.is_answer_mid_line { self.answer("\n") } else { Ok(()) }
    }

    fn answer(&mut self, text: &str) -> io::Result<()> {
        self.end_thinking();
        self.is_answer_mid_line = !text.ends_with('\n');
        let mut out = io::stdout();
        out.write_all(defuse(text, out.is_terminal()).as_bytes())?;
        out.flush()
    }

    fn end_thinking(&mut self) {
        let gap = if std::mem::take(&mut self.is_thinking_mid_line) { "\n\n" } else { "\n" };
        if std::mem::take(&mut self.is_thinking) {
            let _ = io::stderr().write_all(gap.as_bytes());
        }
    }
}

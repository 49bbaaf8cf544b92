//! Shows how far a sweep has come, but only once it has proved slow.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use console::Term;
use indicatif::{ProgressBar, ProgressStyle};
use moonwell_engine::Progress;

const SLOW: Duration = Duration::from_millis(700);
/// Off a terminal there is no bar, and a plain line this often.
pub const LOG_EVERY: Duration = Duration::from_secs(30);

pub struct SweepProgress {
    latest: Option<Progress>,
    sweep_began: Instant,
    last_logged: Instant,
    bar: Option<ProgressBar>,
    /// The bar is on the line below a half-written one.
    is_below_text: bool,
}

impl SweepProgress {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { latest: None, sweep_began: now, last_logged: now, bar: None, is_below_text: false }
    }

    pub fn update(&mut self, progress: Progress) {
        if progress.layer == 0 {
            self.sweep_began = Instant::now();
        }
        self.latest = Some(progress);
    }

    /// Called on a timer. `is_mid_line` says whether the terminal's cursor stands after some text.
    pub fn draw(&mut self, is_mid_line: bool) {
        let Some(progress) = self.latest.as_ref().filter(|_| self.sweep_began.elapsed() >= SLOW) else { return };
        let what = match progress.reply_token() {
            Some(token) => format!("token {token}"),
            None if progress.positions.end == progress.prompt => "prompt".into(),
            None => format!("prompt, up to token {} of {}", progress.positions.end, progress.prompt),
        };
        if !io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|name| name == "dumb") {
            if self.last_logged.elapsed() >= LOG_EVERY && !is_mid_line {
                self.last_logged = Instant::now();
                crate::say(format_args!("{what}: layer {} of {}", progress.layer + 1, progress.layers));
            }
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            if is_mid_line {
                // Down and up first, so that any scrolling happens before the cursor's place is saved.
                let _ = Term::stderr().write_str("\x0b\x1bM\x1b7\r\n");
            }
            self.is_below_text = is_mid_line;
            // One line that never wraps, or the saved place would scroll away.
            let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
            ProgressBar::new(progress.layers as u64).with_style(style)
        });
        let seconds = self.sweep_began.elapsed().as_secs();
        bar.set_message(format!("layer {} of {}, {what}, {seconds} s", progress.layer + 1, progress.layers));
        bar.set_position(progress.layer as u64);
    }

    /// Takes the bar away, and puts the cursor back after the text.
    pub fn clear(&mut self) {
        self.latest = None;
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
            if self.is_below_text {
                let _ = Term::stderr().write_str("\x1b8");
            }
        }
    }
}

impl Drop for SweepProgress {
    fn drop(&mut self) {
        self.clear();
    }
}

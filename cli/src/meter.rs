//! Progress through many bytes, lines or tokens, with the time left.

use std::sync::Mutex;
use std::time::Instant;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use moonwell_engine::Activity;
use moonwell_storage::size;

use crate::progress::LOG_EVERY;

pub struct Meter {
    bar: ProgressBar,
    /// What is logged in its place off a terminal.
    line: Box<dyn Fn(&ProgressBar) -> String + Send + Sync>,
    last_logged: Mutex<Instant>,
}

impl Meter {
    pub fn new() -> Self {
        Self::with("{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left", |bar| {
            let [done, total, rate] = [bar.position(), bar.length().unwrap_or(0), bar.per_sec() as u64].map(size);
            format!("{done} of {total}, {rate}/s, {} left", HumanDuration(bar.eta()))
        })
    }

    pub fn of(unit: &'static str) -> Self {
        Self::with(&format!("{{wide_bar}} {{pos}} of {{len}} {unit}{{msg}}, {{elapsed}} so far"), move |bar| {
            format!("{} of {} {unit}{}", bar.position(), bar.length().unwrap_or(0), bar.message())
        })
    }

    fn with(template: &str, line: impl Fn(&ProgressBar) -> String + Send + Sync + 'static) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self { bar: ProgressBar::new(0).with_style(style), line: Box::new(line), last_logged: Instant::now().into() }
    }

    pub fn advance(&self, more: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.inc(more);
        if let Ok(mut last) = self.last_logged.try_lock()
            && self.bar.is_hidden()
            && last.elapsed() >= LOG_EVERY
        {
            *last = Instant::now();
            crate::say((self.line)(&self.bar));
        }
    }

    /// No line may finish for hours, so the sweeps are shown too.
    pub fn show_work(&self, activity: &Activity, total: u64) {
        let layer = activity.under_way.first().map(|sweep| format!(", layer {} of {}", sweep.layer, sweep.layers));
        self.bar.set_message(format!(
            ", {} running, sweep {}{}",
            activity.running,
            activity.sweeps + 1,
            layer.unwrap_or_default()
        ));
        self.advance(0, total);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

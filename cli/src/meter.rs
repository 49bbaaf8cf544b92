//! Progress through many bytes, with the rate and the time left.

use std::sync::Mutex;
use std::time::Instant;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use moonwell_storage::size;

use crate::progress::LOG_EVERY;

pub struct Meter {
    bar: ProgressBar,
    last_logged: Mutex<Instant>,
}

impl Meter {
    pub fn new() -> Self {
        let template = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self { bar: ProgressBar::new(0).with_style(style), last_logged: Instant::now().into() }
    }

    pub fn advance(&self, bytes: u64, total: u64) {
        let bar = &self.bar;
        bar.set_length(total);
        bar.inc(bytes);
        if let Ok(mut last) = self.last_logged.try_lock()
            && bar.is_hidden()
            && last.elapsed() >= LOG_EVERY
        {
            *last = Instant::now();
            let [done, total, rate] = [bar.position(), total, bar.per_sec() as u64].map(size);
            crate::say(format_args!("{done} of {total}, {rate}/s, {} left", HumanDuration(bar.eta())));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

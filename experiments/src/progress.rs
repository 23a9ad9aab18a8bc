//! Progress on stderr, for a person who is waiting.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::supervision::Supervisor;
use crate::terminal::printable_lines;

static IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Turns progress bars and notices on stderr on or off, for the whole process. They are off until this is called or
/// an [`App`](crate::App) runs a command. Warnings and logs go through `tracing` either way.
pub fn show_progress(is_shown: bool) {
    IS_SHOWN.store(is_shown, Ordering::Relaxed);
}

/// Says what the wait is for.
pub(crate) fn notice(line: impl Display) {
    let supervisor = Supervisor::current();
    if let Some(mut messages) = supervisor.as_ref().and_then(Supervisor::messages) {
        messages.notice = printable_lines(line);
    } else if IS_SHOWN.load(Ordering::Relaxed) {
        // If stderr is closed there is nobody left to tell.
        let _ = writeln!(io::stderr(), "{}", printable_lines(line));
    }
}

/// A bar that shows only on a terminal, or through a supervisor, and disappears when it is dropped.
pub(crate) fn bar(total: u64, unit: &str) -> ProgressBar {
    let supervisor = Supervisor::current();
    if let Some(mut messages) = supervisor.as_ref().and_then(Supervisor::messages) {
        let bar = ProgressBar::hidden();
        bar.set_length(total);
        messages.notice.clear();
        messages.bars.push((bar.downgrade(), unit.into()));
        return bar;
    }
    if !IS_SHOWN.load(Ordering::Relaxed) {
        return ProgressBar::hidden();
    }
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    ProgressBar::new(total)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Whether anybody sees a [`bar`].
pub(crate) fn is_followed(bar: &ProgressBar) -> bool {
    !bar.is_hidden() || Supervisor::current().is_some_and(|each| each.messages().is_some())
}

/// A [`bar`] on a terminal. Elsewhere, as in a log, it is a line for the first and last item, and every few seconds.
#[cfg(feature = "engine")]
pub(crate) struct Counter {
    bar: ProgressBar,
    unit: &'static str,
    total: u64,
    done: u64,
    last_line: Option<std::time::Instant>,
}

#[cfg(feature = "engine")]
impl Counter {
    const LINE_INTERVAL: std::time::Duration = std::time::Duration::from_secs(2);

    pub(crate) fn new(total: usize, unit: &'static str) -> Self {
        Self {
            bar: bar(total as u64, unit),
            unit,
            total: total as u64,
            done: 0,
            last_line: None,
        }
    }

    /// Counts an item that is done.
    pub(crate) fn count(&mut self, item: impl Display) {
        self.done += 1;
        self.bar.inc(1);
        let is_recent = |last: std::time::Instant| last.elapsed() < Self::LINE_INTERVAL;
        let is_due = self.done == self.total || !self.last_line.is_some_and(is_recent);
        if self.bar.is_hidden() && is_due {
            notice(format_args!(
                "{}/{} {}: {item}",
                self.done, self.total, self.unit
            ));
            self.last_line = Some(std::time::Instant::now());
        }
    }

    /// A [`notice`] that stays above the bar.
    pub(crate) fn notice(&self, line: impl Display) {
        self.bar.suspend(|| notice(line));
    }
}

//! Progress on stderr, for a person who is waiting.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Turns progress bars and notices on stderr on or off, for the whole process. They are off until this is called or
/// an [`App`](crate::App) runs a command. Warnings and logs go through `tracing` either way.
pub fn show_progress(is_shown: bool) {
    IS_SHOWN.store(is_shown, Ordering::Relaxed);
}

/// Says what the wait is for.
pub(crate) fn notice(line: impl Display) {
    if IS_SHOWN.load(Ordering::Relaxed) {
        // If stderr is closed there is nobody left to tell.
        let _ = writeln!(io::stderr(), "{line}");
    }
}

/// A bar that shows only on a terminal, and disappears when it is dropped.
pub(crate) fn bar(total: u64, unit: &str) -> ProgressBar {
    if !IS_SHOWN.load(Ordering::Relaxed) {
        return ProgressBar::hidden();
    }
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    ProgressBar::new(total)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

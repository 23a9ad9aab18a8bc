//! From the records of a run to what users read.

mod chart;
mod collector;
mod files;
mod page;
mod plots;
mod roles;
mod stats;
mod summary;
mod text;
mod timeline;

use std::fmt::Display;
use std::io::{self, Write};

pub(crate) use chart::{Bars, Chart, Style};
pub(crate) use collector::Collector;
pub(crate) use files::{OutDir, inert};
pub(crate) use page::Page;
pub(crate) use plots::memory_parts;
pub(crate) use stats::Stats;
pub(crate) use summary::{Slo, Summary, tpot, ttft};
pub(crate) use text::{describe_fit, table};

/// The version of the layout of results.
pub(crate) const FORMAT: u32 = 1;

/// What a command has to say.
pub(crate) struct Report {
    pub(crate) json: serde_json::Value,
    pub(crate) text: String,
    /// False if a check failed.
    pub(crate) passed: bool,
}

impl Report {
    pub(crate) fn new(json: serde_json::Value, text: String) -> Self {
        Self {
            json,
            text,
            passed: true,
        }
    }
}

/// Writes a line to stderr. If that is closed there is nobody left to tell.
pub(crate) fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub(crate) fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings
        .into_iter()
        .for_each(|warning| tell(format_args!("warning: {warning}")));
}

/// A bar on stderr, which shows only on a terminal and disappears when it is dropped.
pub(crate) fn progress_bar(total: u64, unit: &str) -> indicatif::ProgressBar {
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
    let style = indicatif::ProgressStyle::with_template(&template).expect("the template is valid");
    indicatif::ProgressBar::new(total)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

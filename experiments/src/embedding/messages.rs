//! The progress and the warnings of supervised work, for its host to show.

use std::fmt::Debug;
use std::io::{self, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::supervision::Supervisor;
use crate::terminal::printable_line;

/// How far work has got.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The items that are done.
    pub done: u64,
    /// All items; 0 if that is not known.
    pub total: u64,
    /// What is counted, as in `requests`. While nothing is, what the wait is for, if that is known.
    pub label: String,
}

impl Supervisor {
    /// That of the latest part of the work that has not ended.
    pub fn progress(&self) -> Progress {
        let Some(messages) = self.messages() else {
            return Progress::default();
        };
        for (bar, unit) in messages.bars.iter().rev() {
            if let Some(bar) = bar.upgrade() {
                return Progress {
                    done: bar.position(),
                    total: bar.length().unwrap_or(0),
                    label: unit.clone(),
                };
            }
        }
        Progress {
            label: messages.notice.clone(),
            ..Progress::default()
        }
    }

    /// Each warning so far, once. They come only after [`collect_warnings`].
    pub fn warnings(&self) -> Vec<String> {
        let messages = self.messages();
        messages.map_or_else(Vec::new, |messages| {
            messages.warnings.iter().cloned().collect()
        })
    }
}

/// For the rest of the process, a warning goes to the supervisor of its work, or else to stderr.
pub fn collect_warnings() {
    let subscriber = tracing_subscriber::registry()
        .with(Warnings)
        .with(LevelFilter::WARN);
    // This fails only if it, or the command's own subscriber, is there already.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            parts.push(match field.name() {
                "message" => format!("{value:?}"),
                name => format!("{name}={value:?}"),
            });
        });
        let warning = printable_line(parts.join(" "));
        let supervisor = Supervisor::current();
        if let Some(mut messages) = supervisor.as_ref().and_then(Supervisor::messages) {
            messages.warnings.insert(warning);
        } else {
            // If stderr is closed there is nobody left to tell.
            let _ = writeln!(io::stderr(), "warning: {warning}");
        }
    }
}

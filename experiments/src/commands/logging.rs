//! Prints `tracing`'s events on stderr: warnings always, and more with `-v` or `RUST_LOG`.

use std::collections::HashSet;
use std::fmt;
use std::io;
use std::sync::Mutex;
use std::time::Instant;

use tracing::subscriber::NoSubscriber;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use crate::locks::lock;
use crate::terminal::printable_line;

/// The names of all the workspace's crates begin so.
const OWN_CRATES: &str = "twinfer";
const THIS_CRATE: &str = "twinfer::";

/// For the rest of the process, unless the program has a subscriber of its own.
pub(super) fn install(verbosity: u8) {
    let _ = tracing::subscriber::set_global_default(subscriber(verbosity));
}

/// On this thread while `work` runs, unless the program has a subscriber of its own. It can still install one later.
pub(super) fn during<T>(verbosity: u8, work: impl FnOnce() -> T) -> T {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        tracing::subscriber::with_default(subscriber(verbosity), work)
    } else {
        work()
    }
}

fn subscriber(verbosity: u8) -> impl Subscriber + Send + Sync {
    let printer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(Lines {
            started: Instant::now(),
            warned: Mutex::default(),
        });
    tracing_subscriber::registry()
        .with(printer)
        .with(filter(verbosity))
}

/// `RUST_LOG` has levels and `target=level` pairs, parted by commas. `-v` can only add to that.
fn filter(verbosity: u8) -> Targets {
    let directives = std::env::var("RUST_LOG").unwrap_or_default();
    let mut filter = match directives.trim().parse::<Targets>() {
        Ok(filter) if !directives.trim().is_empty() => filter,
        Ok(_) => Targets::new(),
        Err(error) => {
            crate::progress::notice(format_args!("warning: RUST_LOG is ignored: {error}"));
            Targets::new()
        }
    };
    if filter.default_level().is_none() {
        filter = filter.with_default(Level::WARN);
    }
    let level = match verbosity {
        0 => return filter,
        1 => Level::INFO,
        _ => Level::DEBUG,
    };
    if filter.would_enable(OWN_CRATES, &level) {
        return filter;
    }
    filter.with_target(OWN_CRATES, level)
}

/// A warning is a plain line for the user. Anything else has its time and its source.
struct Lines {
    started: Instant,
    /// The warnings about a scenario that have been printed. Every point of a sweep would repeat them.
    warned: Mutex<HashSet<String>>,
}

impl<S, Fields> FormatEvent<S, Fields> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    Fields: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, Fields>,
        mut writer: Writer,
        event: &Event,
    ) -> fmt::Result {
        let metadata = event.metadata();
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        if *metadata.level() == Level::WARN && metadata.target().starts_with(THIS_CRATE) {
            let mut warned = lock(&self.warned);
            if !warned.insert(message.clone()) {
                return Ok(());
            }
        }
        match *metadata.level() {
            Level::ERROR => write!(writer, "error: ")?,
            Level::WARN => write!(writer, "warning: ")?,
            level => {
                let seconds = self.started.elapsed().as_secs_f64();
                write!(writer, "[{seconds:8.3}s {level} {}] ", metadata.target())?;
            }
        }
        writeln!(writer, "{}", printable_line(message))
    }
}

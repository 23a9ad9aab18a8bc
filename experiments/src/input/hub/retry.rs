//! Why a request to the hub has failed, and trying it again.

use std::fmt::Display;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::supervision::cancellation_point;

const MAX_RETRIES: u32 = 5;
/// Each later one is twice as long.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The longest that a `Retry-After` is obeyed for.
const MAX_WAIT: Duration = Duration::from_secs(60);
const CANCELLATION_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) outlook: Outlook,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outlook {
    /// Another try may succeed. The server may have said how long to wait.
    Passing(Option<Duration>),
    /// Another try would fail too.
    Lasting,
    /// The hub itself says that there is no such revision or file, so a cached copy does not stand in for it.
    Gone,
}

impl Failure {
    pub(super) fn new(outlook: Outlook, message: impl Display) -> Self {
        let error = Error::external(message);
        Self { error, outlook }
    }

    pub(super) fn passing(message: impl Display) -> Self {
        Self::new(Outlook::Passing(None), message)
    }

    pub(super) fn lasting(message: impl Display) -> Self {
        Self::new(Outlook::Lasting, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let outlook = Outlook::Lasting;
        Self { error, outlook }
    }
}

/// A host without an address, or with a bad certificate, is not waited for.
impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::passing("the request timed out"),
            ureq::Error::Io(cause) if is_of_the_connection(cause.kind()) => Self::passing(cause),
            ureq::Error::ConnectionFailed | ureq::Error::Protocol(_) => Self::passing(error),
            _ => Self::lasting(error),
        }
    }
}

fn is_of_the_connection(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::BrokenPipe
            | ErrorKind::ConnectionAborted
            | ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::HostUnreachable
            | ErrorKind::TimedOut
            | ErrorKind::UnexpectedEof
    )
}

/// Counts the failures in a row of the work on one file.
#[derive(Default)]
pub(super) struct Retries(u32);

impl Retries {
    /// Waits for the next try, or gives the failure back if there is to be none.
    pub(super) fn wait_after(&mut self, failure: Failure, file: &str) -> Result<(), Failure> {
        let Outlook::Passing(asked) = failure.outlook else {
            return Err(failure);
        };
        if self.0 == MAX_RETRIES {
            return Err(failure);
        }
        let wait = asked.unwrap_or(FIRST_WAIT * (1 << self.0)).min(MAX_WAIT);
        self.0 += 1;
        tracing::warn!("{file}: {}; trying again in {wait:?}", failure.error);
        pause(wait);
        Ok(())
    }
}

pub(super) fn with_retries<T>(
    file: &str,
    attempt: impl Fn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut retries = Retries::default();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => retries.wait_after(failure, file)?,
        }
    }
}

/// A sleep that a host program can stop.
pub(super) fn pause(time: Duration) {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        cancellation_point();
        std::thread::sleep(left.min(CANCELLATION_INTERVAL));
    }
}

//! The library's one error type.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

use twinfer_model::backend::BackendError;
use twinfer_model::{CheckpointError, ModelError};
use twinfer_scheduler::{ConfigError, Role};
use twinfer_sim::ProfileError;

use crate::terminal::{printable_line, printable_lines};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and where. Its message names the file, line or key, and the cure.
///
/// ```
/// use twinfer::{ErrorKind, ModelError, ScenarioBuilder};
///
/// let scenario = ScenarioBuilder::new("qwen3.5-397b-a17b").build()?;
/// let error = twinfer::simulate(&scenario).unwrap_err();
/// assert!(matches!(error.kind(), ErrorKind::Model(ModelError::DoesNotFit { .. })));
/// # Ok::<(), twinfer::Error>(())
/// ```
pub struct Error {
    kind: Box<ErrorKind>,
    /// Where it happened, the narrowest place first: a line, and then its file.
    places: Vec<String>,
    /// A sentence that follows the message.
    advice: Option<String>,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No scenario has this key.
    #[error("unknown key `{key}`; {advice}")]
    #[non_exhaustive]
    UnknownKey {
        /// The key, with its section.
        key: String,
        /// The nearest key that exists.
        advice: String,
    },
    /// A setting is missing, out of range, or names something that does not exist.
    #[error("{message}")]
    #[non_exhaustive]
    Setting {
        /// The dotted key, the section or the option at fault.
        key: String,
        /// What is wrong, and the cure.
        message: String,
    },
    /// A file or folder cannot be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file's content is not what its format allows.
    #[error("{0}")]
    Malformed(String),
    /// A later release wrote the file.
    #[error("it has format {found}, and this release reads format {supported}; upgrade twinfer")]
    #[non_exhaustive]
    NewerFormat {
        /// The file's format.
        found: u64,
        /// The newest that this release reads.
        supported: u32,
    },
    /// The input is sound, but this build, or the twin that was asked, cannot do it.
    #[error("{0}")]
    Unsupported(String),
    /// The simulator can play the deployment, but the engine that it imitates would not serve it.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The check that fails, in words that are the same for all deployments.
        rule: &'static str,
        /// What the engine refuses.
        message: String,
    },
    /// There is nothing to report. In a sweep, no load met the SLO or a policy panicked; in `validate`, `bench` or
    /// `generate`, no request completed. `simulate` and `run` count failed requests in their summary instead.
    #[error("{0}")]
    NoResult(String),
    /// Something outside the process failed: the model hub, a server under test, or Slurm.
    #[error("{0}")]
    External(String),
    /// The model cannot be read, or does not fit the deployment.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// A hardware profile cannot be read.
    #[error(transparent)]
    Profile(#[from] ProfileError),
    /// The scheduler's limits contradict each other.
    #[error(transparent)]
    Scheduler(#[from] ConfigError),
    /// A checkpoint's weights cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// A backend is missing, or has failed.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The real engine has failed.
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Engine(#[from] twinfer_engine::EngineError),
    /// The server cannot start or go on.
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Server(#[from] twinfer_server::ServerError),
    /// A tokenizer or a chat template cannot be read, or cannot handle the prompt.
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Tokenizer(#[from] twinfer_server::TokenizerError),
    /// An image cannot go into the prompt.
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Media(#[from] twinfer_server::MediaError),
}

impl Error {
    /// The cause, to match on.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    pub(crate) fn setting(key: &str, message: impl Into<String>) -> Self {
        let key = key.into();
        let message = message.into();
        ErrorKind::Setting { key, message }.into()
    }

    pub(crate) fn io(action: &'static str, path: &Path, cause: io::Error) -> Self {
        let path = path.into();
        ErrorKind::Io {
            action,
            path,
            cause,
        }
        .into()
    }

    pub(crate) fn malformed(message: impl Display) -> Self {
        ErrorKind::Malformed(message.to_string()).into()
    }

    pub(crate) fn unsupported(message: impl Display) -> Self {
        ErrorKind::Unsupported(message.to_string()).into()
    }

    #[cfg(not(feature = "engine"))]
    pub(crate) fn needs_engine(what: &str) -> Self {
        Self::unsupported(format!(
            "{what} needs the real engine, and this build has only the simulator; turn on twinfer's feature `engine`"
        ))
    }

    pub(crate) fn no_result(message: impl Display) -> Self {
        ErrorKind::NoResult(message.to_string()).into()
    }

    pub(crate) fn external(message: impl Display) -> Self {
        ErrorKind::External(message.to_string()).into()
    }

    /// Puts `place` before the message.
    pub(crate) fn at(mut self, place: impl Display) -> Self {
        self.places.push(place.to_string());
        self
    }

    /// Puts the section of a prefill or a decode group before the message.
    pub(crate) fn in_role(self, role: Role) -> Self {
        match role {
            Role::Prefill => self.at("[prefill]"),
            Role::Decode => self.at("[decode]"),
            _ => self,
        }
    }

    pub(crate) fn with_advice(mut self, advice: String) -> Self {
        self.advice = Some(advice);
        self
    }

    /// For [`App::call`](crate::App::call), whose callers may downcast to the other crates' errors.
    pub(crate) fn into_anyhow(self) -> anyhow::Error {
        let cause = match (*self.kind, self.advice) {
            // A context is printed first, and can be downcast to as well.
            (ErrorKind::Model(error), Some(advice)) => anyhow::Error::msg(advice).context(error),
            (kind, _) => kind.into_anyhow(),
        };
        self.places.into_iter().fold(cause, anyhow::Error::context)
    }
}

impl ErrorKind {
    /// Its message, and those of the errors that led to it.
    fn with_sources(&self) -> String {
        let messages: Vec<String> = anyhow::Chain::new(self).map(ToString::to_string).collect();
        messages.join(": ")
    }

    fn into_anyhow(self) -> anyhow::Error {
        match self {
            ErrorKind::Model(error) => anyhow::Error::new(error),
            ErrorKind::Profile(error) => error.into(),
            ErrorKind::Scheduler(error) => error.into(),
            ErrorKind::Checkpoint(error) => error.into(),
            ErrorKind::Backend(error) => error.into(),
            #[cfg(feature = "engine")]
            ErrorKind::Engine(error) => error.into(),
            ErrorKind::Io {
                action,
                path,
                cause,
            } => anyhow::Error::new(cause).context(format!("cannot {action} {}", path.display())),
            kind => kind.into(),
        }
    }
}

/// A user's text in it is shortened if it is long, and its control characters are escaped.
impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for place in self.places.iter().rev() {
            write!(f, "{}: ", printable_line(place))?;
        }
        let message = match *self.kind {
            // A line break in these can only be the user's.
            ErrorKind::UnknownKey { .. } | ErrorKind::Setting { .. } | ErrorKind::Io { .. } => {
                printable_line(&self.kind)
            }
            _ => printable_lines(self.kind.with_sources()),
        };
        f.write_str(&message)?;
        match &self.advice {
            Some(advice) => write!(f, ". {advice}"),
            None => Ok(()),
        }
    }
}

/// The message again, since this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// The message is whole, so there is no `source` to print after it.
impl std::error::Error for Error {}

impl<Cause: Into<ErrorKind>> From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self {
            kind: Box::new(cause.into()),
            places: Vec::new(),
            advice: None,
        }
    }
}

/// Adds a place to a failed result.
pub(crate) trait Locate<T> {
    fn at(self, place: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Locate<T> for Result<T, E> {
    fn at(self, place: impl Display) -> Result<T> {
        self.map_err(|error| error.into().at(place))
    }
}

/// Fails with "`key` `rule`" unless the rule holds, as in "sweep.seeds must be from 1 to 1000".
pub(crate) fn require(holds: bool, key: &str, rule: impl Display) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::setting(key, format!("{key} {rule}")))
    }
}

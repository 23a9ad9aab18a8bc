//! The `twinfer` command, for a program to run as its own.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use serde::de::DeserializeOwned;
use twinfer_scheduler::{Eviction, Policy, Router};

use super::cli::Cli;
use super::logging;
#[cfg(feature = "engine")]
use crate::backend::{self, Backend, Override, Placement};
use crate::error::Error;
use crate::progress::show_progress;
use crate::scenario::Registry;
use crate::terminal::{escape_controls, printable_lines};

const SUCCESS: u8 = 0;
const CHECK_FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// The `twinfer` command, with any policies, routers, eviction policies and backends of your own.
///
/// ```
/// use twinfer::{App, Policy, Rank, Request};
///
/// #[derive(serde::Deserialize)]
/// struct LongestFirst;
///
/// impl Policy for LongestFirst {
///     fn rank(&self, request: &Request) -> Rank {
///         Rank::from(u32::MAX - request.prompt_len())
///     }
/// }
///
/// let app = App::new().policy::<LongestFirst>("longest-first");
/// let summary = app.call(["simulate", "--set", "engine.policy=longest-first", "--set", "workload.num_prompts=20"])?;
/// assert_eq!(summary["completed"], 20);
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Default)]
pub struct App {
    registry: Registry,
}

impl App {
    /// The command with its built-in policies, routers and backends.
    pub fn new() -> Self {
        Self::default()
    }

    /// The command with those of a registry, which may have been added by closures.
    pub fn with_registry(registry: Registry) -> Self {
        Self { registry }
    }

    /// Adds a policy whose fields are read from `[policy]`, as [`Registry::policy`] does.
    #[must_use]
    pub fn policy<P: Policy + DeserializeOwned + 'static>(self, name: &str) -> Self {
        Self::with_registry(self.registry.policy::<P>(name))
    }

    /// Adds a router whose fields are read from `[router]`, as [`Registry::router`] does.
    #[must_use]
    pub fn router<R: Router + DeserializeOwned + 'static>(self, name: &str) -> Self {
        Self::with_registry(self.registry.router::<R>(name))
    }

    /// Adds an eviction policy whose fields are read from `[eviction]`, as [`Registry::eviction`] does.
    #[must_use]
    pub fn eviction<E: Eviction + DeserializeOwned>(self, name: &str) -> Self {
        Self::with_registry(self.registry.eviction::<E>(name))
    }

    /// Adds a backend that `open` gives for each rank, as [`Registry::backend`] does.
    #[cfg(feature = "engine")]
    #[must_use]
    pub fn backend<B: Backend + 'static>(
        self,
        name: &str,
        open: impl Fn(&Placement) -> backend::Result<B> + Send + Sync + 'static,
    ) -> Self {
        Self::with_registry(self.registry.backend(name, open))
    }

    /// Adds a backend that is `base` but for the calls that an override takes, as [`Registry::backend_over`] does.
    #[cfg(feature = "engine")]
    #[must_use]
    pub fn backend_over<O: Override + 'static>(
        self,
        name: &str,
        base: &str,
        make: impl Fn() -> O + Send + Sync + 'static,
    ) -> Self {
        Self::with_registry(self.registry.backend_over(name, base, make))
    }

    /// Runs the process's command line. The code is 2 for bad input, and 1 for a check that failed.
    ///
    /// `kernels check` starts the program again with the same arguments, to run kernels where a crash loses nothing.
    pub fn run(&self) -> ExitCode {
        ExitCode::from(self.run_command_line(&Vec::from_iter(std::env::args_os())))
    }

    /// `words` are the program's name, and then its arguments.
    pub(crate) fn run_command_line(&self, words: &[OsString]) -> u8 {
        let cli = match Cli::try_parse_from(words) {
            Ok(cli) => cli,
            // clap would print the argument as it was given.
            Err(error) if error.use_stderr() => return complain(printable_lines(error.render())),
            Err(help) => help.exit(),
        };
        show_progress(true);
        logging::install(cli.verbose);
        let report = match cli.command.run(&self.registry, Some(&words[1..])) {
            Ok(report) => report,
            Err(error) => return fail(error),
        };
        let text = if cli.json {
            format!("{:#}", report.json)
        } else {
            report.text
        };
        match writeln!(io::stdout(), "{}", escape_controls(text.trim_end())) {
            // A reader such as `head` may close the pipe when it has had enough.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => fail(error),
            _ if report.passed => SUCCESS,
            _ => CHECK_FAILED,
        }
    }

    /// Runs a command, given without the program's name, and returns what `--json` would print. The library's own
    /// functions, such as [`simulate`](crate::simulate), give typed results and errors.
    pub fn call(
        &self,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> anyhow::Result<serde_json::Value> {
        let args = args.into_iter().map(Into::into);
        let cli = Cli::try_parse_from(["twinfer".into()].into_iter().chain(args))?;
        show_progress(true);
        let report = logging::during(cli.verbose, || cli.command.run(&self.registry, None));
        Ok(report.map_err(Error::into_anyhow)?.json)
    }
}

fn fail(error: impl std::fmt::Display) -> u8 {
    complain(format!("error: {error}"))
}

fn complain(message: String) -> u8 {
    // If stderr is closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{message}");
    BAD_INPUT
}

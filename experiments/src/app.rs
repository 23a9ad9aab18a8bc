use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use serde::de::DeserializeOwned;
use twinfer_scheduler::{Policy, Router};

use crate::commands::Cli;
use crate::registry::Plugins;
use crate::report::tell;

/// The `twinfer` command, with any policies and routers of your own.
#[derive(Default)]
pub struct App {
    plugins: Plugins,
}

impl App {
    /// The command with its built-in policies.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a policy, which a scenario picks with `engine.policy = name`. Its fields are read from the scenario's
    /// `[policy]` table, afresh for each scheduler.
    #[must_use]
    pub fn policy<P: Policy + DeserializeOwned + 'static>(mut self, name: &str) -> Self {
        self.plugins.add_policy::<P>(name);
        self
    }

    /// Adds a router, which a scenario picks with `engine.router = name`. Its fields are read from `[router]`.
    #[must_use]
    pub fn router<R: Router + DeserializeOwned + 'static>(mut self, name: &str) -> Self {
        self.plugins.add_router::<R>(name);
        self
    }

    /// Runs the process's command line. The code is 2 for bad input, and 1 for a check that failed.
    pub fn run(&self) -> ExitCode {
        let cli = Cli::parse();
        let printed = cli.command.run(&self.plugins).and_then(|report| {
            let text = if cli.json {
                format!("{:#}", report.json)
            } else {
                report.text
            };
            match writeln!(io::stdout(), "{}", text.trim_end()) {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(report.passed),
            }
        });
        match printed {
            Ok(passed) => ExitCode::from(u8::from(!passed)),
            Err(error) => {
                // An error may quote a line of a file, which can be megabytes long.
                format!("error: {error:#}")
                    .lines()
                    .for_each(|line| tell(format_args!("{line:.1000}")));
                ExitCode::from(2)
            }
        }
    }

    /// Runs a command, given without the program's name, and returns what `--json` would print.
    pub fn call(
        &self,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<serde_json::Value> {
        let cli = Cli::try_parse_from(
            ["twinfer".into()]
                .into_iter()
                .chain(args.into_iter().map(Into::into)),
        )?;
        Ok(cli.command.run(&self.plugins)?.json)
    }
}

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::registry::Plugins;
use crate::report::{OutDir, Report};
use crate::validate;

#[derive(Args)]
pub(crate) struct ValidateArgs {
    /// A table of measured runs, or a folder of benchmark results [default: some public H100 figures]
    measured: Option<PathBuf>,
    /// For a folder: how the server was set up [default: the folder's one TOML file]
    #[arg(long, value_name = "SCENARIO")]
    scenario: Option<String>,
    /// Predict each deployment by overheads that are fitted to the others alone
    #[arg(long)]
    cross_validate: bool,
    /// Override a key in every run, as in hardware.gpu=profile.toml
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Write the results and plots into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(super) fn run(args: &ValidateArgs, plugins: &Plugins) -> Result<Report> {
    let rows = validate::read(
        args.measured.as_deref(),
        args.scenario.as_deref(),
        &args.set,
    )?;
    let out = args.out.as_deref().map(OutDir::create).transpose()?;
    let title = match (args.cross_validate, &args.measured) {
        (true, _) => "Simulated against measured, each deployment left out of its own fit",
        (false, None) => {
            "Simulated against measured, on rows that are among those that the profile is fitted to"
        }
        (false, _) => "Simulated against measured",
    };
    validate::report(
        title,
        &rows,
        &validate::predict(&rows, args.cross_validate, plugins)?,
        out.as_ref(),
    )
}

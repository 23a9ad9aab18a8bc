use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use twinfer_sim::{Law, Profile};

use super::ScenarioArgs;
use crate::input::KernelTables;
use crate::registry::Plugins;
use crate::report::{Report, table};

#[derive(Args)]
pub(crate) struct CalibrateArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Fit one GPU's folder of kernel tables instead of timing the scenario's backend
    #[arg(long, value_name = "DIR")]
    tables: Option<PathBuf>,
}

/// The rest of the profile comes from the scenario's GPU.
fn fit_tables(folder: &Path, mut profile: Profile) -> Result<Profile> {
    let tables = KernelTables::read(folder)?;
    let fit = |(engine, timings): (&String, &Vec<_>)| Law::fit(engine, &profile.device, timings);
    profile.laws = tables.by_engine.iter().flat_map(fit).collect();
    profile
        .sources
        .insert("laws".into(), format!("Fitted by `twinfer calibrate --tables` to {}.", tables.files.join(", ")));
    Ok(profile)
}

pub(super) fn run(args: &CalibrateArgs, plugins: &Plugins) -> Result<Report> {
    let out = args.scenario.out_dir()?.context("calibrate needs --out DIR, to write the profile into")?;
    let profile = match &args.tables {
        Some(folder) => fit_tables(folder, Profile::clone(&args.scenario.load(plugins)?.profile))?,
        None => crate::real::calibrate(args.scenario.source("smollm2-cpu")?, plugins)?,
    };
    let path = out.text("profile.toml", &profile.to_toml())?;
    let row = |law: &Law| {
        let [median, p90] = law.held_out_error.map(|percent| format!("{percent:.1}%"));
        vec![law.engine.clone(), law.kernel.to_string(), law.size.to_string(), law.rows.to_string(), median, p90]
    };
    let laws = table(&["Engine", "Kernel", "size", "rows", "held-out error", "p90"], 2, profile.laws.iter().map(row));
    let summary = |law: &Law| {
        let Law { engine, kernel, size, rows, held_out_error: [median, p90], .. } = law;
        json!({"engine": engine, "kernel": kernel.to_string(), "size": size, "rows": rows, "median_error_percent": median, "p90_error_percent": p90})
    };
    let json = json!({"profile": path, "laws": profile.laws.iter().map(summary).collect::<Vec<_>>()});
    Ok(Report::new(json, format!("{laws}\nWrote {0}. Use it with --set hardware.gpu={0}", path.display())))
}

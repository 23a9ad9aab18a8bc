use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use twinfer_sim::{Law, Profile};

use super::ScenarioArgs;
use crate::input::KernelTables;
use crate::registry::Plugins;
use crate::report::{OutDir, Report, table};
use crate::validate::{self, fit::Fit};

#[derive(Args)]
pub(crate) struct CalibrateArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Fit one GPU's folder of kernel tables instead of timing the scenario's backend
    #[arg(long, value_name = "DIR")]
    tables: Option<PathBuf>,
    /// Fit the engines' overheads to measured runs instead, given as for `validate`
    #[arg(long, value_name = "PATH", conflicts_with = "tables")]
    measured: Option<PathBuf>,
    /// Start that fit from round guesses, and not from the profile's own figures
    #[arg(long, requires = "measured")]
    from_scratch: bool,
}

/// The rest of the profile comes from the scenario's GPU.
fn fit_tables(folder: &Path, mut profile: Profile) -> Result<Profile> {
    let tables = KernelTables::read(folder)?;
    let fit = |(engine, timings): (&String, &Vec<_>)| Law::fit(engine, &profile.device, timings);
    profile.laws = tables.by_engine.iter().flat_map(fit).collect();
    profile.sources.insert(
        "laws".into(),
        format!(
            "Fitted by `twinfer calibrate --tables` to {}.",
            tables.files.join(", ")
        ),
    );
    Ok(profile)
}

/// Each GPU of the runs gets a profile. That of the first run is `profile.toml`.
fn fit_overheads(
    path: &Path,
    args: &CalibrateArgs,
    plugins: &Plugins,
    out: &OutDir,
) -> Result<Report> {
    let rows = validate::read(
        Some(path),
        args.scenario.scenario.as_deref(),
        &args.scenario.set,
    )?;
    let cases: Vec<_> = rows
        .iter()
        .filter_map(|row| row.case(plugins).ok())
        .collect();
    let source = format!(
        "{} runs in {}",
        cases.len(),
        path.file_name().unwrap_or_default().display()
    );
    let profiles = Fit::new(cases.iter().collect(), args.from_scratch, plugins)?.profiles(&source);
    let (mut lines, mut hosts) = (Vec::new(), json!({}));
    for (gpu, profile) in &profiles {
        let name = Path::new(gpu)
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let path = out.text(
            &format!("{}.toml", name.trim_end_matches("_sxm")),
            &profile.to_toml(),
        )?;
        lines.push(format!(
            "Wrote {0}. Use it with --set hardware.gpu={0}",
            path.display()
        ));
        hosts[&profile.device.name] = json!(profile.host);
    }
    let first = out.text("profile.toml", &profiles[cases[0].gpu.as_str()].to_toml())?;
    Ok(Report::new(
        json!({"profile": first, "hosts": hosts}),
        format!("Fitted to {source}.\n{}", lines.join("\n")),
    ))
}

pub(super) fn run(args: &CalibrateArgs, plugins: &Plugins) -> Result<Report> {
    let out = args
        .scenario
        .out_dir()?
        .context("calibrate needs --out DIR, to write the profile into")?;
    if let Some(path) = &args.measured {
        return fit_overheads(path, args, plugins, &out);
    }
    let profile = match &args.tables {
        Some(folder) => fit_tables(
            folder,
            Profile::clone(&args.scenario.load(plugins)?.profile),
        )?,
        None => crate::real::calibrate(args.scenario.source("smollm2-cpu")?, plugins)?,
    };
    let path = out.text("profile.toml", &profile.to_toml())?;
    let row = |law: &Law| {
        let [median, p90] = law.held_out_error.map(|percent| format!("{percent:.1}%"));
        vec![
            law.engine.clone(),
            law.kernel.to_string(),
            law.size.to_string(),
            law.rows.to_string(),
            median,
            p90,
        ]
    };
    let laws = table(
        &["Engine", "Kernel", "size", "rows", "held-out error", "p90"],
        2,
        profile.laws.iter().map(row),
    );
    let summary = |law: &Law| {
        let Law {
            engine,
            kernel,
            size,
            rows,
            held_out_error: [median, p90],
            ..
        } = law;
        json!({"engine": engine, "kernel": kernel.to_string(), "size": size, "rows": rows, "median_error_percent": median, "p90_error_percent": p90})
    };
    let json =
        json!({"profile": path, "laws": profile.laws.iter().map(summary).collect::<Vec<_>>()});
    Ok(Report::new(
        json,
        format!(
            "{laws}\nWrote {0}. Use it with --set hardware.gpu={0}",
            path.display()
        ),
    ))
}

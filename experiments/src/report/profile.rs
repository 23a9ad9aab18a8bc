//! The profiles that a calibration makes.

use std::path::Path;

use serde_json::{Map, Value, json};
use twinfer_sim::{KernelModel, Profile};

use super::output::{Report, table};
use crate::error::Result;
use crate::out_dir::{OutDir, PROFILE_FILE};
use crate::terminal::{printable_line, shell_word};
use crate::validate::FittedProfiles;

/// A report lists the overheads that a fit has moved by more than this share.
const NOTABLE_MOVE: f64 = 0.05;

/// Writes `profile.toml`, and lists its kernel models with their errors.
pub fn profile(profile: &Profile, out: &OutDir) -> Result<Report> {
    profile_keeping(profile, 0, out)
}

/// The same, but the first `kept` kernel models are from before, and are only counted.
pub(crate) fn profile_keeping(profile: &Profile, kept: usize, out: &OutDir) -> Result<Report> {
    let path = out.write_text(PROFILE_FILE, &profile.to_toml())?;
    let fitted = &profile.laws[kept..];
    let header = ["Engine", "Kernel", "size", "rows", "held-out error", "p90"];
    let mut lines = vec![table(&header, 2, fitted.iter().map(model_row))];
    if kept > 0 {
        lines.push(format!(
            "Other kernel models, which stay as they were: {kept}."
        ));
    }
    lines.push(describe_file(&path));
    let listed: Vec<Value> = fitted.iter().map(model_json).collect();
    let json = json!({"profile": path, "laws": listed, "kept_laws": kept});
    Ok(Report::new(json, lines.join("\n")))
}

/// As [`profile`], for one that may have a measured link.
#[cfg(feature = "engine")]
pub(crate) fn profile_with_link(
    measured: &Profile,
    link: Option<crate::twins::MeasuredLink>,
    out: &OutDir,
) -> Result<Report> {
    let mut report = profile(measured, out)?;
    if let Some(link) = link {
        let latency_ms = link.latency_micros / 1e3;
        report.text += &format!(
            "\nThe link moved caches of {} at {:.3} GB/s, and a transfer took {latency_ms:.1} ms besides.",
            twinfer_model::Bytes(link.bytes),
            link.gb_per_s
        );
        report.json["link"] = json!({
            "prompt_len": link.prompt_len,
            "bytes": link.bytes,
            "gb_per_s": link.gb_per_s,
            "latency_ms": latency_ms,
        });
    }
    Ok(report)
}

/// Writes a file for each GPU. That of the first run is `profile.toml` too.
pub fn fitted_profiles(fitted: &FittedProfiles, out: &OutDir) -> Result<Report> {
    let mut lines = vec![format!("Fitted to {}.", fitted.source)];
    let mut hosts = Map::new();
    for (gpu, profile) in &fitted.by_gpu {
        let name = fitted_profile_file(gpu);
        lines.extend(moved_constants(&fitted.before[gpu], profile));
        lines.push(describe_file(&out.write_text(&name, &profile.to_toml())?));
        hosts.insert(profile.device.name.clone(), json!(profile.host));
    }
    let first = out.write_text(PROFILE_FILE, &fitted.by_gpu[&fitted.first_gpu].to_toml())?;
    Ok(Report::new(
        json!({"profile": first, "hosts": hosts}),
        lines.join("\n"),
    ))
}

/// The file that [`fitted_profiles`] writes for a value of `hardware.gpu`.
pub(crate) fn fitted_profile_file(gpu: &str) -> String {
    let stem = Path::new(gpu).file_stem().unwrap_or_default();
    let stem = stem.to_string_lossy().to_lowercase();
    format!("{}.toml", stem.trim_end_matches("_sxm"))
}

/// A table of the overheads that a fit has moved notably. `None` if there are none.
fn moved_constants(before: &Profile, after: &Profile) -> Option<String> {
    let mut rows = Vec::new();
    for (engine, host) in &after.host {
        let old = json!(before.host(engine));
        for (name, value) in json!(host).as_object()? {
            let (from, to) = old[name].as_f64().zip(value.as_f64())?;
            if (to - from).abs() > NOTABLE_MOVE * from {
                rows.push(vec![
                    format!("host.{engine}.{name}"),
                    from.to_string(),
                    to.to_string(),
                ]);
            }
        }
    }
    if rows.is_empty() {
        return None;
    }
    Some(table(
        &[&format!("Moved on {}", after.device.name), "from", "to"],
        1,
        rows,
    ))
}

fn describe_file(path: &Path) -> String {
    format!(
        "Wrote {}. Use it with --set hardware.gpu={}",
        printable_line(path.display()),
        shell_word(path.display())
    )
}

fn model_row(model: &KernelModel) -> Vec<String> {
    let [median, p90] = model.held_out_error;
    vec![
        model.engine.clone(),
        model.kernel.to_string(),
        model.size.to_string(),
        model.rows.to_string(),
        error_cell(median),
        error_cell(p90),
    ]
}

fn model_json(model: &KernelModel) -> Value {
    let [median, p90] = model.held_out_error;
    json!({
        "engine": model.engine,
        "kernel": model.kernel.to_string(),
        "size": model.size,
        "rows": model.rows,
        "median_error_percent": median,
        "p90_error_percent": p90,
    })
}

/// A kernel model with too few timings to hold any out has no error.
fn error_cell(percent: f64) -> String {
    if percent.is_nan() {
        return String::new();
    }
    format!("{percent:.1}%")
}

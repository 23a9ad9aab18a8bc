//! The JSON files that `vllm bench serve --save-result` and `twinfer bench --out` write, and the scenario that says
//! how the server was set up.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Figure, Measurement};
use crate::input::{DATA_MIB, read_text};
use crate::report::FORMAT;
use crate::scenario::Source;

fn files(folder: &Path, ending: &str) -> Result<Vec<PathBuf>> {
    let listing = folder
        .read_dir()
        .with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut paths: Vec<PathBuf> = listing
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<_>>()?;
    paths.retain(|path| {
        path.extension()
            .is_some_and(|own| own.eq_ignore_ascii_case(ending))
    });
    paths.sort();
    Ok(paths)
}

pub(super) fn read(path: &Path, scenario: Option<&str>) -> Result<Vec<Measurement>> {
    let (folder, results) = if path.is_dir() {
        (path.into(), files(path, "json")?)
    } else {
        (
            std::path::absolute(path)?.with_file_name(""),
            vec![path.into()],
        )
    };
    let mut candidates = files(&folder, "toml")?;
    candidates.retain(|path| !path.ends_with("profile.toml"));
    let base = match (scenario, &candidates[..]) {
        (Some(name), _) => Source::load(name)?,
        (None, [only]) => Source::load(&only.to_string_lossy())?,
        _ => bail!(
            "{} needs one scenario file that says how the server was set up; add it, or name it with --scenario",
            folder.display()
        ),
    };
    let mut rows = Vec::new();
    for path in results {
        let (text, name) = (
            read_text(&path, DATA_MIB)?,
            path.file_name().unwrap_or_default().to_string_lossy(),
        );
        // With --append-result a file holds several runs.
        let runs = serde_json::Deserializer::from_str(&text)
            .into_iter()
            .collect::<Result<Vec<Value>, _>>()
            .with_context(|| path.display().to_string())?;
        for (nth, run) in (1..)
            .zip(&runs)
            .filter(|(_, run)| run.get("completed").is_some())
        {
            let format = run["format"].as_u64().unwrap_or(0);
            ensure!(
                format <= FORMAT.into(),
                "{name} has format {format}, and this release reads format {FORMAT}; upgrade twinfer"
            );
            let figure = |key: &'static str| {
                run[key]
                    .as_f64()
                    .filter(|&value| value > 0.0)
                    .map(|value| Figure { key, value })
            };
            rows.push(Measurement {
                id: if runs.len() > 1 {
                    format!("{name}#{nth}")
                } else {
                    name.to_string()
                }
                .into(),
                source: with_workload(base.clone(), run),
                figures: ["mean_ttft_ms", "mean_tpot_ms", "total_token_throughput"].map(figure),
                unmodelled: Vec::new(),
            });
        }
    }
    ensure!(
        !rows.is_empty(),
        "{} has no benchmark results; save some with `vllm bench serve --save-result`",
        path.display()
    );
    Ok(rows)
}

/// The load is the run's. So are the mean lengths, unless the scenario gives a trace or ranges around them.
fn with_workload(mut source: Source, run: &Value) -> Result<Source> {
    let completed = run["completed"]
        .as_f64()
        .filter(|&count| count > 0.0)
        .context("no request completed in it")?;
    let number = |key: &str| {
        run[key]
            .as_f64()
            .or_else(|| run[key].as_str()?.parse().ok())
    };
    for key in ["num_prompts", "max_concurrency"]
        .into_iter()
        .filter(|key| run.get(key).is_some())
    {
        source.remove("workload", key);
        number(key).map(|count| source.insert("workload", key, (count as i64).into()));
    }
    source.default_to("workload", "num_prompts", completed as i64);
    if source.get("workload", "trace").is_some()
        || run["kind"] == "measured" && run["format"].is_number()
    {
        return Ok(source);
    }
    for key in ["request_rate", "burstiness"] {
        number(key).map(|value| source.insert("workload", key, value.into()));
    }
    for (key, total) in [
        ("input_len", "total_input_tokens"),
        ("output_len", "total_output_tokens"),
    ] {
        let mean = (number(total).with_context(|| format!("it has no {total}"))? / completed)
            .round() as i64;
        let range = source
            .get("workload", key)
            .cloned()
            .and_then(|value| value.try_into::<[i64; 2]>().ok());
        if !range.is_some_and(|[least, most]| (least..=most).contains(&mean)) {
            source.insert("workload", key, mean.into());
        }
    }
    Ok(source)
}

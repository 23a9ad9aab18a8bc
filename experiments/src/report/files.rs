//! What `--out` writes.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::summary::{e2el, ending, tpot, ttft};
use super::{Collector, Page, Report, Summary, plots, timeline, warn};
use crate::scenario::{Deployment, Scenario};

/// A folder in which each file appears whole or not at all.
pub(crate) struct OutDir(pub(crate) PathBuf);

impl OutDir {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path)
            .with_context(|| format!("cannot create the folder {}", path.display()))?;
        Ok(Self(path.into()))
    }

    pub(crate) fn write(
        &self,
        name: &str,
        content: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.0.join(name);
        let write = || {
            // Made as any file is, so that it has the user's usual permissions.
            let file = tempfile::Builder::new()
                .prefix(".partial")
                .make_in(&self.0, |path| fs::File::create_new(path))?;
            let mut writer = BufWriter::new(file);
            content(&mut writer)?;
            anyhow::Ok(writer.into_inner()?.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    pub(crate) fn text(&self, name: &str, text: &str) -> Result<PathBuf> {
        self.write(name, |out| Ok(out.write_all(text.as_bytes())?))
    }

    pub(crate) fn json(&self, name: &str, json: &Value) -> Result<PathBuf> {
        self.text(name, &format!("{json:#}\n"))
    }

    /// The scenario with every default filled in. Its name is not one that users give their own files.
    pub(crate) fn scenario(&self, scenario: &Scenario) -> Result<PathBuf> {
        self.text("resolved-scenario.toml", &scenario.to_toml()?)
    }

    pub(crate) fn requests(&self, run: &mut Collector) -> Result<PathBuf> {
        run.requests.sort_unstable_by_key(|request| request.id);
        self.write("requests.csv", |out| write_requests(run, out))
    }

    /// The scenario, the summary, a row per request, the timeline, the plots and the page.
    pub(crate) fn run(
        &self,
        deployment: &Deployment,
        run: &mut Collector,
        summary: &Summary,
        report: &Report,
    ) -> Result<()> {
        self.scenario(&deployment.scenario)?;
        let (title, text) = report.text.split_once('\n').unwrap_or_default();
        Page {
            title,
            text,
            scenario: deployment.scenario.to_toml()?,
            plots: plots::of_run(deployment, run, summary)?,
        }
        .write(self)?;
        self.requests(run)?;
        if let Some(steps) = &run.timeline {
            let most = timeline::MOST_STEPS;
            warn(
                (run.steps > most as u64)
                    .then(|| format!("the timeline has only the first {most} steps")),
            );
            self.write("timeline.json", |out| steps.write(out))?;
        }
        self.json("summary.json", &report.json).map(drop)
    }
}

/// Its first columns are those of a trace, so the file can be played again.
fn write_requests(run: &Collector, out: &mut dyn Write) -> Result<()> {
    let mut csv = csv::Writer::from_writer(out);
    let header = "id arrival_s input_len output_len priority ttft_ms tpot_ms e2el_ms cached_tokens preemptions ending";
    csv.write_record(header.split(' '))?;
    for request in &run.requests {
        let given = (
            request.id.0,
            request.arrival.secs(),
            request.prompt_len,
            request.output_len,
            request.priority,
        );
        let latencies = (ttft(request), tpot(request), e2el(request));
        csv.serialize((
            given,
            latencies,
            request.cached_tokens,
            request.preemptions,
            ending(request),
        ))?;
    }
    Ok(csv.flush()?)
}

/// Text as a cell that no spreadsheet takes for a formula.
pub(crate) fn inert(text: &str) -> String {
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    if is_formula {
        format!("'{text}")
    } else {
        text.into()
    }
}

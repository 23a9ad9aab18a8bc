//! The simulator against measured serving.

mod bench_results;
pub(crate) mod fit;
mod flags;
mod report;
mod table;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rayon::prelude::*;
pub(crate) use report::report;
use serde_json::Value;
use twinfer_sim::Host;

use crate::input::{DATA_MIB, read_text};
use crate::registry::Plugins;
use crate::report::progress_bar;
use crate::scenario::{Deployment, Scenario, Source};
use crate::workload::Workload;

const METRICS: [&str; 3] = ["ttft", "tpot", "throughput"];

/// A measured figure, and the key of the summary that predicts it.
#[derive(Clone, Copy)]
struct Figure {
    key: &'static str,
    value: f64,
}

/// A run that somebody measured.
pub(crate) struct Measurement {
    id: Value,
    /// How it was run, or why that cannot be said. Nothing in it comes from the run's result.
    source: Result<Source>,
    /// In the order of [`METRICS`].
    figures: [Option<Figure>; 3],
    /// The engine's flags that have no effect in the simulator.
    unmodelled: Vec<String>,
}

/// A measurement that the simulator can play.
#[derive(Clone)]
pub(crate) struct Case {
    deployment: Deployment,
    workload: Workload,
    figures: [Option<Figure>; 3],
    /// The name of its GPU, as the scenario has it.
    pub(crate) gpu: String,
}

/// A table, a folder of benchmark results, or else the embedded table. `settings` apply to each.
pub(crate) fn read(
    path: Option<&Path>,
    scenario: Option<&str>,
    settings: &[String],
) -> Result<Vec<Measurement>> {
    let mut rows = match path {
        None => table::read(include_str!("h100.csv")),
        Some(path) if path.is_dir() || path.extension().is_some_and(|ending| ending == "json") => {
            bench_results::read(path, scenario)
        }
        Some(path) => {
            table::read(&read_text(path, DATA_MIB)?).with_context(|| path.display().to_string())
        }
    }?;
    Source::default().apply(settings)?;
    settings.iter().try_for_each(|setting| {
        crate::scenario::check_key(&crate::scenario::plain_key(
            setting.split('=').next().unwrap_or_default(),
        ))
    })?;
    rows.iter_mut()
        .filter_map(|row| row.source.as_mut().ok())
        .try_for_each(|source| source.apply(settings))?;
    Ok(rows)
}

impl Measurement {
    pub(crate) fn case(&self, plugins: &Plugins) -> Result<Case> {
        let source = self
            .source
            .as_ref()
            .map_err(|reason| anyhow::anyhow!("{reason:#}"))?;
        let scenario = Scenario::new(source, plugins)?;
        let gpu = source
            .get("hardware", "gpu")
            .and_then(toml::Value::as_str)
            .unwrap_or("h100")
            .into();
        Ok(Case {
            deployment: scenario.deploy()?,
            workload: scenario.load_workload()?,
            figures: self.figures,
            gpu,
        })
    }
}

impl Case {
    fn engine(&self) -> &'static str {
        self.deployment.scenario.engine().preset.engine()
    }

    /// Its model, whatever the precision.
    fn model(&self) -> String {
        let name = self
            .deployment
            .scenario
            .model
            .name
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_lowercase();
        ["-fp8", "-nvfp4", "-instruct"]
            .iter()
            .fold(name, |name, suffix| name.replace(suffix, ""))
            .replace("meta-", "")
    }

    /// What a cross-validation leaves out together.
    fn deployment_name(&self) -> String {
        let scenario = &self.deployment.scenario;
        format!(
            "{} on {}, {}, TP{}",
            self.model(),
            scenario.profile.device.name,
            self.engine(),
            scenario.engine().tensor_parallel_size
        )
    }

    /// Its summary, under its profile's overheads or else `host`.
    fn predict(&self, host: Option<Host>, plugins: &Plugins) -> Result<Value> {
        let mut deployment = self.deployment.clone();
        if let Some(host) = host {
            Arc::make_mut(&mut deployment.scenario.profile)
                .host
                .insert(self.engine().into(), host);
        }
        Ok(deployment
            .simulate(&self.workload, plugins, &mut deployment.collector())?
            .to_json())
    }

    /// Predicted over measured, for each metric that was measured.
    fn ratios(&self, summary: &Value) -> [Option<f64>; 3] {
        self.figures.map(|figure| {
            figure.and_then(|Figure { key, value }| Some(summary[key].as_f64()? / value))
        })
    }
}

/// Each measurement's case and summary, or why it has none.
pub(crate) type Predictions = Vec<Result<(Case, Value)>>;

/// With `cross_validate`, each deployment is predicted by overheads that are fitted to the others alone.
pub(crate) fn predict(
    rows: &[Measurement],
    cross_validate: bool,
    plugins: &Plugins,
) -> Result<Predictions> {
    let cases: Vec<Result<Case>> = rows.par_iter().map(|row| row.case(plugins)).collect();
    let fit = cross_validate
        .then(|| fit::Fit::new(cases.iter().flatten().collect(), true, plugins))
        .transpose()?;
    let hosts = fit.map(|fit| fit.left_out()).unwrap_or_default();
    let bar = progress_bar(rows.len() as u64, "rows");
    let predict = |case: Result<Case>| {
        let case = case?;
        let summary = case.predict(hosts.get(&case.deployment_name()).cloned(), plugins)?;
        anyhow::ensure!(
            summary["completed"] != 0,
            "no request completes: {}",
            summary["failure_reasons"]
        );
        Ok((case, summary))
    };
    Ok(cases
        .into_par_iter()
        .with_max_len(1)
        .map(predict)
        .inspect(|_| bar.inc(1))
        .collect())
}

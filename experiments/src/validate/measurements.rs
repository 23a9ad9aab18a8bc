//! A set of measured runs, and what can be done with it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Serialize;
use twinfer_sim::{Host, Profile};

use super::case::Case;
use super::fit::{OverheadFit, StartFrom};
use super::labels::UnknownLabel;
use super::measurement::Measurement;
use super::table::Corrections;
use super::validation::{Basis, Prediction, Validation, ValidationRow};
use super::{files, labels, table};
use crate::error::{Error, Result};
use crate::metrics::Keep;
use crate::scenario::{Registry, checked_setting};
use crate::{parallel, progress};

/// Runs of vLLM or SGLang that somebody measured, each with how it was run.
///
/// ```
/// use twinfer::validate::{Measurements, Metric};
///
/// let validation = Measurements::built_in().set("workload.num_prompts", 4)?.validate();
/// let all = &validation.groups()[0];
/// println!("median error in TPOT: {:.1}%", all.errors(Metric::Tpot).unwrap().percent.median);
/// # Ok::<(), twinfer::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Measurements {
    rows: Vec<Measurement>,
    /// The name of their file or folder.
    name: String,
    basis: Basis,
    registry: Registry,
    keep: Keep,
}

/// Profiles whose engine overheads are fitted to measured runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FittedProfiles {
    /// One for each `hardware.gpu` of the runs.
    pub by_gpu: BTreeMap<String, Profile>,
    /// The GPU of the first run.
    pub first_gpu: String,
    /// What they are fitted to, as in `12 runs in measured.csv`.
    pub source: String,
}

impl Measurements {
    /// Some public runs on H100s, which are among those that the built-in profile is fitted to.
    pub fn built_in() -> Self {
        let rows = table::read(include_str!("h100.csv"), &Corrections::default())
            .expect("the built-in table is valid");
        Self::new(rows, "the built-in table".into(), Basis::BuiltInRows)
    }

    /// A table with the columns that docs/accuracy.md lists, or the results of `vllm bench serve` or `twinfer bench`:
    /// one JSON file or a folder of them. Results need the `scenario` that says how the server was set up, unless it is
    /// the one TOML file beside them.
    pub fn read(path: impl AsRef<Path>, scenario: Option<&str>) -> Result<Self> {
        Self::read_all(&[path], scenario, None)
    }

    /// Several tables, files and folders as one set. Each line of the table of `corrections` gives a new `value` to
    /// one `column` of the row with its `id`.
    pub fn read_all(
        paths: &[impl AsRef<Path>],
        scenario: Option<&str>,
        corrections: Option<&Path>,
    ) -> Result<Self> {
        let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
        let rows = files::read(&paths, scenario, corrections)?;
        let name = |path: &&Path| path.file_name().unwrap_or_default().display().to_string();
        let names: Vec<String> = paths.iter().map(name).collect();
        Ok(Self::new(rows, names.join(", "), Basis::UsersRows))
    }

    fn new(rows: Vec<Measurement>, name: String, basis: Basis) -> Self {
        Self {
            rows,
            name,
            basis,
            registry: Registry::new(),
            keep: Keep::Requests,
        }
    }

    /// Overrides a dotted key in every run, such as `hardware.gpu` with the path of a profile.
    pub fn set(mut self, key: &str, value: impl Serialize) -> Result<Self> {
        let value = checked_setting(key, value)?;
        for row in &mut self.rows {
            if let Ok(settings) = &mut row.settings {
                settings.override_key(key, value.clone())?;
            }
        }
        Ok(self)
    }

    /// The policies and routers that the runs can name, in place of the built-in ones alone.
    pub fn registry(mut self, registry: &Registry) -> Self {
        self.registry = registry.clone();
        self
    }

    /// Which records each prediction keeps. By default it keeps its requests.
    pub fn keep(mut self, keep: Keep) -> Self {
        self.keep = keep;
        self
    }

    /// Predicts each run under its profile as it is. One that cannot be simulated has the reason in its row.
    pub fn validate(&self) -> Validation {
        self.predict(&HashMap::new(), self.basis)
    }

    /// Predicts each deployment under overheads that are fitted to the others alone.
    pub fn cross_validate(&self) -> Result<Validation> {
        let cases = self.cases();
        let fit = OverheadFit::new(cases.iter().collect(), StartFrom::Guesses)?;
        let hosts = fit.without_each_deployment();
        Ok(self.predict(&hosts, Basis::CrossValidated))
    }

    /// Fits the engines' overheads to the runs that can be simulated.
    pub fn fit_overheads(&self, start: StartFrom) -> Result<FittedProfiles> {
        let cases = self.cases();
        let fit = OverheadFit::new(cases.iter().collect(), start)?;
        let source = format!("{} runs in {}", cases.len(), self.name);
        Ok(FittedProfiles {
            by_gpu: fit.profiles(&source),
            first_gpu: cases[0].gpu.clone(),
            source,
        })
    }

    /// The runs that can be simulated.
    fn cases(&self) -> Vec<Case> {
        let runs = self.rows.iter().zip(labels::find(&self.rows));
        runs.filter(|(_, unknown)| unknown.is_none())
            .filter_map(|(row, _)| Case::new(row, &self.registry).ok())
            .collect()
    }

    /// `hosts` has the overheads, by deployment, that take the place of the profile's.
    fn predict(&self, hosts: &HashMap<String, Host>, basis: Basis) -> Validation {
        let unknown = labels::find(&self.rows);
        let unknown_labels = labels::count(unknown.iter().flatten());
        for UnknownLabel {
            column,
            label,
            rows,
        } in &unknown_labels
        {
            let all = self.rows.len();
            tracing::warn!(
                "the {column} `{label}` is not known, which skips {rows} of the {all} rows"
            );
        }
        let runs: Vec<_> = self.rows.iter().zip(unknown).collect();
        let bar = progress::bar(runs.len() as u64, "rows");
        let rows = parallel::map(&runs, |(measurement, unknown)| {
            let case = match unknown {
                Some(label) => Err(Error::unsupported(label.reason.clone())),
                None => Case::new(measurement, &self.registry),
            };
            let prediction = case.and_then(|case| predict_case(&case, hosts, self.keep));
            bar.inc(1);
            ValidationRow {
                id: measurement.id.clone(),
                prediction,
                unmodelled_flags: measurement.unmodelled_flags.clone(),
            }
        });
        Validation {
            rows,
            unknown_labels,
            basis,
        }
    }
}

fn predict_case(case: &Case, hosts: &HashMap<String, Host>, keep: Keep) -> Result<Prediction> {
    let host = hosts.get(&case.deployment_name()).cloned();
    let prediction = case.predict(host, keep)?;
    let summary = &prediction.run.summary;
    if summary.completed == 0 {
        let reasons = serde_json::json!(summary.failure_reasons);
        return Err(Error::no_result(format!("no request completes: {reasons}")));
    }
    Ok(prediction)
}

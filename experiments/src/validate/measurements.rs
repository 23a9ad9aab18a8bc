//! A set of measured runs, and what can be done with it.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Serialize;
use twinfer_sim::Profile;

use super::case::Case;
use super::cross_validation::CrossValidation;
use super::fit::{StartFrom, calibrate};
use super::labels::UnknownLabel;
use super::measurement::Measurement;
use super::table::Corrections;
use super::validation::{Basis, Prediction, Validation, ValidationRow};
use super::{files, labels, table};
use crate::error::{Error, Locate, Result};
use crate::input::Inputs;
use crate::metrics::Keep;
use crate::scenario::{DEFAULT_GPU, Document, Registry, checked_setting};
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
    /// The paths that they were read from, and that of their corrections.
    paths: Vec<PathBuf>,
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
    /// The same profiles before the fit.
    pub(crate) before: BTreeMap<String, Profile>,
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

    /// A table with the columns that docs/validation.md lists, or the results of vLLM's, SGLang's or twinfer's benchmark:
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
        let mut measurements = Self::new(rows, names.join(", "), Basis::UsersRows);
        measurements.paths = paths
            .into_iter()
            .chain(corrections)
            .map(Into::into)
            .collect();
        Ok(measurements)
    }

    fn new(rows: Vec<Measurement>, name: String, basis: Basis) -> Self {
        Self {
            rows,
            name,
            paths: Vec::new(),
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

    /// The files that they come from, and those that their settings name.
    pub(crate) fn input_files(&self) -> Vec<PathBuf> {
        let mut files = BTreeSet::from_iter(self.paths.clone());
        files.extend(self.rows.iter().filter_map(|row| row.result_file.clone()));
        files.extend(self.settings().flat_map(Document::input_files));
        files.into_iter().collect()
    }

    /// The `hardware.gpu` of each run that has settings.
    pub(crate) fn gpus(&self) -> impl Iterator<Item = &str> {
        self.settings().map(|settings| {
            let gpu = settings.get("hardware", "gpu");
            gpu.and_then(toml::Value::as_str).unwrap_or(DEFAULT_GPU)
        })
    }

    fn settings(&self) -> impl Iterator<Item = &Document> {
        self.rows
            .iter()
            .filter_map(|row| row.settings.as_ref().ok())
    }

    /// Predicts each run under its profile as it is. One that cannot be simulated has the reason in its row.
    pub fn validate(&self) -> Validation {
        let (cases, outline) = self.cases();
        let bar = progress::bar(cases.len() as u64, "rows");
        let predictions = parallel::map(&cases, |case| {
            let prediction = case.predict(self.keep);
            bar.inc(1);
            prediction
        });
        self.validation(outline, predictions, self.basis)
    }

    /// Predicts each group of one model, GPU and engine under overheads that are fitted, from the start, to the other
    /// groups alone.
    pub fn cross_validate(&self) -> Result<Validation> {
        let (cases, outline) = self.cases_to_cross_validate()?;
        let predictions = CrossValidation::new(&cases)?.predictions(self.keep);
        Ok(self.validation(outline, predictions, Basis::CrossValidated))
    }

    /// The same, but each group is then calibrated on `own_runs` of its own runs, and its others are predicted. That
    /// shows what so many measurements of a new deployment are worth.
    pub fn cross_validate_calibrated(&self, own_runs: NonZeroUsize) -> Result<Validation> {
        let (cases, outline) = self.cases_to_cross_validate()?;
        let predictions =
            CrossValidation::new(&cases)?.predictions_after_calibrating(own_runs.get(), self.keep);
        Ok(self.validation(outline, predictions, Basis::Calibrated(own_runs)))
    }

    /// Fits the engines' overheads to the runs that can be simulated.
    pub fn fit_overheads(&self, start: StartFrom) -> Result<FittedProfiles> {
        let (cases, _) = self.cases_to_fit()?;
        let mut cases_by_gpu = BTreeMap::<&str, Vec<&Case>>::new();
        for case in &cases {
            cases_by_gpu.entry(case.gpu()).or_default().push(case);
        }
        let fresh = match start {
            StartFrom::Guesses => Some(CrossValidation::new(&cases)?.fit_to_all()),
            StartFrom::Profile => None,
        };
        let noun = if cases.len() == 1 { "run" } else { "runs" };
        let source = format!("{} {noun} in {}", cases.len(), self.name);
        let mut fitted = FittedProfiles {
            by_gpu: BTreeMap::new(),
            before: BTreeMap::new(),
            first_gpu: cases[0].gpu().into(),
            source,
        };
        for (gpu, own_cases) in cases_by_gpu {
            let before = own_cases[0].deployment.scenario.profile();
            let mut profile = match &fresh {
                Some((fit, record)) => {
                    let mut profile = before.clone();
                    fit.apply(&mut profile, own_cases[0].engine());
                    profile.track_record = record.clone();
                    profile
                }
                None => calibrate(&own_cases)?,
            };
            profile.validate().at("the fitted profile")?;
            let note = format!(
                "Fitted by `twinfer calibrate --measured` to {}.",
                fitted.source
            );
            profile.sources.insert("host".into(), note);
            fitted.before.insert(gpu.into(), before.clone());
            fitted.by_gpu.insert(gpu.into(), profile);
        }
        Ok(fitted)
    }

    /// A file that many of them name is then read once.
    fn rows_sharing_inputs(&self) -> Vec<Measurement> {
        let mut inputs = Inputs::default();
        inputs.keep();
        let mut rows = self.rows.clone();
        for settings in rows.iter_mut().flat_map(|row| &mut row.settings) {
            settings.inputs = inputs.clone();
        }
        rows
    }

    /// The runs that can be simulated, and why the others cannot.
    fn cases(&self) -> (Vec<Case>, Outline) {
        let rows = self.rows_sharing_inputs();
        let unknown = labels::find(&rows);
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
        let runs: Vec<_> = rows.iter().zip(unknown).collect();
        let attempts = parallel::map(&runs, |(measurement, unknown)| match unknown {
            Some(label) => Err(Error::unsupported(label.reason.clone())),
            None => Case::new(measurement, &self.registry),
        });
        let mut cases = Vec::new();
        let mut deployed = Vec::new();
        for attempt in attempts {
            deployed.push(attempt.map(|case| cases.push(case)));
        }
        warn_of_refusals(&cases);
        (
            cases,
            Outline {
                deployed,
                unknown_labels,
            },
        )
    }

    fn cases_to_fit(&self) -> Result<(Vec<Case>, Outline)> {
        let (cases, outline) = self.cases();
        if !cases.iter().any(Case::has_trusted_figure) {
            return Err(Error::no_result(
                "no row can be simulated and has a measured figure; `twinfer validate` says why",
            ));
        }
        Ok((cases, outline))
    }

    fn cases_to_cross_validate(&self) -> Result<(Vec<Case>, Outline)> {
        let (cases, outline) = self.cases_to_fit()?;
        if cases
            .iter()
            .all(|case| case.group.is_same_group(&cases[0].group))
        {
            return Err(Error::no_result(
                "the table is too small to fit: with its one group of a model, a GPU and an engine left out, no run is left; \
                 add runs of another, or validate without --cross-validate",
            ));
        }
        Ok((cases, outline))
    }

    /// `predictions` has one for each case.
    fn validation(
        &self,
        outline: Outline,
        predictions: Vec<Result<Prediction>>,
        basis: Basis,
    ) -> Validation {
        let mut predictions = predictions.into_iter();
        let row = |(measurement, deployed): (&Measurement, Result<()>)| ValidationRow {
            id: measurement.id.clone(),
            prediction: deployed.and_then(|()| predictions.next().expect("each case has one")),
            unmodelled_flags: measurement.unmodelled_flags.clone(),
        };
        Validation {
            rows: self.rows.iter().zip(outline.deployed).map(row).collect(),
            unknown_labels: outline.unknown_labels,
            basis,
        }
    }
}

/// One warning for each rule, with the first run that breaks it. Another version of the engine may have had none.
fn warn_of_refusals(cases: &[Case]) {
    let mut by_rule = IndexMap::<&str, (Error, usize)>::new();
    for refusal in cases.iter().flat_map(|case| case.deployment.refusals()) {
        let (_, runs) = by_rule
            .entry(refusal.rule)
            .or_insert_with(|| (refusal.to_error(), 0));
        *runs += 1;
    }
    for (reason, runs) in by_rule.values() {
        tracing::warn!(
            "{runs} of the {} runs are predicted although {reason}",
            cases.len()
        );
    }
}

/// Which rows became cases.
struct Outline {
    /// For each row, why it did not.
    deployed: Vec<Result<()>>,
    unknown_labels: Vec<UnknownLabel>,
}

//! The commands that a host offers as functions. Each takes `out` as the command takes `--out`.

use std::path::PathBuf;

use super::finished::{Finished, Outcome};
use crate::commands::out_args;
use crate::error::Result;
use crate::metrics::Keep;
use crate::out_dir::{OutDir, ResultKind};
use crate::scenario::{Scenario, ScenarioBuilder};
use crate::sweep::Sweep;
use crate::twins;
use crate::validate::Measurements;
use crate::workload::Workload;

/// As `twinfer plan`.
pub fn plan(builder: ScenarioBuilder, out: Option<PathBuf>) -> Result<Finished> {
    let (scenario, out) = open(builder, out, ResultKind::Plan)?;
    Finished::new(Outcome::Plan(scenario.deploy()?.into()), out)
}

/// `twinfer simulate`, up to where it has read its files. Nothing that is left of it waits for anything.
pub struct PreparedSimulation {
    scenario: Scenario,
    out: Option<OutDir>,
}

impl PreparedSimulation {
    /// Reads and checks the scenario and its workload.
    pub fn new(builder: ScenarioBuilder, out: Option<PathBuf>) -> Result<Self> {
        let (scenario, out) = open(builder, out, ResultKind::Run)?;
        scenario.deploy()?;
        Workload::new(&scenario)?;
        Ok(Self { scenario, out })
    }

    /// Simulates it on this thread.
    pub fn run(&self) -> Result<Finished> {
        let run = twins::simulate(&self.scenario)?;
        Finished::new(
            Outcome::Simulation(self.scenario.clone().into(), run.into()),
            self.out.clone(),
        )
    }
}

/// As `twinfer run`.
#[cfg(feature = "engine")]
pub fn run(builder: ScenarioBuilder, out: Option<PathBuf>) -> Result<Finished> {
    let (scenario, out) = open(builder, out, ResultKind::Run)?;
    Finished::new(Outcome::Measurement(twins::run(&scenario)?.into()), out)
}

/// As `twinfer compare`.
#[cfg(feature = "engine")]
pub fn compare(builder: ScenarioBuilder, out: Option<PathBuf>) -> Result<Finished> {
    let (scenario, out) = open(builder, out, ResultKind::Run)?;
    Finished::new(Outcome::Comparison(twins::compare(&scenario)?.into()), out)
}

/// As `twinfer sweep`.
pub fn sweep(builder: ScenarioBuilder, out: Option<PathBuf>) -> Result<Finished> {
    let inputs = builder.document.input_files();
    let out = out_args::open(out.as_ref(), ResultKind::Sweep, inputs)?;
    let mut sweep = Sweep::new(builder).keep(Keep::Summary);
    if let Some(out) = &out {
        sweep = sweep.resume_in(out);
    }
    Finished::new(Outcome::Sweep(sweep.run()?.into()), out)
}

/// As `twinfer validate`, with or without `--cross-validate`.
pub fn validate(
    measurements: Measurements,
    cross_validates: bool,
    out: Option<PathBuf>,
) -> Result<Finished> {
    let measurements = measurements.keep(Keep::Summary);
    let out = out_args::open(
        out.as_ref(),
        ResultKind::Validation,
        measurements.input_files(),
    )?;
    let validation = if cross_validates {
        measurements.cross_validate()?
    } else {
        measurements.validate()
    };
    Finished::new(Outcome::Validation(validation), out)
}

/// The scenario keeps what it reads, so its page is the same even if its files have gone by then.
fn open(
    mut builder: ScenarioBuilder,
    out: Option<PathBuf>,
    kind: ResultKind,
) -> Result<(Scenario, Option<OutDir>)> {
    builder.document.inputs.keep();
    let scenario = builder.build()?;
    let out = out_args::open_for_scenario(out.as_ref(), kind, &scenario)?;
    Ok((scenario, out))
}

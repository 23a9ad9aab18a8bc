//! A result of any kind, which a host may ask for its page and its rows long after.

use crate::error::Result;
use crate::metrics::Run;
use crate::out_dir::OutDir;
use crate::report::rows::Rows;
use crate::report::{self, Report};
use crate::scenario::{Deployment, Scenario};
use crate::sweep::SweepResult;
#[cfg(feature = "engine")]
use crate::twins::{MeasuredRun, TwinComparison};
use crate::validate::Validation;

/// A result with its report.
pub struct Finished {
    /// What the command would print.
    pub report: Report,
    outcome: Outcome,
}

pub(super) enum Outcome {
    Plan(Box<Deployment>),
    Simulation(Box<Scenario>, Box<Run>),
    #[cfg(feature = "engine")]
    Measurement(Box<MeasuredRun>),
    #[cfg(feature = "engine")]
    Comparison(Box<TwinComparison>),
    Sweep(Box<SweepResult>),
    Validation(Validation),
}

impl Finished {
    /// It also writes the command's files into `out`.
    pub(super) fn new(outcome: Outcome, out: Option<OutDir>) -> Result<Self> {
        let out = out.as_ref();
        let report = match &outcome {
            Outcome::Plan(deployment) => report::plan(deployment, out),
            Outcome::Simulation(scenario, run) => report::simulation(scenario, run, out),
            #[cfg(feature = "engine")]
            Outcome::Measurement(measured) => report::measured_run(measured, out),
            #[cfg(feature = "engine")]
            Outcome::Comparison(comparison) => report::comparison(comparison, out),
            Outcome::Sweep(sweep) => report::sweep(sweep, out),
            Outcome::Validation(validation) => report::validation(validation, out),
        }?;
        Ok(Self { report, outcome })
    }

    /// A comparison's simulated and measured runs, each as a result of its own.
    #[cfg(feature = "engine")]
    pub fn halves(&self) -> Result<[Self; 2]> {
        let Outcome::Comparison(comparison) = &self.outcome else {
            return Err(crate::error::Error::unsupported("it is no comparison"));
        };
        let measured = comparison.measured.clone();
        let scenario = measured.deployment.scenario.clone();
        let simulated = Outcome::Simulation(scenario.into(), comparison.simulated.clone().into());
        let measured = Outcome::Measurement(measured.into());
        Ok([Self::new(simulated, None)?, Self::new(measured, None)?])
    }

    /// Its tables and plots, as a piece of HTML.
    pub fn html(&self) -> Result<String> {
        let page = match &self.outcome {
            Outcome::Plan(deployment) => report::plan_page(deployment),
            Outcome::Simulation(scenario, run) => report::simulation_page(scenario, run),
            #[cfg(feature = "engine")]
            Outcome::Measurement(measured) => report::measured_page(measured),
            #[cfg(feature = "engine")]
            Outcome::Comparison(comparison) => report::comparison_page(comparison),
            Outcome::Sweep(sweep) => report::sweep_page(sweep),
            Outcome::Validation(validation) => report::validation_page(validation),
        }?;
        Ok(page.to_fragment())
    }

    /// A run's `requests` or `steps`, a sweep's `points`, or a validation's `rows`. `None` if it has no such table.
    pub fn rows(&self, table: &str) -> Option<Rows<'_>> {
        match (table, &self.outcome) {
            ("requests", _) => self
                .run()
                .map(|(scenario, run)| report::request_rows(scenario, run)),
            ("steps", _) => self.run().map(|(_, run)| report::step_rows(run)),
            ("points", Outcome::Sweep(sweep)) => Some(report::point_rows(sweep)),
            ("rows", Outcome::Validation(validation)) => Some(report::validation_rows(validation)),
            _ => None,
        }
    }

    fn run(&self) -> Option<(&Scenario, &Run)> {
        match &self.outcome {
            Outcome::Simulation(scenario, run) => Some((scenario, run)),
            #[cfg(feature = "engine")]
            Outcome::Measurement(measured) => Some((&measured.deployment.scenario, &measured.run)),
            _ => None,
        }
    }
}

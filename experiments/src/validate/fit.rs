//! Fits engines' overheads to measured serving.
//!
//! The unknowns are the logarithms of the constants of [`Host`]: for each engine an offset that all GPUs share, and for
//! each GPU a small offset of its own. Each round simulates every case with each constant nudged, and then solves the
//! linear problem. Errors count by their size and not their square, so a run with unknown flags cannot bend the fit.

use std::collections::{BTreeMap, HashMap};

use twinfer_sim::{Host, Profile};

use super::case::Case;
use super::measurement::Metric;
use crate::error::{Error, Result};
use crate::metrics::Keep;
use crate::{parallel, progress};

const ROUNDS: usize = 6;
/// How often a round's solver goes over all the unknowns.
const SOLVER_PASSES: usize = 300;
/// Slopes are measured on runs of at most this many requests for each client.
const BRIEF_REQUESTS_PER_CLIENT: u64 = 3;
/// The change of a logarithm by which slopes are measured. Step counts are whole, so a small one would see only noise.
const NUDGE: f64 = 0.2;
/// How far a logarithm may move in one round. The slopes hold only near where they were measured.
const MAX_MOVE: f64 = 0.6;
/// Errors below this count by their square.
const SMALL_ERROR: f64 = 0.03;
/// The row of [`Offsets`] that all GPUs share.
const SHARED: usize = 0;

/// How much an error counts. TTFT depends most on how the client was run.
fn weight_of(metric: Metric) -> f64 {
    match metric {
        Metric::Ttft => 0.35,
        Metric::Tpot => 1.0,
        Metric::Throughput => 0.5,
    }
}

/// How firmly an offset is held near zero. A factor on kernel times is known better than a time, and GPUs differ
/// little.
fn stiffness(constant: &str, row: usize) -> f64 {
    let is_factor = constant.ends_with("factor");
    match (is_factor, row) {
        (false, SHARED) => 0.15,
        (false, _) => 0.6,
        (true, SHARED) => 1.5,
        (true, _) => 8.0,
    }
}

/// Where a fit of the engines' overheads starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartFrom {
    /// Each profile's own figures.
    Profile,
    /// Round guesses, so that the result owes nothing to an earlier fit.
    Guesses,
}

/// One engine's unknowns: the [`SHARED`] row and then a row for each GPU, each with an offset for every constant.
type Offsets = Vec<Vec<f64>>;

/// One measured figure: the logarithm of predicted over measured, and how that changes with each constant.
#[derive(Clone)]
struct Equation {
    metric: Metric,
    log_error: f64,
    slopes: Vec<f64>,
}

/// An equation as the solver holds it.
struct Residual<'a> {
    equation: &'a Equation,
    gpu_row: usize,
    /// What is left of the error after the moves so far.
    log_error: f64,
}

pub(super) struct OverheadFit<'a> {
    cases: Vec<&'a Case>,
    start: StartFrom,
    /// The names of the fields of [`Host`], in order.
    constants: Vec<String>,
    /// Sorted.
    gpus: Vec<&'a str>,
    /// By engine.
    offsets: BTreeMap<&'static str, Offsets>,
    /// The last linear problem: the equations of each case, and the offsets around which they hold.
    equations: Vec<Vec<Equation>>,
    linearized_at: BTreeMap<&'static str, Offsets>,
}

fn constants_of(host: Host) -> toml::Table {
    toml::Table::try_from(host).expect("the constants are numbers")
}

/// Keeps the profiles short, and the same on every machine.
fn to_three_digits(exact: f64) -> f64 {
    format!("{exact:.2e}").parse().unwrap_or(exact)
}

impl<'a> OverheadFit<'a> {
    pub(super) fn new(cases: Vec<&'a Case>, start: StartFrom) -> Result<Self> {
        if cases.iter().all(|case| case.figures.is_empty()) {
            return Err(Error::no_result(
                "no row can be simulated and has a measured figure; `twinfer validate` says why",
            ));
        }
        let constants: Vec<String> = constants_of(Host::default()).keys().cloned().collect();
        let mut gpus: Vec<&str> = cases.iter().map(|case| case.gpu.as_str()).collect();
        gpus.sort_unstable();
        gpus.dedup();
        let zeros = vec![vec![0.0; constants.len()]; 1 + gpus.len()];
        let mut fit = Self {
            offsets: cases
                .iter()
                .map(|case| (case.engine(), zeros.clone()))
                .collect(),
            cases,
            start,
            constants,
            gpus,
            equations: Vec::new(),
            linearized_at: BTreeMap::new(),
        };
        fit.iterate()?;
        Ok(fit)
    }

    /// For each deployment, the constants that the last round gives without it.
    pub(super) fn without_each_deployment(&self) -> HashMap<String, Host> {
        let named = self
            .cases
            .iter()
            .map(|&case| (case.deployment_name(), case));
        let one_case_each = Vec::from_iter(named.collect::<HashMap<String, &Case>>());
        let hosts = parallel::map(&one_case_each, |(name, case)| {
            let offsets = self.solve(case.engine(), |other| other.deployment_name() != *name);
            (name.clone(), self.host(case, &offsets, None))
        });
        hosts.into_iter().collect()
    }

    /// For each GPU, its profile with the fitted constants. In a fit from guesses, an engine that has no rows on that
    /// GPU gets the shared offsets.
    pub(super) fn profiles(&self, source: &str) -> BTreeMap<String, Profile> {
        let mut profiles = BTreeMap::new();
        for case in &self.cases {
            let unfitted = || case.deployment.scenario.profile().clone();
            let profile = profiles.entry(case.gpu.clone()).or_insert_with(unfitted);
            for (&engine, offsets) in &self.offsets {
                if self.start == StartFrom::Guesses || engine == case.engine() {
                    profile
                        .host
                        .insert(engine.into(), self.host(case, offsets, None));
                }
            }
            let note = format!("Fitted by `twinfer calibrate --measured` to {source}.");
            profile.sources.insert("host".into(), note);
        }
        profiles
    }

    fn iterate(&mut self) -> Result<()> {
        let bar = progress::bar((ROUNDS * self.cases.len()) as u64, "rows fitted");
        for round in 0..ROUNDS {
            // Slopes cost a simulation for each constant, so they serve for two rounds.
            let keeps_slopes = round % 2 == 1;
            let indices: Vec<usize> = (0..self.cases.len()).collect();
            let equations = parallel::map(&indices, |&index| {
                let earlier: &[Equation] = if keeps_slopes {
                    &self.equations[index]
                } else {
                    &[]
                };
                let equations = self.linearize(self.cases[index], earlier);
                bar.inc(1);
                equations
            });
            self.equations = equations.into_iter().collect::<Result<_>>()?;
            self.linearized_at = self.offsets.clone();
            let engines = self.linearized_at.keys();
            self.offsets = engines
                .map(|&engine| (engine, self.solve(engine, |_| true)))
                .collect();
            tracing::info!("fitted round {} of {ROUNDS}", round + 1);
        }
        Ok(())
    }

    fn gpu_row(&self, case: &Case) -> usize {
        1 + self.gpus.partition_point(|&gpu| gpu < case.gpu.as_str())
    }

    /// A case's constants under `offsets`, with the one of index `nudged` raised a little.
    fn host(&self, case: &Case, offsets: &Offsets, nudged: Option<usize>) -> Host {
        let mut constants = constants_of(match self.start {
            StartFrom::Guesses => Host::guessed(),
            StartFrom::Profile => case.deployment.scenario.profile().host(case.engine()),
        });
        for (index, (_, value)) in constants.iter_mut().enumerate() {
            let mut offset = offsets[SHARED][index] + offsets[self.gpu_row(case)][index];
            if nudged == Some(index) {
                offset += NUDGE;
            }
            let start = value.as_float().unwrap_or_default();
            *value = to_three_digits(start * offset.exp()).into();
        }
        constants.try_into().expect("the keys are the same")
    }

    fn log_errors(&self, case: &Case, nudged: Option<usize>) -> Result<LogErrors> {
        let host = self.host(case, &self.offsets[case.engine()], nudged);
        let mut errors = Vec::new();
        for comparison in case.predict(Some(host), Keep::Summary)?.comparisons {
            if comparison.ratio() > 0.0 {
                errors.push((comparison.metric, comparison.ratio().ln()));
            }
        }
        Ok(LogErrors(errors))
    }

    /// A case's equations around the current offsets, with the slopes of the `earlier` ones if there are any.
    fn linearize(&self, case: &Case, earlier: &[Equation]) -> Result<Vec<Equation>> {
        let errors = self.log_errors(case, None)?;
        if !earlier.is_empty() {
            let updated = |equation: &Equation| Equation {
                log_error: errors.get(equation.metric).unwrap_or(0.0),
                ..equation.clone()
            };
            return Ok(earlier.iter().map(updated).collect());
        }

        let brief = briefly(case);
        let baseline = self.log_errors(&brief, None)?;
        let mut nudged = Vec::new();
        for (index, name) in self.constants.iter().enumerate() {
            nudged.push(if can_matter(name, case) {
                self.log_errors(&brief, Some(index))?
            } else {
                baseline.clone()
            });
        }
        let equation = |metric: Metric| {
            let before = baseline.get(metric)?;
            let slope = |after: &LogErrors| (after.get(metric).unwrap_or(before) - before) / NUDGE;
            Some(Equation {
                metric,
                log_error: errors.get(metric)?,
                slopes: nudged.iter().map(slope).collect(),
            })
        };
        Ok(Metric::ALL.into_iter().filter_map(equation).collect())
    }

    /// Reweighted least squares, one unknown at a time, on an engine's cases that are `kept`.
    fn solve(&self, engine: &str, kept: impl Fn(&Case) -> bool) -> Offsets {
        let mut residuals = Vec::new();
        for (case, equations) in self.cases.iter().zip(&self.equations) {
            if case.engine() == engine && kept(case) {
                residuals.extend(equations.iter().map(|equation| Residual {
                    equation,
                    gpu_row: self.gpu_row(case),
                    log_error: equation.log_error,
                }));
            }
        }
        let origin = &self.linearized_at[engine];
        let mut offsets = origin.clone();
        for _ in 0..SOLVER_PASSES {
            for (row, row_offsets) in offsets.iter_mut().enumerate() {
                for (constant, offset) in row_offsets.iter_mut().enumerate() {
                    let unknown = Unknown {
                        row,
                        constant,
                        origin: origin[row][constant],
                        stiffness: stiffness(&self.constants[constant], row),
                    };
                    unknown.improve(offset, &mut residuals);
                }
            }
        }
        offsets
    }
}

/// The logarithm of predicted over measured, for each metric that has one.
#[derive(Clone)]
struct LogErrors(Vec<(Metric, f64)>);

impl LogErrors {
    fn get(&self, metric: Metric) -> Option<f64> {
        let (_, error) = self.0.iter().find(|(each, _)| *each == metric)?;
        Some(*error)
    }
}

/// One offset of the linear problem.
struct Unknown {
    row: usize,
    constant: usize,
    /// Its value where the slopes were measured.
    origin: f64,
    stiffness: f64,
}

impl Unknown {
    fn affects(&self, residual: &Residual) -> bool {
        self.row == SHARED || residual.gpu_row == self.row
    }

    /// One Newton step in this unknown alone.
    fn improve(&self, offset: &mut f64, residuals: &mut [Residual]) {
        let mut gradient = self.stiffness * *offset;
        let mut curvature = self.stiffness;
        for residual in residuals.iter().filter(|each| self.affects(each)) {
            let size = residual.log_error.abs().max(SMALL_ERROR);
            let weight = weight_of(residual.equation.metric) / size;
            let slope = residual.equation.slopes[self.constant];
            gradient += weight * slope * residual.log_error;
            curvature += weight * slope * slope;
        }
        let best = *offset - gradient / curvature;
        let moved = best.clamp(self.origin - MAX_MOVE, self.origin + MAX_MOVE);
        let change = moved - *offset;
        *offset = moved;
        for residual in residuals.iter_mut().filter(|each| self.affects(each)) {
            residual.log_error += change * residual.equation.slopes[self.constant];
        }
    }
}

/// The case with few enough requests to be simulated once for every constant.
fn briefly(case: &Case) -> Case {
    let mut requests = case.workload.num_requests();
    if let Some(clients) = case.workload.settings.max_concurrency {
        requests = requests.min(BRIEF_REQUESTS_PER_CLIENT * u64::from(clients));
    }
    let mut brief = case.clone();
    brief.workload.settings.num_prompts = Some(requests);
    brief
}

/// Whether a constant's slope is worth a simulation of this case.
fn can_matter(constant: &str, case: &Case) -> bool {
    let model = case.deployment.scenario.model();
    match constant {
        "gdn_prefill_micros" => model.gdn.is_some(),
        "routing_factor" | "shared_expert_factor" => model.moe.is_some(),
        "graph_micros" => false,
        _ => true,
    }
}

//! Finds the offsets of the constants' logarithms that fit the runs best, by Gauss-Newton steps.
//!
//! Each offset is held near zero by its spread. Errors count by their size and not their square, so that a run with
//! unknown flags cannot bend the fit.

use twinfer_model::EngineVersion;

use super::constants::{Constants, add_multiple, names};
use super::response::Response;
use crate::validate::measurement::Metric;

const STEPS: usize = 14;
/// How far an offset may move in one step. The slopes hold only near where they were taken.
const MAX_MOVE: f64 = 0.5;
/// Errors below this count by their square.
const SMALL_ERROR: f64 = 0.03;
/// How much an error in TTFT counts beside one in TPOT. It depends most on how the client was run.
const TTFT_WEIGHT: f64 = 0.35;
/// The same for each other figure of a run that states no TPOT. Beside a TPOT they add nothing.
const STAND_IN_WEIGHT: f64 = 0.5;

/// All that decides a run's constants.
#[derive(Clone, PartialEq)]
pub(super) struct Setup {
    pub(super) engine: &'static str,
    pub(super) generation: String,
    /// `None` is the newest.
    pub(super) version: Option<EngineVersion>,
    /// The constants before any offset.
    pub(super) start: Constants,
}

/// The setups that an offset applies to.
#[derive(Clone)]
pub(super) enum Scope {
    All,
    Engine(&'static str),
    Generation(String),
    /// This version of an engine, and all before it.
    UpTo(&'static str, EngineVersion),
}

impl Scope {
    fn covers(&self, setup: &Setup) -> bool {
        match self {
            Self::All => true,
            Self::Engine(engine) => *engine == setup.engine,
            Self::Generation(generation) => *generation == setup.generation,
            Self::UpTo(engine, last) => {
                *engine == setup.engine && setup.version.is_some_and(|version| version <= *last)
            }
        }
    }
}

/// One unknown. It is added to the logarithms of some constants.
pub(super) struct Offset {
    scope: Scope,
    /// Their indices.
    constants: Vec<usize>,
    /// Its standard deviation before any run is seen.
    spread: f64,
    value: f64,
}

impl Offset {
    pub(super) fn new(scope: Scope, constants: Vec<usize>, spread: f64) -> Self {
        Self {
            scope,
            constants,
            spread,
            value: 0.0,
        }
    }
}

/// The constants of `setup` under `offsets`.
pub(super) fn constants_at(setup: &Setup, offsets: &[Offset]) -> Constants {
    let mut constants = setup.start.clone();
    for offset in offsets.iter().filter(|offset| offset.scope.covers(setup)) {
        for &index in &offset.constants {
            constants[index] *= offset.value.exp();
        }
    }
    constants
}

/// A measured run, as the solver takes it.
pub(super) struct Observation<'a> {
    pub(super) setup: Setup,
    pub(super) response: &'a Response,
    /// The error in TPOT that the run may be expected to keep. The smaller, the more it pulls.
    pub(super) noise: f64,
    /// An error of this size counts half, and far larger ones hardly at all.
    pub(super) odd_error: f64,
}

/// Sets the value of each of `offsets`.
pub(super) fn solve(offsets: &mut [Offset], observations: &[Observation]) {
    let mut by_setup: Vec<Vec<&Observation>> = Vec::new();
    for observation in observations {
        match by_setup
            .iter_mut()
            .find(|alike| alike[0].setup == observation.setup)
        {
            Some(alike) => alike.push(observation),
            None => by_setup.push(vec![observation]),
        }
    }
    for _ in 0..STEPS {
        let mut equations = NormalEquations::of_spreads(offsets);
        for alike in &by_setup {
            let setup = &alike[0].setup;
            let in_constants = NormalEquations::of_runs(alike, &constants_at(setup, offsets));
            equations.add_through_offsets(&in_constants, setup, offsets);
        }
        let moves = equations.solve();
        let largest = moves
            .iter()
            .fold(MAX_MOVE, |largest, each| each.abs().max(largest));
        for (offset, full_move) in offsets.iter_mut().zip(moves) {
            offset.value -= full_move * MAX_MOVE / largest;
        }
    }
}

/// The curvature and the gradient of a weighted sum of squares.
struct NormalEquations {
    curvature: Vec<Vec<f64>>,
    gradient: Vec<f64>,
}

impl NormalEquations {
    fn zero(unknowns: usize) -> Self {
        Self {
            curvature: vec![vec![0.0; unknowns]; unknowns],
            gradient: vec![0.0; unknowns],
        }
    }

    /// What holds the offsets near zero.
    fn of_spreads(offsets: &[Offset]) -> Self {
        let mut equations = Self::zero(offsets.len());
        for (index, offset) in offsets.iter().enumerate() {
            let stiffness = offset.spread.powi(-2);
            equations.curvature[index][index] = stiffness;
            equations.gradient[index] = stiffness * offset.value;
        }
        equations
    }

    /// The errors of runs that share their `constants`, in the logarithms of those.
    fn of_runs(observations: &[&Observation], constants: &[f64]) -> Self {
        let mut equations = Self::zero(names().len());
        for observation in observations {
            for residual in observation.response.residuals(constants) {
                let importance = match residual.metric {
                    Metric::Tpot => 1.0,
                    Metric::Ttft => TTFT_WEIGHT,
                    _ if observation.response.has(Metric::Tpot) => continue,
                    _ => STAND_IN_WEIGHT,
                };
                let size = residual.error.abs();
                let oddness = 1.0 + importance * size / observation.odd_error;
                let weight = importance / (observation.noise * size.max(SMALL_ERROR) * oddness);
                for (row, slope) in residual.slopes.iter().enumerate() {
                    equations.gradient[row] += weight * slope * residual.error;
                    add_multiple(
                        &mut equations.curvature[row],
                        &residual.slopes,
                        weight * slope,
                    );
                }
            }
        }
        equations
    }

    /// Adds equations in one setup's constants to these, which are in the offsets.
    fn add_through_offsets(&mut self, in_constants: &Self, setup: &Setup, offsets: &[Offset]) {
        let mut links = Vec::new();
        for (index, offset) in offsets.iter().enumerate() {
            if offset.scope.covers(setup) {
                links.extend(offset.constants.iter().map(|&constant| (index, constant)));
            }
        }
        for &(row, row_constant) in &links {
            self.gradient[row] += in_constants.gradient[row_constant];
            for &(column, column_constant) in &links {
                self.curvature[row][column] +=
                    in_constants.curvature[row_constant][column_constant];
            }
        }
    }

    /// Gaussian elimination. The curvature is positive definite, so it needs no pivoting.
    fn solve(mut self) -> Vec<f64> {
        let unknowns = self.gradient.len();
        for pivot in 0..unknowns {
            let pivot_row = self.curvature[pivot].clone();
            for row in pivot + 1..unknowns {
                let factor = self.curvature[row][pivot] / pivot_row[pivot];
                add_multiple(
                    &mut self.curvature[row][pivot..],
                    &pivot_row[pivot..],
                    -factor,
                );
                self.gradient[row] -= factor * self.gradient[pivot];
            }
        }
        let mut solution = vec![0.0; unknowns];
        for row in (0..unknowns).rev() {
            let terms = self.curvature[row].iter().zip(&solution);
            let known: f64 = terms.map(|(coefficient, value)| coefficient * value).sum();
            solution[row] = (self.gradient[row] - known) / self.curvature[row][row];
        }
        solution
    }
}

//! Fits kernel models to measured kernel times: first the formula's coefficients, then the correction to what is left.
//!
//! Every error here is the logarithm of a ratio of times, so that short and long kernels count alike.

use std::collections::BTreeMap;

use twinfer_model::{Op, Operation};

use super::choice::{choose_model, micros_alone};
use super::grid::{Corner, Grid};
use super::kernel_model::{CoefficientList, Coefficients, KernelModel};
use super::kind::Kernel;
use super::work::Work;
use crate::device::Device;
use crate::profile::Profile;

/// Errors beyond this count linearly, so that a stray measurement does not bend the fit.
const OUTLIER_ERROR: f64 = 0.1;

/// One measurement in so many is held out to estimate a model's error.
const HOLD_OUT_EVERY: usize = 5;

/// What a block's other kernels are modelled to leave of its time is taken to be at least this share of the formula's.
const MIN_SHARE_OF_FORMULA: f64 = 0.25;

/// The factors by which the search first changes a coefficient, and at which it stops.
const FIRST_STEP: f64 = 2.0;
const LAST_STEP: f64 = 1.002;
/// The search takes smaller steps once a round gains less than this share of the loss, plus this much.
const MIN_RELATIVE_GAIN: f64 = 1e-4;
const MIN_ABSOLUTE_GAIN: f64 = 1e-9;

/// How strongly a node is drawn to each neighbour, in units of one measurement.
const SMOOTHING: f64 = 0.03;
/// How strongly a node is drawn to no correction at all, in the same units.
const SHRINKING: f64 = 0.003;
/// How often every node of the correction is adjusted.
const SWEEPS: usize = 200;

/// One measurement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// What ran.
    pub op: Op,
    /// What one call took.
    pub micros: f64,
}

/// One measurement of any operation, which may have been timed together with others.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OperationTiming {
    /// The operation that it tells of.
    pub operation: Operation,
    /// What else ran, each with its number of calls.
    pub others: Vec<(Operation, usize)>,
    /// What all of them took.
    pub micros: f64,
}

impl OperationTiming {
    /// One call of `operation` alone.
    pub fn new(operation: impl Into<Operation>, micros: f64) -> Self {
        Self {
            operation: operation.into(),
            others: Vec::new(),
            micros,
        }
    }
}

/// A timing, with its operation in the terms of the formula.
#[derive(Clone, Copy)]
pub(super) struct Measurement {
    pub(super) work: Work,
    /// What the other kernels in the timing are modelled to take.
    pub(super) others_micros: f64,
    pub(super) micros: f64,
}

impl Measurement {
    /// Predicted over measured, if the kernel itself takes `own_micros`.
    fn ratio(&self, own_micros: f64) -> f64 {
        (own_micros + self.others_micros) / self.micros
    }
}

impl KernelModel {
    /// A model for each kind of kernel in `timings`, which are positive and were measured with `engine` on `device`.
    pub fn fit(engine: &str, device: &Device, timings: &[Timing]) -> Vec<Self> {
        let measurement = |&Timing { op, micros }: &Timing| Measurement {
            work: Work::of(&op, device),
            others_micros: 0.0,
            micros,
        };
        Self::fit_each_kernel(engine, timings.iter().map(measurement))
    }

    /// The same on the device of `profile`. Each model is fitted to what is left of its timings once the profile's own
    /// models have priced the other operations in them, and its held-out error is that of the whole timings.
    pub fn fit_operations(
        engine: &str,
        profile: &Profile,
        timings: &[OperationTiming],
    ) -> Vec<Self> {
        let device = &profile.device;
        let micros_of = |&(ref operation, calls): &(Operation, usize)| {
            let work = Work::of_operation(operation, device);
            let model = choose_model(profile, engine, work.kernel, work.size);
            calls as f64 * micros_alone(&work, model.map(|index| &profile.laws[index]), device)
        };
        let measurement = |timing: &OperationTiming| Measurement {
            work: Work::of_operation(&timing.operation, device),
            others_micros: timing.others.iter().map(micros_of).sum(),
            micros: timing.micros,
        };
        Self::fit_each_kernel(engine, timings.iter().map(measurement))
    }

    fn fit_each_kernel(engine: &str, measurements: impl Iterator<Item = Measurement>) -> Vec<Self> {
        let mut models = Vec::new();
        for measurements in by_kernel(measurements).values() {
            let mut model = fit_model(engine, measurements);
            model.held_out_error = held_out_error(measurements, |some| fit_model(engine, some));
            tracing::debug!(
                engine,
                kernel = %model.kernel,
                size = model.size,
                rows = model.rows,
                held_out_error = ?model.held_out_error,
                "fitted a kernel model"
            );
            models.push(model);
        }
        models
    }
}

/// By the kind and the size of their kernel.
pub(super) fn by_kernel(
    measurements: impl Iterator<Item = Measurement>,
) -> BTreeMap<(Kernel, u32), Vec<Measurement>> {
    let mut groups = BTreeMap::<_, Vec<Measurement>>::new();
    for measurement in measurements {
        let Work { kernel, size, .. } = measurement.work;
        groups.entry((kernel, size)).or_default().push(measurement);
    }
    groups
}

/// `measurements` are all of one kind and size of kernel, and there is at least one.
fn fit_model(engine: &str, measurements: &[Measurement]) -> KernelModel {
    let coefficients = Coefficients::from(fit_coefficients(measurements).map(to_four_digits));
    let places: Vec<_> = measurements.iter().map(|each| each.work.place).collect();
    let grid = Grid::enclosing(&places);
    let Work { kernel, size, .. } = measurements[0].work;
    KernelModel {
        engine: engine.into(),
        kernel,
        size,
        rows: measurements.len(),
        held_out_error: [0.0; 2],
        borrowed: false,
        coefficients,
        origin: grid.origin,
        correction: fit_correction(measurements, &coefficients, grid),
    }
}

/// Rounding keeps a profile short and readable.
pub(super) fn to_four_digits(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

/// See [`KernelModel::held_out_error`]. With too few measurements to hold one out, both figures are NaN.
pub(super) fn held_out_error(
    measurements: &[Measurement],
    fit: impl Fn(&[Measurement]) -> KernelModel,
) -> [f64; 2] {
    let mut training = Vec::new();
    let mut held_out = Vec::new();
    for (index, &measurement) in measurements.iter().enumerate() {
        // The middle one of each run is held out, so the first always trains.
        if index % HOLD_OUT_EVERY == HOLD_OUT_EVERY / 2 {
            held_out.push(measurement);
        } else {
            training.push(measurement);
        }
    }
    let model = fit(&training);
    let mut errors: Vec<f64> = held_out
        .iter()
        .map(|each| (each.ratio(model.micros(&each.work)) - 1.0).abs())
        .collect();
    errors.sort_by(f64::total_cmp);
    let percentile = |percent: usize| match errors.get(errors.len() * percent / 100) {
        Some(&error) => to_tenths_of_a_percent(error),
        None => f64::NAN,
    };
    [percentile(50), percentile(90)]
}

fn to_tenths_of_a_percent(share: f64) -> f64 {
    (share * 1000.0).round() / 10.0
}

/// A pattern search that multiplies and divides each coefficient by a shrinking step, so that all stay positive.
fn fit_coefficients(measurements: &[Measurement]) -> CoefficientList {
    let mut best = std::array::from_fn(|term| first_guess(measurements, term));
    let mut best_loss = loss(measurements, best);
    let mut step = FIRST_STEP;
    while step > LAST_STEP {
        let target_loss = best_loss * (1.0 - MIN_RELATIVE_GAIN) - MIN_ABSOLUTE_GAIN;
        for term in 0..best.len() {
            for factor in [step, 1.0 / step] {
                let mut candidate = best;
                candidate[term] *= factor;
                let candidate_loss = loss(measurements, candidate);
                if candidate_loss < best_loss {
                    best = candidate;
                    best_loss = candidate_loss;
                }
            }
        }
        if best_loss > target_loss {
            step = step.sqrt();
        }
    }
    best
}

/// Half the most that one coefficient can be before its term alone exceeds a measurement. A term that is 0 in every
/// measurement gets 0.
fn first_guess(measurements: &[Measurement], term: usize) -> f64 {
    let mut alone = CoefficientList::default();
    alone[term] = 1.0;
    let alone = Coefficients::from(alone);
    let most = measurements
        .iter()
        .map(|Measurement { work, micros, .. }| micros / alone.micros(work))
        .fold(f64::INFINITY, f64::min);
    if most.is_finite() { most / 2.0 } else { 0.0 }
}

fn loss(measurements: &[Measurement], coefficients: CoefficientList) -> f64 {
    let coefficients = Coefficients::from(coefficients);
    measurements
        .iter()
        .map(|each| huber(each.ratio(coefficients.micros(&each.work)).ln()))
        .sum()
}

/// Huber's loss: quadratic up to [`OUTLIER_ERROR`], and linear beyond.
fn huber(error: f64) -> f64 {
    if error.abs() < OUTLIER_ERROR {
        error * error / (2.0 * OUTLIER_ERROR)
    } else {
        error.abs() - OUTLIER_ERROR / 2.0
    }
}

/// The error that the formula leaves at one measurement, and the nodes that can take it up.
struct Residual {
    error: f64,
    /// The kernel's share of the timing, and so how much the timing says of it.
    weight: f64,
    corners: [Corner; 4],
}

impl Residual {
    fn new(measurement: &Measurement, coefficients: &Coefficients, grid: Grid) -> Self {
        let formula = coefficients.micros(&measurement.work);
        let mut own_micros = measurement.micros - measurement.others_micros;
        if measurement.others_micros > 0.0 {
            own_micros = own_micros.max(MIN_SHARE_OF_FORMULA * formula);
        }
        Self {
            error: (own_micros / formula).ln(),
            weight: formula / (formula + measurement.others_micros),
            corners: grid.corners(measurement.work.place),
        }
    }
}

/// What draws one node away from its value. The node moves by `force / weight`, a weighted mean of the distances.
#[derive(Clone, Copy)]
struct Pull {
    force: f64,
    weight: f64,
}

impl Pull {
    fn add(&mut self, weight: f64, distance: f64) {
        self.force += weight * distance;
        self.weight += weight;
    }
}

/// The correction at each node, in percent: smoothed least squares on the formula's errors, solved by relaxation.
pub(super) fn fit_correction(
    measurements: &[Measurement],
    coefficients: &Coefficients,
    grid: Grid,
) -> Vec<Vec<u32>> {
    let residuals: Vec<Residual> = measurements
        .iter()
        .map(|measurement| Residual::new(measurement, coefficients, grid))
        .collect();
    let mut logs = vec![vec![0.0; grid.columns]; grid.rows];
    for _ in 0..SWEEPS {
        let pulls = pulls_of_measurements(&residuals, &logs, grid);
        relax(&mut logs, &pulls, grid);
    }
    let to_percent = |log: &f64| (100.0 * log.exp()).round() as u32;
    logs.iter()
        .map(|row| row.iter().map(to_percent).collect())
        .collect()
}

/// Each measurement pulls its four nodes by the error that the corrections in `logs` still leave there.
fn pulls_of_measurements(residuals: &[Residual], logs: &[Vec<f64>], grid: Grid) -> Vec<Vec<Pull>> {
    // `relax` adds the force that goes with this weight.
    let unpulled = Pull {
        force: 0.0,
        weight: SHRINKING,
    };
    let mut pulls = vec![vec![unpulled; grid.columns]; grid.rows];
    for Residual {
        error,
        weight,
        corners,
    } in residuals
    {
        let corrected: f64 = corners
            .iter()
            .map(|corner| corner.share * logs[corner.row][corner.column])
            .sum();
        let error_left = error - corrected;
        // Huber's weight, which makes an outlier count linearly.
        let trust = weight * (OUTLIER_ERROR / error_left.abs()).min(1.0);
        for corner in corners {
            pulls[corner.row][corner.column].add(trust * corner.share, error_left);
        }
    }
    pulls
}

/// Moves each node in turn to where its measurements, its neighbours and the pull towards no correction balance.
fn relax(logs: &mut [Vec<f64>], pulls: &[Vec<Pull>], grid: Grid) {
    for row in 0..grid.rows {
        for column in 0..grid.columns {
            let value = logs[row][column];
            let mut pull = pulls[row][column];
            for (other_row, other_column) in grid.neighbours(row, column) {
                pull.add(SMOOTHING, logs[other_row][other_column] - value);
            }
            logs[row][column] += (pull.force - SHRINKING * value) / pull.weight;
        }
    }
}

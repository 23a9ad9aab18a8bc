//! Moves a profile's kernel models to a few timings, which are too few or too alike for a formula of their own.

use super::choice::choose_model;
use super::fit::{Measurement, OperationTiming, by_kernel, fit_correction, held_out_error};
use super::grid::Grid;
use super::kernel_model::{Coefficients, KernelModel};
use super::work::Work;
use crate::profile::Profile;

impl KernelModel {
    /// For each kind of kernel in `timings`, the model that prices it under `engine` in `profile`, changed so that it
    /// follows them. Far from their shapes, it differs from that model by the median of their ratios to it. Each timing
    /// is of one operation alone.
    pub fn adjust_to(engine: &str, profile: &Profile, timings: &[OperationTiming]) -> Vec<Self> {
        let measurements = timings.iter().map(|timing| Measurement {
            work: Work::of_operation(&timing.operation, &profile.device),
            others_micros: 0.0,
            micros: timing.micros,
        });
        let mut models = Vec::new();
        for measurements in by_kernel(measurements).values() {
            let base = base_model(engine, profile, &measurements[0].work);
            let mut model = adjusted(&base, measurements);
            model.held_out_error = held_out_error(measurements, |some| adjusted(&base, some));
            models.push(model);
        }
        models
    }
}

/// The model that prices `work`, as the very one for its kernel, size and `engine`.
fn base_model(engine: &str, profile: &Profile, work: &Work) -> KernelModel {
    let chosen = choose_model(profile, engine, work.kernel, work.size);
    let mut model = match chosen {
        Some(index) => profile.laws[index].clone(),
        None => KernelModel::assumed(work, Coefficients::assumed(&profile.device)),
    };
    model.engine = engine.into();
    model.kernel = work.kernel;
    model.size = work.size;
    model.borrowed = false;
    model
}

fn adjusted(base: &KernelModel, measurements: &[Measurement]) -> KernelModel {
    let coefficients = base.coefficients.scaled(median_ratio(base, measurements));
    let mut places = Vec::from_iter(measurements.iter().map(|each| each.work.place));
    places.extend(base.grid().extremes());
    let grid = Grid::enclosing(&places);

    // The fit is left only what the base's own correction does not explain.
    let without_correction = |each: &Measurement| Measurement {
        micros: each.micros / base.correction_at(each.work.place),
        ..*each
    };
    let uncorrected = Vec::from_iter(measurements.iter().map(without_correction));
    let mut correction = fit_correction(&uncorrected, &coefficients, grid);
    for (row, nodes) in correction.iter_mut().enumerate() {
        for (column, percent) in nodes.iter_mut().enumerate() {
            let of_base = base.correction_at(grid.place_of(row, column));
            *percent = (f64::from(*percent) * of_base).round() as u32;
        }
    }
    KernelModel {
        rows: measurements.len(),
        coefficients,
        origin: grid.origin,
        correction,
        ..base.clone()
    }
}

/// Measured over modelled.
fn median_ratio(base: &KernelModel, measurements: &[Measurement]) -> f64 {
    let ratio = |each: &Measurement| each.micros / base.micros(&each.work);
    let mut ratios = Vec::from_iter(measurements.iter().map(ratio));
    ratios.sort_by(f64::total_cmp);
    ratios[ratios.len() / 2]
}

//! From measured kernel times to kernel models.

use std::collections::BTreeMap;

use twinfer_model::Op;

use super::kernel_model::{Coefficients, SPACING, corners, formula, octaves};
use super::{KernelModel, Work};
use crate::Device;

/// Log errors beyond this count linearly, so that a stray measurement does not bend the fit.
const OUTLIER: f64 = 0.1;
/// How strongly a node is drawn to its neighbours, and to no correction at all, in units of one measurement.
const SMOOTHING: f64 = 0.03;
const SHRINKING: f64 = 0.003;

/// One measurement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// What ran.
    pub op: Op,
    /// What one call took.
    pub micros: f64,
}

type Row = (Work, f64);

impl KernelModel {
    /// A kernel model for each kind of kernel in `timings`, which are positive and were measured with `engine` on `device`.
    pub fn fit(engine: &str, device: &Device, timings: &[Timing]) -> Vec<Self> {
        let mut groups = BTreeMap::<_, Vec<Row>>::new();
        for timing in timings {
            let work = Work::of(&timing.op, device);
            groups
                .entry((work.kernel, work.size))
                .or_default()
                .push((work, timing.micros));
        }
        let fit = |rows: &Vec<Row>| Self {
            held_out_error: held_out_error(rows),
            ..fit_rows(engine, rows)
        };
        groups.values().map(fit).collect()
    }
}

fn held_out_error(rows: &[Row]) -> [f64; 2] {
    let fifth = |held: bool| {
        rows.iter()
            .enumerate()
            .filter(move |(i, _)| (i % 5 == 2) == held)
            .map(|(_, row)| *row)
    };
    let model = fit_rows("", &fifth(false).collect::<Vec<_>>());
    let mut errors: Vec<f64> = fifth(true)
        .map(|(work, micros)| (model.micros(&work) / micros - 1.0).abs())
        .collect();
    errors.sort_by(f64::total_cmp);
    [5, 9].map(|tenths| {
        errors
            .get(errors.len() * tenths / 10)
            .map_or(f64::NAN, |error| (error * 1e3).round() / 10.0)
    })
}

fn fit_rows(engine: &str, rows: &[Row]) -> KernelModel {
    let weights = fit_weights(rows).map(|weight| format!("{weight:.3e}").parse().unwrap_or(weight));
    let extent = [0, 1].map(|axis| {
        let places = rows.iter().map(|(work, _)| octaves(work.place[axis]));
        let (least, most) = places.fold((f64::MAX, f64::MIN), |(least, most), at| {
            (least.min(at), most.max(at))
        });
        (
            least.floor() as i32,
            ((most - least.floor()) / SPACING[axis]).ceil() as usize + 1,
        )
    });
    let (origin, nodes) = (
        extent.map(|(origin, _)| origin),
        extent.map(|(_, nodes)| nodes),
    );
    let Work { kernel, size, .. } = rows[0].0;
    let correction = fit_correction(rows, &weights, origin, nodes);
    KernelModel {
        engine: engine.into(),
        kernel,
        size,
        rows: rows.len(),
        held_out_error: [0.0; 2],
        weights,
        origin,
        correction,
    }
}

fn huber(error: f64) -> f64 {
    if error.abs() < OUTLIER {
        error * error / (2.0 * OUTLIER)
    } else {
        error.abs() - OUTLIER / 2.0
    }
}

/// A pattern search in which weights are multiplied, so they stay positive and errors count relatively.
fn fit_weights(rows: &[Row]) -> Coefficients {
    let loss = |weights: &Coefficients| {
        rows.iter()
            .map(|(work, micros)| huber((formula(weights, work) / micros).ln()))
            .sum()
    };
    // Each term starts at half the most that it can be without passing any measurement by itself.
    let mut best: Coefficients = std::array::from_fn(|term| {
        let alone: Coefficients = std::array::from_fn(|other| f64::from(other == term));
        let most = rows
            .iter()
            .map(|(work, micros)| micros / formula(&alone, work))
            .fold(f64::INFINITY, f64::min);
        if most.is_finite() { most / 2.0 } else { 0.0 }
    });
    let (mut least, mut factor): (f64, f64) = (loss(&best), 2.0);
    while factor > 1.002 {
        let before = least;
        for term in 0..best.len() {
            for change in [factor, 1.0 / factor] {
                let mut tried = best;
                tried[term] *= change;
                let loss = loss(&tried);
                if loss < least {
                    (best, least) = (tried, loss);
                }
            }
        }
        if least > before * (1.0 - 1e-4) - 1e-9 {
            factor = factor.sqrt();
        }
    }
    best
}

/// Smoothed least squares on the log errors that the formula leaves, by Jacobi sweeps.
fn fit_correction(
    rows: &[Row],
    weights: &Coefficients,
    origin: [i32; 2],
    nodes: [usize; 2],
) -> Vec<Vec<u32>> {
    let [columns, height] = nodes;
    let target = |(work, micros): &Row| {
        (
            corners(work.place, origin, nodes),
            (micros / formula(weights, work)).ln(),
        )
    };
    let targets: Vec<_> = rows.iter().map(target).collect();
    let mut grid = vec![vec![0.0; columns]; height];
    for _ in 0..200 {
        let mut pulls = vec![vec![(0.0, SHRINKING); columns]; height];
        for (corners, target) in &targets {
            let error = target
                - corners
                    .iter()
                    .map(|&(y, x, share)| share * grid[y][x])
                    .sum::<f64>();
            let trust = (OUTLIER / error.abs()).min(1.0);
            for &(y, x, share) in corners {
                pulls[y][x].0 += trust * share * error;
                pulls[y][x].1 += trust * share;
            }
        }
        for (y, x) in (0..height).flat_map(|y| (0..columns).map(move |x| (y, x))) {
            let (mut pull, mut mass) = pulls[y][x];
            for (row, column) in [
                (y.wrapping_sub(1), x),
                (y + 1, x),
                (y, x.wrapping_sub(1)),
                (y, x + 1),
            ] {
                if let Some(neighbour) = grid.get(row).and_then(|row| row.get(column)) {
                    pull += SMOOTHING * (neighbour - grid[y][x]);
                    mass += SMOOTHING;
                }
            }
            grid[y][x] += (pull - SHRINKING * grid[y][x]) / mass;
        }
    }
    grid.iter()
        .map(|row| {
            row.iter()
                .map(|log: &f64| (100.0 * log.exp()).round() as u32)
                .collect()
        })
        .collect()
}

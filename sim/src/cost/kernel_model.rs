use serde::{Deserialize, Serialize};

use super::{Kernel, Work};
use crate::Device;

/// Octaves between the nodes of a correction grid, along each of its axes.
pub(super) const SPACING: [f64; 2] = [1.0, 2.0];

/// The time of one kind of kernel: a formula with a physical meaning, which carries it to shapes that were never
/// measured, times a grid of corrections, which follows the measurements where there are some.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct KernelModel {
    /// The engine whose kernels were measured.
    pub engine: String,
    /// The head size or the number of ranks, where kernels differ by it; else 0.
    pub size: u32,
    /// Measurements behind it.
    pub rows: usize,
    /// The median and the 90th percentile of the error, in percent, on every fifth row when the fit leaves those out.
    pub held_out_error: [f64; 2],
    pub(super) weights: Coefficients,
    /// The base-2 logarithms of the place of the grid's first node.
    pub(super) origin: [i32; 2],
    /// Measured time over the formula's, in percent. There is a row for each node of the second axis.
    pub(super) correction: Vec<Vec<u32>>,
    /// What it describes.
    pub kernel: Kernel,
}

/// Microseconds that every call takes, then the weights of activations, items, serial work, streaming and compute.
pub(super) type Coefficients = [f64; 6];

/// Serial work, streaming and compute overlap, so they combine by a smooth maximum.
#[inline]
pub(super) fn formula(weights: &Coefficients, work: &Work) -> f64 {
    let overlapping = [
        weights[3] * work.serial,
        weights[4] * work.streaming,
        weights[5] * work.compute,
    ];
    let slowest = overlapping
        .iter()
        .map(|time| time.powi(4))
        .sum::<f64>()
        .sqrt()
        .sqrt();
    weights[0] + weights[1] * work.activations + weights[2] * work.items + slowest
}

/// What a kernel with no kernel model is taken to need.
pub(super) fn unmeasured_micros(work: &Work, device: &Device) -> f64 {
    let (memory, compute) = (1.0 / device.bandwidth_share, 1.0 / device.compute_share);
    formula(
        &[device.kernel_micros, memory, 0.0, 0.0, memory, compute],
        work,
    )
}

/// A base-2 logarithm that is exact at powers of two and linear between them, and the same on every machine.
#[inline]
pub(super) fn octaves(value: f64) -> f64 {
    (value.to_bits() as i64 - 1f64.to_bits() as i64) as f64 / (1u64 << 52) as f64
}

/// The four nodes around a place, each as its row, its column and its share. Beyond the grid the edge holds.
#[inline]
pub(super) fn corners(
    place: [f64; 2],
    origin: [i32; 2],
    nodes: [usize; 2],
) -> [(usize, usize, f64); 4] {
    let between = |axis: usize| {
        let last = nodes[axis] - 1;
        let at = ((octaves(place[axis]) - f64::from(origin[axis])) / SPACING[axis])
            .clamp(0.0, last as f64);
        let below = at as u32;
        (
            below as usize,
            (below as usize + 1).min(last),
            at - f64::from(below),
        )
    };
    let ((x0, x1, dx), (y0, y1, dy)) = (between(0), between(1));
    [
        (y0, x0, (1.0 - dx) * (1.0 - dy)),
        (y0, x1, dx * (1.0 - dy)),
        (y1, x0, (1.0 - dx) * dy),
        (y1, x1, dx * dy),
    ]
}

impl KernelModel {
    fn nodes(&self) -> [usize; 2] {
        [self.correction[0].len(), self.correction.len()]
    }

    #[inline]
    pub(super) fn micros(&self, work: &Work) -> f64 {
        let corners = corners(work.place, self.origin, self.nodes());
        let percent: f64 = corners
            .iter()
            .map(|&(row, column, share)| share * f64::from(self.correction[row][column]))
            .sum();
        formula(&self.weights, work) * percent * 0.01
    }

    /// Whether `work` lies within an octave of the sizes that were measured.
    #[inline]
    pub(super) fn covers(&self, work: &Work) -> bool {
        (0..2).all(|axis| {
            let span = (self.nodes()[axis] - 1) as f64 * SPACING[axis];
            (-1.0..=span + 1.0)
                .contains(&(octaves(work.place[axis]) - f64::from(self.origin[axis])))
        })
    }

    pub(crate) fn is_sound(&self) -> bool {
        let width = self.correction.first().map_or(0, Vec::len);
        width > 0
            && self.correction.iter().all(|row| row.len() == width)
            && self
                .weights
                .iter()
                .all(|weight| (0.0..1e12).contains(weight))
    }
}

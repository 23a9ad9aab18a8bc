//! The time that one kind of kernel takes, at any shape.

use serde::{Deserialize, Serialize};

use super::fit::to_four_digits;
use super::grid::{Grid, GridRow};
use super::kind::Kernel;
use super::work::Work;
use crate::device::Device;

/// The unit of a stored correction.
const PERCENT: f64 = 0.01;
const NO_CORRECTION: u32 = 100;
/// A profile with a larger coefficient is taken to be damaged.
const MAX_COEFFICIENT: f64 = 1e12;

/// The time of one kind of kernel: a formula with a physical meaning, which carries the model to shapes that were never
/// measured, times a grid of corrections, which follows the measurements where there are some.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct KernelModel {
    /// The engine whose kernels were measured.
    pub engine: String,
    /// The head size or the number of ranks, where kernels differ by it; else 0.
    pub size: u32,
    /// How many measurements the model was fitted to.
    pub rows: usize,
    /// The median and the 90th percentile of the error, in percent, on every fifth row when the fit leaves those out.
    pub held_out_error: [f64; 2],
    /// Whether it was fitted to a similar GPU, for want of a table of this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrowed: bool,
    #[serde(rename = "weights")]
    pub(super) coefficients: Coefficients,
    /// The origin of the correction's [`Grid`].
    pub(super) origin: [i32; 2],
    /// Measured time over the formula's, in percent, at each node of the grid, row by row.
    pub(super) correction: Vec<Vec<u32>>,
    /// The kind of kernel that the model describes.
    pub kernel: Kernel,
}

impl KernelModel {
    /// A formula alone, for the kernel of `work`.
    pub(super) fn assumed(work: &Work, coefficients: Coefficients) -> Self {
        Self {
            engine: String::new(),
            size: work.size,
            rows: 0,
            held_out_error: [f64::NAN; 2],
            borrowed: false,
            coefficients,
            origin: Grid::enclosing(&[work.place]).origin,
            correction: vec![vec![NO_CORRECTION]],
            kernel: work.kernel,
        }
    }

    #[inline]
    pub(super) fn grid(&self) -> Grid {
        Grid {
            origin: self.origin,
            rows: self.correction.len(),
            columns: self.correction[0].len(),
        }
    }

    #[inline]
    pub(crate) fn micros(&self, work: &Work) -> f64 {
        self.coefficients.micros(work) * self.percent_at(work.place) * PERCENT
    }

    /// What multiplies the formula's time at `place`.
    pub(super) fn correction_at(&self, place: [f64; 2]) -> f64 {
        self.percent_at(place) * PERCENT
    }

    #[inline]
    fn percent_at(&self, place: [f64; 2]) -> f64 {
        let corners = self.grid().corners(place);
        corners
            .iter()
            .map(|corner| corner.share * f64::from(self.correction[corner.row][corner.column]))
            .sum()
    }

    /// The corrections for all work that differs from that at `place` only in its first size.
    pub(super) fn row_through(&self, place: [f64; 2]) -> GridRow {
        let correction_at =
            |row: usize, column: usize| f64::from(self.correction[row][column]) * PERCENT;
        self.grid().row_through(place, correction_at)
    }

    /// Whether `work` lies within an octave of the sizes that were measured.
    #[inline]
    pub(crate) fn covers(&self, work: &Work) -> bool {
        self.grid().covers(work.place)
    }

    /// Whether a model that was read from a file can be used: its grid is a rectangle, and its coefficients in range.
    pub(crate) fn is_valid(&self) -> bool {
        let columns = self.correction.first().map_or(0, Vec::len);
        let is_rectangle = columns > 0 && self.correction.iter().all(|row| row.len() == columns);
        let is_in_range = |coefficient: &f64| (0.0..MAX_COEFFICIENT).contains(coefficient);
        is_rectangle
            && CoefficientList::from(self.coefficients)
                .iter()
                .all(is_in_range)
    }
}

/// The formula of a kernel model. Each coefficient but the first multiplies the field of [`Work`] that has its name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "CoefficientList", into = "CoefficientList")]
pub(super) struct Coefficients {
    /// What every call takes.
    fixed_micros: f64,
    activations: f64,
    items: f64,
    serial: f64,
    streaming: f64,
    compute: f64,
}

/// [`Coefficients`] as a profile stores them and the fit searches them: in the order of the fields.
pub(super) type CoefficientList = [f64; 6];

impl Coefficients {
    /// For want of measurements, a kernel reaches the device's assumed shares of the peak.
    pub(super) fn assumed(device: &Device) -> Self {
        let memory_slowdown = 1.0 / device.bandwidth_share;
        Self {
            fixed_micros: device.kernel_micros,
            activations: memory_slowdown,
            items: 0.0,
            serial: 0.0,
            streaming: memory_slowdown,
            compute: 1.0 / device.compute_share,
        }
    }

    /// Those that give `factor` times the time.
    pub(super) fn scaled(self, factor: f64) -> Self {
        let list = CoefficientList::from(self);
        list.map(|each| to_four_digits(factor * each)).into()
    }

    /// The time of `work` before any correction.
    #[inline]
    pub(super) fn micros(&self, work: &Work) -> f64 {
        // Serial work, streaming and compute overlap, so mostly the slowest counts.
        let overlapped = smooth_max([
            self.serial * work.serial,
            self.streaming * work.streaming,
            self.compute * work.compute,
        ]);
        self.fixed_micros
            + self.activations * work.activations
            + self.items * work.items
            + overlapped
    }
}

/// The 4-norm, which is near the largest of `times`, and a little above it where another comes close.
#[inline]
fn smooth_max(times: [f64; 3]) -> f64 {
    let fourth_powers: f64 = times.iter().map(|time| time.powi(4)).sum();
    fourth_powers.sqrt().sqrt()
}

impl From<CoefficientList> for Coefficients {
    fn from(list: CoefficientList) -> Self {
        let [fixed_micros, activations, items, serial, streaming, compute] = list;
        Self {
            fixed_micros,
            activations,
            items,
            serial,
            streaming,
            compute,
        }
    }
}

impl From<Coefficients> for CoefficientList {
    fn from(coefficients: Coefficients) -> Self {
        [
            coefficients.fixed_micros,
            coefficients.activations,
            coefficients.items,
            coefficients.serial,
            coefficients.streaming,
            coefficients.compute,
        ]
    }
}

/// The time of a kernel that the profile has no model for.
pub(crate) fn unmeasured_micros(work: &Work, device: &Device) -> f64 {
    Coefficients::assumed(device).micros(work)
}

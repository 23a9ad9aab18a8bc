//! The geometry of a kernel model's correction grid: where its nodes lie, and how to interpolate between them.
//!
//! An operation has a *place* on the grid, which is two of its sizes: tokens and weights, for a GEMM. Both axes are
//! logarithmic, and an octave is a doubling.

/// The axis along a row of nodes, and the axis along a column.
const X: usize = 0;
const Y: usize = 1;
/// Octaves between neighbouring nodes, along each axis.
const SPACING: [f64; 2] = [1.0, 2.0];
/// How many octaves beyond the grid a size still counts as measured.
const COVERED_MARGIN: f64 = 1.0;

/// Evenly spaced nodes over two axes.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    /// The base-2 logarithms of the place of the first node.
    pub(super) origin: [i32; 2],
    pub(super) rows: usize,
    pub(super) columns: usize,
}

/// One of the four nodes around a place.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub(super) row: usize,
    pub(super) column: usize,
    /// The node's weight in bilinear interpolation. The four add up to 1.
    pub(super) share: f64,
}

/// The two nodes of one axis that a size lies between.
struct Interval {
    below: usize,
    above: usize,
    /// How far the size lies from `below` towards `above`, from 0 to 1.
    fraction: f64,
}

/// A grid's values along its first axis, at one place on the second.
#[derive(Clone)]
pub(super) struct GridRow {
    origin: f64,
    /// Each node's value, and how much more the next one's is.
    nodes: Vec<(f64, f64)>,
    /// Whether that place on the second axis is [covered](Grid::covers).
    is_covered: bool,
}

impl GridRow {
    /// 1 everywhere, and measured nowhere.
    pub(super) fn flat() -> Self {
        Self {
            origin: 0.0,
            nodes: vec![(1.0, 0.0)],
            is_covered: false,
        }
    }

    /// The value at `size`, and whether that is [covered](Grid::covers).
    #[inline]
    pub(super) fn at(&self, size: f64) -> (f64, bool) {
        let from_origin = octaves(size) - self.origin;
        let last = (self.nodes.len() as i32 - 1).into();
        let position = f64::min(f64::max(from_origin / SPACING[X], 0.0), last);
        let below = position as i32;
        let (value, rise) = self.nodes[below as usize];
        let is_covered = self.is_covered && is_near_span(from_origin, last * SPACING[X]);
        (value + rise * (position - f64::from(below)), is_covered)
    }
}

#[inline]
fn is_near_span(octaves_from_origin: f64, span: f64) -> bool {
    (-COVERED_MARGIN..=span + COVERED_MARGIN).contains(&octaves_from_origin)
}

impl Grid {
    /// The row through `place`, of a grid that has `value_at` each row and column.
    pub(super) fn row_through(
        &self,
        place: [f64; 2],
        value_at: impl Fn(usize, usize) -> f64,
    ) -> GridRow {
        let y = self.interval(place, Y);
        let blended = |column: usize| {
            let column = column.min(self.last_node(X));
            (1.0 - y.fraction) * value_at(y.below, column) + y.fraction * value_at(y.above, column)
        };
        let node = |column| (blended(column), blended(column + 1) - blended(column));
        GridRow {
            origin: self.origin[X].into(),
            nodes: (0..self.columns).map(node).collect(),
            is_covered: self.covers_along(place, Y),
        }
    }

    /// The smallest grid that starts at powers of two and holds all `places`, of which there is at least one.
    pub(super) fn enclosing(places: &[[f64; 2]]) -> Self {
        let mut origin = [0; 2];
        let mut nodes = [0; 2];
        for axis in [X, Y] {
            let positions = places.iter().map(|place| octaves(place[axis]));
            let first = positions.clone().fold(f64::MAX, f64::min).floor();
            let last = positions.fold(f64::MIN, f64::max);
            origin[axis] = first as i32;
            nodes[axis] = ((last - first) / SPACING[axis]).ceil() as usize + 1;
        }
        Self {
            origin,
            rows: nodes[Y],
            columns: nodes[X],
        }
    }

    pub(super) fn place_of(&self, row: usize, column: usize) -> [f64; 2] {
        let size = |axis: usize, node: usize| {
            (f64::from(self.origin[axis]) + node as f64 * SPACING[axis]).exp2()
        };
        [size(X, column), size(Y, row)]
    }

    /// The places of its first node and its last.
    pub(super) fn extremes(&self) -> [[f64; 2]; 2] {
        [
            self.place_of(0, 0),
            self.place_of(self.last_node(Y), self.last_node(X)),
        ]
    }

    /// The four nodes around `place`. Beyond the grid, the nodes of the nearest edge take all the weight.
    #[inline]
    pub(super) fn corners(&self, place: [f64; 2]) -> [Corner; 4] {
        let x = self.interval(place, X);
        let y = self.interval(place, Y);
        let corner = |row, column, share| Corner { row, column, share };
        [
            corner(y.below, x.below, (1.0 - x.fraction) * (1.0 - y.fraction)),
            corner(y.below, x.above, x.fraction * (1.0 - y.fraction)),
            corner(y.above, x.below, (1.0 - x.fraction) * y.fraction),
            corner(y.above, x.above, x.fraction * y.fraction),
        ]
    }

    /// Whether `place` lies on the grid, or within [`COVERED_MARGIN`] of it.
    #[inline]
    pub(super) fn covers(&self, place: [f64; 2]) -> bool {
        self.covers_along(place, X) && self.covers_along(place, Y)
    }

    #[inline]
    fn covers_along(&self, place: [f64; 2], axis: usize) -> bool {
        let span = self.last_node(axis) as f64 * SPACING[axis];
        is_near_span(self.octaves_from_origin(place, axis), span)
    }

    /// The rows and columns of the nodes beside one, of which there are fewer than four at an edge.
    pub(super) fn neighbours(
        self,
        row: usize,
        column: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let candidates = [
            (row.wrapping_sub(1), column),
            (row + 1, column),
            (row, column.wrapping_sub(1)),
            (row, column + 1),
        ];
        candidates
            .into_iter()
            .filter(move |&(row, column)| row < self.rows && column < self.columns)
    }

    #[inline]
    fn last_node(&self, axis: usize) -> usize {
        let nodes = if axis == X { self.columns } else { self.rows };
        nodes - 1
    }

    #[inline]
    fn octaves_from_origin(&self, place: [f64; 2], axis: usize) -> f64 {
        octaves(place[axis]) - f64::from(self.origin[axis])
    }

    #[inline]
    fn interval(&self, place: [f64; 2], axis: usize) -> Interval {
        let last = self.last_node(axis);
        let position = self.octaves_from_origin(place, axis) / SPACING[axis];
        let position = position.clamp(0.0, last as f64);
        let below = position as u32;
        Interval {
            below: below as usize,
            above: (below as usize + 1).min(last),
            fraction: position - f64::from(below),
        }
    }
}

/// A base-2 logarithm that is exact at powers of two and linear between them, and the same on every machine.
#[inline]
fn octaves(value: f64) -> f64 {
    // Read as an integer, a positive float grows by one unit of its exponent field with each doubling.
    const EXPONENT_UNIT: f64 = (1u64 << (f64::MANTISSA_DIGITS - 1)) as f64;
    let above_one = value.to_bits() as i64 - 1f64.to_bits() as i64;
    above_one as f64 / EXPONENT_UNIT
}

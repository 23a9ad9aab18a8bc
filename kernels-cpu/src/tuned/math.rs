//! Float32 building blocks, for use inside `vectorized!`.

use super::simd::{LANES, Lanes};

/// `e^x` within two units in the last place, from arithmetic that vectorises. The result is 0 below -87.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    // Between these, the result is a normal float32.
    const MIN_X: f32 = -87.0;
    const MAX_X: f32 = 88.0;
    const EXPONENT_BIAS: u32 = 127;
    const MANTISSA_BITS: u32 = 23;

    // e^x = 2^n e^r, with an r small enough for the Taylor series to stop at r^7.
    let clamped = x.clamp(MIN_X, MAX_X);
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = clamped - n * LN_2_HIGH - n * LN_2_LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let two_to_n = f32::from_bits(rounded.to_bits().wrapping_add(EXPONENT_BIAS) << MANTISSA_BITS);
    if x < MIN_X { 0.0 } else { series * two_to_n }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
pub(super) fn dot<L: Lanes>(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks();
    let (b, b_rest) = b.as_chunks();
    let mut sum = L::splat(0.0);
    for (a, b) in a.iter().zip(b) {
        sum = sum.add_product(L::load(a), L::load(b));
    }
    sum.sum() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// What scales `x` to a root mean square of one.
#[inline(always)]
pub(super) fn inverse_rms<L: Lanes>(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot::<L>(x, x) / x.len() as f32 + eps).sqrt()
}

#[inline(always)]
pub(super) fn scale(x: &mut [f32], factor: f32) {
    for x in x {
        *x *= factor;
    }
}

/// Copies `values` to every `step`-th place of `out`, which is a column of a matrix with rows of `step`.
#[inline(always)]
pub(super) fn write_column(out: &mut [f32], step: usize, values: impl Iterator<Item = f32>) {
    let places = out.iter_mut().step_by(step).zip(values);
    places.for_each(|(place, value)| *place = value);
}

/// The reverse of [`write_column`].
#[inline(always)]
pub(super) fn read_column(values: &[f32], step: usize, out: &mut [f32]) {
    let places = out.iter_mut().zip(values.iter().step_by(step));
    places.for_each(|(place, &value)| *place = value);
}

/// A matrix whose element `(row, column)` is `values[row * row_step + column * column_step]`.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    values: &'a [f32],
    row_step: usize,
    column_step: usize,
}

impl<'a> Strided<'a> {
    pub(super) fn rows(values: &'a [f32], width: usize) -> Self {
        Self {
            values,
            row_step: width,
            column_step: 1,
        }
    }

    pub(super) fn transposed(values: &'a [f32], width: usize) -> Self {
        Self {
            values,
            row_step: 1,
            column_step: width,
        }
    }
}

/// `c += a b`. The rows of `b` and `c` are `width` long, a multiple of [`LANES`], and their lengths give the other
/// two sizes.
#[inline(always)]
pub(super) fn add_product<L: Lanes>(c: &mut [f32], a: Strided, b: &[f32], width: usize) {
    let rows = c.len() / width;
    let depth = b.len() / width;
    if rows == 0 || depth == 0 {
        return;
    }
    let last_of_a = (rows - 1) * a.row_step + (depth - 1) * a.column_step;
    assert!(width.is_multiple_of(LANES) && last_of_a < a.values.len());
    let mut column = 0;
    while column < width {
        // A tile of four rows by four vectors takes sixteen accumulators.
        let wide = L::REGISTERS >= 16 && column + 4 * LANES <= width;
        let mut row = 0;
        while row < rows {
            row += match (wide, (rows - row).min(L::REGISTERS)) {
                (true, 4..) => tile::<L, 4, 4>(c, a, b, width, row, column),
                (true, _) => tile::<L, 1, 4>(c, a, b, width, row, column),
                (false, 8..) => tile::<L, 8, 1>(c, a, b, width, row, column),
                (false, 4..) => tile::<L, 4, 1>(c, a, b, width, row, column),
                (false, _) => tile::<L, 1, 1>(c, a, b, width, row, column),
            };
        }
        column += if wide { 4 * LANES } else { LANES };
    }
}

/// `R` rows by `V` vectors of the product, in registers. Returns `R`.
#[inline(always)]
fn tile<L: Lanes, const R: usize, const V: usize>(
    c: &mut [f32],
    a: Strided,
    b: &[f32],
    width: usize,
    row: usize,
    column: usize,
) -> usize {
    let mut sums = [[L::splat(0.0); V]; R];
    for (r, sums) in sums.iter_mut().enumerate() {
        let (vectors, _) = c[(row + r) * width + column..][..V * LANES].as_chunks();
        for (sum, values) in sums.iter_mut().zip(vectors) {
            *sum = L::load(values);
        }
    }
    for (k, b) in b.chunks_exact(width).enumerate() {
        let b = b[column..][..V * LANES].as_chunks().0;
        for (r, sums) in sums.iter_mut().enumerate() {
            let at = (row + r) * a.row_step + k * a.column_step;
            // SAFETY: `add_product` has checked the last element.
            let a = L::splat(unsafe { *a.values.get_unchecked(at) });
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = sum.add_product(a, L::load(b));
            }
        }
    }
    for (r, sums) in sums.iter().enumerate() {
        let (vectors, _) = c[(row + r) * width + column..][..V * LANES].as_chunks_mut();
        for (sum, values) in sums.iter().zip(vectors) {
            *values = sum.to_array();
        }
    }
    R
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_agrees_with_the_library() {
        for x in (-8700..8800).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((super::exp(x) / x.exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
    }
}

//! Float32 building blocks, for use inside `vectorized!`.

use super::simd::{LANES, Lanes};

/// `e^x` within two units in the last place, from arithmetic that vectorises. It is 0 below -87.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let clamped = x.clamp(-87.0, 88.0);
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let r = clamped - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    if x < -87.0 {
        0.0
    } else {
        series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
    }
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
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks(), b.as_chunks());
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

/// A matrix whose element `(row, column)` is `values[row * steps[0] + column * steps[1]]`.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub(super) values: &'a [f32],
    pub(super) steps: [usize; 2],
}

impl<'a> Strided<'a> {
    pub(super) fn rows(values: &'a [f32], width: usize) -> Self {
        Self {
            values,
            steps: [width, 1],
        }
    }

    pub(super) fn transposed(values: &'a [f32], width: usize) -> Self {
        Self {
            values,
            steps: [1, width],
        }
    }
}

/// `c += a b`. The rows of `b` and `c` are `width` long, a multiple of [`LANES`], and their lengths give the other
/// two sizes.
#[inline(always)]
pub(super) fn add_product<L: Lanes>(c: &mut [f32], a: Strided, b: &[f32], width: usize) {
    let (rows, depth) = (c.len() / width, b.len() / width);
    if rows == 0 || depth == 0 {
        return;
    }
    assert!(
        width.is_multiple_of(LANES)
            && (rows - 1) * a.steps[0] + (depth - 1) * a.steps[1] < a.values.len()
    );
    let mut column = 0;
    while column < width {
        let wide = L::REGISTERS >= 16 && column + 4 * LANES <= width;
        let mut row = 0;
        while row < rows {
            let at = [row, column];
            row += match (wide, (rows - row).min(L::REGISTERS)) {
                (true, 4..) => tile::<L, 4, 4>(c, a, b, width, at),
                (true, _) => tile::<L, 1, 4>(c, a, b, width, at),
                (false, 8..) => tile::<L, 8, 1>(c, a, b, width, at),
                (false, 4..) => tile::<L, 4, 1>(c, a, b, width, at),
                (false, _) => tile::<L, 1, 1>(c, a, b, width, at),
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
    [row, column]: [usize; 2],
) -> usize {
    let mut sums = [[L::splat(0.0); V]; R];
    for (r, sums) in sums.iter_mut().enumerate() {
        for (sum, values) in sums
            .iter_mut()
            .zip(c[(row + r) * width + column..][..V * LANES].as_chunks().0)
        {
            *sum = L::load(values);
        }
    }
    for (k, b) in b.chunks_exact(width).enumerate() {
        let b = b[column..][..V * LANES].as_chunks().0;
        for (r, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `add_product` has checked the last element.
            let a = L::splat(unsafe {
                *a.values
                    .get_unchecked((row + r) * a.steps[0] + k * a.steps[1])
            });
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = sum.add_product(a, L::load(b));
            }
        }
    }
    for (r, sums) in sums.iter().enumerate() {
        for (sum, values) in sums.iter().zip(
            c[(row + r) * width + column..][..V * LANES]
                .as_chunks_mut()
                .0,
        ) {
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

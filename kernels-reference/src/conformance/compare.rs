//! How far two backends' outputs may differ, and how far they do.

use twinfer_model::Dtype;

use super::case::Case;
use super::output::{Output, OutputFormat};

/// Where FP8 tensor cores may round activations the other way, a result may be off by so many times the root of the
/// summed squares of what each of them would move it by. Any four of them stay within this even if they move it the same
/// way, and only a few of those that may be rounded the other way are.
const ROUNDING_STEPS: f32 = 2.0;
/// Where inputs may be rounded to 8 bits, a result may be off by so many standard deviations of what that adds, besides
/// the tolerance for bfloat16.
const INT8_DEVIATIONS: f32 = 4.0;

/// How near two backends came.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// The worst difference, over the expected number's size plus the root mean square of its row, plus what
    /// the rounding of activations to 8 bits leaves open there over the tolerance. The error is infinite where only one backend left poison or NaN.
    pub error: f32,
    /// The most that is allowed there.
    pub tolerance: f32,
    /// Why that much.
    pub reason: &'static str,
    /// Where the worst element is, and its two values.
    pub worst: String,
}

impl Verdict {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }

    fn share_of_tolerance(&self) -> f32 {
        self.error / self.tolerance.max(f32::MIN_POSITIVE)
    }
}

struct Tolerance {
    error: f32,
    reason: &'static str,
}

impl Tolerance {
    const INDEX: Self = Self {
        error: 0.0,
        reason: "an index is exact",
    };
    const E5M2: Self = Self {
        error: 1.0 / 4.0,
        reason: "a value at a tie may round to either e5m2 neighbour",
    };
    const E4M3: Self = Self {
        error: 1.0 / 8.0,
        reason: "a value at a tie may round to either e4m3 neighbour",
    };
    const E4M3_BETWEEN_PRODUCTS: Self = Self {
        error: Self::BF16_BETWEEN_PRODUCTS.error,
        reason: "roundings to bfloat16, and for each result what it moves by if the activations that FP8 tensor cores' truncation brings near a tie round to their other e4m3 neighbour",
    };
    const INT8_BETWEEN_PRODUCTS: Self = Self {
        error: Self::BF16_BETWEEN_PRODUCTS.error,
        reason: "roundings to bfloat16, and for each result four standard deviations of what rounding the inputs of both products to 8 bits adds",
    };
    const INT8_INPUTS: Self = Self {
        error: Self::BF16.error,
        reason: "roundings to bfloat16, and for each result four standard deviations of what rounding the inputs to 8 bits adds",
    };
    const BF16_BETWEEN_PRODUCTS: Self = Self {
        error: 1.0 / 32.0,
        reason: "terms are rounded to bfloat16 between products: a few roundings of 1/256 each, at the worst of many elements",
    };
    const BF16: Self = Self {
        error: 1.0 / 128.0,
        reason: "the result may round to either bfloat16 neighbour",
    };
    const F32: Self = Self {
        error: 1e-4,
        reason: "float32 sums in another order, and exponentials a few units off in the last place",
    };

    /// That of the coarsest rounding on the way to the output.
    fn of(case: &Case, stored: OutputFormat) -> Self {
        let is_fast = case.mode != Dtype::F32;
        let rounds_inputs = !case.rounding_steps().is_empty();
        let rounds_to_int8 = rounds_inputs && case.may_round_to_int8();
        match stored {
            OutputFormat::Index => Self::INDEX,
            OutputFormat::E5m2 => Self::E5M2,
            OutputFormat::E4m3 => Self::E4M3,
            _ if rounds_to_int8 && case.fixture.rounds_inside() => Self::INT8_BETWEEN_PRODUCTS,
            _ if rounds_to_int8 => Self::INT8_INPUTS,
            OutputFormat::Bf16 | OutputFormat::F32 if rounds_inputs => Self::E4M3_BETWEEN_PRODUCTS,
            OutputFormat::Bf16 | OutputFormat::F32 if is_fast && case.fixture.rounds_inside() => {
                Self::BF16_BETWEEN_PRODUCTS
            }
            OutputFormat::Bf16 => Self::BF16,
            OutputFormat::F32 if is_fast => Self::BF16,
            OutputFormat::F32 => Self::F32,
        }
    }
}

/// The verdict on the output that comes nearest its tolerance, or passes it by most.
pub fn compare(case: &Case, actual: &[Output], expected: &[Output]) -> Verdict {
    actual
        .iter()
        .zip(expected)
        .map(|(actual, expected)| verdict(case, actual, expected))
        .max_by(|a, b| a.share_of_tolerance().total_cmp(&b.share_of_tolerance()))
        .expect("a call has an output")
}

fn verdict(case: &Case, actual: &Output, expected: &Output) -> Verdict {
    let width = expected.width;
    let tolerance = Tolerance::of(case, expected.stored);
    let allowed_steps = if case.may_round_to_int8() {
        INT8_DEVIATIONS
    } else {
        ROUNDING_STEPS
    };
    let open_at = |at: usize| match case.rounding_steps().get(at) {
        Some(steps) => allowed_steps * steps / tolerance.error,
        None => 0.0,
    };
    let mut worst_error = f32::NEG_INFINITY;
    let mut worst_at = 0;
    for (row, values) in expected.values.chunks(width).enumerate() {
        let row_rms = rms_of_finite(values);
        for (at, &wanted) in (row * width..).zip(values) {
            let error = relative_error(actual.values[at], wanted, row_rms + open_at(at));
            if error > worst_error {
                worst_error = error;
                worst_at = at;
            }
        }
    }
    let row = worst_at / width;
    let column = worst_at % width;
    let got = actual.values[worst_at];
    let wanted = expected.values[worst_at];
    Verdict {
        error: worst_error,
        tolerance: tolerance.error,
        reason: tolerance.reason,
        worst: format!(
            "{}[{row}, {column}] is {got}, against {wanted}",
            expected.name
        ),
    }
}

/// Poison is NaN, so this counts only what was written.
fn rms_of_finite(values: &[f32]) -> f32 {
    let finite = || values.iter().filter(|value| value.is_finite());
    let squares: f32 = finite().map(|value| value * value).sum();
    (squares / finite().count().max(1) as f32).sqrt()
}

fn relative_error(got: f32, wanted: f32, floor: f32) -> f32 {
    if got == wanted || are_both_poison(got, wanted) {
        return 0.0;
    }
    infinite_if_nan((got - wanted).abs() / (wanted.abs() + floor))
}

fn are_both_poison(got: f32, wanted: f32) -> bool {
    got.is_nan() && wanted.is_nan()
}

fn infinite_if_nan(error: f32) -> f32 {
    if error.is_nan() { f32::INFINITY } else { error }
}

/// The largest root mean square of a row's differences, over that of the row. This measure suits results that are
/// rounded differently throughout, and is infinite where only one has poison or NaN.
pub fn worst_row_error(actual: &[Output], expected: &[Output]) -> f32 {
    let mut worst = 0.0f32;
    for (actual, expected) in actual.iter().zip(expected) {
        let actual_rows = actual.values.chunks(actual.width);
        let expected_rows = expected.values.chunks(expected.width);
        for (actual, expected) in actual_rows.zip(expected_rows) {
            worst = worst.max(row_error(actual, expected));
        }
    }
    worst
}

fn row_error(actual: &[f32], expected: &[f32]) -> f32 {
    let mut squared_error = 0.0;
    let mut squared_size = f32::MIN_POSITIVE;
    for (&got, &wanted) in actual.iter().zip(expected) {
        if !are_both_poison(got, wanted) {
            squared_error += (got - wanted).powi(2);
            squared_size += wanted * wanted;
        }
    }
    infinite_if_nan((squared_error / squared_size).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::wgmma_suite;

    /// The error that each result may have, as a share of its size plus its row's root mean square, in order of size.
    fn allowed_shares(case: &Case) -> Vec<f32> {
        let out = case.expected().unwrap().remove(0);
        let tolerance = Tolerance::of(case, out.stored).error;
        let rows = out.values.chunks(out.width);
        let mut shares = Vec::new();
        for (values, steps) in rows.zip(case.rounding_steps().chunks(out.width)) {
            let row_rms = rms_of_finite(values);
            let share = |(value, steps): (&f32, &f32)| {
                tolerance + ROUNDING_STEPS * steps / (value.abs() + row_rms)
            };
            shares.extend(values.iter().zip(steps).map(share));
        }
        shares.sort_by(f32::total_cmp);
        shares
    }

    #[test]
    fn truncation_leaves_most_results_less_than_one_rounding_step_and_a_few_more() {
        let mut cases = wgmma_suite().into_iter();
        let shares = allowed_shares(&cases.find(|case| case.op() == "moe_wgmma").unwrap());
        let median = shares[shares.len() / 2];
        let largest = shares[shares.len() - 1];
        assert!(median < Tolerance::E4M3.error, "{median}");
        assert!(largest > Tolerance::E4M3.error, "{largest}");
    }
}

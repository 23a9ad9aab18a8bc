use twinfer_model::Dtype;

use super::Case;

/// Something that a call wrote, with the poison around it.
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) name: &'static str,
    /// The format that the call itself asks for; `None` for an integer.
    pub(super) stored: Option<Dtype>,
    pub(super) width: usize,
    pub(super) values: Vec<f32>,
}

/// How near two backends came.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// The worst difference, over the expected number's size plus the root mean square of its row. It is infinite
    /// where only one backend left poison or NaN.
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
}

fn tolerance(case: &Case, stored: Option<Dtype>) -> (f32, &'static str) {
    let fast = case.mode != Dtype::F32;
    match stored {
        None => (0.0, "an index is exact"),
        Some(Dtype::E5m2) => (
            1.0 / 4.0,
            "a value at a tie may round to either e5m2 neighbour",
        ),
        Some(Dtype::E4m3) => (
            1.0 / 8.0,
            "a value at a tie may round to either e4m3 neighbour",
        ),
        _ if case.op() == "moe_wgmma" => (
            1.0 / 8.0,
            "between the two products, a value at a tie may round to either e4m3 neighbour",
        ),
        _ if fast && case.fixture.rounds_inside() => (
            1.0 / 32.0,
            "terms are rounded to bfloat16 between products: a few roundings of 1/256 each, at the worst of many elements",
        ),
        _ if fast || stored == Some(Dtype::Bf16) => (
            1.0 / 128.0,
            "the result may round to either bfloat16 neighbour",
        ),
        _ => (
            1e-4,
            "float32 sums in another order, and exponentials a few units off in the last place",
        ),
    }
}

/// The verdict on the output that comes nearest its tolerance, or passes it by most.
pub fn compare(case: &Case, actual: &[Output], expected: &[Output]) -> Verdict {
    let verdict = |(actual, expected): (&Output, &Output)| {
        let ((tolerance, reason), mut worst) = (tolerance(case, expected.stored), (-1.0, 0));
        for (row, values) in expected.values.chunks(expected.width).enumerate() {
            let written = || values.iter().filter(|value| value.is_finite());
            let rms = (written().map(|value| value * value).sum::<f32>()
                / written().count().max(1) as f32)
                .sqrt();
            for (at, &wanted) in (row * expected.width..).zip(values) {
                let got = actual.values[at];
                let error = (got - wanted).abs() / (wanted.abs() + rms);
                let error = if got == wanted || (got.is_nan() && wanted.is_nan()) {
                    0.0
                } else if error.is_nan() {
                    f32::INFINITY
                } else {
                    error
                };
                worst = if error > worst.0 { (error, at) } else { worst };
            }
        }
        let (error, at) = worst;
        let (row, column, got, wanted) = (
            at / expected.width,
            at % expected.width,
            actual.values[at],
            expected.values[at],
        );
        Verdict {
            error,
            tolerance,
            reason,
            worst: format!(
                "{}[{row}, {column}] is {got}, against {wanted}",
                expected.name
            ),
        }
    };
    let share = |verdict: &Verdict| verdict.error / verdict.tolerance.max(f32::MIN_POSITIVE);
    actual
        .iter()
        .zip(expected)
        .map(verdict)
        .max_by(|a, b| share(a).total_cmp(&share(b)))
        .expect("a call has an output")
}

/// The largest root mean square of a row's differences, over that of the row. It suits results that are rounded
/// differently throughout, and is infinite where only one has poison or NaN.
pub fn worst_row_error(actual: &[Output], expected: &[Output]) -> f32 {
    let row = |(actual, expected): (&[f32], &[f32])| {
        let pairs = actual
            .iter()
            .zip(expected)
            .filter(|(got, wanted)| !(got.is_nan() && wanted.is_nan()));
        let (error, size) = pairs.fold((0.0, f32::MIN_POSITIVE), |(error, size), (got, wanted)| {
            (error + (got - wanted).powi(2), size + wanted * wanted)
        });
        Some((error / size).sqrt())
            .filter(|error| !error.is_nan())
            .unwrap_or(f32::INFINITY)
    };
    let rows = actual
        .iter()
        .zip(expected)
        .flat_map(|(a, b)| a.values.chunks(a.width).zip(b.values.chunks(b.width)));
    rows.map(row).fold(0.0, f32::max)
}

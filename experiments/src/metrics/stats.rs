//! Distributions of latencies.

use hdrhistogram::Histogram;
use twinfer_scheduler::Nanos;

/// A histogram's percentiles are right to this many digits.
const HISTOGRAM_DIGITS: u8 = 3;
/// About the most that a histogram can count.
const MAX_HISTOGRAM_VALUE: Nanos = Nanos(1 << 61);
const NANOS_PER_MILLI: f64 = 1e6;

/// A distribution. Percentiles interpolate linearly and the deviation is the population's, as in `vllm bench serve`.
/// With no values, everything is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The mean.
    pub mean: f64,
    /// The median.
    pub median: f64,
    /// The standard deviation.
    pub std: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 99th percentile.
    pub p99: f64,
}

impl Stats {
    /// The distribution of `values`.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        if values.is_empty() {
            return Self::default();
        }
        values.sort_unstable_by(f64::total_cmp);
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self {
            mean,
            median: percentile(&values, 0.5),
            std: (squares / count).sqrt(),
            p90: percentile(&values, 0.9),
            p99: percentile(&values, 0.99),
        }
    }
}

pub(crate) fn percentile(sorted: &[f64], share: f64) -> f64 {
    let position = share * (sorted.len() - 1) as f64;
    let below = sorted[position as usize];
    let above = sorted[position.ceil() as usize];
    below + (above - below) * position.fract()
}

/// Latencies that are too many to keep, such as the gaps between tokens. The mean and the deviation are exact, and
/// percentiles are within 0.1%.
pub(super) struct LatencyHistogram {
    nanos: Histogram<u64>,
    /// In nanoseconds. Integers add up to the same in any order.
    sum: u128,
    sum_of_squares: u128,
}

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self {
            nanos: Histogram::new(HISTOGRAM_DIGITS).expect("that many digits are allowed"),
            sum: 0,
            sum_of_squares: 0,
        }
    }
}

impl LatencyHistogram {
    pub(super) fn add(&mut self, latency: Nanos, times: u64) {
        self.nanos
            .record_n(latency.min(MAX_HISTOGRAM_VALUE).0, times)
            .expect("the histogram grows as needed");
        let total = u128::from(latency.0) * u128::from(times);
        let squares = total.saturating_mul(latency.0.into());
        self.sum += total;
        self.sum_of_squares = self.sum_of_squares.saturating_add(squares);
    }

    pub(super) fn len(&self) -> u64 {
        self.nanos.len()
    }

    /// In milliseconds.
    pub(super) fn stats(&self) -> Stats {
        let count = self.len().max(1) as f64;
        let mean = self.sum as f64 / NANOS_PER_MILLI / count;
        let mean_square = self.sum_of_squares as f64 / NANOS_PER_MILLI.powi(2) / count;
        let variance = mean_square - mean * mean;
        Stats {
            mean,
            median: self.percentile_ms(0.5),
            std: variance.max(0.0).sqrt(),
            p90: self.percentile_ms(0.9),
            p99: self.percentile_ms(0.99),
        }
    }

    fn percentile_ms(&self, share: f64) -> f64 {
        let bucket = self.nanos.value_at_quantile(share);
        Nanos(self.nanos.median_equivalent(bucket)).millis()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_and_the_deviation_is_the_populations() {
        let stats = Stats::of([40.0, 10.0, 20.0, 30.0]);
        assert_eq!(
            (stats.mean, stats.median, stats.std),
            (25.0, 25.0, 125f64.sqrt())
        );
        assert!((stats.p99 - 39.7).abs() < 1e-9);
    }

    #[test]
    fn pooled_gaps_agree_with_the_list_of_them() {
        let mut gaps = LatencyHistogram::default();
        gaps.add(Nanos::from_millis(7.0), 95);
        gaps.add(Nanos::from_millis(90.0), 5);
        let exact = Stats::of([7.0; 95].into_iter().chain([90.0; 5]));
        let figures = |stats: Stats| [stats.mean, stats.median, stats.std, stats.p90, stats.p99];
        for (pooled, exact) in figures(gaps.stats()).into_iter().zip(figures(exact)) {
            assert!(
                (pooled / exact - 1.0).abs() < 1e-3,
                "{pooled} against {exact}"
            );
        }
    }
}

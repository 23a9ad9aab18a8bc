use hdrhistogram::Histogram;
use twinfer_scheduler::Nanos;

/// A distribution of milliseconds. Percentiles interpolate linearly and the deviation is the population's, as in
/// `vllm bench serve`. With no values, everything is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Stats {
    pub(crate) mean: f64,
    pub(crate) median: f64,
    pub(crate) std: f64,
    pub(crate) p90: f64,
    pub(crate) p99: f64,
}

impl Stats {
    pub(crate) fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        let Some(last) = values.len().checked_sub(1) else {
            return Self::default();
        };
        values.sort_unstable_by(f64::total_cmp);
        let percentile = |share: f64| {
            let at = share * last as f64;
            let (below, above) = (values[at as usize], values[at.ceil() as usize]);
            below + (above - below) * at.fract()
        };
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        let variance = values
            .iter()
            .map(|value| (value - mean).powi(2))
            .sum::<f64>()
            / values.len() as f64;
        Self {
            mean,
            median: percentile(0.5),
            std: variance.sqrt(),
            p90: percentile(0.9),
            p99: percentile(0.99),
        }
    }

    pub(crate) fn named(self) -> [(&'static str, f64); 5] {
        [
            ("mean", self.mean),
            ("median", self.median),
            ("std", self.std),
            ("p90", self.p90),
            ("p99", self.p99),
        ]
    }
}

/// The gaps between tokens, which are too many to keep. The mean and the deviation are exact, and percentiles are
/// within 0.1%.
pub(crate) struct Gaps {
    histogram: Histogram<u64>,
    sum: f64,
    squares: f64,
}

impl Default for Gaps {
    fn default() -> Self {
        Self {
            histogram: Histogram::new(3).expect("three digits are allowed"),
            sum: 0.0,
            squares: 0.0,
        }
    }
}

impl Gaps {
    pub(crate) fn add(&mut self, gap: Nanos, times: u64) {
        self.histogram
            .record_n(gap.0.min(1 << 61), times)
            .expect("the histogram grows as needed");
        self.sum += gap.millis() * times as f64;
        self.squares += gap.millis().powi(2) * times as f64;
    }

    pub(crate) fn percentile(&self, share: f64) -> f64 {
        Nanos(
            self.histogram
                .median_equivalent(self.histogram.value_at_quantile(share)),
        )
        .millis()
    }

    pub(crate) fn stats(&self) -> Stats {
        let count = self.histogram.len().max(1) as f64;
        let mean = self.sum / count;
        let std = (self.squares / count - mean * mean).max(0.0).sqrt();
        Stats {
            mean,
            median: self.percentile(0.5),
            std,
            p90: self.percentile(0.9),
            p99: self.percentile(0.99),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_and_the_deviation_is_the_populations() {
        let stats = Stats::of([40.0, 10.0, 20.0, 30.0].into_iter());
        assert_eq!(
            (stats.mean, stats.median, stats.std),
            (25.0, 25.0, 125f64.sqrt())
        );
        assert!((stats.p99 - 39.7).abs() < 1e-9);
    }

    #[test]
    fn pooled_gaps_agree_with_the_list_of_them() {
        let mut gaps = Gaps::default();
        gaps.add(Nanos::from_millis(7.0), 95);
        gaps.add(Nanos::from_millis(90.0), 5);
        let exact = Stats::of([7.0; 95].into_iter().chain([90.0; 5]));
        for ((name, pooled), (_, exact)) in gaps.stats().named().into_iter().zip(exact.named()) {
            assert!(
                (pooled / exact - 1.0).abs() < 1e-3,
                "{name}: {pooled} against {exact}"
            );
        }
    }
}

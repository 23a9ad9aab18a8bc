//! When a link was busy, in memory that does not grow with the run.

use twinfer_scheduler::Nanos;

/// Past this many, neighbouring bins are merged.
const MAX_BINS: u64 = 160;
const FIRST_BIN_WIDTH: Nanos = Nanos(1_000_000);

/// Busy time, summed in equal stretches from the start of the run.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BusyTime {
    bin_width: Nanos,
    bins: Vec<Nanos>,
}

impl Default for BusyTime {
    fn default() -> Self {
        Self {
            bin_width: FIRST_BIN_WIDTH,
            bins: Vec::new(),
        }
    }
}

impl BusyTime {
    pub(super) fn add(&mut self, start: Nanos, end: Nanos) {
        self.reach(end);
        let width = self.bin_width.0;
        for bin in start.0 / width..end.0.div_ceil(width) {
            let bin_start = Nanos(bin * width);
            let bin_end = bin_start + self.bin_width;
            self.bins[bin as usize] += end.min(bin_end) - start.max(bin_start);
        }
    }

    /// Makes the bins cover the time until `end`.
    fn reach(&mut self, end: Nanos) {
        while end.0.div_ceil(self.bin_width.0) > MAX_BINS {
            let merge = |pair: &[Nanos]| Nanos(pair.iter().map(|busy| busy.0).sum());
            self.bins = self.bins.chunks(2).map(merge).collect();
            self.bin_width = self.bin_width * 2;
        }
        let needed = end.0.div_ceil(self.bin_width.0) as usize;
        if self.bins.len() < needed {
            self.bins.resize(needed, Nanos::ZERO);
        }
    }

    /// For each stretch until `end`, its middle in seconds, and the share of it in which one of so many links was busy.
    pub(super) fn shares(&self, num_links: usize, end: Nanos) -> Vec<(f64, f64)> {
        let mut whole_run = self.clone();
        whole_run.reach(end);
        let width_s = whole_run.bin_width.secs();
        let num_bins = end.0.div_ceil(whole_run.bin_width.0) as usize;
        let point = |(bin, busy): (usize, &Nanos)| {
            let share = busy.secs() / width_s / num_links as f64;
            ((bin as f64 + 0.5) * width_s, share.min(1.0))
        };
        let bins = whole_run.bins[..num_bins].iter();
        bins.enumerate().map(point).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_all_its_busy_time_in_a_few_bins() {
        let mut busy = BusyTime::default();
        for second in 0..100_000 {
            let start = Nanos::from_secs(second.into());
            busy.add(start, start + Nanos::from_millis(500.0));
        }
        assert!(busy.bins.len() as u64 <= MAX_BINS);
        let total: u64 = busy.bins.iter().map(|bin| bin.0).sum();
        assert_eq!(Nanos(total), Nanos::from_secs(50_000.0));

        let shares = busy.shares(2, Nanos::from_secs(200_000.0));
        let (first_s, first_share) = shares[0];
        let (last_s, last_share) = shares[shares.len() - 1];
        assert!((first_share - 0.25).abs() < 1e-3, "{first_share}");
        assert!(first_s < 2_000.0 && last_s > 198_000.0);
        assert_eq!(last_share, 0.0);
    }
}

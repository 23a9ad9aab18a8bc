//! The fewest replicas with which one family keeps up the traffic within the SLO.

use std::ops::RangeInclusive;

use super::family::{Counts, Family};
use crate::error::Result;
use crate::sweep::capacity::Taken;
use crate::sweep::evaluator::Evaluator;
use crate::sweep::run_length::Effort;

/// The first stride from a guess, and that from one count of prefill replicas to the next, as a share of the count.
const FIRST_STRIDE_SHARE: f64 = 0.1;
const PREFILL_STRIDE_SHARE: f64 = 0.02;
/// Covers the rounding of sums of prices.
const COST_TOLERANCE: f64 = 1e-9;

/// The `max_cost` that lets in only what is cheaper than `cost`.
pub(super) fn less_than(cost: f64) -> f64 {
    cost * (1.0 - 2.0 * COST_TOLERANCE)
}

/// For comparing costs, as sums of prices that differ only by rounding are equal.
pub(super) fn rounded(cost: f64) -> f64 {
    (cost as f32).into()
}

/// Replicas that are enough, and the runs that showed it.
#[derive(Clone)]
pub(super) struct Enough {
    pub(super) counts: Counts,
    pub(super) taken: Taken,
}

/// One search for a family's counts.
pub(super) struct CountSearch<'a> {
    pub(super) evaluator: &'a Evaluator,
    pub(super) family: &'a Family,
    /// Multiplies all that the cost model prices.
    pub(super) slowdown: f64,
    /// A run is given up at this excess of misses.
    pub(super) max_excess: Option<f64>,
}

impl CountSearch<'_> {
    /// The cheapest counts from `least` on that cost at most `max_cost`. The search of one role begins at `start`.
    pub(super) fn cheapest(
        &self,
        least: &[u32],
        start: u32,
        max_cost: f64,
    ) -> Result<Option<Enough>> {
        match self.family.roles[..] {
            [_] => self.fewest_of_last_role(
                &[],
                least[0]..=self.most_of_last_role(&[], max_cost),
                start,
            ),
            _ => self.cheapest_split(least, max_cost),
        }
    }

    /// More prefill replicas are worth trying only with so few decode replicas that the whole is cheaper.
    fn cheapest_split(&self, least: &[u32], mut max_cost: f64) -> Result<Option<Enough>> {
        let mut best = None;
        let mut prefill = least[0];
        while prefill <= self.family.roles[0].max_count {
            let most = self.most_of_last_role(&[prefill], max_cost);
            if most < least[1] {
                break;
            }
            if let Some(enough) = self.fewest_decoders(prefill, least[1], most)? {
                max_cost = less_than(self.family.cost(&enough.counts));
                best = Some(enough);
            }
            prefill += self.stride(prefill, PREFILL_STRIDE_SHARE);
        }
        Ok(best)
    }

    fn fewest_decoders(&self, prefill: u32, least: u32, most: u32) -> Result<Option<Enough>> {
        if self.evaluator.grid.exhaustive {
            return self.fewest_of_last_role(&[prefill], least..=most, least);
        }
        // Most counts of prefill replicas fail, which the one run with the most decode replicas shows.
        let Some(with_most) = self.take(vec![prefill, most])? else {
            return Ok(None);
        };
        let with_fewer = self.fewest_of_last_role(&[prefill], least..=most - 1, least)?;
        Ok(with_fewer.or(Some(with_most)))
    }

    fn stride(&self, count: u32, share: f64) -> u32 {
        if self.evaluator.grid.exhaustive {
            return 1;
        }
        ((share * f64::from(count)) as u32).max(1)
    }

    /// What `max_cost` leaves room for beside the counts `before` it.
    fn most_of_last_role(&self, before: &[u32], max_cost: f64) -> u32 {
        let replica = &self.family.roles[before.len()];
        let left = max_cost * (1.0 + COST_TOLERANCE) - self.family.cost(before);
        ((left / replica.cost) as u32).min(replica.max_count)
    }

    fn fewest_of_last_role(
        &self,
        before: &[u32],
        counts: RangeInclusive<u32>,
        start: u32,
    ) -> Result<Option<Enough>> {
        let try_count = |count: u32| self.take([before, &[count]].concat());
        if self.evaluator.grid.exhaustive {
            return counts
                .map(try_count)
                .find_map(Result::transpose)
                .transpose();
        }
        fewest(counts, start, try_count)
    }

    fn take(&self, counts: Counts) -> Result<Option<Enough>> {
        let settings = self.family.settings(&counts);
        let trial = self.evaluator.trial_at_own_load(&settings, self.slowdown)?;
        let taken = trial.take_own_load(Effort::FULL, self.max_excess)?;
        Ok(taken.map(|taken| Enough { counts, taken }))
    }
}

/// What `try_count` gives for the least of `counts` for which it gives anything, as it does for all above that. The
/// search strides from `start` until the answer changes, and then bisects.
pub(super) fn fewest<T>(
    counts: RangeInclusive<u32>,
    start: u32,
    try_count: impl Fn(u32) -> Result<Option<T>>,
) -> Result<Option<T>> {
    // Those that are still in doubt.
    let (mut low, mut high) = counts.into_inner();
    let mut best = None;
    let mut has_failed = false;
    let mut stride = ((FIRST_STRIDE_SHARE * f64::from(start)) as u32).max(1);
    let mut next = start;
    while low <= high {
        let count = next.clamp(low, high);
        match try_count(count)? {
            Some(found) => {
                best = Some(found);
                high = count - 1;
            }
            None => {
                has_failed = true;
                low = count + 1;
            }
        }
        next = match (&best, has_failed) {
            (Some(_), true) => low.midpoint(high),
            (Some(_), false) => count.saturating_sub(stride),
            (None, _) => count.saturating_add(stride),
        };
        stride = stride.saturating_mul(2);
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_start_finds_the_least_count_that_is_enough() {
        for needed in 1..=45 {
            for start in [1, 2, 7, 39, 40, 1000] {
                let found = fewest(
                    3..=40,
                    start,
                    |count| Ok((count >= needed).then_some(count)),
                );
                assert_eq!(found.unwrap(), (needed <= 40).then_some(needed.max(3)));
            }
        }
    }
}

//! Picking a token from a row of logits, on the host.

use std::cmp::Ordering;

use rand::{Rng, RngExt};

/// How a request picks its tokens. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens; 0 keeps all.
    pub top_k: usize,
    /// Then keeps the fewest best tokens that have this much of the remaining probability.
    pub top_p: f32,
    /// The request's own random stream, so that other requests have no effect on it.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: 0,
        }
    }
}

/// A token that may be drawn.
struct WeightedToken {
    id: u32,
    /// The token's probability, relative to that of the best token.
    weight: f64,
}

impl Sampling {
    /// What is out of range, if anything.
    pub fn problem(&self) -> Option<&'static str> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return Some("temperature must be 0 or more");
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Some("top_p must be above 0 and at most 1");
        }
        None
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// `best` is the token with the largest logit.
    pub(crate) fn draw(&self, logits: &[f32], best: u32, rng: &mut impl Rng) -> u32 {
        let mut kept = self.weigh(logits, logits[best as usize]);
        let has_top_k = (1..kept.len()).contains(&self.top_k);
        if has_top_k {
            kept.select_nth_unstable_by(self.top_k, likeliest_first);
            kept.truncate(self.top_k);
        }
        // Selection leaves an order that is not specified, and a seeded draw must not depend on that.
        if has_top_k || self.top_p < 1.0 {
            kept.sort_unstable_by(likeliest_first);
            kept.truncate(index_reaching(&kept, self.top_p.into()) + 1);
        }
        let drawn = kept.get(index_reaching(&kept, rng.random()));
        drawn.map_or(best, |token| token.id)
    }

    /// The tokens whose probability is above zero.
    fn weigh(&self, logits: &[f32], best_logit: f32) -> Vec<WeightedToken> {
        let weigh = |(id, logit): (u32, &f32)| WeightedToken {
            id,
            weight: ((logit - best_logit) / self.temperature).exp().into(),
        };
        let tokens = (0..).zip(logits).map(weigh);
        tokens.filter(|token| token.weight > 0.0).collect()
    }
}

fn likeliest_first(a: &WeightedToken, b: &WeightedToken) -> Ordering {
    b.weight.total_cmp(&a.weight).then(a.id.cmp(&b.id))
}

/// The index at which the running sum of weights reaches `share` of the total. Rounding can put it past the end.
fn index_reaching(tokens: &[WeightedToken], share: f64) -> usize {
    let total: f64 = tokens.iter().map(|token| token.weight).sum();
    let mut remaining = share * total;
    for (index, token) in tokens.iter().enumerate() {
        remaining -= token.weight;
        if remaining <= 0.0 {
            return index;
        }
    }
    tokens.len()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[track_caller]
    fn assert_drawn_in_proportion(temperature: f32, top_k: usize, top_p: f32, weights: [f64; 4]) {
        const DRAWS: u32 = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            seed: 0,
        };
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
        let mut counts = [0; 4];
        for _ in 0..DRAWS {
            counts[sampling.draw(&logits, 1, &mut rng) as usize] += 1;
        }
        let total: f64 = weights.iter().sum();
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = f64::from(count) / f64::from(DRAWS);
            assert!((share - weight / total).abs() < 0.012, "{counts:?}");
            assert_eq!(count == 0, weight == 0.0, "{counts:?}");
        }
    }

    #[test]
    fn tokens_are_drawn_in_proportion_among_those_that_are_kept() {
        assert_drawn_in_proportion(1.0, 0, 1.0, [1.0, 4.0, 2.0, 3.0]);
        assert_drawn_in_proportion(0.5, 0, 1.0, [1.0, 16.0, 4.0, 9.0]);
        assert_drawn_in_proportion(1.0, 2, 1.0, [0.0, 4.0, 0.0, 3.0]);
        assert_drawn_in_proportion(1.0, 0, 0.75, [0.0, 4.0, 2.0, 3.0]);
        assert_drawn_in_proportion(1.0, 3, 0.75, [0.0, 4.0, 0.0, 3.0]);
    }
}

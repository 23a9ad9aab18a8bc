//! Picking a token from a row of logits, on the host.

use std::cmp::Ordering;

use rand::{Rng, RngExt};

/// OpenAI's bound on the presence and frequency penalties, on either side of 0.
const MAX_PENALTY: f32 = 2.0;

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
    /// Before `top_k`, drops the tokens that have less than this share of the best one's probability.
    pub min_p: f32,
    /// Divides the positive logits of tokens that the prompt or the output has, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token that the output has.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that the output has it.
    pub frequency_penalty: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: 0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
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
        if !(0.0..=1.0).contains(&self.min_p) {
            return Some("min_p must be from 0 to 1");
        }
        if !(self.repetition_penalty > 0.0 && self.repetition_penalty.is_finite()) {
            return Some("repetition_penalty must be above 0");
        }
        let penalties = -MAX_PENALTY..=MAX_PENALTY;
        if !penalties.contains(&self.presence_penalty) {
            return Some("presence_penalty must be from -2 to 2");
        }
        if !penalties.contains(&self.frequency_penalty) {
            return Some("frequency_penalty must be from -2 to 2");
        }
        None
    }

    pub(crate) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }

    /// The logit of a token that the output has `count` times. With a count of 0, only the prompt has the token.
    pub(crate) fn penalize(&self, logit: f32, count: u32) -> f32 {
        let scaled = if logit > 0.0 {
            logit / self.repetition_penalty
        } else {
            logit * self.repetition_penalty
        };
        if count == 0 {
            return scaled;
        }
        scaled - self.frequency_penalty * count as f32 - self.presence_penalty
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// `best` is the token with the largest logit.
    pub(crate) fn draw(&self, logits: &[f32], best: u32, rng: &mut impl Rng) -> u32 {
        let mut kept = self.weigh(logits, logits[best as usize]);
        if self.min_p > 0.0 {
            kept.retain(|token| token.weight >= self.min_p.into());
        }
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
    fn assert_drawn_in_proportion(
        temperature: f32,
        top_k: usize,
        [top_p, min_p]: [f32; 2],
        weights: [f64; 4],
    ) {
        const DRAWS: u32 = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let sampling = Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            ..Sampling::default()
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
        assert_drawn_in_proportion(1.0, 0, [1.0, 0.0], [1.0, 4.0, 2.0, 3.0]);
        assert_drawn_in_proportion(0.5, 0, [1.0, 0.0], [1.0, 16.0, 4.0, 9.0]);
        assert_drawn_in_proportion(1.0, 2, [1.0, 0.0], [0.0, 4.0, 0.0, 3.0]);
        assert_drawn_in_proportion(1.0, 0, [0.75, 0.0], [0.0, 4.0, 2.0, 3.0]);
        assert_drawn_in_proportion(1.0, 3, [0.75, 0.0], [0.0, 4.0, 0.0, 3.0]);
        assert_drawn_in_proportion(1.0, 0, [1.0, 0.4], [0.0, 4.0, 2.0, 3.0]);
        assert_drawn_in_proportion(0.5, 0, [1.0, 0.4], [0.0, 16.0, 0.0, 9.0]);
    }
}

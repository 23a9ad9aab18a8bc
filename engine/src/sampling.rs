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

impl Sampling {
    /// What is out of range, if anything.
    pub fn problem(&self) -> Option<&'static str> {
        let bad_temperature = !(self.temperature >= 0.0 && self.temperature.is_finite());
        let bad_top_p = !(self.top_p > 0.0 && self.top_p <= 1.0);
        (bad_temperature.then_some("temperature must be 0 or more"))
            .or(bad_top_p.then_some("top_p must be above 0 and at most 1"))
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// `best` is the token with the largest logit.
    pub(crate) fn draw(&self, logits: &[f32], best: u32, rng: &mut impl Rng) -> u32 {
        let weight =
            |logit: &f32| f64::from(((logit - logits[best as usize]) / self.temperature).exp());
        let mut kept: Vec<(u32, f64)> = (0..)
            .zip(logits.iter().map(weight))
            .filter(|&(_, weight)| weight > 0.0)
            .collect();
        let by_weight = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let cut = (1..kept.len()).contains(&self.top_k);
        if cut {
            kept.select_nth_unstable_by(self.top_k, by_weight);
            kept.truncate(self.top_k);
        }
        let total = |kept: &[(u32, f64)]| kept.iter().map(|(_, weight)| weight).sum::<f64>();
        // The index at which the running sum reaches `mass`.
        let reaching = |kept: &[(u32, f64)], mut mass: f64| {
            kept.iter()
                .take_while(|(_, weight)| {
                    mass -= weight;
                    mass > 0.0
                })
                .count()
        };
        if cut || self.top_p < 1.0 {
            kept.sort_unstable_by(by_weight);
            kept.truncate(reaching(&kept, f64::from(self.top_p) * total(&kept)) + 1);
        }
        kept.get(reaching(&kept, rng.random::<f64>() * total(&kept)))
            .map_or(best, |&(token, _)| token)
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn tokens_are_drawn_in_proportion_among_those_that_are_kept() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let cases = [
            ((1.0, 0, 1.0), [0.1, 0.4, 0.2, 0.3]),
            (
                (0.5, 0, 1.0),
                [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0],
            ),
            ((1.0, 2, 1.0), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            ((1.0, 0, 0.75), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            ((1.0, 3, 0.75), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
        ];
        for ((temperature, top_k, top_p), expected) in cases {
            let (mut rng, mut shares) = (rand_pcg::Pcg64Mcg::seed_from_u64(1), [0.0f64; 4]);
            (0..20_000).for_each(|_| {
                shares[Sampling {
                    temperature,
                    top_k,
                    top_p,
                    seed: 0,
                }
                .draw(&logits, 1, &mut rng) as usize] += 5e-5
            });
            assert!(
                shares
                    .iter()
                    .zip(expected)
                    .all(|(&got, want)| (got - want).abs() < 0.012 && (got == 0.0) == (want == 0.0)),
                "{shares:?}"
            );
        }
    }
}

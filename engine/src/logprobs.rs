//! Log probabilities of tokens, from the model's own logits: before biases, penalties, masks and the temperature.

/// How likely a token was at its position, and which tokens were the likeliest there.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that is at the position.
    pub chosen: TokenLogprob,
    /// As many as were asked for, the likeliest first.
    pub top: Vec<TokenLogprob>,
}

/// One token at one position.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's id in the vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// 1 for the likeliest token. Tokens that tie have the same rank.
    pub rank: u32,
}

impl Logprobs {
    /// `logits` are finite.
    pub(crate) fn new(logits: &[f32], chosen: u32, num_top: usize) -> Self {
        let log_total = log_sum_exp(logits);
        let describe = |id: u32| {
            let logit = logits[id as usize];
            let num_likelier = logits.iter().filter(|&&other| other > logit).count();
            TokenLogprob {
                id,
                logprob: (f64::from(logit) - log_total) as f32,
                rank: num_likelier as u32 + 1,
            }
        };
        Self {
            chosen: describe(chosen),
            top: likeliest(logits, num_top)
                .into_iter()
                .map(describe)
                .collect(),
        }
    }
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = logits
        .iter()
        .map(|logit| f64::from((logit - largest).exp()));
    f64::from(largest) + weights.sum::<f64>().ln()
}

/// The ids of the `count` largest logits, the largest first. The lowest id wins a tie.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::new();
    if count == 0 {
        return best;
    }
    let mut logit_to_beat = f32::NEG_INFINITY;
    for (id, &logit) in (0..).zip(logits) {
        if logit <= logit_to_beat {
            continue;
        }
        let place = best.partition_point(|&kept| logits[kept as usize] >= logit);
        best.insert(place, id);
        if best.len() >= count {
            best.truncate(count);
            logit_to_beat = logits[best[count - 1] as usize];
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_tokens_come_in_order_and_share_a_rank_when_they_tie() {
        let logits = [0.1f32, 0.3, 0.05, 0.25, 0.3].map(|probability| probability.ln() + 90.0);
        let found = Logprobs::new(&logits, 0, 3);
        let all = [&found.top[..], &[found.chosen]].concat();
        let expected = [(1, 0.3, 1), (4, 0.3, 1), (3, 0.25, 3), (0, 0.1, 4)];
        assert_eq!(all.len(), expected.len());
        for (token, (id, probability, rank)) in all.iter().zip(expected) {
            assert_eq!((token.id, token.rank), (id, rank));
            assert!((token.logprob.exp() - probability).abs() < 1e-5);
        }
        assert_eq!(Logprobs::new(&logits, 0, 9).top.len(), 5);
    }
}

//! How many of a step's draft tokens are accepted. The simulator has no logits, so acceptance is drawn at random.

use twinfer_model::EngineSettings;
use twinfer_scheduler::BlockHash;

/// By default three drafts give this many tokens a step. It is inferred from public benchmark runs, few of which state
/// their acceptance. On coding prompts SemiAnalysis measured 3.39 for Qwen3.5-397B.
const USUAL_ACCEPTANCE_LENGTH: f64 = 2.9;
const USUAL_DRAFTS: usize = 3;

/// Enough halvings of the range from 0 to 1 to come close to the precision of an `f64`.
const BISECTION_ROUNDS: usize = 50;

/// For each draft, the chance that it and all before it are accepted.
pub fn acceptance_rates(settings: &EngineSettings) -> Vec<f64> {
    let drafts = settings.num_speculative_tokens as usize;
    if let Some(length) = settings.synthetic_acceptance_length {
        return rates_for_length(length, drafts);
    }
    let mut rates = match &settings.synthetic_acceptance_rates {
        Some(given) => given.clone(),
        None => rates_for_length(USUAL_ACCEPTANCE_LENGTH, USUAL_DRAFTS),
    };
    // Beyond those that are known, the rates go on falling by the ratio of the last two.
    while let [.., before, last] = rates[..]
        && rates.len() < drafts
    {
        rates.push(last * last / before);
    }
    rates.truncate(drafts);
    rates
}

/// The rates that give `length` tokens per step when every draft has the same chance, which is found by bisection.
fn rates_for_length(length: f64, drafts: usize) -> Vec<f64> {
    let rates_with = |chance: f64| (1..=drafts as i32).map(move |position| chance.powi(position));
    let mut low: f64 = 0.0;
    let mut high = 1.0;
    for _ in 0..BISECTION_ROUNDS {
        let chance = low.midpoint(high);
        let mean_length = 1.0 + rates_with(chance).sum::<f64>();
        if mean_length > length {
            high = chance;
        } else {
            low = chance;
        }
    }
    rates_with(high).collect()
}

/// Draws how many drafts are accepted.
pub(crate) struct Acceptance {
    /// The acceptance rates, scaled to the range of a `u64`.
    thresholds: Vec<u64>,
    /// A chain of hashes serves as the random generator, and gives the same draws on every machine.
    random: BlockHash,
}

impl Acceptance {
    pub(crate) fn new(settings: &EngineSettings, seed: u64) -> Self {
        let thresholds = acceptance_rates(settings)
            .iter()
            .map(|rate| (rate * u64::MAX as f64) as u64)
            .collect();
        Self {
            thresholds,
            random: BlockHash(seed),
        }
    }

    pub(crate) fn has_drafts(&self) -> bool {
        !self.thresholds.is_empty()
    }

    /// The rates fall from one draft to the next, so one random number decides all `drafts`.
    #[inline]
    pub(crate) fn draw(&mut self, drafts: u32) -> u8 {
        self.random = self.random.then(0);
        let thresholds = &self.thresholds[..drafts as usize];
        thresholds.partition_point(|&threshold| self.random.0 < threshold) as u8
    }

    /// Lengthens `tokens` to `len`, with those of requests that verify all their drafts.
    #[inline]
    pub(crate) fn draw_until(&mut self, tokens: &mut Vec<u8>, len: usize) {
        let drafts = self.thresholds.len() as u32;
        tokens.extend((tokens.len()..len).map(|_| 1 + self.draw(drafts)));
    }
}

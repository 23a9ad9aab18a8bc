use twinfer_model::EngineSettings;
use twinfer_scheduler::BlockHash;

/// Mean tokens per step with 1 to 8 drafts, of Qwen3.5-397B while it thinks, on coding prompts (SemiAnalysis
/// InferenceX, Apache-2.0).
const MEASURED_LENGTHS: [f64; 8] = [1.93, 2.73, 3.39, 3.97, 4.41, 4.8, 5.04, 5.21];

/// For each draft, the chance that it and all before it are accepted.
pub fn acceptance_rates(settings: &EngineSettings) -> Vec<f64> {
    let drafts = settings.num_speculative_tokens as usize;
    if let Some(length) = settings.synthetic_acceptance_length {
        // Each draft has the same chance, which is found by bisection.
        let rates = |chance: f64| (1..=drafts as i32).map(move |position| chance.powi(position));
        let halve = |(low, high): (f64, f64), _| match low.midpoint(high) {
            middle if 1.0 + rates(middle).sum::<f64>() > length => (low, middle),
            middle => (middle, high),
        };
        return rates((0..50).fold((0.0, 1.0), halve).1).collect();
    }
    let mut rates = settings
        .synthetic_acceptance_rates
        .clone()
        .unwrap_or_else(|| {
            let lengths = [&[1.0][..], &MEASURED_LENGTHS].concat();
            lengths.windows(2).map(|pair| pair[1] - pair[0]).collect()
        });
    // Beyond the measurements each rate falls as the last did.
    while let [.., before, last] = rates[..]
        && rates.len() < drafts
    {
        rates.push(last * last / before);
    }
    rates.truncate(drafts);
    rates
}

/// Draws how many drafts are accepted.
pub(crate) struct Acceptance {
    thresholds: Vec<u64>,
    state: BlockHash,
}

impl Acceptance {
    pub(crate) fn new(settings: &EngineSettings, seed: u64) -> Self {
        let thresholds = acceptance_rates(settings)
            .iter()
            .map(|rate| (rate * u64::MAX as f64) as u64)
            .collect();
        Self {
            thresholds,
            state: BlockHash(seed),
        }
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.thresholds.is_empty()
    }

    pub(crate) fn draw(&mut self, drafts: u32) -> u8 {
        self.state = self.state.then(0);
        self.thresholds[..drafts as usize].partition_point(|&threshold| self.state.0 < threshold)
            as u8
    }
}

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Gamma};
use rand_pcg::Pcg64Mcg;
use twinfer_scheduler::SharedPrefix;

use super::{Draft, WorkloadSettings};

/// Gaps are gamma-distributed and scaled to sum to `requests / rate`, as in `vllm bench serve`. They have a random
/// stream of their own, so that another rate sends the same requests.
pub(super) fn drafts(settings: &WorkloadSettings) -> impl Iterator<Item = Draft> + Send + use<> {
    let (settings, count) = (settings.clone(), settings.num_prompts.unwrap_or(0) as usize);
    let mut rng = Pcg64Mcg::seed_from_u64(settings.seed);
    let mut gap_rng = Pcg64Mcg::from_rng(&mut rng);
    let shape = Some(settings.burstiness.unwrap_or(1.0)).filter(|shape| shape.is_finite());
    let gamma = shape.and_then(|shape| Gamma::new(shape, 1.0 / shape).ok());
    let gap = move |rng: &mut Pcg64Mcg| gamma.map_or(1.0, |gamma| gamma.sample(rng).max(1e-300));
    let mut rehearsal = gap_rng.clone();
    let total: f64 = (0..count).map(|_| gap(&mut rehearsal)).sum();
    let span = count as f64 / settings.request_rate.unwrap_or(f64::INFINITY);

    let mut elapsed = 0.0;
    (0..count).map(move |_| {
        elapsed += gap(&mut gap_rng);
        let [input_len, output_len] =
            [settings.input_len, settings.output_len].map(|len| len.map_or(1, |len| len.draw(&mut rng)));
        let priority = settings.priorities.as_ref().and_then(|list| list.choose(&mut rng)).copied().unwrap_or(0);
        let prefix = settings.prefix_len.filter(|&len| len > 0).map(|len| {
            let group = rng.random_range(0..settings.num_prefixes.unwrap_or(1));
            SharedPrefix::new([group.into()].into(), len, input_len)
        });
        Draft { due: elapsed / total * span, input_len, output_len, priority, prefix }
    })
}

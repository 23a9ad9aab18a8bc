use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Gamma};
use rand_pcg::Pcg64Mcg;
use twinfer_scheduler::{BlockHash, Image, SharedPrefix};

use super::{Draft, WorkloadSettings};

/// Gaps are gamma-distributed and scaled to sum to `requests / rate`, as in `vllm bench serve`. They have a random
/// stream of their own, so that another rate sends the same requests.
pub(super) fn drafts(
    settings: &WorkloadSettings,
    pictures: Option<Pictures>,
) -> impl Iterator<Item = Draft> + Send + use<> {
    let (settings, count) = (settings.clone(), settings.count().unwrap_or(0) as usize);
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
        let [input_len, output_len] = [settings.input_len, settings.output_len]
            .map(|len| len.map_or(1, |len| len.draw(&mut rng)));
        let priority = settings
            .priorities
            .as_ref()
            .and_then(|list| list.choose(&mut rng))
            .copied()
            .unwrap_or(0);
        let prefix = settings.prefix_len.filter(|&len| len > 0).map(|len| {
            let group = rng.random_range(0..settings.num_prefixes.unwrap_or(1));
            SharedPrefix::new([group.into()].into(), len, input_len)
        });
        // Images follow the shared prefix, and the rest of the text follows them.
        let start = settings.prefix_len.unwrap_or(0).min(input_len);
        let images = pictures
            .map(|pictures| pictures.draw(&settings, start, &mut rng))
            .filter(|images| !images.is_empty());
        let input_len = images.iter().flatten().fold(input_len, |len, image| {
            len.saturating_add(image.tokens + MARKERS)
        });
        Draft {
            due: elapsed / total * span,
            input_len,
            output_len,
            priority,
            prefix,
            images: images.map(Into::into),
        }
    })
}

/// The tokens before and after an image.
pub(super) const MARKERS: u32 = 2;

/// What the model makes of the workload's images.
#[derive(Clone, Copy)]
pub(super) struct Pictures {
    pub(super) tokens: u32,
    /// The frames of a video that are encoded together.
    pub(super) frames: u32,
}

impl Pictures {
    fn draw(self, settings: &WorkloadSettings, start: u32, rng: &mut Pcg64Mcg) -> Vec<Image> {
        let [stills, frames] = [settings.images_per_prompt, settings.frames_per_prompt]
            .map(|count| count.map_or(0, |count| count.draw(rng)));
        let pieces = (0..frames)
            .step_by(self.frames as usize)
            .map(|first| self.frames.min(frames - first));
        let image = |(index, frames): (u32, u32)| {
            let content = settings
                .num_distinct_images
                .map_or(rng.random(), |count| rng.random_range(0..count).into());
            let place = start
                .saturating_add(index.saturating_mul(self.tokens + MARKERS))
                .saturating_add(1);
            let mut image = Image::new(BlockHash(content).then(frames.into()), place, self.tokens);
            image.frames = frames;
            image
        };
        (0..)
            .zip(std::iter::repeat_n(0, stills as usize).chain(pieces))
            .map(image)
            .collect()
    }
}

//! Requests drawn at random. A seed gives the same requests in every release, so the order of the draws is fixed.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Gamma};
use rand_pcg::Pcg64Mcg;
use twinfer_scheduler::{BlockHash, Image, SharedPrefix};

use super::request::UnsentRequest;
use crate::scenario::{Length, WorkloadSettings};

/// The tokens before and after an image.
const MARKER_TOKENS: u32 = 2;
/// Keeps the sum of the gaps above zero, however bursty they are.
const MIN_GAP: f64 = 1e-300;

/// What the model makes of each of the workload's images.
#[derive(Clone, Copy, Debug)]
pub(super) struct ImageShape {
    pub(super) tokens: u32,
    /// The frames of a video that are encoded together, as one image.
    pub(super) frames: u32,
}

impl ImageShape {
    pub(super) fn tokens_with_markers(self) -> u32 {
        self.tokens + MARKER_TOKENS
    }
}

pub(super) fn requests(
    settings: &WorkloadSettings,
    image_shape: Option<ImageShape>,
) -> impl Iterator<Item = UnsentRequest> + Send + use<> {
    let settings = settings.clone();
    let mut rng = Pcg64Mcg::seed_from_u64(settings.seed);
    // The times have a random stream of their own, so that another rate sends the same requests.
    let times = due_times(&settings, Pcg64Mcg::from_rng(&mut rng));
    times.map(move |due_s| UnsentRequest {
        due_s,
        ..draw_request(&settings, image_shape, &mut rng)
    })
}

/// Gaps are gamma-distributed and scaled to sum to `requests / rate`, as in `vllm bench serve`.
fn due_times(settings: &WorkloadSettings, rng: Pcg64Mcg) -> impl Iterator<Item = f64> + use<> {
    let count = settings.num_requests().unwrap_or(0) as usize;
    let span_s = count as f64 / settings.request_rate.unwrap_or(f64::INFINITY);
    let shape = settings.burstiness.unwrap_or(1.0);
    // An infinite shape means even gaps.
    let gamma = if shape.is_finite() {
        Gamma::new(shape, 1.0 / shape).ok()
    } else {
        None
    };
    let gaps = move |mut rng: Pcg64Mcg| {
        let draw = move || gamma.map_or(1.0, |gamma| gamma.sample(&mut rng).max(MIN_GAP));
        std::iter::repeat_with(draw).take(count)
    };
    // The gaps are drawn twice, so that millions of them need not be kept.
    let total: f64 = gaps(rng.clone()).sum();
    gaps(rng).scan(0.0, move |elapsed, gap| {
        *elapsed += gap;
        Some(*elapsed / total * span_s)
    })
}

fn draw_length(length: Option<Length>, default: u32, rng: &mut Pcg64Mcg) -> u32 {
    let [low, high] = length.map_or([default; 2], Length::bounds);
    if low == high {
        low
    } else {
        rng.random_range(low..=high)
    }
}

fn draw_request(
    settings: &WorkloadSettings,
    image_shape: Option<ImageShape>,
    rng: &mut Pcg64Mcg,
) -> UnsentRequest {
    let mut request = UnsentRequest {
        input_len: draw_length(settings.input_len, 1, rng),
        output_len: draw_length(settings.output_len, 1, rng),
        ..UnsentRequest::default()
    };
    if let Some(priorities) = &settings.priorities {
        request.priority = priorities.choose(rng).copied().unwrap_or(0);
    }
    let prefix_len = settings.prefix_len.unwrap_or(0);
    if prefix_len > 0 {
        let group: u32 = rng.random_range(0..settings.num_prefixes.unwrap_or(1));
        let pieces = [group.into()].into();
        request.prefix = Some(SharedPrefix::new(pieces, prefix_len, request.input_len));
    }
    if let Some(shape) = image_shape {
        // Images follow the shared prefix, and the rest of the text follows them.
        let images = draw_images(settings, shape, prefix_len.min(request.input_len), rng);
        let image_tokens = shape
            .tokens_with_markers()
            .saturating_mul(images.len() as u32);
        request.input_len = request.input_len.saturating_add(image_tokens);
        if !images.is_empty() {
            request.images = Some(Arc::new(images));
        }
    }
    request
}

/// The still images and then the pieces of a video, from the position `start` on.
fn draw_images(
    settings: &WorkloadSettings,
    shape: ImageShape,
    start: u32,
    rng: &mut Pcg64Mcg,
) -> Vec<Image> {
    let stills = draw_length(settings.images_per_prompt, 0, rng);
    let video_frames = draw_length(settings.frames_per_prompt, 0, rng);
    let mut frames_of_each = vec![0; stills as usize];
    for first in (0..video_frames).step_by(shape.frames as usize) {
        frames_of_each.push(shape.frames.min(video_frames - first));
    }

    let mut images = Vec::new();
    // Past the marker that opens the first image.
    let mut position = start.saturating_add(1);
    for frames in frames_of_each {
        let mut content: u64 = rng.random();
        if let Some(distinct) = settings.num_distinct_images {
            content = rng.random_range(0..distinct).into();
        }
        let hash = BlockHash(content).then(frames.into());
        let mut image = Image::new(hash, position, shape.tokens);
        image.frames = frames;
        images.push(image);
        position = position.saturating_add(shape.tokens_with_markers());
    }
    images
}

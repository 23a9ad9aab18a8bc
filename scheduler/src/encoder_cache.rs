//! Which images a step encodes, and which it finds encoded.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::cost::Chunk;
use crate::new_request::Image;
use crate::request::RequestIndex;
use crate::units::BlockHash;

/// An image that the step being planned encodes.
struct ScheduledImage {
    request: RequestIndex,
    image: Image,
}

/// The cache of encoded images, which evicts the least recently used.
#[derive(Default)]
pub(crate) struct EncoderCacheManager {
    scheduled: Vec<ScheduledImage>,
    /// Each cached image's key in `by_last_use`.
    last_use: FxHashMap<BlockHash, u64>,
    by_last_use: BTreeMap<u64, Image>,
    num_uses: u64,
    num_cached_tokens: u64,
}

impl EncoderCacheManager {
    pub(crate) fn begin_step(&mut self) {
        self.scheduled.clear();
    }

    pub(crate) fn contains(&self, hash: BlockHash) -> bool {
        self.last_use.contains_key(&hash)
    }

    /// The tokens of each image that the step being planned encodes.
    pub(crate) fn scheduled_tokens(&self) -> impl Iterator<Item = u32> {
        self.scheduled
            .iter()
            .map(|scheduled| scheduled.image.tokens)
    }

    /// The tokens of `chunk` before the first image that the step has no room to encode. A step has
    /// room for as many tokens as its budget, and always for one image.
    pub(crate) fn tokens_within_budget(
        &self,
        config: &Config,
        images: &[Image],
        chunk: Chunk,
    ) -> u32 {
        let mut num_images = self.scheduled.len() as u32;
        let mut num_tokens: u64 = self.scheduled_tokens().map(u64::from).sum();
        for image in images {
            if !image.overlaps(chunk) || self.contains(image.hash) {
                continue;
            }
            num_images += 1;
            num_tokens += u64::from(image.tokens);
            let is_over_budget = num_images > config.encoder_batch_size
                || num_tokens > config.max_num_batched_tokens.into();
            if num_images > 1 && is_over_budget {
                return image.start.saturating_sub(chunk.start);
            }
        }
        chunk.tokens
    }

    /// Marks the images of a chunk as just used, and schedules those that are not cached.
    pub(crate) fn schedule(
        &mut self,
        config: &Config,
        request: RequestIndex,
        images: &[Image],
        chunk: Chunk,
    ) {
        for &image in images.iter().filter(|image| image.overlaps(chunk)) {
            let was_cached = self.remove(image.hash);
            if !was_cached {
                self.scheduled.push(ScheduledImage { request, image });
            }
            self.insert(image);
        }
        self.evict_down_to(config.encoder_cache_size.into());
    }

    /// Takes back what was scheduled for a request that leaves the step.
    pub(crate) fn unschedule(&mut self, request: RequestIndex) {
        let unscheduled: Vec<ScheduledImage> = self
            .scheduled
            .extract_if(.., |scheduled| scheduled.request == request)
            .collect();
        for scheduled in unscheduled {
            self.remove(scheduled.image.hash);
        }
    }

    /// The latest image is kept whatever its size, since the next chunk may need it too.
    fn evict_down_to(&mut self, max_tokens: u64) {
        while self.num_cached_tokens > max_tokens
            && self.by_last_use.len() > 1
            && let Some(oldest) = self.by_last_use.values().next()
        {
            self.remove(oldest.hash);
        }
    }

    fn insert(&mut self, image: Image) {
        self.num_uses += 1;
        self.num_cached_tokens += u64::from(image.tokens);
        self.last_use.insert(image.hash, self.num_uses);
        self.by_last_use.insert(self.num_uses, image);
    }

    /// Returns whether the image was cached.
    fn remove(&mut self, hash: BlockHash) -> bool {
        let Some(last_use) = self.last_use.remove(&hash) else {
            return false;
        };
        if let Some(image) = self.by_last_use.remove(&last_use) {
            self.num_cached_tokens -= u64::from(image.tokens);
        }
        true
    }
}

//! Which images a step encodes, and which it finds encoded.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{BlockHash, Chunk, Config};

/// Prompt tokens that the vision encoder gives in one piece: an image, or the frames of a video that share patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// The identity of its pixels.
    pub hash: BlockHash,
    /// The position of its first token.
    pub start: u32,
    /// Its tokens.
    pub tokens: u32,
    /// The video frames in it; 0 for a still image.
    pub frames: u32,
}

impl Image {
    /// A still image.
    pub fn new(hash: BlockHash, start: u32, tokens: u32) -> Self {
        Self {
            hash,
            start,
            tokens,
            frames: 0,
        }
    }

    /// Whether `chunk` computes any of its tokens.
    pub fn overlaps(&self, chunk: Chunk) -> bool {
        self.start < chunk.start + chunk.tokens
            && chunk.start < self.start.saturating_add(self.tokens)
    }
}

/// The cache of encoded images, which drops those used longest ago.
#[derive(Default)]
pub(crate) struct Encoder {
    /// What the step being planned encodes, and for which slot.
    pub(crate) planned: Vec<(u32, Image)>,
    last_used: FxHashMap<BlockHash, u64>,
    by_use: BTreeMap<u64, Image>,
    uses: u64,
    tokens: u64,
}

impl Encoder {
    pub(crate) fn holds(&self, hash: BlockHash) -> bool {
        self.last_used.contains_key(&hash)
    }

    /// The tokens of `chunk` before the first image that the step has no room to encode. A step has room for as many
    /// tokens as its budget, and always for one image.
    pub(crate) fn reach(&self, config: &Config, images: &[Image], chunk: Chunk) -> u32 {
        let (mut count, mut tokens) = (
            self.planned.len() as u32,
            self.planned
                .iter()
                .map(|(_, image)| u64::from(image.tokens))
                .sum::<u64>(),
        );
        for image in images
            .iter()
            .filter(|image| image.overlaps(chunk) && !self.holds(image.hash))
        {
            (count, tokens) = (count + 1, tokens + u64::from(image.tokens));
            if count > 1
                && (count > config.encoder_batch_size
                    || tokens > config.max_num_batched_tokens.into())
            {
                return image.start.saturating_sub(chunk.start);
            }
        }
        chunk.tokens
    }

    /// Books the images of a chunk. The latest is kept whatever its size, since the next chunk may need it too.
    pub(crate) fn enter(&mut self, config: &Config, slot: u32, images: &[Image], chunk: Chunk) {
        for &image in images.iter().filter(|image| image.overlaps(chunk)) {
            if !self.forget(image.hash) {
                self.planned.push((slot, image));
            }
            self.uses += 1;
            self.tokens += u64::from(image.tokens);
            self.last_used.insert(image.hash, self.uses);
            self.by_use.insert(self.uses, image);
        }
        while self.tokens > config.encoder_cache_size.into()
            && let Some(oldest) = self
                .by_use
                .values()
                .next()
                .filter(|_| self.by_use.len() > 1)
        {
            self.forget(oldest.hash);
        }
    }

    /// Takes back what was planned for a request that leaves the step.
    pub(crate) fn withdraw(&mut self, slot: u32) {
        let withdrawn: Vec<_> = self
            .planned
            .extract_if(.., |planned| planned.0 == slot)
            .collect();
        withdrawn
            .into_iter()
            .for_each(|(_, image)| _ = self.forget(image.hash));
    }

    fn forget(&mut self, hash: BlockHash) -> bool {
        let image = self
            .last_used
            .remove(&hash)
            .and_then(|used| self.by_use.remove(&used));
        image
            .map(|image| self.tokens -= u64::from(image.tokens))
            .is_some()
    }
}

//! Where a rank has each head's part of a request's cache, and its move between the workers of one process, through the
//! host. The cache travels head by head, so the two workers may differ in their ranks, their block size and the layout
//! of their pools.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use twinfer_model::backend::{Buffer, KvCache, States};
use twinfer_scheduler::Held;

use crate::error::Result;
use crate::pool::LayerCache;
use crate::runner::Runner;
use crate::scheduler_output::block_numbers;

/// A request's cache on the host, or one rank's part of it.
pub(crate) type HostCache = FxHashMap<HeadKey, Vec<u8>>;

/// Names what one head keeps. Layers and heads are counted over the whole model, and not within a rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct HeadKey {
    layer: usize,
    content: HeadContent,
    head: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum HeadContent {
    Keys,
    Values,
    GdnState,
    // The latest inputs of a GDN layer's convolution.
    ConvQueries,
    ConvKeys,
    ConvValues,
}

/// Where one worker keeps a request's cache, and the tokens whose KV moves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheLocation {
    kv_blocks: Vec<u32>,
    state_blocks: Vec<u32>,
    tokens: Range<u32>,
}

impl CacheLocation {
    pub(crate) fn new(held: Held, tokens: Range<u32>) -> Self {
        Self {
            kv_blocks: block_numbers(held.kv),
            state_blocks: block_numbers(held.state),
            tokens,
        }
    }

    /// The blocks of the attention layers, and those of the GDN states.
    pub fn blocks(&self) -> [&[u32]; 2] {
        [&self.kv_blocks, &self.state_blocks]
    }

    /// How many tokens' KV moves.
    pub fn num_tokens(&self) -> u32 {
        self.tokens.len() as u32
    }

    /// A sender moves only what the `receiver` lacks.
    pub(crate) fn with_tokens_of(&self, receiver: &Self) -> Self {
        Self {
            tokens: receiver.tokens.clone(),
            ..self.clone()
        }
    }
}

/// How one rank's pool is laid out.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RankCaches {
    rank: usize,
    kv_heads: Range<usize>,
    layers: Vec<LayerCache>,
}

/// Where in its pool a rank has the content of one [`HeadKey`].
pub(crate) struct HeadRegion {
    pub(crate) key: HeadKey,
    pub(crate) buffer: Buffer,
    /// Ranges of the buffer's bytes, in the order in which they travel.
    pub(crate) spans: Vec<Range<usize>>,
}

impl Runner {
    /// Copies this rank's part of a cache to the host.
    pub(crate) fn export(&mut self, location: &CacheLocation) -> Result<HostCache> {
        let mut cache = HostCache::default();
        for region in self.caches().regions(location) {
            let bytes = cache.entry(region.key).or_default();
            for span in region.spans {
                let start = bytes.len();
                bytes.resize(start + span.len(), 0);
                self.backend
                    .read(region.buffer, span.start, &mut bytes[start..])?;
            }
        }
        Ok(cache)
    }

    /// Copies this rank's part of a cache from the host. A sender that does not draft has nothing for the MTP head,
    /// whose cache is then zeros.
    pub(crate) fn import(&mut self, location: &CacheLocation, cache: &HostCache) -> Result<()> {
        for HeadRegion { key, buffer, spans } in self.caches().regions(location) {
            let mut rest = cache.get(&key).map_or(&[][..], Vec::as_slice);
            for span in spans {
                match rest.split_off(..span.len()) {
                    Some(bytes) => self.backend.write_at(buffer, span.start, bytes)?,
                    None => self
                        .backend
                        .write_at(buffer, span.start, &vec![0; span.len()])?,
                }
            }
        }
        Ok(())
    }

    /// Gets `location` ready for another thread to fill. A sender that does not draft has nothing for the MTP head,
    /// whose cache is then zeros.
    pub(crate) fn clear_for_read(&mut self, location: &CacheLocation) -> Result<()> {
        if self.config.num_speculative_tokens > 0 {
            let mut mtp_head = self.caches();
            mtp_head.layers.drain(..mtp_head.layers.len() - 1);
            for HeadRegion { buffer, spans, .. } in mtp_head.regions(location) {
                for span in spans {
                    self.backend
                        .write_at(buffer, span.start, &vec![0; span.len()])?;
                }
            }
        }
        self.wait_for_device()
    }

    pub(crate) fn caches(&self) -> RankCaches {
        RankCaches {
            rank: self.rank,
            kv_heads: self.shard.kv_heads_of(self.rank),
            layers: self.pool.layers.clone(),
        }
    }
}

impl RankCaches {
    pub(crate) fn regions(&self, location: &CacheLocation) -> Vec<HeadRegion> {
        let mut regions = Vec::new();
        for (layer, cache) in self.layers.iter().enumerate() {
            match cache {
                LayerCache::Attention(cache) => {
                    let heads = self.kv_heads.clone();
                    regions.extend(kv_regions(layer, cache, heads, location));
                }
                LayerCache::Gdn(states) => {
                    let page = location.state_blocks[states.group] as usize * states.page_bytes;
                    regions.extend(state_regions(layer, states, self.rank, page));
                    regions.extend(conv_regions(layer, states, self.rank, page));
                }
            }
        }
        regions
    }
}

/// The keys and the values of each of a rank's `heads`, with a span for each block.
fn kv_regions(
    layer: usize,
    cache: &KvCache,
    heads: Range<usize>,
    location: &CacheLocation,
) -> Vec<HeadRegion> {
    let first_token = location.tokens.start as usize;
    let end_token = location.tokens.end as usize;
    let block_size = cache.block_size;
    let token_bytes = cache.heads.dim * cache.dtype.width();
    let mut regions = Vec::new();
    for (local_head, head) in heads.enumerate() {
        for (content, offset) in [
            (HeadContent::Keys, 0),
            (HeadContent::Values, cache.value_offset()),
        ] {
            let span_in = |block: usize| {
                let tokens =
                    first_token.max(block * block_size)..end_token.min((block + 1) * block_size);
                let start = cache.key_at(&location.kv_blocks, tokens.start, local_head) + offset;
                start..start + tokens.len() * token_bytes
            };
            let blocks = first_token / block_size..end_token.div_ceil(block_size);
            regions.push(HeadRegion {
                key: HeadKey {
                    layer,
                    content,
                    head,
                },
                buffer: cache.buffer,
                spans: blocks.map(span_in).collect(),
            });
        }
    }
    regions
}

/// The recurrent state of each of a rank's value heads, in the page that begins at the byte `page`.
fn state_regions(layer: usize, states: &States, rank: usize, page: usize) -> Vec<HeadRegion> {
    let num_heads = states.gdn.value_heads;
    let head_bytes = states.window_offset() / num_heads;
    let region = |local_head: usize| {
        let start = page + local_head * head_bytes;
        let span = start..start + head_bytes;
        HeadRegion {
            key: HeadKey {
                layer,
                content: HeadContent::GdnState,
                head: rank * num_heads + local_head,
            },
            buffer: states.buffer,
            spans: vec![span],
        }
    };
    (0..num_heads).map(region).collect()
}

/// The convolution's window has a row for each of the latest tokens, with all queries, all keys and all values. So
/// each head has a span in each row.
fn conv_regions(layer: usize, states: &States, rank: usize, page: usize) -> Vec<HeadRegion> {
    let gdn = states.gdn;
    let width = states.window_dtype.width();
    let row_bytes = gdn.channels() * width;
    let mut first_row_offset = page + states.window_offset();
    let mut regions = Vec::new();
    for (content, num_heads, dim) in [
        (HeadContent::ConvQueries, gdn.key_heads, gdn.key_dim),
        (HeadContent::ConvKeys, gdn.key_heads, gdn.key_dim),
        (HeadContent::ConvValues, gdn.value_heads, gdn.value_dim),
    ] {
        let head_bytes = dim * width;
        for head in rank * num_heads..(rank + 1) * num_heads {
            let starts = (0..gdn.conv_kernel - 1).map(|row| first_row_offset + row * row_bytes);
            regions.push(HeadRegion {
                key: HeadKey {
                    layer,
                    content,
                    head,
                },
                buffer: states.buffer,
                spans: starts.map(|start| start..start + head_bytes).collect(),
            });
            first_row_offset += head_bytes;
        }
    }
    regions
}

//! Where a worker's pool lies in memory, and which of its bytes a decode worker reads from which of a prefill worker's.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::{EngineError, Result};
use crate::runner::Runner;
use crate::transfer::{CacheLocation, HeadRegion, RankCaches};

/// Bytes in the memory of a host or of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemorySpan {
    /// The address of the first.
    pub start: u64,
    /// How many there are.
    pub len: usize,
    /// The CUDA device that has them, unless the host has.
    pub gpu: Option<u32>,
}

/// One contiguous read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadPiece {
    /// In the prefill worker's pool.
    pub from: MemorySpan,
    /// In the decode worker's, and as long.
    pub to: MemorySpan,
}

/// All that another process needs in order to find a request's cache in a worker's pool.
#[derive(Clone, Serialize, Deserialize)]
pub struct PoolLayout {
    ranks: Vec<RankPool>,
}

#[derive(Clone, Serialize, Deserialize)]
struct RankPool {
    caches: RankCaches,
    /// By the number of each buffer.
    buffers: FxHashMap<usize, MemorySpan>,
}

/// Bytes that are as far into one buffer of each pool.
struct Pairing {
    from_buffer: MemorySpan,
    from: usize,
    to_buffer: MemorySpan,
    to: Range<usize>,
}

impl PoolLayout {
    /// Changes whenever two builds would disagree on this type's JSON, or on the order of the bytes within a page.
    pub const VERSION: u32 = 1;

    /// From now on, others may use the pools of `ranks`.
    pub(crate) fn expose(ranks: &mut [Runner]) -> Result<Self> {
        let ranks = ranks.iter_mut().map(RankPool::expose);
        Ok(Self {
            ranks: ranks.collect::<Result<_>>()?,
        })
    }

    /// The worker's tensor-parallel size.
    pub fn num_ranks(&self) -> usize {
        self.ranks.len()
    }

    /// The buffers of all ranks.
    pub fn buffers(&self) -> impl Iterator<Item = MemorySpan> {
        let ranks = self.ranks.iter();
        ranks.flat_map(|rank| rank.buffers.values().copied())
    }

    /// For each of this pool's ranks, the reads that fill `destination` from `source` in the pool of the `sender`.
    /// They go head by head, so the two may differ in their ranks and their block size. What the sender lacks, which is
    /// the MTP head's cache unless it drafts, is left out.
    pub fn plan_reads(
        &self,
        destination: &CacheLocation,
        sender: &Self,
        source: &CacheLocation,
    ) -> Vec<Vec<ReadPiece>> {
        let source = source.with_tokens_of(destination);
        // Several ranks have a head once there are more ranks than KV heads.
        let mut holders: FxHashMap<_, Vec<(&RankPool, HeadRegion)>> = FxHashMap::default();
        for rank in &sender.ranks {
            for region in rank.caches.regions(&source) {
                holders.entry(region.key).or_default().push((rank, region));
            }
        }

        let mut reads = Vec::new();
        for (number, rank) in self.ranks.iter().enumerate() {
            let mut pairings = Vec::new();
            for region in rank.caches.regions(destination) {
                if let Some(holders) = holders.get(&region.key) {
                    let (holder, held) = &holders[number % holders.len()];
                    pair_spans((holder, held), (rank, &region), &mut pairings);
                }
            }
            reads.push(joined(pairings));
        }
        reads
    }
}

impl RankPool {
    fn expose(runner: &mut Runner) -> Result<Self> {
        let mut buffers = FxHashMap::default();
        for &(buffer, len) in &runner.pool.buffers {
            let Some(address) = runner.backend.address_of(buffer) else {
                let device = runner.backend.info().device;
                return Err(EngineError::Unsupported(format!(
                    "a prefill or a decode worker on {device}, whose memory NIXL cannot reach; use the backend cpu or cuda"
                )));
            };
            let span = MemorySpan {
                start: address.start(),
                len,
                gpu: address.gpu(),
            };
            buffers.insert(buffer.0, span);
        }
        runner.pool.is_exposed = true;
        Ok(Self {
            caches: runner.caches(),
            buffers,
        })
    }
}

/// Both regions have one head's bytes in the same order, but in spans of their own lengths.
fn pair_spans(
    (from_rank, from): (&RankPool, &HeadRegion),
    (to_rank, to): (&RankPool, &HeadRegion),
    pairings: &mut Vec<Pairing>,
) {
    let from_buffer = from_rank.buffers[&from.buffer.0];
    let to_buffer = to_rank.buffers[&to.buffer.0];
    let mut sources = from.spans.iter().cloned();
    let mut source = 0..0;
    for mut target in to.spans.iter().cloned() {
        while !target.is_empty() {
            if source.is_empty() {
                source = sources.next().expect("the workers have the same model");
            }
            let len = source.len().min(target.len());
            pairings.push(Pairing {
                from_buffer,
                from: source.start,
                to_buffer,
                to: target.start..target.start + len,
            });
            source.start += len;
            target.start += len;
        }
    }
}

/// Joins the pairings that follow each other in both pools, since each read has a cost of its own. No read leaves a
/// buffer, which is what a transfer engine registers.
fn joined(mut pairings: Vec<Pairing>) -> Vec<ReadPiece> {
    pairings.sort_unstable_by_key(|pairing| (pairing.to_buffer.start, pairing.to.start));
    pairings.dedup_by(|next, last| {
        let follows = (next.from_buffer, next.to_buffer) == (last.from_buffer, last.to_buffer)
            && next.to.start == last.to.end
            && next.from == last.from + last.to.len();
        if follows {
            last.to.end = next.to.end;
        }
        follows
    });
    let to_piece = |pairing: Pairing| ReadPiece {
        from: pairing.from_buffer.part(pairing.from, pairing.to.len()),
        to: pairing.to_buffer.part(pairing.to.start, pairing.to.len()),
    };
    pairings.into_iter().map(to_piece).collect()
}

impl MemorySpan {
    /// `len` of its bytes, from `offset` on.
    ///
    /// # Panics
    /// Unless it has them.
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a read stays within its buffer");
        Self {
            start: self.start + offset as u64,
            len,
            gpu: self.gpu,
        }
    }
}

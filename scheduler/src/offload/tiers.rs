//! A worker's lower tiers, and what they remember of each request.

use std::collections::BTreeSet;

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::tier_pool::TierPool;
use crate::block_label::BlockLabel;
use crate::config::Config;
use crate::copy::{BlockCopy, BlockKind, CopyId, Place, Tier};
use crate::eviction::{Evictor, Recency};
use crate::request::Request;
use crate::units::{BlockHash, BlockId};

/// A request's dealings with the lower tiers. They last through its preemptions.
#[derive(Debug, Default)]
pub(crate) struct RequestOffload {
    /// The first entry of its tables that has yet to be offered.
    pub(crate) cursor: u32,
    /// Where its last offer ended, or the first entry of that which it has not seen.
    pub(super) seen_until: u32,
    /// Its stores, some of which may have ended.
    pub(crate) stores: Vec<CopyId>,
    /// Once it has finished: the blocks that were left to offer.
    pub(crate) last_blocks: Vec<(BlockLabel, BlockId)>,
    /// The host's number for its use of blocks, drawn when it first sees one.
    use_number: Option<i64>,
    /// The blocks that it has loaded or offered.
    seen: BTreeSet<BlockLabel>,
}

impl RequestOffload {
    /// The request is looked up again, and will offer its blocks from the first.
    pub(crate) fn restart(&mut self) {
        self.cursor = 0;
        self.seen_until = 0;
    }

    pub(super) fn has_seen(&self, label: BlockLabel) -> bool {
        self.seen.contains(&label)
    }
}

pub(crate) struct LowerTiers {
    pub(crate) host: TierPool,
    /// A tier that workers share is here only while the cluster lends it.
    pub(crate) storage: Option<Box<TierPool>>,
    /// The blocks that this worker's open loads read.
    pub(super) being_loaded: FxHashSet<BlockHash>,
    pub(super) last_readable_run: Option<ReadableRun>,
}

/// Attention blocks of a waiting request that a lookup has found readable. They stay so until a tier
/// evicts, so the next lookup steps over them.
pub(super) struct ReadableRun {
    pub(super) arrival_order: u64,
    pub(super) num_evicted: u64,
    pub(super) entries: Range<u32>,
}

impl LowerTiers {
    pub(super) fn new(config: &Config) -> Self {
        let mut storage = None;
        if config.storage_blocks > 0 {
            let pool = TierPool::new(Tier::Storage, config.storage_blocks, config);
            storage = Some(Box::new(pool));
        }
        Self {
            host: TierPool::new(Tier::Host, config.offload_blocks, config),
            storage,
            being_loaded: FxHashSet::default(),
            last_readable_run: None,
        }
    }

    /// The blocks that both tiers have ever evicted.
    pub(super) fn num_evicted(&self) -> u64 {
        self.host.num_evicted + self.storage.as_ref().map_or(0, |pool| pool.num_evicted)
    }

    fn pool_mut(&mut self, tier: Tier) -> Option<&mut TierPool> {
        match tier {
            Tier::Gpu => None,
            Tier::Host => Some(&mut self.host),
            Tier::Storage => self.storage.as_deref_mut(),
        }
    }

    /// The nearest tier from which a block can be read.
    pub(crate) fn readable(&self, hash: BlockHash) -> Option<Place> {
        let written = |pool: &TierPool| pool.find(hash).filter(|&id| pool.is_written(id));
        if let Some(id) = written(&self.host) {
            return Some(Place::new(Tier::Host, id));
        }
        let id = written(self.storage.as_ref()?)?;
        Some(Place::new(Tier::Storage, id))
    }

    /// Holds a block of a hit for its load, and returns where it is.
    pub(crate) fn begin_loading(
        &mut self,
        request: &Request,
        label: BlockLabel,
        offload: &mut RequestOffload,
        evictor: &mut Evictor,
    ) -> Place {
        let hash = label.hash(request);
        let place = self.readable(hash).expect("the lookup has found it");
        self.being_loaded.insert(hash);
        self.see(request, label, offload, evictor);
        let pool = self.pool_mut(place.tier).expect("it is in a lower tier");
        pool.hold(place.block);
        if place.tier == Tier::Storage {
            pool.count_hit(place.block);
        }
        place
    }

    /// Lets go of the blocks that a copy has read and written.
    pub(crate) fn finish_copy(&mut self, blocks: &[BlockCopy]) {
        for &BlockCopy { from, to, .. } in blocks {
            if let Some(pool) = self.pool_mut(from.tier) {
                let hash = pool.hash_of(from.block);
                pool.release(from.block);
                if let (Some(hash), Tier::Gpu) = (hash, to.tier) {
                    self.being_loaded.remove(&hash);
                }
            }
            if let Some(pool) = self.pool_mut(to.tier) {
                pool.finish_writing(to.block);
            }
        }
    }

    /// Notes that a request has come across a block. The first time, that is a use of the host's copy.
    pub(super) fn see(
        &mut self,
        request: &Request,
        label: BlockLabel,
        offload: &mut RequestOffload,
        evictor: &mut Evictor,
    ) {
        if !offload.seen.insert(label) {
            return;
        }
        let recency = self.recency_on_host(label, offload);
        if let Some(id) = self.host.find(label.hash(request)) {
            self.host.count_hit(id);
            self.host.mark_used(id, request, label, recency, evictor);
        }
    }

    /// While a request runs, all its blocks count as used when it first saw any.
    pub(super) fn recency_on_host(
        &mut self,
        label: BlockLabel,
        offload: &mut RequestOffload,
    ) -> Recency {
        let number = offload
            .use_number
            .get_or_insert_with(|| self.host.next_use());
        recency_within_use(*number, label)
    }

    /// Makes all that an ended request saw the most recently used, its head last.
    pub(crate) fn renew(
        &mut self,
        request: &Request,
        offload: &RequestOffload,
        evictor: &mut Evictor,
    ) {
        for pool in [Some(&mut self.host), self.storage.as_deref_mut()] {
            let Some(pool) = pool else { continue };
            for &label in offload.seen.iter().rev() {
                if let Some(id) = pool.find(label.hash(request)) {
                    let recency = Recency::of_use(pool.next_use());
                    pool.mark_used(id, request, label, recency, evictor);
                }
            }
        }
    }
}

/// Of the blocks of one use, the furthest is evicted first, and then the lowest group.
pub(super) fn recency_within_use(number: i64, label: BlockLabel) -> Recency {
    let group = match label.kind {
        BlockKind::Attention => u32::MAX,
        BlockKind::State | BlockKind::Window => label.group,
    };
    Recency {
        number,
        within: (-1 - i64::from(label.entry), group),
    }
}

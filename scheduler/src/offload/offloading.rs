//! A worker's lower tiers, with what it keeps about its requests for their sake.

use rustc_hash::FxHashMap;

use super::tiers::{LowerTiers, RequestOffload};
use crate::config::Config;
use crate::copy::{BlockCopy, CopyId, Tier};
use crate::kv_cache::KvCacheManager;
use crate::open_copies::OpenCopies;
use crate::record::Ending;
use crate::request::{Request, RequestIndex};
use crate::saved_cache::SavedCache;
use crate::units::RequestId;

/// The blocks of the host that a swapped request holds.
pub(crate) struct SwappedCache {
    pub(crate) blocks: SavedCache,
    /// The copy that fills them.
    pub(crate) swap_out: CopyId,
}

pub(crate) struct Offloading {
    pub(crate) tiers: LowerTiers,
    pub(crate) requests: FxHashMap<RequestIndex, RequestOffload>,
    pub(crate) swapped: FxHashMap<RequestIndex, SwappedCache>,
    /// The requests that have ended since the last step was planned, in order.
    pub(crate) ended: Vec<RequestIndex>,
    /// Blocks that have reached the host since then, and go on to the storage tier.
    pub(crate) due_spills: Vec<(RequestId, Vec<BlockCopy>)>,
}

impl Offloading {
    /// `None` without a host tier.
    pub(crate) fn new(config: &Config) -> Option<Box<Self>> {
        (config.offload_blocks > 0).then(|| {
            Box::new(Self {
                tiers: LowerTiers::new(config),
                requests: FxHashMap::default(),
                swapped: FxHashMap::default(),
                ended: Vec::new(),
                due_spills: Vec::new(),
            })
        })
    }

    /// The stores of a request that may still be open.
    fn stores_of(&self, index: RequestIndex) -> impl Iterator<Item = CopyId> {
        let offload = self.requests.get(&index).into_iter();
        offload.flat_map(|offload| offload.stores.iter().copied())
    }

    pub(crate) fn has_open_store(&self, index: RequestIndex, copies: &OpenCopies) -> bool {
        self.stores_of(index).any(|id| copies.contains(id))
    }

    pub(crate) fn flush_stores_of(&self, index: RequestIndex, copies: &mut OpenCopies) {
        for id in self.stores_of(index) {
            copies.flush(id);
        }
    }

    /// A request is ending, and still has its blocks. If it ran to its end, the next plan offers the
    /// host what it has not taken yet.
    pub(crate) fn note_end(
        &mut self,
        index: RequestIndex,
        request: &mut Request,
        ending: &Ending,
        kv_cache: &KvCacheManager,
    ) {
        self.drop_swapped_cache(index, request);
        let Some(offload) = self.requests.get_mut(&index) else {
            return;
        };
        request.awaits_last_stores = true;
        self.ended.push(index);
        if ending.is_success() {
            offload.last_blocks = kv_cache.storable_blocks(request, offload.cursor);
        }
    }

    /// Lets go of the host's copy of a request, if it is swapped.
    pub(crate) fn drop_swapped_cache(&mut self, index: RequestIndex, request: &mut Request) {
        request.is_swapped = false;
        if let Some(swapped) = self.swapped.remove(&index) {
            for id in swapped.blocks.ids() {
                self.tiers.host.release(id);
            }
        }
    }

    /// Checks the tiers against what copies and swapped requests hold. A shared tier is left out.
    pub(crate) fn audit(&self, copies: &OpenCopies, config: &Config) -> Result<(), String> {
        let due_spills = self.due_spills.iter().flat_map(|(_, blocks)| blocks);
        let places: Vec<_> = (copies.blocks().chain(due_spills))
            .flat_map(|block| [block.from, block.to])
            .collect();
        let held_in = |tier| {
            let in_tier = places.iter().filter(move |place| place.tier == tier);
            in_tier.map(|place| place.block)
        };
        let swapped = self.swapped.values().flat_map(|cache| cache.blocks.ids());
        self.tiers.host.audit(held_in(Tier::Host).chain(swapped))?;
        match &self.tiers.storage {
            Some(storage) if !config.storage_is_shared => storage.audit(held_in(Tier::Storage)),
            _ => Ok(()),
        }
    }
}

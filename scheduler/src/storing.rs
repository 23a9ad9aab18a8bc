//! The end of a plan with a host tier: which stores the step waits for, and which it begins. This is
//! vLLM's `build_connector_meta`.

use rustc_hash::FxHashSet;

use crate::batch::ScheduledChunk;
use crate::block_label::BlockLabel;
use crate::copy::{CopyId, CopyKind};
use crate::kv_cache::{CachedStateBlock, GpuBlock};
use crate::offload::Offloading;
use crate::open_copies::Begin;
use crate::request::RequestIndex;
use crate::request_table::RequestTable;
use crate::units::BlockId;

/// What has come of an offer to the host.
struct Stored {
    /// `None` if the host took nothing.
    copy: Option<CopyId>,
    /// The entry of the first block that did not fit.
    refused: Option<u32>,
}

impl RequestTable {
    #[inline]
    pub(crate) fn plan_stores(&mut self, scheduled: &[ScheduledChunk]) {
        if let Some(mut offloading) = self.offloading.take() {
            self.plan_stores_in(&mut offloading, scheduled);
            self.offloading = Some(offloading);
        }
    }

    #[inline(never)]
    fn plan_stores_in(&mut self, offloading: &mut Offloading, scheduled: &[ScheduledChunk]) {
        let claimed = self.kv_cache.take_claimed();
        for &block in &claimed {
            self.copies.flush_readers(block);
        }
        for (request, blocks) in offloading.due_spills.drain(..) {
            self.copies.start_saving(
                CopyKind::Spill,
                request,
                blocks,
                Vec::new(),
                Begin::BeforeBatch,
            );
        }
        self.store_states(offloading);
        for scheduled in scheduled {
            self.store_computed_blocks(offloading, scheduled.request);
        }
        if !offloading.ended.is_empty() {
            self.store_for_ended_requests(offloading, &claimed);
        }
    }

    /// Each block of a state is offered alone: by request, then by group, then by position.
    fn store_states(&mut self, offloading: &mut Offloading) {
        let mut pending = self.kv_cache.take_states_to_offer();
        while let Some(&CachedStateBlock { request: id, .. }) = pending.first() {
            let mut own: Vec<CachedStateBlock> = pending
                .extract_if(.., |block| block.request == id)
                .collect();
            let Some(index) = self.index_of(id) else {
                continue;
            };
            own.retain(|&block| self.kv_cache.is_still_cached(&self.requests[index], block));
            own.sort_by_key(|block| block.label.group);
            for block in own {
                let alone = [(block.label, block.id)];
                self.store(offloading, index, &alone, Begin::AfterBatch);
            }
        }
    }

    fn store_computed_blocks(&mut self, offloading: &mut Offloading, index: RequestIndex) {
        let request = &self.requests[index];
        let end = self.kv_cache.num_storable_entries(request);
        let offload = offloading.requests.entry(index).or_default();
        let now = self.kv_cache.evictor.now;
        if offload.cursor < end
            && !offloading
                .tiers
                .would_refuse_again(request, offload, end, now)
        {
            let blocks = self.kv_cache.storable_blocks(request, offload.cursor);
            let stored = self.store(offloading, index, &blocks, Begin::AfterBatch);
            offloading.requests.entry(index).or_default().cursor = stored.refused.unwrap_or(end);
        }
    }

    /// Their blocks are free by now, so the step that is being planned may have `claimed` some.
    fn store_for_ended_requests(&mut self, offloading: &mut Offloading, claimed: &[GpuBlock]) {
        let claimed: FxHashSet<GpuBlock> = claimed.iter().copied().collect();
        let ended = std::mem::take(&mut offloading.ended);
        for &index in &ended {
            let offload = offloading.requests.entry(index).or_default();
            let blocks = std::mem::take(&mut offload.last_blocks);
            let stored = self.store(offloading, index, &blocks, Begin::BeforeBatch);
            if let Some(id) = stored.copy {
                self.copies.flush_if_it_reads(id, &claimed);
            }
        }
        for index in ended {
            let offload = offloading.requests.remove(&index).unwrap_or_default();
            let request = &mut self.requests[index];
            let evictor = &mut self.kv_cache.evictor;
            offloading.tiers.renew(request, &offload, evictor);
            request.awaits_last_stores = false;
            self.retire(index);
        }
    }

    /// Offers the host some blocks of a request.
    fn store(
        &mut self,
        offloading: &mut Offloading,
        index: RequestIndex,
        blocks: &[(BlockLabel, BlockId)],
        begin: Begin,
    ) -> Stored {
        let request = &self.requests[index];
        let offload = offloading.requests.entry(index).or_default();
        let evictor = &mut self.kv_cache.evictor;
        let accepted = offloading.tiers.offer(request, blocks, offload, evictor);
        let mut copy = None;
        if !accepted.store.is_empty() {
            let id = self.copies.start_saving(
                CopyKind::Store,
                request.id(),
                accepted.store,
                accepted.spill,
                begin,
            );
            offload.stores.retain(|&id| self.copies.contains(id));
            offload.stores.push(id);
            copy = Some(id);
        }
        let refused = accepted.refused.map(|label| label.entry);
        Stored { copy, refused }
    }
}

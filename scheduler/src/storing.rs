//! The end of a plan with a host tier: which stores the step waits for, and which it begins. This is
//! vLLM's `build_connector_meta`.

use rustc_hash::FxHashSet;

use crate::batch::ScheduledChunk;
use crate::block_label::BlockLabel;
use crate::copy::{BlockKind, CopyKind};
use crate::kv_cache::{GpuBlock, ResumeBlock};
use crate::offload::{Offloading, storable_blocks};
use crate::open_copies::Begin;
use crate::request::RequestIndex;
use crate::request_table::RequestTable;
use crate::units::BlockId;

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
            let spill = (CopyKind::Spill, request);
            self.copies
                .start_saving(spill, blocks, Vec::new(), Begin::BeforeBatch);
        }
        self.store_resume_blocks(offloading);
        for scheduled in scheduled {
            self.store_computed_blocks(offloading, scheduled.request);
        }
        if !offloading.ended.is_empty() {
            self.store_for_ended_requests(offloading, &claimed.into_iter().collect());
        }
    }

    /// Each block of a state is offered alone, and a request's window blocks together.
    fn store_resume_blocks(&mut self, offloading: &mut Offloading) {
        let mut pending = self.kv_cache.take_blocks_to_offer();
        while let Some(&ResumeBlock { request: id, .. }) = pending.first() {
            let own: Vec<ResumeBlock> = pending
                .extract_if(.., |block| block.request == id)
                .collect();
            let Some(index) = self.index_of(id) else {
                continue;
            };
            let request = &self.requests[index];
            let mut blocks: Vec<(BlockLabel, BlockId)> = own
                .into_iter()
                .filter(|&block| self.kv_cache.is_still_cached(request, block))
                .map(|block| (block.label, block.id))
                .collect();
            if blocks
                .iter()
                .all(|(label, _)| label.kind == BlockKind::State)
            {
                blocks.sort_by_key(|(label, _)| label.group);
                for block in blocks {
                    self.store(offloading, index, &[block], Begin::AfterBatch);
                }
            } else {
                self.store(offloading, index, &blocks, Begin::AfterBatch);
            }
        }
    }

    fn store_computed_blocks(&mut self, offloading: &mut Offloading, index: RequestIndex) {
        let request = &self.requests[index];
        let end = storable_blocks(request, &self.config);
        let cursor = offloading.requests.entry(index).or_default().cursor;
        if cursor < end
            && let Some(allocation) = &request.allocation
        {
            let blocks = attention_blocks(&allocation.kv_blocks[..end as usize], cursor);
            let refused = self.store(offloading, index, &blocks, Begin::AfterBatch);
            offloading.requests.entry(index).or_default().cursor = refused.unwrap_or(end);
        }
    }

    /// Their blocks are free by now, so the step that is being planned may have `claimed` some.
    fn store_for_ended_requests(
        &mut self,
        offloading: &mut Offloading,
        claimed: &FxHashSet<GpuBlock>,
    ) {
        let ended = std::mem::take(&mut offloading.ended);
        for &index in &ended {
            let offload = &offloading.requests[&index];
            let blocks = attention_blocks(&offload.last_blocks, offload.cursor);
            self.store(offloading, index, &blocks, Begin::BeforeBatch);
            for (_, id) in blocks {
                let is_in_state_pool = false;
                let block = GpuBlock {
                    is_in_state_pool,
                    id,
                };
                if claimed.contains(&block) {
                    self.copies.flush_readers(block);
                }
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

    /// Offers the host some blocks of a request, and returns the entry of the first that did not fit.
    fn store(
        &mut self,
        offloading: &mut Offloading,
        index: RequestIndex,
        blocks: &[(BlockLabel, BlockId)],
        begin: Begin,
    ) -> Option<u32> {
        let request = &self.requests[index];
        let offload = offloading.requests.entry(index).or_default();
        let evictor = &mut self.kv_cache.evictor;
        let accepted = offloading.tiers.offer(request, blocks, offload, evictor);
        if !accepted.store.is_empty() {
            let store = (CopyKind::Store, request.id());
            let id = self
                .copies
                .start_saving(store, accepted.store, accepted.spill, begin);
            offload.stores.retain(|&id| self.copies.contains(id));
            offload.stores.push(id);
        }
        accepted.refused.map(|label| label.entry)
    }
}

fn attention_blocks(table: &[BlockId], first: u32) -> Vec<(BlockLabel, BlockId)> {
    let labelled = (0..).map(BlockLabel::attention).zip(table.iter().copied());
    labelled.skip(first as usize).collect()
}

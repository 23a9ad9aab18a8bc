//! A preempted request's cache on its way to the host and back.

use crate::allocation::NewStates;
use crate::batch::ScheduledChunk;
use crate::blocked::Blocked;
use crate::copy::{BlockCopy, CopyKind, Place, Tier};
use crate::kv_cache::Headroom;
use crate::offload::SwappedCache;
use crate::open_copies::Begin;
use crate::request::RequestIndex;
use crate::request_table::RequestTable;
use crate::saved_cache::SavedCache;

impl RequestTable {
    /// Whether the host could take the cache of a running request, whose chunk `in_step` is taken back.
    pub(crate) fn check_swap_out(
        &self,
        index: RequestIndex,
        in_step: Option<ScheduledChunk>,
    ) -> Result<(), Blocked> {
        let request = &self.requests[index];
        // Its prompt is about to be handed to a decode worker, which takes the blocks of the GPU.
        let is_handed_over = self.hands_over(request) && request.is_decoding;
        // Its hit may be on blocks that this step has yet to write, and the copy precedes the step.
        let is_just_admitted = in_step.is_some_and(|chunk| chunk.is_admission);
        if is_handed_over || is_just_admitted {
            return Err(Blocked::NotEligible);
        }
        let offloading = self.offloading.as_ref().ok_or(Blocked::Memory)?;
        let blocks = self.kv_cache.blocks_to_save(request, NewStates::None);
        let kinds = blocks.iter().map(|(label, _)| label.kind);
        if offloading.tiers.host.could_fit(kinds) {
            Ok(())
        } else {
            Err(Blocked::Memory)
        }
    }

    /// Copies to the host the cache of a request that [can be swapped out](Self::check_swap_out), and
    /// is about to be preempted.
    pub(crate) fn swap_out(&mut self, index: RequestIndex, taken_back: Option<ScheduledChunk>) {
        let unwritten = taken_back.map_or(NewStates::None, |chunk| chunk.new_states);
        let request = &mut self.requests[index];
        let Some(offloading) = &mut self.offloading else {
            return;
        };
        let host = &mut offloading.tiers.host;
        let mut saved = Vec::new();
        let mut blocks = Vec::new();
        for (label, id) in self.kv_cache.blocks_to_save(request, unwritten) {
            let on_host = host.allocate_swapped(label.kind, &mut self.kv_cache.evictor);
            // Both the request and the copy hold it.
            host.hold(on_host);
            saved.push((label, on_host));
            blocks.push(BlockCopy {
                kind: label.kind,
                from: Place::new(Tier::Gpu, id),
                to: Place::new(Tier::Host, on_host),
            });
        }
        let swapped = SwappedCache {
            blocks: SavedCache::new(saved),
            swap_out: self.copies.start_saving(
                CopyKind::SwapOut,
                request.id(),
                blocks,
                Vec::new(),
                Begin::BeforeBatch,
            ),
        };
        offloading.swapped.insert(index, swapped);
        request.is_swapped = true;
        request.num_swaps += 1;
    }

    /// Whether the copy that swaps a request out has yet to end.
    pub(crate) fn is_being_swapped_out(&self, index: RequestIndex) -> bool {
        let offloading = self.offloading.as_ref();
        let swapped = offloading.and_then(|offloading| offloading.swapped.get(&index));
        swapped.is_some_and(|swapped| self.copies.contains(swapped.swap_out))
    }

    /// Takes a swapped request to the second queue, and copies its cache back. `None` if there is no
    /// room.
    pub(crate) fn swap_in(&mut self, index: RequestIndex, headroom: Headroom) -> Option<()> {
        let mut offloading = self.offloading.take()?;
        let saved = &offloading.swapped[&index].blocks;
        let copy = self.allocate_for_saved_cache(index, saved, Tier::Host, headroom);
        if let Some((blocks, _)) = &copy {
            for block in blocks {
                offloading.tiers.host.hold(block.from.block);
            }
            offloading.drop_swapped_cache(index, &mut self.requests[index]);
        }
        self.offloading = Some(offloading);

        let (blocks, spares) = copy?;
        self.remove_from_waiting(index);
        self.enqueue_loading(index);
        self.open_load(index, CopyKind::SwapIn, blocks, spares);
        Some(())
    }
}

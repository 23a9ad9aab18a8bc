//! A request whose hit is in a lower tier. It takes its blocks, waits in a second queue for the copy,
//! and is then admitted before all others. A request that is swapped in or has migrated goes the same
//! way.

use crate::batch::ScheduledChunk;
use crate::block_label::BlockLabel;
use crate::blocked::Blocked;
use crate::config::Role;
use crate::copy::{BlockCopy, BlockKind, CopyKind, Place, Tier};
use crate::cost::Chunk;
use crate::kv_cache::{BlockCount, CacheHit, Headroom};
use crate::new_request::NewRequest;
use crate::offload::Lookup;
use crate::request::{Request, RequestIndex};
use crate::request_table::RequestTable;
use crate::saved_cache::SavedCache;
use crate::time_split::Phase;
use crate::units::{BlockId, Nanos};

impl RequestTable {
    /// The tokens that a waiting request has in all tiers, given its `hit` on the GPU, whose junction
    /// this may move on. `None` if it must wait for a copy.
    pub(crate) fn look_up_lower_tiers(
        &mut self,
        index: RequestIndex,
        hit: &mut CacheHit,
    ) -> Option<u32> {
        let Some(offloading) = &mut self.offloading else {
            return Some(hit.num_tokens);
        };
        if !self.config.enable_prefix_caching {
            return Some(0);
        }
        offloading.requests.entry(index).or_default().restart();
        if offloading.has_open_store(index, &self.copies) {
            return None;
        }
        let block_size = self.config.block_size;
        let on_gpu = hit.num_tokens / block_size;
        let request = &self.requests[index];
        if self.blocked == Some(index) {
            offloading.tiers.watch(&self.config, request, on_gpu);
        }
        let Lookup::Found {
            hit: found,
            matched,
        } = offloading.tiers.look_up(&self.config, request, on_gpu)
        else {
            return None;
        };
        if matched > Some(found) {
            let junction = matched.map(|blocks| blocks * block_size);
            hit.shared_prefix_end = hit.shared_prefix_end.max(junction);
        }
        Some(found * block_size)
    }

    /// The tokens that a request which has not been added would find, if the GPU has its first `on_gpu`.
    pub(crate) fn tokens_in_all_tiers(&self, request: &NewRequest, on_gpu: u32) -> u32 {
        let config = &self.config;
        let loads_prompts = config.enable_prefix_caching && config.role != Role::Decode;
        let Some(offloading) = &self.offloading else {
            return on_gpu;
        };
        if !loads_prompts || request.prompt_len == 0 {
            return on_gpu;
        }
        // No request has the number 0, so this one finds only what has a driver's hash.
        let request = Request::new(request.clone(), 0);
        match offloading
            .tiers
            .look_up(config, &request, on_gpu / config.block_size)
        {
            Lookup::Found { hit, .. } => hit * config.block_size,
            Lookup::Wait => on_gpu,
        }
    }

    /// What a load must leave free, with the chunks that are `scheduled` so far.
    pub(crate) fn headroom(&self, scheduled: &[ScheduledChunk]) -> Headroom {
        // With the pool to itself, a request takes its chance as a recomputed one would.
        if self.kv_cache.num_used_blocks() == 0 {
            return Headroom::default();
        }
        let mut reserved = self.kv_cache.draft_step_blocks();
        let holders = self.running.iter().chain(self.loading.values());
        for &index in holders.chain(&self.migrations.arriving) {
            let request = &self.requests[index];
            if request.is_prefilling() {
                let in_step = scheduled.iter().find(|each| each.request == index);
                let start = in_step.map_or(request.computed(), |each| each.chunk.start);
                reserved = reserved + self.kv_cache.blocks_to_reserve(request, start);
            }
        }
        Headroom {
            watermark_blocks: self.watermark_blocks(),
            reserved,
        }
    }

    /// Takes a waiting request to the second queue, and loads what lies between its `hit` on the GPU
    /// and `num_tokens`. `None` if there is no room.
    pub(crate) fn start_load(
        &mut self,
        index: RequestIndex,
        hit: CacheHit,
        num_tokens: u32,
        headroom: Headroom,
        now: Nanos,
    ) -> Option<()> {
        let loaded = Chunk {
            start: hit.num_tokens,
            tokens: num_tokens - hit.num_tokens,
        };
        let shared_prefix_end = hit.shared_prefix_end;
        let request = &mut self.requests[index];
        let to_fill = self
            .kv_cache
            .allocate_for_load(request, hit, num_tokens, headroom)?;
        request.num_computed_tokens = num_tokens;
        let blocks = self.hold_in_lower_tiers(index, &to_fill, loaded);

        if self.requests[index].num_preemptions == 0 {
            self.count_first_hit(index, loaded, &blocks);
            let request = &mut self.requests[index];
            request.clock.enter(Phase::Transfer, now);
            let admission =
                self.kv_cache
                    .describe_hit(index, request, num_tokens, shared_prefix_end);
            self.first_admissions.extend(admission);
        }
        self.remove_from_waiting(index);
        self.enqueue_loading(index);
        self.open_load(index, CopyKind::Load, blocks, loaded);
        Some(())
    }

    fn hold_in_lower_tiers(
        &mut self,
        index: RequestIndex,
        to_fill: &[(BlockLabel, BlockId)],
        loaded: Chunk,
    ) -> Vec<BlockCopy> {
        let offloading = self
            .offloading
            .as_mut()
            .expect("the hit is in a lower tier");
        let offload = offloading.requests.entry(index).or_default();
        let request = &self.requests[index];
        let evictor = &mut self.kv_cache.evictor;
        let mut blocks = Vec::with_capacity(to_fill.len());
        for &(label, id) in to_fill {
            blocks.push(BlockCopy {
                kind: label.kind,
                from: offloading
                    .tiers
                    .begin_loading(request, label, offload, evictor),
                to: Place::new(Tier::Gpu, id),
            });
        }
        // What comes from storage is offered to the host, where the next hit finds it.
        let is_all_on_host = blocks.iter().all(|block| block.from.tier == Tier::Host);
        let offered = if is_all_on_host {
            loaded.end()
        } else {
            loaded.start
        };
        offload.cursor = offered / self.config.block_size;
        blocks
    }

    fn count_first_hit(&mut self, index: RequestIndex, loaded: Chunk, blocks: &[BlockCopy]) {
        let request = &mut self.requests[index];
        request.num_cached_tokens = loaded.start;
        // The last token is computed even if it was loaded.
        request.num_loaded_tokens = loaded.end().min(request.num_tokens() - 1) - loaded.start;
        let is_stored_kv = |block: &&BlockCopy| {
            block.kind == BlockKind::Attention && block.from.tier == Tier::Storage
        };
        let num_stored = blocks.iter().filter(is_stored_kv).count() as u32;
        request.num_storage_tokens =
            (num_stored * self.config.block_size).min(request.num_loaded_tokens);
    }

    /// Gives a request blocks for the cache that is `saved` in a tier, but for what the GPU's prefix
    /// cache has. Returns the copy that fills them, and the tokens that it spares. `None` if there is no room.
    pub(crate) fn allocate_for_saved_cache(
        &mut self,
        index: RequestIndex,
        saved: &SavedCache,
        tier: Tier,
        headroom: Headroom,
    ) -> Option<(Vec<BlockCopy>, Chunk)> {
        let request = &mut self.requests[index];
        let num_tokens = request.num_computed_tokens;
        let hit = self.kv_cache.find_attention_hit_within(request, num_tokens);
        // Without the copy, the request would need a state or a window to resume from too.
        let start = self
            .kv_cache
            .find_longest_hit(request)
            .num_tokens
            .min(num_tokens);
        let spared = Chunk {
            start,
            tokens: num_tokens - start,
        };
        let to_fill = self
            .kv_cache
            .allocate_for_load(request, hit, num_tokens, headroom)?;
        let Some(blocks) = saved.copy_to(tier, &to_fill, request.num_accepted_drafts) else {
            self.kv_cache.free(request);
            return None;
        };
        request.num_accepted_drafts = 0;
        Some((blocks, spared))
    }

    pub(crate) fn open_load(
        &mut self,
        index: RequestIndex,
        kind: CopyKind,
        blocks: Vec<BlockCopy>,
        spares: Chunk,
    ) {
        let request = &mut self.requests[index];
        request.has_open_load = true;
        self.copies
            .start_loading(kind, request.id(), blocks, index, spares);
    }

    /// The first request of the second queue whose load has ended, made ready for its first chunk.
    pub(crate) fn next_loaded(&mut self) -> Option<RequestIndex> {
        let mut loading = self.loading.values().copied();
        let index = loading.find(|&index| !self.requests[index].has_open_load)?;
        let request = &mut self.requests[index];
        self.kv_cache.cache_loaded_blocks(request);
        // The request needs logits, so it has a token to compute even if it has loaded them all.
        request.num_computed_tokens = request.computed().min(request.num_tokens() - 1);
        Some(index)
    }

    /// Gives running slots, but no tokens, to the requests whose load has ended, until one lacks a
    /// slot or the blocks for the rest of its tokens.
    pub(crate) fn start_loaded_requests(&mut self, now: Nanos) -> Result<(), Blocked> {
        let mut promised = BlockCount::default();
        while let Some(index) = self.next_loaded() {
            if !self.has_free_running_slot() {
                return Err(Blocked::Seats);
            }
            let request = &self.requests[index];
            promised = promised + self.kv_cache.blocks_to_reserve(request, request.computed());
            if !self.kv_cache.fits_with_watermark(promised, 0) {
                return Err(Blocked::Memory);
            }
            self.start_loaded(index, now);
        }
        Ok(())
    }

    pub(crate) fn start_loaded(&mut self, index: RequestIndex, now: Nanos) {
        self.remove_from_its_list(index);
        self.start_running(index, now);
    }
}

//! The moves of a [`Step`] that start waiting requests: vLLM's second pass.

use std::ops::Bound;

use crate::allocation::NewStates;
use crate::batch::ScheduledChunk;
use crate::blocked::Blocked;
use crate::config::CacheRules;
use crate::cost::Chunk;
use crate::kv_cache::{CacheHit, Misfit};
use crate::rank::QueueKey;
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::step::Step;
use crate::units::RequestId;

/// The moves that admit.
impl Step<'_> {
    /// Starts a waiting request with a chunk of at most `limit` tokens, and returns how many it got.
    ///
    /// It returns 0 if the request's cache must be copied to the GPU first: from a lower tier, or on a
    /// decode worker from the prefill worker. The request has then left the queue, and will be among
    /// the running ones without another admission.
    pub fn admit(&mut self, id: RequestId, limit: u32) -> Result<u32, Blocked> {
        let index = self.waiting_or_running(id)?;
        self.admit_row(index, limit)
    }

    fn admit_row(&mut self, index: RequestIndex, limit: u32) -> Result<u32, Blocked> {
        let admitted = self.try_to_admit(index, limit);
        if admitted == Err(Blocked::Memory) {
            self.table.blocked = Some(index);
        }
        admitted
    }

    /// What is known of a request that still lacks the memory that it lacked before. A lower tier may
    /// have changed meanwhile.
    #[inline]
    fn known_misfit(&self, index: RequestIndex) -> Option<Misfit> {
        let table = &*self.table;
        if table.blocked != Some(index) || table.offloading.is_some() {
            return None;
        }
        let request = &table.requests[index];
        table
            .kv_cache
            .known_misfit(request, table.watermark_blocks())
    }

    fn try_to_admit(&mut self, index: RequestIndex, limit: u32) -> Result<u32, Blocked> {
        let request = &self.table.requests[index];
        if request.status != RequestStatus::Waiting || request.num_in_flight_tokens > 0 {
            return Err(Blocked::NotEligible);
        }
        if !self.has_admitted_loaded && !self.table.loading.is_empty() {
            self.start_loaded_requests()?;
            // Such a policy takes a request for admitted once its load begins, so that keeps a slot.
            let slots_taken = self.table.num_running() + self.table.loading.len();
            if slots_taken >= self.config().max_num_seqs as usize {
                return Err(Blocked::Seats);
            }
        }
        if !self.table.has_free_running_slot() {
            return Err(Blocked::Seats);
        }
        let request = &self.table.requests[index];
        if request.is_swapped() {
            self.swap_in(index)?;
            return Ok(0);
        }
        if self.table.needs_remote_kvs(request) {
            self.admit_for_transfer(index)?;
            return Ok(0);
        }

        if let Some(misfit) = self.known_misfit(index) {
            // A lack of budget comes first, as it would after a lookup.
            self.first_chunk(request, misfit.hit_tokens, limit, misfit.shared_prefix_end)?;
            return Err(Blocked::Memory);
        }
        let mut hit = self.table.kv_cache.find_longest_hit(request);
        let found = self.table.look_up_lower_tiers(index, &mut hit);
        let num_found = found.ok_or(Blocked::Copying)?;
        if num_found > hit.num_tokens {
            self.start_load(index, hit, num_found)?;
            return Ok(0);
        }
        self.admit_for_prefill(index, hit, limit)
    }

    /// vLLM's second pass: admits the requests whose load has ended, and then from the head of the
    /// queue until a request does not fit. Nobody overtakes that request.
    #[inline]
    pub fn admit_waiting(&mut self) {
        let has_queue = !self.table.waiting.is_empty();
        if self.admit_loaded().is_ok() && has_queue {
            self.admit_from_queue();
        }
    }

    /// Gives their first chunk to the requests whose load has ended, until one does not fit. They
    /// already hold blocks, so they go before all others. If a policy calls neither this nor
    /// [`Step::admit_waiting`], the scheduler adds them to the running requests, for it to advance.
    #[inline]
    pub fn admit_loaded(&mut self) -> Result<(), Blocked> {
        self.has_admitted_loaded = true;
        if self.table.loading.is_empty() {
            return Ok(());
        }
        self.admit_from_second_queue()
    }

    fn admit_from_queue(&mut self) {
        let mut stepped_over = Bound::Unbounded;
        while self.budget() > 0
            && self.table.has_free_running_slot()
            && let Some((key, index)) = self.first_waiting_after(stepped_over)
            && self.known_misfit(index).is_none()
        {
            match self.admit_row(index, u32::MAX) {
                Ok(_) => {}
                Err(Blocked::Copying) => stepped_over = Bound::Excluded(key),
                Err(_) => break,
            }
        }
    }

    fn admit_from_second_queue(&mut self) -> Result<(), Blocked> {
        while !self.table.loading.is_empty() {
            if self.budget() == 0 {
                return Err(Blocked::Budget);
            }
            if !self.table.has_free_running_slot() {
                return Err(Blocked::Seats);
            }
            match self.table.next_loaded() {
                Some(index) => self.admit_after_load(index)?,
                None => break,
            }
        }
        Ok(())
    }

    /// Follows a policy's plan. If that has not dealt with the requests whose load has ended, they get
    /// running slots.
    #[inline]
    pub(crate) fn start_overlooked_loads(&mut self) {
        if !self.table.loading.is_empty()
            && !self.has_admitted_loaded
            && self.preempted().is_empty()
        {
            let _ = self.start_loaded_requests();
        }
    }

    fn start_loaded_requests(&mut self) -> Result<(), Blocked> {
        let num_running = self.table.running.len();
        let result = self.table.start_loaded_requests(self.now());
        self.has_started_loaded |= self.table.running.len() > num_running;
        self.ran_out_of_blocks |= result == Err(Blocked::Memory);
        result
    }

    /// The first request from `bound` on that has no output in flight.
    #[inline]
    fn first_waiting_after(&self, bound: Bound<QueueKey>) -> Option<(QueueKey, RequestIndex)> {
        let table = &*self.table;
        let from_bound = table.waiting.range((bound, Bound::Unbounded));
        from_bound
            .map(|(&key, &index)| (key, index))
            .find(|&(_, index)| table.requests[index].num_in_flight_tokens == 0)
    }

    fn admit_for_transfer(&mut self, index: RequestIndex) -> Result<(), Blocked> {
        let now = self.now();
        let table = &mut *self.table;
        let watermark_blocks = table.watermark_blocks();
        let request = &mut table.requests[index];
        request.num_cached_tokens = table
            .kv_cache
            .allocate_for_transfer(request, watermark_blocks)
            .ok_or(Blocked::Memory)?;
        table.remove_from_waiting(index);
        table.hold_for_transfer(index, now);
        Ok(())
    }

    fn start_load(
        &mut self,
        index: RequestIndex,
        hit: CacheHit,
        num_tokens: u32,
    ) -> Result<(), Blocked> {
        let headroom = self.table.headroom(self.scheduled);
        self.table
            .start_load(index, hit, num_tokens, headroom, self.now())
            .ok_or(Blocked::Memory)?;
        self.chunks_before_load = self.scheduled.len();
        Ok(())
    }

    /// Nobody overtakes a request that is still being swapped out, as nobody would a preempted one.
    fn swap_in(&mut self, index: RequestIndex) -> Result<(), Blocked> {
        if self.table.is_being_swapped_out(index) {
            return Err(Blocked::NotEligible);
        }
        let headroom = self.table.headroom(self.scheduled);
        self.table.swap_in(index, headroom).ok_or(Blocked::Memory)?;
        self.chunks_before_load = self.scheduled.len();
        Ok(())
    }

    fn admit_for_prefill(
        &mut self,
        index: RequestIndex,
        hit: CacheHit,
        limit: u32,
    ) -> Result<u32, Blocked> {
        let request = &self.table.requests[index];
        let chunk = self.first_chunk(request, hit.num_tokens, limit, hit.shared_prefix_end)?;
        let watermark_blocks = self.table.watermark_blocks();
        let kv_cache = &mut self.table.kv_cache;
        if !kv_cache.can_admit(request, &hit, chunk, watermark_blocks) {
            return Err(Blocked::Memory);
        }
        let mut first_admission = None;
        if request.num_preemptions == 0 {
            first_admission =
                kv_cache.describe_hit(index, request, hit.num_tokens, hit.shared_prefix_end);
        }

        let table = &mut *self.table;
        let request = &mut table.requests[index];
        let new_states = table.kv_cache.allocate_first_chunk(request, hit, chunk);
        if request.num_preemptions == 0 {
            request.num_cached_tokens = chunk.start;
        }
        table.first_admissions.extend(first_admission);
        self.start_with(index, chunk, new_states);
        Ok(chunk.tokens)
    }

    fn admit_after_load(&mut self, index: RequestIndex) -> Result<(), Blocked> {
        let request = &self.table.requests[index];
        let allocation = request.allocation.as_ref().ok_or(Blocked::NotEligible)?;
        let shared_prefix_end = allocation.shared_prefix_end;
        let chunk = self.first_chunk(request, request.computed(), u32::MAX, shared_prefix_end)?;
        let table = &mut *self.table;
        let watermark_blocks = table.watermark_blocks();
        let new_states =
            table
                .kv_cache
                .allocate_after_load(&mut table.requests[index], chunk, watermark_blocks);
        self.ran_out_of_blocks |= new_states.is_none();
        self.start_with(index, chunk, new_states.ok_or(Blocked::Memory)?);
        Ok(())
    }

    /// The chunk with which a request would start, if it has the tokens before `start`.
    fn first_chunk(
        &self,
        request: &Request,
        start: u32,
        limit: u32,
        shared_prefix_end: Option<u32>,
    ) -> Result<Chunk, Blocked> {
        let uncached = Chunk {
            start,
            tokens: request.num_tokens() - start,
        };
        if let Some(padded) = self.padded(uncached, limit) {
            if padded.tokens > self.budget() {
                return Err(Blocked::Budget);
            }
            if self.limit_chunk(request, padded, limit, shared_prefix_end) == Ok(padded) {
                return Ok(padded);
            }
        }
        if !self.config().enable_chunked_prefill && uncached.tokens > self.budget().min(limit) {
            return Err(Blocked::Budget);
        }
        self.limit_chunk(request, uncached, limit, shared_prefix_end)
    }

    /// A single token with dummy drafts after it, if it would join a step of decodes. All its requests
    /// then have one length, so the step keeps its graph.
    fn padded(&self, chunk: Chunk, limit: u32) -> Option<Chunk> {
        let config = self.config();
        if chunk.tokens > 1 || !config.pads_admissions() || self.continues_a_prefill {
            return None;
        }
        let padded = Chunk {
            start: chunk.start,
            tokens: 1 + config.num_speculative_tokens,
        };
        let has_decodes = self.table.steady.num_in_step() > 0
            || self.scheduled.iter().any(|each| !each.is_admission);
        let could_ever_fit = padded.tokens <= limit.min(config.max_num_batched_tokens);
        let pads_any_hit = config.cache_rules == CacheRules::Vllm035;
        let is_wanted = has_decodes || pads_any_hit && chunk.start > 0;
        (is_wanted && could_ever_fit && padded.end() < config.max_model_len).then_some(padded)
    }

    /// Takes a request that has the blocks for `chunk` from its queue into the step.
    fn start_with(&mut self, index: RequestIndex, chunk: Chunk, new_states: NewStates) {
        self.table.remove_from_its_list(index);
        let scheduled = self.commit_chunk(index, chunk, new_states);
        self.table.start_running(index, self.now());
        self.scheduled.push(ScheduledChunk {
            is_admission: true,
            ..scheduled
        });
    }
}

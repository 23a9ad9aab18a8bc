//! A step under construction: what a policy sees of it, and the checked moves that fill it.
//!
//! The moves that admit a request are in `admission.rs`. Those that consult a policy, such as
//! `preempt` and `advance_running`, are beside the trait in `policy/interface.rs`.

use std::cell::RefCell;

use crate::alignment::block_aligned_tokens;
use crate::allocation::NewStates;
use crate::batch::{Batch, ScheduledChunk};
use crate::blocked::Blocked;
use crate::config::{CacheRules, Config};
use crate::cost::{Chunk, StepCost, StepShape};
use crate::rank::Rank;
use crate::record::{Ending, Refusal};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::units::{Nanos, RequestId};

/// A step under construction. A policy builds it from checked moves, none of which can leak a block
/// or overspend.
pub struct Step<'a> {
    pub(crate) table: &'a mut RequestTable,
    pub(crate) scheduled: &'a mut Vec<ScheduledChunk>,
    cost: RefCell<&'a mut dyn StepCost>,
    now: Nanos,
    token_budget: u32,
    /// `long_prefill_token_threshold`, where it applies.
    max_chunk_tokens: u32,
    /// The time that the policy gave to [`Step::idle_until`].
    pub(crate) wake_at: Option<Nanos>,
    /// Whether a request that holds blocks has needed another when none was free.
    pub(crate) ran_out_of_blocks: bool,
    /// Whether a request that was running before this step has a chunk of its prefill in it.
    pub(crate) continues_a_prefill: bool,
    /// Whether the requests whose load has ended have had their turn.
    pub(crate) has_admitted_loaded: bool,
    /// Whether any of them has been given a running slot and no tokens.
    pub(crate) has_started_loaded: bool,
    /// The chunks that were in the step when a request last took blocks for a load. Its hit may be on
    /// blocks that they write.
    pub(crate) chunks_before_load: usize,
}

/// What a policy sees.
impl<'a> Step<'a> {
    pub(crate) fn new(
        table: &'a mut RequestTable,
        scheduled: &'a mut Vec<ScheduledChunk>,
        cost: &'a mut dyn StepCost,
        now: Nanos,
    ) -> Self {
        table.kv_cache.begin_step();
        table.encoder_cache.begin_step();
        table.start_received_requests(now);
        // vLLM 0.35 lifts the threshold for a request that has the engine to itself.
        let has_several_requests =
            table.num_running() + table.waiting.len() + table.loading.len() > 1;
        let has_threshold = has_several_requests && table.config.enable_chunked_prefill
            || table.config.cache_rules == CacheRules::Vllm026;
        let max_chunk_tokens = if has_threshold {
            table.config.long_prefill_limit()
        } else {
            u32::MAX
        };
        Self {
            token_budget: table.config.max_num_batched_tokens,
            table,
            scheduled,
            cost: RefCell::new(cost),
            now,
            max_chunk_tokens,
            wake_at: None,
            ran_out_of_blocks: false,
            continues_a_prefill: false,
            has_admitted_loaded: false,
            has_started_loaded: false,
            chunks_before_load: 0,
        }
    }

    /// The time at which the step is planned.
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// The scheduler's limits.
    pub fn config(&self) -> &Config {
        &self.table.config
    }

    /// Tokens that the step can still take: vLLM's `token_budget`.
    pub fn budget(&self) -> u32 {
        self.token_budget
    }

    /// Tokens that the free blocks, cached ones included, could hold.
    pub fn free_tokens(&self) -> u64 {
        u64::from(self.table.kv_cache.num_free_blocks()) * u64::from(self.config().block_size)
    }

    /// The steps since the policy last planned one, which it [was not asked](crate::Policy::can_skip) to plan.
    pub fn skipped_steps(&self) -> u32 {
        self.table.steady.num_without_policy
    }

    /// How many requests have a running slot.
    pub fn num_running(&self) -> usize {
        self.table.num_running()
    }

    /// The running requests, in order of admission. A policy that [can be skipped](crate::Policy::can_skip)
    /// may not be shown those that only decode.
    pub fn running(&self) -> impl DoubleEndedIterator<Item = &Request> + ExactSizeIterator {
        let table = &*self.table;
        table.running.iter().map(|&index| &table.requests[index])
    }

    /// The queue, in order of rank.
    pub fn waiting(&self) -> impl DoubleEndedIterator<Item = &Request> + ExactSizeIterator {
        let table = &*self.table;
        table.waiting.values().map(|&index| &table.requests[index])
    }

    /// A request that is waiting or running.
    pub fn request(&self, id: RequestId) -> Option<&Request> {
        let index = self.waiting_or_running(id).ok()?;
        Some(&self.table.requests[index])
    }

    /// The first request of the queue that has no output in flight.
    pub fn head(&self) -> Option<&Request> {
        self.waiting()
            .find(|request| request.num_in_flight_tokens == 0)
    }

    /// The tokens that a waiting request would find in the GPU's prefix cache. For one that is
    /// swapped, those that it has on the host.
    pub fn cached_tokens(&self, request: &Request) -> u32 {
        if request.is_swapped() {
            return request.num_computed_tokens.min(request.num_tokens() - 1);
        }
        self.table.kv_cache.find_longest_hit(request).num_tokens
    }

    /// What a waiting request would have to compute before its next token.
    pub fn uncached(&self, request: &Request) -> Chunk {
        let start = self.cached_tokens(request);
        Chunk {
            start,
            tokens: request.num_tokens() - start,
        }
    }

    /// The requests that this step has preempted.
    pub fn preempted(&self) -> &[RequestId] {
        &self.table.preempted
    }

    /// Whether no request is in the step yet.
    pub fn is_empty(&self) -> bool {
        self.scheduled.is_empty() && self.table.steady.num_in_step() == 0
    }

    /// What the step holds so far. Add to it and pass it to [`Step::estimate`] to weigh a move.
    pub fn shape(&self) -> StepShape {
        let batch = Batch {
            table: self.table,
            scheduled: self.scheduled,
        };
        let mut shape = StepShape::default();
        batch.shape_into(&mut shape);
        shape
    }

    /// What the calibrated cost model expects a step of this shape to take.
    pub fn estimate(&self, shape: &StepShape) -> Nanos {
        self.cost.borrow_mut().step_time(shape)
    }
}

/// The moves.
impl Step<'_> {
    /// Gives a running request its next tokens, at most `limit` of them, and returns how many.
    pub fn advance(&mut self, id: RequestId, limit: u32) -> Result<u32, Blocked> {
        let index = self.waiting_or_running(id)?;
        let chunk = self.next_chunk(index, limit)?;
        self.schedule_running(index, chunk)?;
        Ok(chunk.tokens)
    }

    /// Moves a waiting request to the place of `rank` in the queue.
    pub fn rerank(&mut self, id: RequestId, rank: Rank) -> Result<(), Blocked> {
        let index = self.waiting_or_running(id)?;
        if !self.table.requests[index].is_waiting() {
            return Err(Blocked::NotEligible);
        }
        self.table.rerank(index, rank);
        Ok(())
    }

    /// Ends a request, waiting or running, as failed. Reports show `reason`.
    pub fn reject(&mut self, id: RequestId, reason: impl Into<String>) -> Result<(), Blocked> {
        let index = self.waiting_or_running(id)?;
        self.unschedule(index)?;
        self.refuse(index, Refusal::Other(reason.into()));
        Ok(())
    }

    /// If the step stays empty, asks to plan again at `time`, or sooner if a request arrives.
    pub fn idle_until(&mut self, time: Nanos) {
        self.wake_at = Some(time);
    }

    /// Runs `pass` over the running list, and advances the steady requests beside it.
    #[inline]
    pub(crate) fn with_steady_requests(
        &mut self,
        victim_is_last: bool,
        pass: impl FnOnce(&mut Self),
    ) {
        let is_round = self.table.prepare_round(self.token_budget, victim_is_last);
        if !is_round {
            return pass(self);
        }
        let tokens_each = self.table.steady.tokens_per_decode();
        let set_aside = self.table.steady.len() as u32 * tokens_each;
        self.table.steady.chunks_before_round = self.scheduled.len();
        self.token_budget -= set_aside;
        pass(self);
        if !self.table.steady.is_empty() {
            self.table.plan_round();
        }
        // The pass may have preempted some.
        self.token_budget += set_aside - self.table.steady.num_in_step() * tokens_each;
    }

    /// The row of a request that a policy may move.
    pub(crate) fn waiting_or_running(&self, id: RequestId) -> Result<RequestIndex, Blocked> {
        let index = self.table.index_of(id).ok_or(Blocked::NotEligible)?;
        match self.table.requests[index].status {
            RequestStatus::Waiting | RequestStatus::Running => Ok(index),
            _ => Err(Blocked::NotEligible),
        }
    }

    pub(crate) fn refuse(&mut self, index: RequestIndex, refusal: Refusal) {
        self.table.end(index, self.now, Ending::Refused(refusal));
    }

    /// The chunk that a running request would get in this step.
    #[inline(always)]
    pub(crate) fn next_chunk(&self, index: RequestIndex, limit: u32) -> Result<Chunk, Blocked> {
        let config = &self.table.config;
        let request = &self.table.requests[index];
        let allocation = request.allocation.as_deref().ok_or(Blocked::NotEligible)?;
        let num_drafts = if request.is_decoding {
            config.num_speculative_tokens
        } else {
            0
        };
        // The last token of a full context is sampled, but never fed back.
        let end =
            (request.num_tokens_with_placeholders() + num_drafts).min(config.max_model_len - 1);
        let start = request.num_computed_tokens;
        let is_in_step = request.last_scheduled_step == self.table.current_step;
        if must_wait_for_output(config, request) || end <= start || is_in_step {
            return Err(Blocked::NotEligible);
        }
        let wanted = Chunk {
            start,
            tokens: end - start,
        };
        self.limit_chunk(request, wanted, limit, allocation.shared_prefix_end)
    }

    /// Shortens `wanted` to what the budget, the states' alignment and the encoder allow.
    #[inline(always)]
    pub(crate) fn limit_chunk(
        &self,
        request: &Request,
        wanted: Chunk,
        limit: u32,
        shared_prefix_end: Option<u32>,
    ) -> Result<Chunk, Blocked> {
        let config = &self.table.config;
        let max_tokens = self.max_chunk_tokens.min(self.token_budget).min(limit);
        let mut chunk = Chunk {
            start: wanted.start,
            tokens: wanted.tokens.min(max_tokens),
        };
        if request.is_prefilling() {
            if chunk.tokens > 0 && config.caches_states() {
                let largest_chunk = config
                    .max_num_batched_tokens
                    .min(config.long_prefill_limit())
                    .min(limit);
                chunk.tokens =
                    block_aligned_tokens(config, request, chunk, largest_chunk, shared_prefix_end);
            }
            if config.enable_chunked_prefill && request.new.images.is_some() {
                let encoder_cache = &self.table.encoder_cache;
                chunk.tokens = encoder_cache.tokens_within_budget(config, request.images(), chunk);
            }
        }
        if chunk.tokens == 0 {
            return Err(Blocked::Budget);
        }
        Ok(chunk)
    }

    /// Allocates the blocks for a running request's chunk, and adds the chunk to the step.
    #[inline(always)]
    pub(crate) fn schedule_running(
        &mut self,
        index: RequestIndex,
        chunk: Chunk,
    ) -> Result<(), Blocked> {
        let table = &mut *self.table;
        let new_states = table
            .kv_cache
            .allocate_next_chunk(&mut table.requests[index], chunk)
            .ok_or(Blocked::Memory)?;
        let scheduled = self.commit_chunk(index, chunk, new_states);
        self.scheduled.push(scheduled);
        Ok(())
    }

    /// Charges a chunk to the budget, and moves its request on as if every draft will be accepted:
    /// vLLM's `_update_after_schedule`. The chunk's blocks are allocated.
    #[inline(always)]
    pub(crate) fn commit_chunk(
        &mut self,
        index: RequestIndex,
        chunk: Chunk,
        new_states: NewStates,
    ) -> ScheduledChunk {
        let table = &mut *self.table;
        let request = &mut table.requests[index];
        request.num_computed_tokens = chunk.end();
        request.num_in_flight_tokens += chunk.tokens;
        request.last_scheduled_step = table.current_step;
        if request.is_prefilling() {
            // A request that is being admitted starts to run only after this.
            self.continues_a_prefill |= request.status == RequestStatus::Running;
            if request.new.images.is_some() {
                let encoder_cache = &mut table.encoder_cache;
                encoder_cache.schedule(&table.config, index, request.images(), chunk);
            }
        }
        // The request's last token gives a sample, and so does each draft after it.
        let num_samples = (chunk.end() + 1).saturating_sub(request.num_tokens_with_placeholders());
        if num_samples > 0 {
            request.num_output_placeholders += num_samples;
            request.num_sampling_steps += 1;
            request.is_decoding = true;
        }
        self.token_budget -= chunk.tokens;
        ScheduledChunk {
            request: index,
            chunk,
            num_samples: num_samples as u8,
            new_states,
            is_admission: false,
        }
    }

    /// A request's part in this step so far.
    pub(crate) fn chunk_of(&self, index: RequestIndex) -> Option<ScheduledChunk> {
        self.scheduled
            .iter()
            .find(|each| each.request == index)
            .copied()
    }

    /// The tokens of a request that earlier steps have yet to compute.
    pub(crate) fn tokens_of_earlier_steps(&self, index: RequestIndex) -> u32 {
        let in_step = self.chunk_of(index);
        self.table.requests[index].num_in_flight_tokens
            - in_step.map_or(0, |each| each.chunk.tokens)
    }

    /// Takes a request that is about to lose its blocks out of this step, if it is in it. That is
    /// refused once a later admission has had a cache hit, which may be on blocks that the request
    /// was to write. Returns the chunk that it had.
    pub(crate) fn unschedule(
        &mut self,
        index: RequestIndex,
    ) -> Result<Option<ScheduledChunk>, Blocked> {
        let Some(position) = self
            .scheduled
            .iter()
            .rposition(|scheduled| scheduled.request == index)
        else {
            return Ok(None);
        };
        let had_cache_hit = |later: &ScheduledChunk| later.is_admission && later.chunk.start > 0;
        if position < self.chunks_before_load
            || self.scheduled[position + 1..].iter().any(had_cache_hit)
        {
            return Err(Blocked::NotEligible);
        }
        let taken_back = self.scheduled.remove(position);
        if position < self.table.steady.chunks_before_round {
            self.table.steady.chunks_before_round -= 1;
        }
        let ScheduledChunk {
            chunk, num_samples, ..
        } = taken_back;
        self.table.encoder_cache.unschedule(index);
        let request = &mut self.table.requests[index];
        self.table.kv_cache.uncache_from(request, chunk.start);
        request.num_computed_tokens = chunk.start;
        request.num_in_flight_tokens -= chunk.tokens;
        request.last_scheduled_step = 0;
        if num_samples > 0 {
            request.num_output_placeholders -= u32::from(num_samples);
            request.num_sampling_steps -= 1;
        }
        self.token_budget += chunk.tokens;
        Ok(Some(taken_back))
    }
}

/// Whether a request's next chunk needs the tokens in flight. With async scheduling it does not,
/// unless they are sure to reach `max_tokens`, which would make another step a waste.
#[inline(always)]
fn must_wait_for_output(config: &Config, request: &Request) -> bool {
    request.num_sampling_steps > 0
        && (!config.async_scheduling
            || request.output_len + request.num_sampling_steps >= request.max_tokens())
}

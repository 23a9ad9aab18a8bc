//! How running requests become [steady](crate::steady_decodes), how a step advances all of those at
//! once, and how they are caught up.

use crate::kv_cache::{BlockCount, KvCacheManager};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::steady_decodes::{Lag, Selection, SteadyDecodes};

/// For fewer steps, joining and catching up cost more than they save.
const MIN_SKIPPED_STEPS: u32 = 3;

impl RequestTable {
    /// Lets steps skip over steady requests, unless a limit on chunks would cut their drafts short.
    pub(crate) fn allow_skipping(&mut self) {
        let num_drafts = self.config.num_speculative_tokens;
        if num_drafts < self.config.long_prefill_limit() && !self.steady.is_allowed {
            let counts_blocks = self.kv_cache.can_count_blocks();
            let block_size = counts_blocks.then_some(self.config.block_size);
            self.steady.allow(block_size, num_drafts);
        }
    }

    /// Whether every running request could decode within `budget`.
    #[inline]
    fn has_budget_for_all(&self, budget: u32) -> bool {
        self.num_running() as u64 * u64::from(self.steady.tokens_per_decode()) <= budget.into()
    }

    /// Every request that has a running slot, in no particular order, and how far its counters are behind.
    pub(crate) fn running_with_lags(&self) -> impl Iterator<Item = (&Request, Lag)> {
        let up_to_date = self.running.iter().map(|&index| (index, Lag::default()));
        let all = up_to_date.chain(self.steady.lags());
        all.map(|(index, lag)| (&self.requests[index], lag))
    }

    /// Precedes a pass over the running requests, and catches up those whose place in it could matter,
    /// because `budget` or the blocks may not be enough for all. Returns whether the others get a token.
    ///
    /// If only the last admitted can be a victim, the others are safe unless they need a block themselves.
    #[inline]
    pub(crate) fn prepare_round(&mut self, budget: u32, victim_is_last: bool) -> bool {
        if self.steady.is_empty() || self.steady.is_in_step {
            return false;
        }
        if self.steady.has_one_due() {
            self.catch_up_due();
        }
        if !self.has_budget_for_all(budget) {
            self.catch_up(Selection::All);
        } else {
            // With a host tier a pass may end early, and leave later requests without a token.
            let at_risk = if victim_is_last && self.offloading.is_none() {
                Selection::Growing
            } else {
                Selection::All
            };
            let for_steady = self.steady.phases.blocks_for_next_round();
            let is_any_at_risk = for_steady > 0 || matches!(at_risk, Selection::All);
            if is_any_at_risk && !self.has_blocks_for_all(for_steady, budget) {
                self.catch_up(at_risk);
            }
        }
        !self.must_wait_for_round()
    }

    #[inline]
    fn must_wait_for_round(&self) -> bool {
        !self.config.async_scheduling && self.steady.has_round_in_flight()
    }

    /// Gives each steady request its next token. The blocks for that are free.
    #[inline]
    pub(crate) fn plan_round(&mut self) {
        let num_blocks = self.steady.phases.blocks_for_next_round();
        if num_blocks > 0 {
            self.kv_cache.reserve(num_blocks);
        }
        self.steady
            .plan_round(self.current_step, &mut self.requests);
    }

    /// Notes whether the steady requests are all that the next step has to deal with. A request in a
    /// transfer counts as waiting, which makes a router's score of the worker follow its blocks.
    #[inline]
    pub(crate) fn note_if_steady_alone(&mut self) {
        self.steady.are_alone = self.running.is_empty()
            && self.waiting.is_empty()
            && self.num_in_transfer == 0
            && !self.steady.is_empty()
            && self.has_budget_for_all(self.config.max_num_batched_tokens)
            && self.offloading.is_none()
            && !self.config.delays_new_requests()
            && self.preempted.is_empty()
            && self.encoder_cache.scheduled_tokens().next().is_none();
    }

    /// Plans a step without the policy, if it would hold the steady requests and nothing else.
    #[inline]
    pub(crate) fn plan_round_alone(&mut self) -> bool {
        let is_plain = self.steady.are_alone
            && !self.steady.has_one_due()
            && !self.must_wait_for_round()
            && self.steady.phases.blocks_for_next_round() <= self.kv_cache.num_free_blocks();
        if is_plain {
            self.count_step();
            self.plan_round();
            self.steady.num_without_policy += 1;
        }
        is_plain
    }

    #[inline]
    fn has_blocks_for_all(&self, for_steady: u32, budget: u32) -> bool {
        let mut needed = BlockCount {
            kv: for_steady,
            state: 0,
        };
        for &index in &self.running {
            let request = &self.requests[index];
            needed = needed + self.kv_cache.most_blocks_for_next_chunk(request, budget);
        }
        self.kv_cache.fits_with_watermark(needed, 0)
    }

    /// Follows a plan, and makes steady those of its requests that can be. They must all get their tokens
    /// in the same steps, so they join the others only in a round.
    #[inline]
    pub(crate) fn find_steady_requests(&mut self) {
        let can_join = self.steady.is_in_step || self.steady.is_empty();
        if self.steady.is_allowed && can_join && !self.running.is_empty() {
            self.make_steady();
        }
    }

    fn make_steady(&mut self) {
        let mut running = std::mem::take(&mut self.running);
        // A prefill may take all that is left of a step's budget, so none may come before a steady request.
        let mut is_behind_a_prefill = false;
        running.retain(|&index| {
            is_behind_a_prefill |= self.requests[index].is_prefilling();
            is_behind_a_prefill || !self.try_to_join(index)
        });
        self.running = running;
    }

    fn try_to_join(&mut self, index: RequestIndex) -> bool {
        let num_steps = self.num_steady_steps(&self.requests[index]);
        if num_steps < MIN_SKIPPED_STEPS || self.has_blocks_to_store(index) {
            return false;
        }
        if !self.steady.is_in_step {
            self.steady
                .plan_round(self.current_step, &mut self.requests);
        }
        self.steady.join(index, &mut self.requests, num_steps);
        true
    }

    /// For how many steps after this one a request is sure to be steady.
    #[inline]
    fn num_steady_steps(&self, request: &Request) -> u32 {
        if request.last_scheduled_step != self.current_step {
            return 0;
        }
        let counts_blocks = self.steady.phases.is_in_use();
        let max_output = request.max_tokens().min(request.new.hidden_stop);
        let final_len = request.prompt_len().saturating_add(max_output);
        // The step with this context samples the last token.
        let last_context = final_len.min(self.config.max_model_len) - 1;
        let end = last_context.min(self.kv_cache.end_of_steady_context(request, counts_blocks));
        end.saturating_sub(request.num_computed_tokens + 1) / self.steady.tokens_per_decode()
    }

    /// Whether the host tier has yet to take some of a request's blocks, which each step offers again.
    fn has_blocks_to_store(&self, index: RequestIndex) -> bool {
        let Some(offloading) = &self.offloading else {
            return false;
        };
        let cursor = offloading.requests.get(&index).map(|each| each.cursor);
        cursor.unwrap_or(0) < self.kv_cache.num_storable_entries(&self.requests[index])
    }

    #[inline(never)]
    fn catch_up_due(&mut self) {
        self.steady.remove_due(|steady, index, lag| {
            apply_lag(&mut self.requests[index], lag, steady, &mut self.kv_cache);
            self.running.push(index);
        });
        self.finish_catching_up();
    }

    /// Returns some steady requests to the running list. The step that is being planned must not have
    /// advanced them.
    #[cold]
    pub(crate) fn catch_up(&mut self, which: Selection) {
        self.steady.are_alone = false;
        self.steady.remove(which, |steady, index, lag| {
            apply_lag(&mut self.requests[index], lag, steady, &mut self.kv_cache);
            self.running.push(index);
        });
        self.finish_catching_up();
    }

    /// Makes the running list end with the request that was admitted last.
    pub(crate) fn catch_up_last_admitted(&mut self) {
        let last_listed = self.running.last();
        let listed_order = last_listed.map(|&index| self.requests[index].admission_order);
        if let Some(order) = self.steady.last_admitted()
            && Some(order) > listed_order
            && !self.steady.is_in_step
        {
            self.catch_up(Selection::AdmittedAs(order));
        }
    }

    fn finish_catching_up(&mut self) {
        self.steady.forget_caught_up(&self.requests);
        self.running
            .sort_unstable_by_key(|&index| self.requests[index].admission_order);
    }
}

/// Does to a request what the steps that skipped over it would have done.
fn apply_lag(
    request: &mut Request,
    lag: Lag,
    steady: &SteadyDecodes,
    kv_cache: &mut KvCacheManager,
) {
    let in_flight = lag.planned - lag.completed;
    request.status = RequestStatus::Running;
    request.last_scheduled_step = steady.planned.step;
    request.num_computed_tokens += lag.planned;
    request.num_in_flight_tokens += in_flight;
    request.num_output_placeholders += in_flight;
    request.num_sampling_steps += in_flight;
    request.output_len += lag.completed;
    if lag.completed > 0 {
        request.last_token = steady.completed.time;
    }
    if steady.phases.is_in_use() && lag.planned > 0 {
        // A plan offers all the tokens that are known. The end of a step does not offer its new one.
        let full_tokens = request.num_tokens() - u32::from(steady.completed.is_after_last_plan);
        kv_cache.catch_up(request, full_tokens);
    }
}

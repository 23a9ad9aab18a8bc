//! The trait that a policy implements, and the moves of a [`Step`] that consult a policy. The two
//! call each other, so they share a file.

use crate::batch::ScheduledChunk;
use crate::blocked::Blocked;
use crate::config::{CacheRules, PreemptionMode};
use crate::cost::Chunk;
use crate::output::NewTokens;
use crate::rank::Rank;
use crate::record::{Refusal, RequestRecord};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::step::Step;
use crate::units::RequestId;

/// The decisions of a scheduler. Each method has vLLM's behaviour as its default.
///
/// A policy must depend only on what it is shown (no clock, no unseeded randomness), or runs cannot
/// be replayed. It need not be careful otherwise: every move is checked, and if the policy stops
/// making progress the scheduler takes over.
pub trait Policy: Send {
    /// Where a request goes in the queue. Asked each time it joins: on arrival, and after a
    /// preemption.
    fn rank(&self, request: &Request) -> Rank {
        if request.preemptions() > 0 {
            Rank::FRONT
        } else {
            Rank::BACK
        }
    }

    /// Whom to preempt when a running request needs a block and none is free. With `None`, or a
    /// request that cannot be preempted, the one in need goes.
    fn victim(&self, step: &Step) -> Option<RequestId> {
        step.running().next_back().map(Request::id)
    }

    /// Whether a request that is being preempted is swapped out or computed again.
    fn preemption_mode(&self, _victim: &Request, step: &Step) -> PreemptionMode {
        step.config().preemption_mode
    }

    /// Builds a step.
    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if step.preempted().is_empty() {
            step.admit_waiting();
        }
    }

    /// Whether a simulation may skip over the requests that do nothing but decode, which makes it many
    /// times faster. It is asked once.
    ///
    /// Such requests are then advanced by [`Step::advance_running`] alone, and counted by
    /// [`Step::num_running`] and [`Step::shape`]. [`Step::running`], [`Step::request`] and
    /// [`Policy::on_tokens`] leave them out, and no move can name them. Only when that pass asks for a
    /// [victim](Policy::victim) are they all there. While there is no other request, [`Policy::plan`]
    /// [may not be called](Step::skipped_steps). So answer `true` if the policy only ranks, admits and
    /// chooses victims, and `false` if it reads how far a decode has got, or preempts by itself.
    fn can_skip(&self) -> bool {
        false
    }

    /// Whether [`Policy::victim`] is the default. A simulation that [skips](Policy::can_skip) then shows
    /// it only the request that was admitted last, which makes preemptions cheap.
    fn preempts_last_admitted(&self) -> bool {
        false
    }

    /// A new request is about to be ranked and queued. One that can never run is refused before.
    /// One that has migrated may have output already, and then goes on to run without an admission.
    fn on_arrival(&mut self, _request: &Request) {}

    /// A step has completed. The requests already count its tokens. A prefill worker gives none.
    fn on_tokens(&mut self, _tokens: NewTokens) {}

    /// A request that had arrived has left this worker, in whatever way.
    fn on_finish(&mut self, _record: &RequestRecord) {}
}

/// The moves that consult a policy.
impl Step<'_> {
    /// vLLM's first pass: advances the running requests in order of admission, and when blocks run
    /// short preempts whom `policy` names.
    pub fn advance_running(&mut self, policy: &(impl Policy + ?Sized)) {
        self.with_steady_requests(policy.preempts_last_admitted(), |step| {
            step.advance_running_list(policy)
        });
    }

    #[inline]
    fn advance_running_list(&mut self, policy: &(impl Policy + ?Sized)) {
        let mut position = 0;
        while position < self.table.running.len() && self.budget() > 0 {
            let index = self.table.running[position];
            if let Ok(chunk) = self.next_chunk(index, u32::MAX)
                && self.schedule_running(index, chunk).is_err()
            {
                position = self.preempt_until_it_fits(position, chunk, policy);
            } else {
                position += 1;
            }
        }
    }

    /// Frees a running request's memory and returns it to the queue, where `policy` ranks it. The
    /// request keeps its output, and computes everything again unless `policy`
    /// [has it swapped](Policy::preemption_mode). Tokens that it had in this step go back to the budget.
    pub fn preempt(
        &mut self,
        id: RequestId,
        policy: &(impl Policy + ?Sized),
    ) -> Result<(), Blocked> {
        let index = self.running_index(id)?;
        let taken_back = self.unschedule(index)?;
        self.preempt_unscheduled(index, taken_back, policy);
        Ok(())
    }

    /// Preempts a running request, and keeps its cache in the host tier until it is admitted again.
    /// Its blocks are free at once, but a step that takes any waits for the copy. A request that this
    /// step has admitted is not eligible.
    pub fn swap_out(
        &mut self,
        id: RequestId,
        policy: &(impl Policy + ?Sized),
    ) -> Result<(), Blocked> {
        let index = self.running_index(id)?;
        self.table.check_swap_out(index, self.chunk_of(index))?;
        let taken_back = self.unschedule(index)?;
        self.table.swap_out(index, taken_back);
        self.table
            .preempt(index, self.now(), |request| policy.rank(request));
        Ok(())
    }

    fn running_index(&self, id: RequestId) -> Result<RequestIndex, Blocked> {
        let index = self.waiting_or_running(id)?;
        match self.table.requests[index].status {
            RequestStatus::Running => Ok(index),
            _ => Err(Blocked::NotEligible),
        }
    }

    /// Preempts a request that is not in this step, in the way that `policy` prefers.
    fn preempt_unscheduled(
        &mut self,
        index: RequestIndex,
        taken_back: Option<ScheduledChunk>,
        policy: &(impl Policy + ?Sized),
    ) {
        let mode = policy.preemption_mode(&self.table.requests[index], self);
        if mode == PreemptionMode::Swap && self.table.check_swap_out(index, taken_back).is_ok() {
            self.table.swap_out(index, taken_back);
        }
        self.table
            .preempt(index, self.now(), |request| policy.rank(request));
    }

    /// Asks `policy` again for the rank of every waiting request. This takes time in proportion to
    /// the queue; [`Step::rerank`] moves one request.
    pub fn rerank_waiting(&mut self, policy: &(impl Policy + ?Sized)) {
        let waiting: Vec<RequestIndex> = self.table.waiting.values().copied().collect();
        for index in waiting {
            let rank = policy.rank(&self.table.requests[index]);
            self.table.rerank(index, rank);
        }
    }

    /// Preempts until the request at `position` of the running list gets its chunk, or has to go
    /// itself. Returns the position at which the pass goes on.
    #[cold]
    fn preempt_until_it_fits(
        &mut self,
        mut position: usize,
        chunk: Chunk,
        policy: &(impl Policy + ?Sized),
    ) -> usize {
        self.ran_out_of_blocks = true;
        let index = self.table.running[position];
        loop {
            if self.has_pool_to_itself(index) && !self.could_shed_states(index) {
                self.refuse(index, Refusal::OutgrewPool);
                return position;
            }
            self.table.catch_up_last_admitted();
            let chosen = self.position_of_victim(policy).unwrap_or(position);
            if self.must_complete_first(self.table.running[chosen]) {
                return self.table.running.len();
            }
            let (victim_position, taken_back) = match self.unschedule(self.table.running[chosen]) {
                Ok(taken_back) => (chosen, taken_back),
                Err(_) => (position, None),
            };
            let victim = self.table.running[victim_position];
            self.preempt_unscheduled(victim, taken_back, policy);
            if victim == index {
                return position;
            }
            if victim_position < position {
                position -= 1;
            }
            if self.schedule_running(index, chunk).is_ok() {
                return position + 1;
            }
        }
    }

    /// Whether no preemption, transfer or step in flight can give a running request more room.
    fn has_pool_to_itself(&self, index: RequestIndex) -> bool {
        self.table.num_running() == 1
            && self.table.num_in_transfer == 0
            && self.table.loading.is_empty()
            && self.table.num_ended_with_blocks == 0
            && self.table.requests[index].num_in_flight_tokens == 0
    }

    /// Whether a request that has had a token holds on to an old state, which it would not after a
    /// preemption.
    fn could_shed_states(&self, index: RequestIndex) -> bool {
        let request = &self.table.requests[index];
        let num_states = request
            .allocation
            .as_ref()
            .map(|held| held.states.positions.len());
        self.config().cache_rules != CacheRules::Basic
            && request.is_decoding
            && num_states > Some(1)
    }

    /// With a host tier, vLLM preempts no request that has a step in flight, and ends the pass instead.
    fn must_complete_first(&self, victim: RequestIndex) -> bool {
        self.table.offloading.is_some() && self.tokens_of_earlier_steps(victim) > 0
    }

    /// The place of the policy's victim in the running list. `None` if it names nobody there.
    fn position_of_victim(&self, policy: &(impl Policy + ?Sized)) -> Option<usize> {
        let victim = self.table.index_of(policy.victim(self)?)?;
        self.table.running.iter().position(|&other| other == victim)
    }
}

//! The running requests that steps skip over, kept as sums.
//!
//! A request is *steady* while each step would only give it one more token, and perhaps a block that
//! nobody can share. Its own counters then stand still, and those here count for all such requests at
//! once. It is caught up before any step in which more happens to it, so whatever is not mere counting is
//! done by the same code, in the same order, as without skipping. `skipping.rs` has those moves, and
//! `steady_drafts.rs` what differs with drafts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::block_phases::BlockPhases;
use crate::cost::StepShape;
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::steady_drafts::SteadyDrafts;
use crate::units::Nanos;

/// A *round* is a step that advances the steady requests. Rounds are numbered from 1.
#[derive(Default)]
pub(crate) struct SteadyDecodes {
    /// Whether requests may become steady at all.
    pub(crate) is_allowed: bool,
    /// Whether the scheduler has no other request to plan for, and nothing else to see to.
    pub(crate) are_alone: bool,
    /// The rounds that have been planned without the policy since it last planned.
    pub(crate) num_without_policy: u32,
    /// Whether the step that is being planned, or was planned last, is a round.
    pub(crate) is_in_step: bool,
    /// The chunks that the policy had put in that step before the steady requests.
    pub(crate) chunks_before_round: usize,
    pub(crate) planned: PlannedRound,
    pub(crate) completed: CompletedRound,
    /// The one that must be caught up soonest is on top.
    members: BinaryHeap<Reverse<SteadyRequest>>,
    /// The last round that may skip over that one.
    first_due: Option<u64>,
    /// The sum of the members' contexts, and the longest.
    context: u64,
    longest_context: u32,
    /// How often a request has been caught up.
    pub(crate) num_caught_up: u64,
    /// Requests that have been caught up, each with a round in flight that skipped over it.
    returned: Vec<(u64, RequestIndex)>,
    pub(crate) phases: BlockPhases,
    /// `None` without drafts.
    pub(crate) drafts: Option<Box<SteadyDrafts>>,
}

/// The round that was planned last.
#[derive(Default)]
pub(crate) struct PlannedRound {
    number: u64,
    /// The scheduler's number for its step.
    pub(crate) step: u32,
    /// The requests that it skips over, the sum of their contexts, and the longest.
    num_requests: u32,
    context: u64,
    longest_context: u32,
}

/// The round that completed last.
#[derive(Default)]
pub(crate) struct CompletedRound {
    number: u64,
    pub(crate) time: Nanos,
    /// The time since the round before.
    pub(crate) gap: Nanos,
    /// The requests that it skipped over and that were still steady; 0 once another step has completed.
    pub(crate) num_requests: u32,
    pub(crate) num_accepted_drafts: u32,
    /// Whether no round has been planned since.
    pub(crate) is_after_last_plan: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SteadyRequest {
    /// The last round that may skip over it.
    last_round: u64,
    /// The last round that did not.
    joined: u64,
    /// Its context in that round.
    context: u32,
    index: RequestIndex,
    admission_order: u64,
}

/// Some of the steady requests.
#[derive(Clone, Copy)]
pub(crate) enum Selection {
    All,
    /// Those that need a block in the next round.
    Growing,
    /// The one with this [admission order](Request::admission_order).
    AdmittedAs(u64),
}

/// How far a steady request's own counters are behind.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lag {
    /// The rounds that have skipped over it.
    pub(crate) planned: u32,
    /// Those of them that have completed.
    pub(crate) completed: u32,
}

impl SteadyDecodes {
    /// Lets requests become steady. With a `block_size`, they stay so when they need a new block.
    pub(crate) fn allow(&mut self, block_size: Option<u32>, num_drafts: u32) {
        self.is_allowed = true;
        self.phases = block_size.map(BlockPhases::new).unwrap_or_default();
        self.drafts = (num_drafts > 0).then(|| Box::new(SteadyDrafts::new(num_drafts)));
    }

    #[inline]
    pub(crate) fn tokens_per_decode(&self) -> u32 {
        let drafts = self.drafts.as_ref();
        drafts.map_or(1, |drafts| drafts.tokens_per_decode)
    }

    /// The requests with drafts that the step which was planned last skips over, in order of admission.
    #[inline]
    pub(crate) fn drafting_in_step(&self) -> &[RequestIndex] {
        match &self.drafts {
            Some(drafts) if self.is_in_step => drafts.newest_round(),
            _ => &[],
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    #[inline]
    pub(crate) fn has_round_in_flight(&self) -> bool {
        self.planned.number > self.completed.number
    }

    /// The requests that the step which is being planned, or was planned last, skips over.
    #[inline]
    pub(crate) fn num_in_step(&self) -> u32 {
        if self.is_in_step {
            self.planned.num_requests
        } else {
            0
        }
    }

    /// Adds those requests to the step's `shape`.
    #[inline]
    pub(crate) fn add_to(&self, shape: &mut StepShape) {
        if self.is_in_step {
            shape.decodes += self.planned.num_requests;
            shape.decode_tokens += self.planned.num_requests * self.tokens_per_decode();
            shape.samples += self.planned.num_requests * self.tokens_per_decode();
            shape.sampling += self.planned.num_requests;
            shape.decode_context += self.planned.context;
            shape.longest_context = shape.longest_context.max(self.planned.longest_context);
        }
    }

    /// In no particular order.
    pub(crate) fn lags(&self) -> impl Iterator<Item = (RequestIndex, Lag)> {
        let members = self.members.iter();
        members.map(|Reverse(member)| (member.index, self.lag_of(member)))
    }

    /// The context that a request has now, if it has no drafts.
    fn context_of(&self, member: &SteadyRequest) -> u32 {
        member.context + (self.planned.number - member.joined) as u32
    }

    fn lag_of(&self, member: &SteadyRequest) -> Lag {
        if self.drafts.is_some() {
            return Lag::default();
        }
        Lag {
            planned: (self.planned.number - member.joined) as u32,
            completed: self.completed.number.saturating_sub(member.joined) as u32,
        }
    }

    /// Makes a request steady for at most `num_rounds` after this one.
    pub(crate) fn join(&mut self, index: RequestIndex, table: &mut [Request], num_rounds: u32) {
        if let Some(drafts) = &mut self.drafts {
            drafts.insert(index, table);
        }
        let request = &mut table[index];
        request.status = RequestStatus::Steady;
        let context = request.num_computed_tokens;
        let member = SteadyRequest {
            last_round: self.planned.number + u64::from(num_rounds),
            joined: self.planned.number,
            context,
            index,
            admission_order: request.admission_order,
        };
        self.members.push(Reverse(member));
        self.find_first_due();
        self.context += u64::from(context);
        self.longest_context = self.longest_context.max(context);
        self.phases.add(context);
    }

    /// Whether some request must be caught up before the next round.
    #[inline]
    pub(crate) fn has_one_due(&self) -> bool {
        self.first_due == Some(self.planned.number)
    }

    fn find_first_due(&mut self) {
        self.first_due = self.members.peek().map(|Reverse(member)| member.last_round);
    }

    /// Removes the requests that must be caught up before the next round, and gives them to `take`.
    pub(crate) fn remove_due(&mut self, mut take: impl FnMut(&Self, RequestIndex, Lag)) {
        let mut has_longest_left = false;
        while self.has_one_due()
            && let Some(Reverse(member)) = self.members.pop()
        {
            has_longest_left |= self.leave(member, &mut take);
            self.find_first_due();
        }
        if has_longest_left {
            self.find_longest();
        }
    }

    /// The same for those that `which` names.
    pub(crate) fn remove(
        &mut self,
        which: Selection,
        mut take: impl FnMut(&Self, RequestIndex, Lag),
    ) {
        let mut members = std::mem::take(&mut self.members).into_vec();
        members.retain(|&Reverse(member)| {
            let is_selected = match which {
                Selection::All => true,
                Selection::Growing => self.phases.is_next(self.context_of(&member)),
                Selection::AdmittedAs(order) => member.admission_order == order,
            };
            if is_selected {
                self.leave(member, &mut take);
            }
            !is_selected
        });
        self.members = members.into();
        self.find_first_due();
        self.find_longest();
    }

    /// Follows a removal, once the requests have been caught up.
    pub(crate) fn forget_caught_up(&mut self, table: &[Request]) {
        if let Some(drafts) = &mut self.drafts {
            drafts.remove_caught_up(table);
        }
    }

    /// The highest [admission order](Request::admission_order) among the requests.
    pub(crate) fn last_admitted(&self) -> Option<u64> {
        let members = self.members.iter();
        members.map(|Reverse(member)| member.admission_order).max()
    }

    /// Returns whether the request had the longest context.
    fn leave(
        &mut self,
        member: SteadyRequest,
        take: &mut impl FnMut(&Self, RequestIndex, Lag),
    ) -> bool {
        self.num_caught_up += 1;
        let lag = self.lag_of(&member);
        let context = self.context_of(&member);
        self.context -= u64::from(context);
        self.phases.remove(context);
        let in_flight = (0..lag.planned - lag.completed).map(u64::from);
        self.returned
            .extend(in_flight.map(|age| (self.planned.number - age, member.index)));
        take(self, member.index, lag);
        context == self.longest_context
    }

    fn find_longest(&mut self) {
        let members = self.members.iter();
        let contexts = members.map(|Reverse(member)| self.context_of(member));
        self.longest_context = contexts.max().unwrap_or(0);
    }

    /// Makes the step with the number `step` a round.
    #[inline]
    pub(crate) fn plan_round(&mut self, step: u32, table: &mut [Request]) {
        self.is_in_step = true;
        self.completed.is_after_last_plan = false;
        self.phases.advance();
        if !self.is_empty() {
            self.context += self.len() as u64;
            self.longest_context += 1;
        }
        let (context, longest_context) = match &mut self.drafts {
            Some(drafts) => drafts.plan_round(table),
            None => (self.context, self.longest_context),
        };
        self.planned = PlannedRound {
            number: self.planned.number + 1,
            step,
            num_requests: self.len() as u32,
            context,
            longest_context,
        };
    }

    /// A step that is no round has completed.
    #[inline]
    pub(crate) fn complete_other_step(&mut self) {
        self.completed.num_requests = 0;
    }

    /// The oldest round, which skipped over `num_skipped` requests, has completed. Those of them that
    /// have been caught up since are left for [`SteadyDecodes::take_returned`].
    #[inline]
    pub(crate) fn complete_round(&mut self, now: Nanos, num_skipped: u32) {
        self.completed = CompletedRound {
            number: self.completed.number + 1,
            time: now,
            gap: now - self.completed.time,
            num_requests: num_skipped,
            num_accepted_drafts: 0,
            is_after_last_plan: true,
        };
    }

    /// With drafts, gives the requests of that round their `tokens`. Returns those that are no longer
    /// steady, which have yet to get theirs.
    #[inline]
    pub(crate) fn complete_drafts(
        &mut self,
        table: &mut [Request],
        tokens: &[u8],
    ) -> Vec<(RequestIndex, u8)> {
        let mut returned = Vec::new();
        if let Some(drafts) = &mut self.drafts {
            let total = drafts.complete_round(table, tokens, self.completed.time, &mut returned);
            self.completed.num_requests -= returned.len() as u32;
            self.completed.num_accepted_drafts = total - self.completed.num_requests;
        }
        returned
    }

    /// Whether [`SteadyDecodes::complete_round`] is all that the oldest round needs.
    #[inline]
    pub(crate) fn completes_by_counting(&self) -> bool {
        self.returned.is_empty() && self.drafts.is_none()
    }

    /// Takes a request that the round which has just completed skipped over, and that is no longer steady,
    /// with its one token.
    #[inline]
    pub(crate) fn take_returned(&mut self) -> Option<(RequestIndex, u8)> {
        let is_of_this_round = |&(round, _): &(u64, RequestIndex)| round == self.completed.number;
        let position = self.returned.iter().rposition(is_of_this_round)?;
        self.completed.num_requests -= 1;
        let (_, index) = self.returned.swap_remove(position);
        Some((index, 1))
    }
}

//! The running requests that steps skip over, kept as sums.
//!
//! A request is *steady* while each step would only give it one more token, and perhaps a block that
//! nobody can share. Its own counters then stand still, and those here count for all such requests at
//! once. It is caught up before any step in which more happens to it, so whatever is not mere counting is
//! done by the same code, in the same order, as without skipping. `skipping.rs` has those moves, and
//! `steady_drafts.rs` what differs with drafts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::cost::StepShape;
use crate::record::Emitted;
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
    /// Whether a round has completed since the last was planned.
    pub(crate) has_completed_since_plan: bool,
    /// The scheduler's number for the step that was the last round.
    pub(crate) last_step: u32,
    /// The chunks that the policy had put in that step before the steady requests.
    pub(crate) chunks_before_round: usize,
    /// The requests that the last round skipped over, and the sum and the longest of their contexts.
    num_in_round: u32,
    context_in_round: u64,
    longest_in_round: u32,
    /// The same for the requests that are steady now, after the last round.
    context: u64,
    longest_context: u32,
    rounds_planned: u64,
    rounds_completed: u64,
    /// When the last round completed.
    pub(crate) last_token: Nanos,
    /// The requests that the step which completed last has skipped over, their accepted drafts, and the
    /// time since their tokens before.
    num_emitted: u32,
    num_accepted: u32,
    gap: Nanos,
    /// The one that must be caught up soonest is on top.
    members: BinaryHeap<Reverse<SteadyRequest>>,
    /// Its last round, if there is one.
    first_due: Option<u64>,
    /// How often a request has been caught up.
    num_caught_up: u64,
    /// Requests that have been caught up, each with a round in flight that skipped over it.
    returned: Vec<(u64, RequestIndex)>,
    /// How many requests need a new block in a round, by its phase. Rounds go through as many phases as a
    /// block has tokens. Empty if requests are caught up for each block.
    growing: Vec<u32>,
    /// The phase of the next round.
    next_phase: usize,
    /// `None` without drafts.
    drafts: Option<Box<SteadyDrafts>>,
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
        self.growing = vec![0; block_size.unwrap_or(0) as usize];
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

    /// Whether requests stay steady when they need a new block.
    #[inline]
    pub(crate) fn counts_blocks(&self) -> bool {
        !self.growing.is_empty()
    }

    #[inline]
    pub(crate) fn has_round_in_flight(&self) -> bool {
        self.rounds_planned > self.rounds_completed
    }

    /// The requests that the step which is being planned, or was planned last, skips over.
    #[inline]
    pub(crate) fn num_in_step(&self) -> u32 {
        if self.is_in_step {
            self.num_in_round
        } else {
            0
        }
    }

    /// Adds those requests to the step's `shape`.
    #[inline]
    pub(crate) fn add_to(&self, shape: &mut StepShape) {
        if self.is_in_step {
            shape.decodes += self.num_in_round;
            shape.decode_tokens += self.num_in_round * self.tokens_per_decode();
            shape.samples += self.num_in_round * self.tokens_per_decode();
            shape.sampling += self.num_in_round;
            shape.decode_context += self.context_in_round;
            shape.longest_context = shape.longest_context.max(self.longest_in_round);
        }
    }

    /// In no particular order.
    pub(crate) fn lags(&self) -> impl Iterator<Item = (RequestIndex, Lag)> {
        let members = self.members.iter();
        members.map(|Reverse(member)| (member.index, self.lag_of(member)))
    }

    /// The context that a request has now, if it has no drafts.
    fn context_of(&self, member: &SteadyRequest) -> u32 {
        member.context + (self.rounds_planned - member.joined) as u32
    }

    fn lag_of(&self, member: &SteadyRequest) -> Lag {
        if self.drafts.is_some() {
            return Lag::default();
        }
        Lag {
            planned: (self.rounds_planned - member.joined) as u32,
            completed: self.rounds_completed.saturating_sub(member.joined) as u32,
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
            last_round: self.rounds_planned + u64::from(num_rounds),
            joined: self.rounds_planned,
            context,
            index,
            admission_order: request.admission_order,
        };
        self.members.push(Reverse(member));
        self.find_first_due();
        self.context += u64::from(context);
        self.longest_context = self.longest_context.max(context);
        if let Some(count) = self.growing_with(&member) {
            *count += 1;
        }
    }

    /// Whether some request must be caught up before the next round.
    #[inline]
    pub(crate) fn has_one_due(&self) -> bool {
        self.first_due == Some(self.rounds_planned)
    }

    fn find_first_due(&mut self) {
        self.first_due = self.members.peek().map(|Reverse(member)| member.last_round);
    }

    /// Removes the requests that must be caught up before the next round, and gives them to `take`.
    pub(crate) fn remove_due(&mut self, mut take: impl FnMut(&Self, RequestIndex, Lag)) {
        while self.has_one_due()
            && let Some(Reverse(member)) = self.members.pop()
        {
            self.leave(member, &mut take);
            self.find_first_due();
        }
        self.find_longest();
    }

    /// The same for those that `which` names.
    pub(crate) fn remove(
        &mut self,
        which: Selection,
        mut take: impl FnMut(&Self, RequestIndex, Lag),
    ) {
        let block_size = self.growing.len() as u64;
        let rounds_planned = self.rounds_planned;
        let is_selected = |Reverse(member): &mut Reverse<SteadyRequest>| match which {
            Selection::All => true,
            Selection::Growing => {
                let context = u64::from(member.context) + rounds_planned - member.joined;
                context.checked_rem(block_size) == Some(0)
            }
            Selection::AdmittedAs(order) => member.admission_order == order,
        };
        let mut members = std::mem::take(&mut self.members).into_vec();
        for Reverse(member) in members.extract_if(.., is_selected) {
            self.leave(member, &mut take);
        }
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

    fn leave(&mut self, member: SteadyRequest, take: &mut impl FnMut(&Self, RequestIndex, Lag)) {
        self.num_caught_up += 1;
        let lag = self.lag_of(&member);
        let context = self.context_of(&member);
        self.context -= u64::from(context);
        if context == self.longest_context {
            self.longest_context = 0;
        }
        if let Some(count) = self.growing_with(&member) {
            *count -= 1;
        }
        let in_flight = (0..lag.planned - lag.completed).map(u64::from);
        self.returned
            .extend(in_flight.map(|age| (self.rounds_planned - age, member.index)));
        take(self, member.index, lag);
    }

    /// Finds the longest context again, if the request that had it has been removed.
    fn find_longest(&mut self) {
        if self.longest_context == 0 {
            let members = self.members.iter();
            let contexts = members.map(|Reverse(member)| self.context_of(member));
            self.longest_context = contexts.max().unwrap_or(0);
        }
    }

    /// The count of the requests that need their blocks in the same rounds as `member`.
    fn growing_with(&mut self, member: &SteadyRequest) -> Option<&mut u32> {
        let block_size = self.growing.len() as u32;
        let context = self.context_of(member);
        let room_in_last_block = block_size - context.checked_rem(block_size)?;
        let phase = (self.next_phase as u32 + room_in_last_block) % block_size;
        Some(&mut self.growing[phase as usize])
    }

    /// The blocks that the next round takes.
    #[inline]
    pub(crate) fn blocks_for_next_round(&self) -> u32 {
        self.growing.get(self.next_phase).copied().unwrap_or(0)
    }

    /// Makes the step with the number `step` a round.
    #[inline]
    pub(crate) fn plan_round(&mut self, step: u32, table: &mut [Request]) {
        self.is_in_step = true;
        self.has_completed_since_plan = false;
        self.last_step = step;
        self.rounds_planned += 1;
        self.next_phase += 1;
        if self.next_phase >= self.growing.len() {
            self.next_phase = 0;
        }
        self.context += self.len() as u64;
        self.longest_context += u32::from(!self.is_empty());
        self.num_in_round = self.len() as u32;
        (self.context_in_round, self.longest_in_round) = match &mut self.drafts {
            Some(drafts) => drafts.plan_round(table),
            None => (self.context, self.longest_context),
        };
    }

    /// A step that is no round has completed.
    #[inline]
    pub(crate) fn complete_other_step(&mut self) {
        self.num_emitted = 0;
    }

    /// The oldest round, which skipped over `num_skipped` requests, has completed. Those of them that
    /// have been caught up since are left for [`SteadyDecodes::take_returned`].
    #[inline]
    pub(crate) fn complete_round(&mut self, now: Nanos, num_skipped: u32) {
        self.rounds_completed += 1;
        self.has_completed_since_plan = true;
        self.num_emitted = num_skipped;
        self.gap = now - self.last_token;
        self.last_token = now;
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
            let total = drafts.complete_round(table, tokens, self.last_token, &mut returned);
            self.num_emitted -= returned.len() as u32;
            self.num_accepted = total - self.num_emitted;
        }
        returned
    }

    /// Whether [`SteadyDecodes::complete_round`] is all that the oldest round needs.
    #[inline]
    pub(crate) fn completes_by_counting(&self) -> bool {
        self.returned.is_empty() && self.drafts.is_none()
    }

    /// Takes a request that the round which has just completed skipped over, and that is no longer steady.
    #[inline]
    pub(crate) fn take_returned(&mut self) -> Option<RequestIndex> {
        let is_of_this_round = |&(round, _): &(u64, RequestIndex)| round == self.rounds_completed;
        let position = self.returned.iter().rposition(is_of_this_round)?;
        self.num_emitted -= 1;
        Some(self.returned.swap_remove(position).1)
    }

    /// What the step that completed last has given the steady requests, if anything.
    #[inline]
    pub(crate) fn tokens<'a>(&'a self, requests: &'a [Request]) -> Option<SteadyTokens<'a>> {
        (self.num_emitted > 0).then_some(SteadyTokens {
            steady: self,
            requests,
        })
    }
}

/// The tokens that a step has given to the requests that it [skipped over](crate::Cluster::skip_steps), all
/// after the same gap.
#[derive(Clone, Copy)]
pub struct SteadyTokens<'a> {
    steady: &'a SteadyDecodes,
    requests: &'a [Request],
}

impl SteadyTokens<'_> {
    /// How many requests there are.
    #[inline]
    pub fn count(&self) -> u32 {
        self.steady.num_emitted
    }

    /// Their tokens: one each, and their accepted drafts.
    #[inline]
    pub fn total(&self) -> u32 {
        self.steady.num_emitted + self.steady.num_accepted
    }

    /// The time since their previous tokens.
    #[inline]
    pub fn gap(&self) -> Nanos {
        self.steady.gap
    }

    /// Two steps of one worker that agree in this have skipped over the same requests.
    #[inline]
    pub fn membership(&self) -> (u64, u32) {
        let drafts = self.steady.drafts.as_ref();
        let num_changes = drafts.map_or(0, |drafts| drafts.num_changes);
        (self.steady.num_caught_up + num_changes, self.count())
    }

    /// Each request's tokens, in no particular order.
    pub fn to_vec(&self) -> Vec<Emitted> {
        let emitted = |index: RequestIndex| {
            let request = &self.requests[index];
            Emitted::new(
                request.id(),
                1 + request.num_accepted_drafts,
                Some(self.gap()),
            )
        };
        if let Some(drafts) = &self.steady.drafts {
            return drafts.last_round.iter().copied().map(emitted).collect();
        }
        let with_token = self.steady.lags().filter(|(_, lag)| lag.completed > 0);
        with_token.map(|(index, _)| emitted(index)).collect()
    }
}

//! [Steady requests](crate::steady_decodes) with drafts. Chance decides how far each gets in a step, so
//! no sum can stand for them. Their own counters are kept up instead, by loops that check nothing.

use std::collections::VecDeque;

use crate::request::{Request, RequestIndex, RequestStatus};
use crate::units::Nanos;

pub(crate) struct SteadyDrafts {
    /// A request's token and its drafts.
    pub(crate) tokens_per_decode: u32,
    /// In order of admission, which is the order in which a driver draws for them.
    requests: Vec<RequestIndex>,
    /// Those of each round in flight, the oldest first.
    rounds: VecDeque<Vec<RequestIndex>>,
    /// Those of the round that completed last, and that were still steady then.
    pub(crate) last_round: Vec<RequestIndex>,
    /// How often that has differed from the one before.
    pub(crate) num_changes: u64,
    /// A buffer for the next round.
    spare: Vec<RequestIndex>,
}

impl SteadyDrafts {
    pub(crate) fn new(num_drafts: u32) -> Self {
        Self {
            tokens_per_decode: 1 + num_drafts,
            requests: Vec::new(),
            rounds: VecDeque::new(),
            last_round: Vec::new(),
            num_changes: 0,
            spare: Vec::new(),
        }
    }

    pub(crate) fn insert(&mut self, index: RequestIndex, table: &[Request]) {
        let position = num_admitted_before(&self.requests, index, table);
        self.requests.insert(position, index);
    }

    /// Forgets the requests that are no longer steady.
    pub(crate) fn remove_caught_up(&mut self, table: &[Request]) {
        self.requests
            .retain(|&index| table[index].status == RequestStatus::Steady);
    }

    /// The requests of the round that was planned last.
    pub(crate) fn newest_round(&self) -> &[RequestIndex] {
        self.rounds.back().map_or(&[], Vec::as_slice)
    }

    /// Moves each request on as if all its drafts will be accepted. Returns the sum of their contexts,
    /// and the longest.
    pub(crate) fn plan_round(&mut self, table: &mut [Request]) -> (u64, u32) {
        let mut total = 0;
        let mut longest = 0;
        for &index in &self.requests {
            let request = &mut table[index];
            request.num_computed_tokens += self.tokens_per_decode;
            request.num_in_flight_tokens += self.tokens_per_decode;
            request.num_output_placeholders += self.tokens_per_decode;
            request.num_sampling_steps += 1;
            total += u64::from(request.num_computed_tokens);
            longest = longest.max(request.num_computed_tokens);
        }
        let mut round = std::mem::take(&mut self.spare);
        round.clone_from(&self.requests);
        self.rounds.push_back(round);
        (total, longest)
    }

    /// Gives each request of the oldest round its `tokens`, and returns how many those were in all. One that
    /// is no longer steady is left to the caller, in `returned`.
    pub(crate) fn complete_round(
        &mut self,
        table: &mut [Request],
        tokens: &[u8],
        now: Nanos,
        returned: &mut Vec<(RequestIndex, u8)>,
    ) -> u32 {
        let mut round = self.rounds.pop_front().expect("a round is in flight");
        assert_eq!(
            round.len(),
            tokens.len(),
            "an outcome answers each skipped request"
        );
        let mut total = 0;
        for (&index, &sampled) in round.iter().zip(tokens) {
            let request = &mut table[index];
            if request.status != RequestStatus::Steady {
                returned.push((index, sampled));
                continue;
            }
            request.num_in_flight_tokens -= self.tokens_per_decode;
            request.roll_back_rejected(self.tokens_per_decode, sampled.into());
            request.output_len += u32::from(sampled);
            request.last_token = now;
            total += u32::from(sampled);
        }
        if !returned.is_empty() {
            round.retain(|&index| table[index].status == RequestStatus::Steady);
        }
        self.num_changes += u64::from(round != self.last_round);
        self.spare = std::mem::replace(&mut self.last_round, round);
        total
    }
}

/// How many of `requests`, which are in order of admission, were admitted before the one at `index`.
pub(crate) fn num_admitted_before(
    requests: &[RequestIndex],
    index: RequestIndex,
    table: &[Request],
) -> usize {
    let order = table[index].admission_order;
    requests.partition_point(|&other| table[other].admission_order < order)
}

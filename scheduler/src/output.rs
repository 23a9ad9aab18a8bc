//! The output of a step, and how it is applied to the requests: vLLM's `update_from_output`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::batch::{Batch, ScheduledChunk, Sequence};
use crate::record::{Emitted, Ending};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::steady_decodes::Selection;
use crate::time_split::Phase;
use crate::units::{BlockHash, Nanos, RequestId};

/// What a step gave one of its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampled {
    /// Tokens: 0 for an unfinished prefill, else 1 plus the accepted drafts.
    pub tokens: u8,
    /// The last of them is a stop token.
    pub stop: bool,
}

/// The result of running a [`Batch`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(alias = "ModelRunnerOutput")]
pub struct Outcome {
    /// One answer per sequence, in the batch's order.
    pub sampled: Vec<Sampled>,
    /// The hash of each block that these tokens filled, for drivers that let others reuse generated
    /// text. With [a lookahead](crate::Config::hash_lookahead), it comes with the token after the block.
    pub hashes: Vec<(RequestId, BlockHash)>,
    /// The tokens of each request [with drafts that the step skipped over](Batch::skipped_with_drafts): 1 plus
    /// those that are accepted.
    #[serde(skip)]
    pub skipped: Vec<u8>,
}

impl Outcome {
    /// One token for each sequence that samples, and no stop.
    pub fn plain(batch: &Batch) -> Self {
        let answer = |sequence: Sequence| Sampled {
            tokens: u8::from(sequence.samples() > 0),
            stop: false,
        };
        Self {
            sampled: batch.sequences().map(answer).collect(),
            hashes: Vec::new(),
            skipped: vec![1; batch.skipped_with_drafts().len()],
        }
    }
}

/// The tokens that a step has given: each request that got any, and how many.
#[derive(Clone)]
pub struct NewTokens<'a> {
    requests: &'a Vec<Request>,
    /// Both are in the order of the step's requests.
    batch: std::slice::Iter<'a, ScheduledChunk>,
    emitted: std::slice::Iter<'a, Emitted>,
}

impl<'a> NewTokens<'a> {
    /// No request may have been added since the step completed, since it could take the row of one
    /// that ended.
    pub(crate) fn new(
        table: &'a RequestTable,
        batch: &'a [ScheduledChunk],
        emitted: &'a [Emitted],
    ) -> Self {
        Self {
            requests: &table.requests,
            batch: batch.iter(),
            emitted: emitted.iter(),
        }
    }
}

impl<'a> Iterator for NewTokens<'a> {
    type Item = (&'a Request, u32);

    fn next(&mut self) -> Option<Self::Item> {
        let emitted = self.emitted.next()?;
        let requests = self.requests;
        let mut in_step = self.batch.by_ref().map(|each| &requests[each.request]);
        let request = in_step.find(|request| request.id() == emitted.id)?;
        Some((request, emitted.tokens))
    }
}

impl RequestTable {
    /// Applies the outcome of a step, and adds to `emitted` the tokens that go to clients.
    pub(crate) fn apply_output(
        &mut self,
        batch: &[ScheduledChunk],
        outcome: &Outcome,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) {
        for &(id, hash) in &outcome.hashes {
            self.append_block_hash(id, hash);
        }
        for (scheduled, &sampled) in batch.iter().zip(&outcome.sampled) {
            self.complete_chunk(scheduled, sampled, now, emitted);
        }
        if !self.migrations.pausing.is_empty() {
            self.send_off_paused_requests(now);
        }
    }

    /// Applies what a step has given the requests that it skipped over, if it is a round of that many.
    /// Those that are no longer steady get their tokens as any other request does. It returns those
    /// that have been cancelled since, and whose blocks wait for this step.
    #[inline]
    pub(crate) fn apply_steady_output(
        &mut self,
        num_skipped: Option<u32>,
        outcome: &Outcome,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) -> Vec<RequestIndex> {
        let mut ended = Vec::new();
        let Some(num_skipped) = num_skipped else {
            self.steady.complete_other_step();
            return ended;
        };
        self.steady.complete_round(now, num_skipped);
        let mut with_drafts = self
            .steady
            .complete_drafts(&mut self.requests, &outcome.skipped);
        while let Some((index, tokens)) = with_drafts.pop().or_else(|| self.steady.take_returned())
        {
            let request = &self.requests[index];
            if request.status == RequestStatus::Finished && request.allocation.is_some() {
                ended.push(index);
                continue;
            }
            let scheduled = ScheduledChunk::skipped(index, self.steady.tokens_per_decode());
            let sampled = Sampled {
                tokens,
                stop: false,
            };
            self.complete_chunk(&scheduled, sampled, now, emitted);
        }
        ended
    }

    /// Adds one of those to its step, where it would have been without skipping. The order in which
    /// blocks are freed is the order of their eviction.
    #[cold]
    pub(crate) fn put_in_its_place(
        &self,
        index: RequestIndex,
        batch: &mut Vec<ScheduledChunk>,
        outcome: &mut Outcome,
        chunks_before_round: u32,
    ) {
        let order_of = |index: RequestIndex| self.requests[index].admission_order;
        let first = (chunks_before_round as usize).min(batch.len());
        let is_earlier = |other: &ScheduledChunk| order_of(other.request) < order_of(index);
        let position = first + batch[first..].partition_point(is_earlier);
        batch.insert(
            position,
            ScheduledChunk::skipped(index, self.steady.tokens_per_decode()),
        );
        outcome.sampled.insert(position, Sampled::default());
    }

    /// Gives the next block of a request its hash. The driver has hashed every block before it.
    fn append_block_hash(&mut self, id: RequestId, hash: BlockHash) {
        if let Some(index) = self.index_of(id) {
            let hashes = self.requests[index].new.hashes.get_or_insert_default();
            Arc::make_mut(hashes).push(hash);
        }
    }

    #[inline(always)]
    fn complete_chunk(
        &mut self,
        scheduled: &ScheduledChunk,
        sampled: Sampled,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) {
        let index = scheduled.request;
        let request = &mut self.requests[index];
        request.num_in_flight_tokens -= scheduled.chunk.tokens;
        if request.status == RequestStatus::Finished {
            self.retire(index);
            return;
        }
        if is_plain_decode(request, scheduled, sampled, self.config.max_model_len) {
            request.roll_back_rejected(scheduled.num_samples.into(), sampled.tokens.into());
            emitted.push(append_output(request, sampled.tokens.into(), now));
            self.kv_cache.cache_completed_blocks(request);
            return;
        }
        if scheduled.num_samples == 0 {
            return;
        }
        if self.hands_over(&self.requests[index]) {
            // The token is dropped: the decode worker samples the first one.
            self.hold_for_transfer(index, now);
            return;
        }
        self.apply_sampled(index, scheduled.num_samples, sampled, now, emitted);
    }

    /// Gives a request the sampled tokens that it has room for, and ends it if they are its last.
    #[inline(never)]
    fn apply_sampled(
        &mut self,
        index: RequestIndex,
        num_planned: u8,
        sampled: Sampled,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) {
        if sampled.stop && self.requests[index].status == RequestStatus::Steady {
            self.catch_up(Selection::All);
        }
        let request = &mut self.requests[index];
        let num_sampled = u32::from(sampled.tokens.min(num_planned));
        let until_max_tokens = request.max_tokens() - request.output_len;
        let until_max_model_len = self.config.max_model_len - request.num_tokens();
        let num_kept = num_sampled.min(until_max_tokens).min(until_max_model_len);
        // A request that was preempted meanwhile gets its tokens, but has nothing to roll back.
        if request.has_cache() {
            request.roll_back_rejected(num_planned.into(), num_kept);
        }
        if num_kept == 0 {
            return;
        }

        emitted.push(append_output(request, num_kept, now));
        if request.allocation.is_some() {
            self.kv_cache.cache_completed_blocks(request);
        }
        if sampled.stop && num_kept == num_sampled {
            self.end(index, now, Ending::Stop);
        } else if num_kept == until_max_tokens {
            self.end(index, now, Ending::Length);
        } else if num_kept == until_max_model_len {
            self.end(index, now, Ending::ContextFull);
        }
    }
}

/// Whether a running request gets all that was sampled for it, and goes on. Most chunks are such, and skip the
/// checks of the others.
#[inline]
fn is_plain_decode(
    request: &Request,
    scheduled: &ScheduledChunk,
    sampled: Sampled,
    max_model_len: u32,
) -> bool {
    let tokens = u32::from(sampled.tokens);
    request.clock.phase == Phase::Decode
        && (1..=scheduled.num_samples).contains(&sampled.tokens)
        && !sampled.stop
        && request.output_len + tokens < request.max_tokens()
        && request.num_tokens() + tokens < max_model_len
}

#[inline]
fn append_output(request: &mut Request, num_tokens: u32, now: Nanos) -> Emitted {
    let gap = if request.clock.phase == Phase::Decode {
        Some(now - request.last_token)
    } else {
        begin_decoding(request, now)
    };
    request.last_token = now;
    request.output_len += num_tokens;
    Emitted::new(request.id(), num_tokens, gap)
}

/// For a request's first token, and its first after a preemption. Returns the time since its last.
#[cold]
fn begin_decoding(request: &mut Request, now: Nanos) -> Option<Nanos> {
    // A token that was in flight when its request was preempted does not end the preemption.
    if request.allocation.is_some() {
        request.clock.enter(Phase::Decode, now);
    }
    let gap = request.last_token().map(|last| now - last);
    if gap.is_none() {
        request.first_token = now;
    }
    gap
}

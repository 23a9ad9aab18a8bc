//! The output of a step, and how it is applied to the requests: vLLM's `update_from_output`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::batch::{Batch, ScheduledChunk, Sequence};
use crate::config::Role;
use crate::record::{Emitted, Ending};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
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
    /// text.
    pub hashes: Vec<(RequestId, BlockHash)>,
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
        }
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
    }

    /// Gives the next block of a request its hash. The driver has hashed every block before it.
    fn append_block_hash(&mut self, id: RequestId, hash: BlockHash) {
        if let Some(index) = self.index_of(id) {
            let hashes = self.requests[index].new.hashes.get_or_insert_default();
            Arc::make_mut(hashes).push(hash);
        }
    }

    #[inline]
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
            self.free_row_if_unused(index);
            return;
        }
        if scheduled.num_samples == 0 {
            return;
        }
        if self.config.role == Role::Prefill {
            // The token is dropped: the decode worker samples the first one.
            self.hold_for_transfer(index);
            return;
        }
        self.apply_sampled(index, scheduled.num_samples, sampled, now, emitted);
    }

    /// Gives a request the sampled tokens that it has room for, and ends it if they are its last.
    #[inline]
    fn apply_sampled(
        &mut self,
        index: RequestIndex,
        num_planned: u8,
        sampled: Sampled,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) {
        let request = &mut self.requests[index];
        let num_sampled = u32::from(sampled.tokens.min(num_planned));
        let until_max_tokens = request.max_tokens() - request.output_len;
        let until_max_model_len = self.config.max_model_len - request.num_tokens();
        let num_kept = num_sampled.min(until_max_tokens).min(until_max_model_len);
        // A request that was preempted meanwhile gets its tokens, but has nothing to roll back.
        let has_blocks = request.allocation.is_some();
        if has_blocks {
            roll_back_rejected(request, num_planned.into(), num_kept);
        }
        if num_kept == 0 {
            return;
        }

        emitted.push(append_output(request, num_kept, now));
        if has_blocks {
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

/// The step was planned as if it would give `num_planned` tokens, and gave `num_kept`.
#[inline]
fn roll_back_rejected(request: &mut Request, num_planned: u32, num_kept: u32) {
    request.num_output_placeholders -= num_planned;
    request.num_sampling_steps -= 1;
    request.num_computed_tokens -= num_planned - num_kept;
}

#[inline]
fn append_output(request: &mut Request, num_tokens: u32, now: Nanos) -> Emitted {
    let gap = request.last_token().map(|last| now - last);
    if gap.is_none() {
        request.first_token = now;
    }
    request.last_token = now;
    request.output_len += num_tokens;
    Emitted::new(request.id(), num_tokens, gap)
}

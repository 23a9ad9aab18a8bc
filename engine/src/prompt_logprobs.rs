//! The log probability of each token of a prompt, given those before it.
//!
//! A step has logits only for the rows that it samples from. For a prompt's other rows the output head runs again
//! afterwards, on the hidden states that the step has left, so a step without such a request pays nothing.

use std::sync::Arc;

use crate::error::Result;
use crate::logprobs::Logprobs;
use crate::non_finite::NonFinite;
use crate::request::Submission;
use crate::request_state::{BatchedRequest, CachedRequestState, RequestStates};
use crate::runner::Runner;

/// The first token of a prompt follows nothing, and so has no probability.
const FIRST_SCORED_POSITION: usize = 1;

/// What one step has found for one request.
pub(crate) struct ScoredChunk {
    pub(crate) request: Arc<Submission>,
    /// The place in the prompt of the first of `logprobs`.
    first_position: usize,
    logprobs: Vec<Logprobs>,
}

impl ScoredChunk {
    /// Adds what `so_far` lacks. After a preemption, a chunk goes over positions that have been scored before.
    pub(crate) fn add_to(self, so_far: &mut Vec<Logprobs>) {
        let next_position = FIRST_SCORED_POSITION + so_far.len();
        let num_known = next_position.checked_sub(self.first_position);
        let num_known = num_known.expect("a scored prompt finds no other's blocks in a cache");
        so_far.extend(self.logprobs.into_iter().skip(num_known));
    }
}

/// Scores the prompts' rows of the step that has just run. It overwrites that step's logits.
pub(crate) fn score_prompts(
    runner: &mut Runner,
    states: &mut RequestStates,
    batch: &[BatchedRequest],
) -> Result<Vec<ScoredChunk>> {
    let mut chunks = Vec::new();
    let mut first_row = 0;
    for BatchedRequest { id, segment, .. } in batch {
        let state = states.get_mut(*id);
        let request = state.request.clone();
        let first_position = segment.start as usize + 1;
        if let Some(num_top) = request.prompt_logprobs
            && first_position < request.prompt.len()
        {
            let end = (first_position + segment.tokens.len()).min(request.prompt.len());
            let following = &request.prompt[first_position..end];
            chunks.push(ScoredChunk {
                logprobs: score_rows(runner, state, first_row, following, num_top)?,
                first_position,
                request,
            });
        }
        first_row += segment.tokens.len() as u32;
    }
    Ok(chunks)
}

/// `following` has the token that follows each row, from `first_row` on.
fn score_rows(
    runner: &mut Runner,
    state: &mut CachedRequestState,
    first_row: u32,
    following: &[u32],
    num_top: usize,
) -> Result<Vec<Logprobs>> {
    let mut logprobs = Vec::with_capacity(following.len());
    for tokens in following.chunks(runner.max_logit_rows) {
        let start = first_row + logprobs.len() as u32;
        let rows: Vec<u32> = (start..).take(tokens.len()).collect();
        runner.run_output_head(&rows)?;
        for (index, &token) in tokens.iter().enumerate() {
            let logits = runner.logits(index)?;
            if !logits.iter().all(|logit| logit.is_finite()) {
                state.fail(NonFinite::Model.reason());
            }
            logprobs.push(Logprobs::new(&logits, token, num_top));
        }
    }
    Ok(logprobs)
}

//! Speculative decoding: after a step, the MTP head guesses the tokens that the next step verifies.
//!
//! The head's row at a position takes the hidden state there and the token after it, and drafts the token after that.
//! Its first pass covers all of the step's rows, which fills its own KV cache. Each further draft takes a pass with
//! one row for each request.

use std::cmp::Reverse;

use twinfer_model::backend::Segment;
use twinfer_scheduler::Config;

use crate::error::Result;
use crate::forward::Hidden;
use crate::non_finite::NonFinite;
use crate::request::Token;
use crate::request_state::{BatchedRequest, RequestStates};
use crate::runner::Runner;

/// A request that has sampled in this step, and so gets drafts.
struct DraftingRequest {
    batched: BatchedRequest,
    /// The row of the first pass that has the request's newest token, and that row's position.
    row: u32,
    position: u32,
    /// The passes that the request takes part in, each of which gives it a draft.
    num_passes: u32,
}

/// Replaces the drafts of each request of `batch` that has sampled. `sampled` has the step's tokens, in the
/// scheduler's order, and gets the logits of the first draft where they are wanted.
pub(crate) fn propose_drafts(
    runner: &mut Runner,
    states: &mut RequestStates,
    mut batch: Vec<BatchedRequest>,
    sampled: &mut [Vec<Token>],
) -> Result<()> {
    shift_tokens(states, &mut batch);
    let input = states.model_input(&batch);
    let drafting = drafting_requests(&runner.config, states, batch);
    let rows: Vec<u32> = drafting.iter().map(|request| request.row).collect();
    let drafts = runner.draft(input, Hidden::Trunk, &rows)?;
    for (index, DraftingRequest { batched, .. }) in drafting.iter().enumerate() {
        let state = states.get_mut(batched.id);
        state.drafts = vec![state.token_or_fail(drafts[index], NonFinite::MtpHead)];
        if let Some(newest) = sampled[batched.scheduled_index].last_mut()
            && newest.logits.is_some()
        {
            newest.draft_logits = Some(runner.logits(index)?);
        }
    }

    for pass in 1..runner.config.num_speculative_tokens {
        let continuing = drafting.partition_point(|request| request.num_passes > pass);
        if continuing == 0 {
            break;
        }
        run_later_pass(runner, states, &drafting[..continuing], pass)?;
    }
    for request in &drafting {
        apply_prediction(states, &request.batched);
    }
    Ok(())
}

/// Gives each row the token that follows it. The rows of rejected drafts have none, and stay as they are.
fn shift_tokens(states: &RequestStates, batch: &mut [BatchedRequest]) {
    for BatchedRequest { id, segment, .. } in batch {
        let following = &states.get(*id).tokens[segment.start as usize + 1..];
        for (slot, &token) in segment.tokens.iter_mut().zip(following) {
            *slot = token;
        }
    }
}

/// A pass reads the hidden states of the pass before, row for row. The requests with the most passes therefore come
/// first, so that the others can be left off the end.
fn drafting_requests(
    config: &Config,
    states: &RequestStates,
    batch: Vec<BatchedRequest>,
) -> Vec<DraftingRequest> {
    let mut drafting = Vec::with_capacity(batch.len());
    let mut first_row = 0;
    for batched in batch {
        let segment = &batched.segment;
        let num_rows = segment.tokens.len() as u32;
        if segment.samples > 0 {
            let newest_token = states.get(batched.id).tokens.len() as u32 - 1;
            let position = newest_token - 1;
            // Each pass writes the cache at the next position, and no block lies past `max_model_len`. The drafts
            // that are missed there would never be verified.
            let room = segment.blocks.len() as u32 * config.block_size - position;
            drafting.push(DraftingRequest {
                row: first_row + position - segment.start,
                position,
                num_passes: config.num_speculative_tokens.min(room),
                batched,
            });
        }
        first_row += num_rows;
    }
    drafting.sort_by_key(|request| Reverse(request.num_passes));
    drafting
}

/// Adds a draft to each request, from its latest one. `pass` is the number of passes before this one.
fn run_later_pass(
    runner: &mut Runner,
    states: &mut RequestStates,
    drafting: &[DraftingRequest],
    pass: u32,
) -> Result<()> {
    let mut batch = Vec::with_capacity(drafting.len());
    for DraftingRequest {
        batched, position, ..
    } in drafting
    {
        let latest_draft = states.get(batched.id).drafts[pass as usize - 1];
        let segment = Segment {
            start: position + pass,
            tokens: vec![latest_draft],
            samples: 1,
            blocks: batched.segment.blocks.clone(),
            ..Segment::default()
        };
        batch.push(BatchedRequest {
            segment,
            ..*batched
        });
    }
    let every_row: Vec<u32> = (0..batch.len() as u32).collect();
    let drafts = runner.draft(states.model_input(&batch), Hidden::Head, &every_row)?;
    for (request, draft) in batch.iter().zip(drafts) {
        let state = states.get_mut(request.id);
        let draft = state.token_or_fail(draft, NonFinite::MtpHead);
        state.drafts.push(draft);
    }
    Ok(())
}

/// The client's own guess at the output takes the place of the head's drafts, as far as it goes.
fn apply_prediction(states: &mut RequestStates, request: &BatchedRequest) {
    let state = states.get_mut(request.id);
    let predicted = state
        .request
        .prediction
        .iter()
        .skip(state.num_output_tokens());
    for (draft, &token) in state.drafts.iter_mut().zip(predicted) {
        *draft = token;
    }
}

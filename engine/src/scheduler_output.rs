//! What passes between a scheduler and its worker's ranks in one step.

use std::sync::Arc;

use twinfer_model::backend::Segment;
use twinfer_scheduler::{BlockHash, BlockId, Outcome, RequestId, Sequence, StateAccess};

use crate::prompt_logprobs::ScoredChunk;
use crate::request::{Submission, Token};

/// A step, copied out of the scheduler so that the ranks' threads can run it while the next one is planned.
pub(crate) struct SchedulerOutput {
    pub(crate) requests: Vec<ScheduledRequest>,
    /// Images that the encoder cache drops after the step.
    pub(crate) evicted_images: Vec<BlockHash>,
}

/// What running a [`SchedulerOutput`] gave.
pub(crate) struct ModelRunnerOutput {
    pub(crate) outcome: Outcome,
    /// The sampled tokens, in the order of the scheduled requests.
    pub(crate) tokens: Vec<Token>,
    pub(crate) scored_chunks: Vec<ScoredChunk>,
    /// The requests whose tokens mean nothing, and why.
    pub(crate) failures: Vec<(Arc<Submission>, String)>,
    pub(crate) replayed_graph: bool,
}

/// A request's part in a step.
pub(crate) struct ScheduledRequest {
    pub(crate) id: RequestId,
    /// Whether this step took the request from the queue, for the first time or after a preemption.
    pub(crate) is_admitted: bool,
    /// The token ids are zeros here, since only a rank knows them, and only once the step before has run.
    pub(crate) segment: Segment,
    /// See [`Sequence::boundary_states`].
    pub(crate) boundary_states: Vec<(u32, Vec<u32>)>,
}

impl ScheduledRequest {
    pub(crate) fn new(sequence: Sequence) -> Self {
        let chunk = sequence.chunk();
        let mut segment = Segment {
            start: chunk.start,
            tokens: vec![0; chunk.tokens as usize],
            samples: sequence.samples(),
            blocks: block_numbers(sequence.kv_blocks()),
            ..Segment::default()
        };
        if let Some(states) = sequence.states() {
            segment.read = block_numbers(states.read.unwrap_or_default());
            segment.saves = state_saves(&states, chunk.tokens, sequence.samples());
        }
        let boundaries = sequence.boundary_states();
        Self {
            id: sequence.id(),
            is_admitted: sequence.is_admitted(),
            segment,
            boundary_states: boundaries
                .map(|(at, blocks)| (at, block_numbers(blocks)))
                .collect(),
        }
    }
}

/// After how many of a chunk's tokens a GDN state is saved, and where. The state after each draft is saved too, so
/// that the next step can go on from the last draft that is accepted.
fn state_saves(states: &StateAccess, tokens: u32, samples: u32) -> Vec<(u32, Vec<u32>)> {
    let before_drafts = tokens - samples.saturating_sub(1);
    let mut saves = Vec::new();
    if let Some((after, blocks)) = states.snapshot {
        saves.push((after, block_numbers(blocks)));
    }
    saves.push((before_drafts, block_numbers(states.write)));
    let blocks_of_drafts = states.drafts.chunks(states.write.len());
    for (after, blocks) in (before_drafts + 1..=tokens).zip(blocks_of_drafts) {
        saves.push((after, block_numbers(blocks)));
    }
    saves
}

pub(crate) fn block_numbers(blocks: &[BlockId]) -> Vec<u32> {
    blocks.iter().map(|block| block.0).collect()
}

//! The simulator's stand-in for a sampler: how many tokens each request of a batch gets, and whether it stops.

use rustc_hash::FxHashMap;
use twinfer_scheduler::{Batch, Outcome, RequestId, Sampled};

use crate::acceptance::Acceptance;

/// The tokens left to each request that stops before its `max_tokens`. The scheduler must not see these.
pub(crate) type EarlyStops = FxHashMap<RequestId, u32>;

/// Fills the empty `outcome` with what `batch` will give.
#[inline]
pub(crate) fn sample(
    batch: &Batch,
    acceptance: &mut Acceptance,
    early_stops: &mut EarlyStops,
    outcome: &mut Outcome,
) {
    let without_drafts = batch.sequences().map(|sequence| Sampled {
        tokens: u8::from(sequence.samples() > 0),
        stop: false,
    });
    outcome.sampled.extend(without_drafts);
    if !acceptance.has_drafts() && early_stops.is_empty() {
        return;
    }
    for (sequence, sampled) in batch.sequences().zip(&mut outcome.sampled) {
        if sampled.tokens == 0 {
            continue;
        }
        sampled.tokens += acceptance.draw(sequence.drafts());
        if let Some(tokens_left) = early_stops.get_mut(&sequence.id()) {
            cut_at_stop(sampled, tokens_left);
        }
    }
}

/// A step that was planned before the stop was known still samples one token, which the scheduler discards.
#[inline]
fn cut_at_stop(sampled: &mut Sampled, tokens_left: &mut u32) {
    let tokens = u32::from(sampled.tokens).min(*tokens_left).max(1);
    *tokens_left = tokens_left.saturating_sub(tokens);
    sampled.tokens = tokens as u8;
    sampled.stop = *tokens_left == 0;
}

//! The simulator's stand-in for a sampler: how many tokens each request of a batch gets, and whether it stops.

use rustc_hash::FxHashMap;
use twinfer_scheduler::{Arrival, Batch, Outcome, RequestId, Sampled, Sequence};

use crate::acceptance::Acceptance;

/// The requests that stop before their `max_tokens`. No policy may see these.
pub(crate) type EarlyStops = FxHashMap<RequestId, EarlyStop>;

pub(crate) struct EarlyStop {
    /// Without drafts, the step with this context samples the last token.
    last_context: u32,
    /// With drafts, a step's context is a guess, so the tokens are counted.
    tokens_left: u32,
}

impl EarlyStop {
    /// `None` for a request that runs to its `max_tokens`.
    pub(crate) fn of(arrival: &Arrival) -> Option<Self> {
        let final_len = arrival
            .request
            .prompt_len
            .saturating_add(arrival.output_len);
        (arrival.output_len < arrival.request.max_tokens).then_some(Self {
            last_context: final_len.saturating_sub(1),
            tokens_left: arrival.output_len,
        })
    }

    fn is_reached_by(&self, sequence: &Sequence) -> bool {
        let chunk = sequence.chunk();
        chunk.start + chunk.tokens >= self.last_context
    }

    /// A step that was planned before the stop was known still samples one token, which the scheduler discards.
    #[inline]
    fn cut_drafts(&mut self, sampled: &mut Sampled) {
        let tokens = u32::from(sampled.tokens).min(self.tokens_left).max(1);
        self.tokens_left = self.tokens_left.saturating_sub(tokens);
        sampled.tokens = tokens as u8;
        sampled.stop = self.tokens_left == 0;
    }
}

/// Writes what `batch` will give over `outcome`.
#[inline]
pub(crate) fn sample(
    batch: &Batch,
    acceptance: &mut Acceptance,
    early_stops: &mut EarlyStops,
    outcome: &mut Outcome,
) {
    outcome.sampled.clear();
    if acceptance.has_drafts() {
        sample_with_drafts(batch, acceptance, early_stops, outcome);
    } else if batch.sequences().len() > 0 {
        sample_without_drafts(batch, early_stops, outcome);
    }
}

fn sample_without_drafts(batch: &Batch, early_stops: &EarlyStops, outcome: &mut Outcome) {
    let sample_one = |sequence: Sequence| {
        let early_stop = early_stops.get(&sequence.id());
        let has_token = sequence.samples() > 0;
        Sampled {
            tokens: has_token.into(),
            stop: has_token && early_stop.is_some_and(|stop| stop.is_reached_by(&sequence)),
        }
    };
    outcome.sampled.extend(batch.sequences().map(sample_one));
}

/// Requests that the step skips over get the draws that they would have got in their places.
fn sample_with_drafts(
    batch: &Batch,
    acceptance: &mut Acceptance,
    early_stops: &mut EarlyStops,
    outcome: &mut Outcome,
) {
    outcome.skipped.clear();
    for (position, sequence) in batch.sequences().enumerate() {
        acceptance.draw_until(&mut outcome.skipped, batch.num_skipped_before(position));
        let mut sampled = Sampled::default();
        if sequence.samples() > 0 {
            sampled.tokens = 1 + acceptance.draw(sequence.drafts());
            if let Some(early_stop) = early_stops.get_mut(&sequence.id()) {
                early_stop.cut_drafts(&mut sampled);
            }
        }
        outcome.sampled.push(sampled);
    }
    acceptance.draw_until(&mut outcome.skipped, batch.skipped_with_drafts().len());
    if early_stops.is_empty() {
        return;
    }
    for (id, &tokens) in batch.skipped_with_drafts().zip(&outcome.skipped) {
        if let Some(early_stop) = early_stops.get_mut(&id) {
            early_stop.tokens_left -= u32::from(tokens);
        }
    }
}

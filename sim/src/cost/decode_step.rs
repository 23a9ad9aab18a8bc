//! A step of so many decodes, of which only the attention has to be priced each time.

use twinfer_scheduler::StepShape;

use super::time_breakdown::{TimeBreakdown, TimeCategory};
use crate::kernel::{Contexts, DecodeCurve};

/// Which pass of a step an attention kernel is in.
#[derive(Clone, Copy)]
pub(super) enum Pass {
    Trunk,
    FirstDraft,
    /// One token for each request, at the step's mean context.
    LaterDraft,
}

/// All the calls of one attention kernel in a step.
#[derive(Clone)]
pub(super) struct AttentionCalls {
    pub(super) curve: DecodeCurve,
    pub(super) pass: Pass,
    /// Their time in the step, over that of one call alone.
    pub(super) weight: f64,
    /// Whether the kernel model is this kernel's own, on this device.
    pub(super) has_own_model: bool,
}

#[derive(Clone)]
pub(super) struct DecodeStep {
    /// The device's time for all but `attention`.
    pub(super) rest: TimeBreakdown,
    pub(super) attention: Vec<AttentionCalls>,
}

impl DecodeStep {
    /// Adds the device's time for a step of this `shape` to `time`, and returns its microseconds.
    #[inline]
    pub(super) fn charge(&self, shape: &StepShape, time: &mut TimeBreakdown) -> f64 {
        let own_contexts = Contexts {
            total: shape.decode_context,
            longest: shape.longest_context,
        };
        *time = *time + self.rest;
        let mut total = self.rest.micros;
        for calls in &self.attention {
            let (contexts, category) = match calls.pass {
                Pass::Trunk => (own_contexts, TimeCategory::Attention),
                Pass::FirstDraft => (own_contexts, TimeCategory::Drafting),
                Pass::LaterDraft => (later_draft_contexts(shape), TimeCategory::Drafting),
            };
            let (alone, is_covered) = calls.curve.micros(contexts);
            let micros = calls.weight * alone;
            time.charge(category, micros);
            if !(calls.has_own_model && is_covered) {
                time.extrapolated += micros;
            }
            total += micros;
        }
        total
    }
}

/// A later pass of the MTP head has one token for each request that sampled, after the step's mean context.
pub(super) fn later_draft_contexts(shape: &StepShape) -> Contexts {
    let ends = shape
        .prefills
        .iter()
        .map(|chunk| chunk.start + chunk.tokens);
    let all_contexts = shape.decode_context + ends.map(u64::from).sum::<u64>();
    let mean_context = all_contexts / u64::from(shape.sequences().max(1));
    let longest = (mean_context as u32).saturating_add(1);
    Contexts {
        total: u64::from(longest) * u64::from(shape.sampling),
        longest,
    }
}

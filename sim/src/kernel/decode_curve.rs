//! The time of one attention kernel over a given number of decodes, as their contexts grow. Nearly every step needs
//! this and nothing else of the kernel models, so all that does not depend on the contexts is worked out once.

use twinfer_model::{Op, Operation, Ragged};

use super::grid::GridRow;
use super::kernel_model::{Coefficients, KernelModel};
use super::work::Work;
use crate::device::Device;

/// The contexts of a step's decodes.
#[derive(Clone, Copy)]
pub(crate) struct Contexts {
    pub(crate) total: u64,
    pub(crate) longest: u32,
}

#[derive(Clone)]
pub(crate) struct DecodeCurve {
    /// The batch with the longest contexts that count. A sliding window hides the rest.
    limit: Ragged,
    /// The demands for one token of the longest context, one of all contexts, and one pair of a query and a key.
    unit: Work,
    /// One over the number of sequences.
    per_sequence: f64,
    coefficients: Coefficients,
    corrections: GridRow,
}

impl DecodeCurve {
    /// The batch of `operation`, if it is the attention of decodes.
    pub(crate) fn batch_of(operation: &Operation) -> Option<Ragged> {
        match *operation {
            Operation::Op(Op::AttentionDecode { batch, .. }) => Some(batch),
            Operation::MlaDecode { batch, .. } => Some(batch),
            _ => None,
        }
    }

    /// `work` is that of the batch `limit`.
    pub(crate) fn new(
        work: Work,
        limit: Ragged,
        model: Option<&KernelModel>,
        device: &Device,
    ) -> Self {
        Self {
            limit,
            unit: Work {
                serial: work.serial / f64::from(limit.longest_context),
                streaming: work.streaming / limit.context as f64,
                compute: work.compute / limit.pairs as f64,
                ..work
            },
            per_sequence: f64::from(limit.sequences).recip(),
            coefficients: model.map_or(Coefficients::assumed(device), |model| model.coefficients),
            corrections: model.map_or(GridRow::flat(), |model| model.row_through(work.place)),
        }
    }

    /// The kernel's microseconds alone, which are no fewer than memory takes, and whether the size was measured.
    #[inline]
    pub(crate) fn micros(&self, contexts: Contexts) -> (f64, bool) {
        let limit = &self.limit;
        let context = contexts.total.min(limit.context) as i64 as f64;
        let pairs = contexts.total * u64::from(limit.longest_chunk);
        let work = Work {
            serial: self.unit.serial * f64::from(contexts.longest.min(limit.longest_context)),
            streaming: self.unit.streaming * context,
            compute: self.unit.compute * pairs.min(limit.pairs) as i64 as f64,
            ..self.unit
        };
        let mean_context = context * self.per_sequence;
        let (correction, is_covered) = self.corrections.at(mean_context);
        let modelled = self.coefficients.micros(&work) * correction;
        (modelled.max(work.streaming), is_covered)
    }
}

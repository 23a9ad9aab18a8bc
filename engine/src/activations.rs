//! The buffers that every step reuses. They never move, so captured steps stay valid.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use twinfer_model::backend::{Backend, Buffer, Column, Result, View};
use twinfer_model::layers::{Activation, RowCount, Slot};
use twinfer_model::{Dtype, Shard};

use crate::weights::RankWeights;

/// A buffer for each slot that the model's blocks use, and those that a pass shares with the host.
pub(crate) struct Activations {
    dtype: Dtype,
    slots: FxHashMap<Slot, Buffer>,
    /// The residual stream, in float32.
    pub(crate) residual: View,
    /// [`Slot::Update`]. Before a pass's first norm it holds the embeddings.
    pub(crate) update: View,
    /// [`Slot::Logits`].
    pub(crate) logits: View,
    /// The cosines and sines by which each row's queries and keys turn.
    pub(crate) angles: View,
    /// The rows that get logits after the trunk's pass: those that the MTP head drafts from, or those of a scored prompt.
    pub(crate) selected_rows: Column,
    /// The best token of each row of logits.
    pub(crate) best: Buffer,
    /// A token 0 for each row.
    pub(crate) zero_tokens: Column,
    /// A gate of 0 for each row.
    pub(crate) zero_gates: View,
}

impl Activations {
    /// Room for steps of up to `rows` tokens, of which up to `samples` need logits.
    pub(crate) fn new(
        backend: &mut dyn Backend,
        shard: &Shard,
        weights: &RankWeights,
        rows: usize,
        samples: usize,
    ) -> Result<Self> {
        let dtype = backend.info().activations;
        let mut slots = FxHashMap::default();
        for (slot, numbers) in slot_sizes(weights, rows, samples) {
            let bytes = numbers * slot_dtype(slot, dtype).width();
            let buffer = match slot {
                Slot::Temporary(_) | Slot::FloatTemporary(_) => backend.alloc_temporary(bytes)?,
                _ => backend.alloc(bytes)?,
            };
            slots.insert(slot, buffer);
        }
        let hidden = shard.model.hidden;
        let one_token_each = samples * size_of::<u32>();
        let zeros = backend.alloc(rows * size_of::<u32>())?;
        Ok(Self {
            dtype,
            residual: float_rows(backend, rows, hidden)?,
            update: View::new(slots[&Slot::Update], dtype, hidden),
            logits: View::new(slots[&Slot::Logits], Dtype::F32, shard.model.vocab),
            angles: float_rows(backend, rows, shard.attention.rotary.dims)?,
            selected_rows: Column {
                buffer: backend.alloc(one_token_each)?,
                offset: 0,
                stride: 1,
            },
            best: backend.alloc(one_token_each)?,
            zero_tokens: Column {
                buffer: zeros,
                offset: 0,
                stride: 1,
            },
            zero_gates: View::new(zeros, dtype, 1),
            slots,
        })
    }

    /// [`Slot::PartialLogits`], which only a model on several ranks has.
    pub(crate) fn partial_logits(&self) -> Option<View> {
        let &buffer = self.slots.get(&Slot::PartialLogits)?;
        Some(View {
            buffer,
            ..self.logits
        })
    }

    /// Where an activation lies. [`Slot::PreviousHidden`] has no buffer of its own, so the caller must replace it.
    pub(crate) fn view(&self, activation: Activation) -> View {
        let slot = activation.slot;
        let dtype = slot_dtype(slot, self.dtype);
        View::new(self.slots[&slot], dtype, activation.stride)
            .columns(activation.first_column, activation.width)
    }
}

/// The most numbers that any block puts in each slot.
fn slot_sizes(weights: &RankWeights, rows: usize, samples: usize) -> BTreeMap<Slot, usize> {
    let mut sizes = BTreeMap::new();
    for block in weights.blocks() {
        let rows = match block.rows {
            RowCount::Tokens | RowCount::TokensPerRank => rows,
            RowCount::Samples => samples,
        };
        for &(slot, width) in &block.slots {
            let size = sizes.entry(slot).or_insert(0);
            *size = (rows * width).max(*size);
        }
    }
    sizes.remove(&Slot::PreviousHidden);
    sizes
}

fn slot_dtype(slot: Slot, activations: Dtype) -> Dtype {
    if slot.is_float32() {
        Dtype::F32
    } else {
        activations
    }
}

fn float_rows(backend: &mut dyn Backend, rows: usize, width: usize) -> Result<View> {
    let buffer = backend.alloc(rows * width * size_of::<f32>())?;
    Ok(View::new(buffer, Dtype::F32, width))
}

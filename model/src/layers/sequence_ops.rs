//! The operations over each request's own context or state. Decodes and prefills take different kernels for most.

use twinfer_scheduler::StepShape;

use super::node::MatrixRef;
use crate::{Dtype, Gdn, Heads, Latent, Op, Operation, Precision, Ragged};

/// An operation that depends on how a step's tokens fall into sequences.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SequenceOp {
    Conv {
        channels: usize,
    },
    DeltaRule(Gdn),
    Attention {
        heads: Heads,
        window: Option<u32>,
    },
    LatentAttention {
        heads: usize,
        latent: Latent,
        kv_up: MatrixRef,
    },
}

impl SequenceOp {
    /// Calls `emit` with each kernel call that one layer makes in the step, and how often it makes it.
    #[inline]
    pub(super) fn emit(
        self,
        precision: Precision,
        shape: &StepShape,
        emit: &mut impl FnMut(Operation, usize),
    ) {
        let once = &mut |op: Op| emit(op.into(), 1);
        match self {
            Self::Conv { channels } => once(Op::Conv {
                channels,
                sequences: shape.sequences(),
                tokens: shape.tokens(),
            }),
            Self::DeltaRule(gdn) => emit_delta_rule(gdn, precision.state, shape, once),
            Self::Attention { heads, window } => {
                emit_attention(heads, window, precision.kv, shape, once)
            }
            Self::LatentAttention {
                heads,
                latent,
                kv_up,
            } => {
                if shape.decodes > 0 {
                    emit_latent_decodes(heads, latent, precision.kv, shape, emit);
                }
                if !shape.prefills.is_empty() {
                    emit_latent_prefills(heads, latent, kv_up, precision.kv, shape, emit);
                }
            }
        }
    }
}

#[inline]
fn emit_attention(
    heads: Heads,
    window: Option<u32>,
    cache: Dtype,
    shape: &StepShape,
    emit: &mut impl FnMut(Op),
) {
    if shape.decodes > 0 {
        emit(Op::AttentionDecode {
            heads,
            cache,
            batch: Ragged::decodes_in_window(shape, window),
        });
    }
    if !shape.prefills.is_empty() {
        emit(Op::AttentionPrefill {
            heads,
            cache,
            batch: Ragged::in_window(shape.prefills.iter().copied(), window),
        });
    }
}

/// A decode has few queries and many keys, so the key and value projections are moved over to the queries and outputs.
fn emit_latent_decodes(
    heads: usize,
    latent: Latent,
    cache: Dtype,
    shape: &StepShape,
    emit: &mut impl FnMut(Operation, usize),
) {
    let absorb = Operation::MlaAbsorb {
        tokens: shape.decode_tokens,
        heads,
        head_dim: latent.nope_dim.midpoint(latent.value_dim),
        kv_rank: latent.kv_rank,
    };
    emit(absorb, 2);
    let batch = Ragged::decodes(shape);
    emit(
        Operation::MlaDecode {
            heads,
            latent,
            cache,
            batch,
        },
        1,
    );
}

/// A prefill makes the keys and values of its whole context from the latents, those of earlier chunks included.
fn emit_latent_prefills(
    heads: usize,
    latent: Latent,
    kv_up: MatrixRef,
    cache: Dtype,
    shape: &StepShape,
    emit: &mut impl FnMut(Operation, usize),
) {
    let batch = Ragged::of(shape.prefills.iter().copied());
    let expand = Op::Gemm {
        m: u32::try_from(batch.context).unwrap_or(u32::MAX),
        n: kv_up.outputs,
        k: kv_up.inputs,
        weights: kv_up.format,
    };
    emit(expand.into(), 1);
    emit(
        Operation::MlaPrefill {
            heads,
            latent,
            cache,
            batch,
        },
        1,
    );
}

#[inline]
fn emit_delta_rule(gdn: Gdn, state: Dtype, shape: &StepShape, emit: &mut impl FnMut(Op)) {
    if shape.decodes > 0 {
        emit(Op::GdnDecode {
            gdn,
            state,
            sequences: shape.decodes,
            tokens: shape.decode_tokens,
        });
    }
    if !shape.prefills.is_empty() {
        let prefills = Ragged::of(shape.prefills.iter().copied());
        emit(Op::GdnPrefill {
            gdn,
            state,
            sequences: prefills.sequences,
            tokens: prefills.tokens,
            longest: prefills.longest_chunk,
        });
    }
}

//! The operations that came after [`Call`], which cannot grow. Each can be done with calls and copies.

use super::call::{Argmax, Call};
use super::error::{BackendError, Result};
use super::tensor::{Buffer, View};
use super::tower::{AddBias, FullAttention, LayerNorm, Rotate};
use crate::Dtype;

/// One operation that [`Call`] lacks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ExtendedCall {
    /// See [`BestLogit`].
    BestLogit(BestLogit),
    /// See [`AddBias`].
    AddBias(AddBias),
    /// See [`LayerNorm`].
    LayerNorm(LayerNorm),
    /// See [`Rotate`].
    Rotate(Rotate),
    /// See [`FullAttention`].
    FullAttention(FullAttention),
}

impl ExtendedCall {
    /// The rows that the call computes. A call with none does nothing.
    pub fn rows(&self) -> usize {
        match *self {
            Self::BestLogit(BestLogit { rows, .. })
            | Self::AddBias(AddBias { rows, .. })
            | Self::LayerNorm(LayerNorm { rows, .. })
            | Self::Rotate(Rotate { rows, .. })
            | Self::FullAttention(FullAttention { rows, .. }) => rows,
        }
    }
}

/// Each row of `out` gets the largest of the row's `logits`, and then the first column that has it. NaN never wins, and
/// a row with nothing above minus infinity gives minus infinity and column 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BestLogit {
    /// In float32.
    pub logits: View,
    /// Two float32 to a row, so that ranks can exchange them by a sum.
    pub out: View,
    /// Room for a `u32` for each row, in which a backend may leave anything.
    pub scratch: Buffer,
    /// The rows of both views.
    pub rows: usize,
}

impl BestLogit {
    /// The numbers in a row of `out`.
    pub const WIDTH: usize = 2;
    /// Float32 has every whole number up to this.
    const MAX_COLUMNS: usize = 1 << f32::MANTISSA_DIGITS;

    /// The call, or an error if the views do not suit it.
    pub fn new(logits: View, out: View, scratch: Buffer, rows: usize) -> Result<Self> {
        let invalid = |cause| Err(BackendError::invalid("BestLogit", cause));
        if logits.dtype != Dtype::F32 || !(1..=Self::MAX_COLUMNS).contains(&logits.width) {
            return invalid("logits must be from 1 to 2^24 columns of float32");
        }
        if out.dtype != Dtype::F32 || out.width != Self::WIDTH {
            return invalid("out must be two columns of float32");
        }
        Ok(Self {
            logits,
            out,
            scratch,
            rows,
        })
    }

    /// The call that leaves each row's column in `scratch`.
    pub fn argmax(&self) -> Call {
        Call::Argmax(Argmax {
            logits: self.logits,
            out: self.scratch,
            rows: self.rows,
        })
    }
}

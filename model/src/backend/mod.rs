//! The seam between the engine and the kernels.
//!
//! A [`Backend`] owns buffers and runs [`Call`]s, which are plain data: coarse operations over a whole ragged step. All
//! that changes from step to step is in buffers, the [`Tables`] included, so a list of calls can be captured once and
//! replayed.
//!
//! The crate `twinfer-kernels-reference` has the steps to write a backend, and the suite that tests one.

mod address;
mod call;
pub mod check;
mod collective;
mod error;
mod extended;
mod interface;
mod on_host;
mod rows;
mod segments;
mod tables;
mod tensor;
mod tower;

pub use crate::quantized::QuantizedMatrix;
pub use address::BufferAddress;
pub use call::{
    AllReduce, Argmax, Attend, Call, Conv, Delta, Embed, Experts, Gate, GatedNorm, Gating, Gemm,
    KvCache, Norm, Phase, Rotary, Select, States,
};
pub use collective::{AbortHandle, Collective};
pub use error::{BackendError, Result};
pub use extended::{BestLogit, ExtendedCall};
pub use interface::{Backend, BackendInfo, Graph, lower};
pub use rows::{read_rows, write_rows};
pub use segments::{Segment, StepParts};
pub use tables::{GDN_CHUNK, SequenceEntry, SequenceRange, TableWords, Tables};
pub use tensor::{Buffer, Column, HostMatrix, Matrix, MatrixShape, View};
pub use tower::{AddBias, AfterBias, FullAttention, LayerNorm, Rotate, gelu};

/// The first release's name for [`AbortHandle`].
#[deprecated(note = "use `AbortHandle`")]
pub type Breaker = AbortHandle;

/// The first release's name for [`SequenceRange`].
#[deprecated(note = "use `SequenceRange`")]
pub type Part = SequenceRange;

//! How a rank's weights are cut and joined from a checkpoint's tensors.

use std::ops::Range;

use crate::WeightFormat;
use crate::quantization::Storage;

/// Runs of rows of equal length, at equal distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRuns {
    pub(super) start: usize,
    pub(super) len: usize,
    /// Rows from the start of one run to the start of the next.
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl RowRuns {
    /// The runs, in order.
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |run| span(self.start + run * self.stride, self.len))
    }

    fn total(self) -> usize {
        self.len * self.count
    }
}

impl From<Range<usize>> for RowRuns {
    fn from(rows: Range<usize>) -> Self {
        Self {
            start: rows.start,
            len: rows.len(),
            stride: 0,
            count: 1,
        }
    }
}

pub(super) fn span(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

/// Some rows of a checkpoint's tensor. Rows run along its first axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSlice {
    /// The tensor's name within the block's module. In an [`ExpertStack`], `{expert}` stands for the expert's number.
    pub name: &'static str,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    pub rows: RowRuns,
}

impl TensorSlice {
    pub(super) fn new(name: &'static str, shape: &[usize], rows: impl Into<RowRuns>) -> Self {
        Self {
            name,
            shape: shape.into(),
            rows: rows.into(),
        }
    }

    pub(super) fn whole(name: &'static str, shape: &[usize]) -> Self {
        Self::new(name, shape, 0..shape[0])
    }

    /// Numbers in a row.
    pub fn row_len(&self) -> usize {
        self.shape[1..].iter().product()
    }
}

/// A matrix that a rank multiplies by: some columns of slices that lie one below the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixWeight {
    pub slices: Vec<TensorSlice>,
    pub columns: Range<usize>,
    pub storage: Storage,
    /// Whether a checkpoint's quantisation scheme applies to it.
    pub may_be_quantized: bool,
    /// Set if the rank has one such matrix for each of its experts.
    pub experts: Option<ExpertStack>,
    /// Whether an earlier block on this GPU has the same matrix, so that it takes no memory of its own.
    pub is_tied: bool,
}

impl MatrixWeight {
    /// Whole rows. A projection that is split by its outputs (column-parallel, in vLLM) is such a matrix.
    pub(super) fn of_rows(slices: Vec<TensorSlice>, format: WeightFormat) -> Self {
        Self {
            columns: 0..slices[0].row_len(),
            slices,
            storage: format.into(),
            may_be_quantized: true,
            experts: None,
            is_tied: false,
        }
    }

    /// Some columns of one tensor: a projection that is split by its inputs (row-parallel, in vLLM).
    pub(super) fn of_columns(
        tensor: TensorSlice,
        columns: Range<usize>,
        format: WeightFormat,
    ) -> Self {
        Self {
            columns,
            ..Self::of_rows(vec![tensor], format)
        }
    }

    /// The same matrix as one that serving engines keep in 16 bits, whatever the scheme.
    #[must_use]
    pub(super) fn never_quantized(self) -> Self {
        Self {
            storage: WeightFormat::Bf16.into(),
            may_be_quantized: false,
            ..self
        }
    }

    /// The numbers of one matrix.
    pub(crate) fn weights(&self) -> usize {
        self.outputs() * self.columns.len()
    }

    /// The rows of one matrix.
    pub(super) fn outputs(&self) -> usize {
        self.slices.iter().map(|slice| slice.rows.total()).sum()
    }

    /// How many such matrices the rank has.
    pub fn count(&self) -> usize {
        self.experts.as_ref().map_or(1, |experts| experts.own.len())
    }
}

/// The experts of which a rank has a matrix each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertStack {
    pub own: Range<usize>,
    /// The experts of the whole layer.
    pub total: usize,
    /// The same slices in a checkpoint that keeps all experts in one tensor, whose shape then begins with `total`.
    pub fused: Vec<TensorSlice>,
}

/// Small weights that kernels read in float32: slices, one after another.
#[derive(Clone, Debug, PartialEq)]
pub struct VectorWeight {
    pub slices: Vec<VectorSlice>,
    /// Whether the joined rows are then transposed.
    pub is_transposed: bool,
}

impl VectorWeight {
    pub(super) fn new(slices: impl IntoIterator<Item = VectorSlice>) -> Self {
        Self {
            slices: slices.into_iter().collect(),
            is_transposed: false,
        }
    }

    /// Slices that are used as they are stored, and lie around zero.
    pub(super) fn plain(tensors: impl IntoIterator<Item = TensorSlice>) -> Self {
        Self::new(tensors.into_iter().map(|tensor| VectorSlice {
            tensor,
            transform: Transform::Identity,
            typical: 0.0,
        }))
    }

    pub(super) fn numbers(&self) -> usize {
        let numbers = |slice: &VectorSlice| slice.tensor.rows.total() * slice.tensor.row_len();
        self.slices.iter().map(numbers).sum()
    }
}

/// A part of a [`VectorWeight`].
#[derive(Clone, Debug, PartialEq)]
pub struct VectorSlice {
    pub tensor: TensorSlice,
    pub transform: Transform,
    /// The stored value around which random weights lie.
    pub typical: f32,
}

/// What is done to each stored number as it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Identity,
    AddOne,
    NegatedExp,
}

impl Transform {
    pub fn apply(self, stored: f32) -> f32 {
        match self {
            Self::Identity => stored,
            Self::AddOne => stored + 1.0,
            Self::NegatedExp => -stored.exp(),
        }
    }
}

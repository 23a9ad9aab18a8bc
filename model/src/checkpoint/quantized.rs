//! Cuts and joins tensors into a [`QuantizedMatrix`], with a band for each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use super::error::CheckpointError;
use crate::WeightFormats;
use crate::quantization::Storage;
use crate::quantized::QuantizedMatrix;
use crate::quantized::packing::{BandSource, BlockSource, ColumnPlan};

/// Some rows of a tensor, which is taken as rows of `row_len` numbers.
#[expect(missing_docs, reason = "the comment above covers the fields")]
pub struct TensorRows {
    pub name: String,
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
    pub row_len: usize,
}

impl TensorRows {
    /// The rows of the whole tensor.
    pub(super) fn all_rows(&self) -> usize {
        self.shape.iter().product::<usize>() / self.row_len
    }

    /// The name of another tensor of the same module.
    pub(super) fn sibling(&self, name: &str) -> String {
        sibling(&self.name, name)
    }
}

/// The name of another tensor of the module that has `weight`.
pub(super) fn sibling(weight: &str, name: &str) -> String {
    format!("{}.{name}", weight.trim_end_matches(".weight"))
}

/// What a stack of equal matrices is made of.
pub struct MatrixParts<'a> {
    /// They lie one below the other.
    pub pieces: &'a [TensorRows],
    /// Those that are kept of each.
    pub columns: Range<usize>,
    /// Matrices in the stack.
    pub stack: usize,
    /// How the config says that this matrix is stored.
    pub storage: Storage,
    /// What it says of the whole checkpoint.
    pub formats: WeightFormats,
}

/// What [`Checkpoint::join`](super::Checkpoint::join) gives.
pub struct JoinedMatrix {
    /// The weights.
    pub matrix: QuantizedMatrix,
    /// The first tensor that has a NaN or an infinity.
    pub damaged: Option<String>,
}

/// A tensor, with the blocks that hold the wanted columns.
struct OpenTensor {
    source: Box<dyn BlockSource>,
    plan: Arc<ColumnPlan>,
}

pub(super) fn join(
    parts: &MatrixParts,
    open: impl Fn(&TensorRows) -> Result<Box<dyn BlockSource>, CheckpointError>,
) -> Result<JoinedMatrix, CheckpointError> {
    let columns = Vec::from_iter(parts.columns.clone());
    let mut tensors = HashMap::new();
    for piece in parts.pieces {
        if let Entry::Vacant(missing) = tensors.entry(piece.name.as_str()) {
            let source = open(piece)?;
            let plan = Arc::new(source.plan(&columns));
            missing.insert(OpenTensor { source, plan });
        }
    }

    let mut bands = Vec::new();
    let mut band_names = Vec::new();
    for of_one_matrix in parts.pieces.chunks(parts.pieces.len() / parts.stack) {
        for pieces in of_one_matrix.chunk_by(|a, b| a.name == b.name) {
            let name = &pieces[0].name;
            let tensor = &tensors[name.as_str()];
            bands.push(BandSource {
                tensor: &*tensor.source,
                rows: pieces.iter().flat_map(|piece| piece.rows.clone()).collect(),
                plan: tensor.plan.clone(),
            });
            band_names.push(name);
        }
    }
    let mut matrix =
        QuantizedMatrix::zeros(parts.stack, columns.len(), &bands).map_err(|error| {
            CheckpointError::in_tensor(band_names[0], format!("does not fit in memory: {error}"))
        })?;
    let damaged = matrix.fill(&bands).map(|band| band_names[band].clone());
    Ok(JoinedMatrix { matrix, damaged })
}

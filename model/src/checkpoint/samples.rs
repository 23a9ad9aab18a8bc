//! A small sample of a checkpoint's weights, which tells it from a fine-tune of the same model.

use std::collections::HashMap;

use super::error::CheckpointError;
use super::stored::TensorBytes;

/// A large model has 100,000 tensors, and each sample is a read of its own.
const MAX_TENSORS: usize = 512;
/// The most that is taken of one tensor.
pub(super) const SAMPLE_BYTES: usize = 256;

/// Some bytes of each of some `tensors`, which are spread evenly over their names. So it does not matter how they are
/// dealt into files.
pub(super) fn sample<T>(
    tensors: &HashMap<String, T>,
    read: impl Fn(&T) -> Result<TensorBytes, CheckpointError>,
) -> Result<Vec<u8>, CheckpointError> {
    let mut names = Vec::from_iter(tensors.keys());
    names.sort();
    let stride = names.len().div_ceil(MAX_TENSORS).max(1);
    let mut sample = Vec::new();
    for name in names.into_iter().step_by(stride) {
        let bytes = read(&tensors[name])?;
        sample.extend(bytes.iter().take(SAMPLE_BYTES));
    }
    Ok(sample)
}

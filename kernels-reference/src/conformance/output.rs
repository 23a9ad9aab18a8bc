//! What a case reads back from a backend.

use twinfer_model::Dtype;
use twinfer_model::backend::{BackendError, Result};

/// Something that a call wrote, with the poison around it.
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) name: &'static str,
    pub(super) stored: OutputFormat,
    pub(super) width: usize,
    pub(super) values: Vec<f32>,
}

/// The formats that the suite has a tolerance for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OutputFormat {
    /// A `u32`.
    Index,
    F32,
    Bf16,
    E4m3,
    E5m2,
}

impl OutputFormat {
    pub(super) fn of(dtype: Dtype) -> Result<Self> {
        match dtype {
            Dtype::F32 => Ok(Self::F32),
            Dtype::Bf16 => Ok(Self::Bf16),
            Dtype::E4m3 => Ok(Self::E4m3),
            Dtype::E5m2 => Ok(Self::E5m2),
            other => Err(BackendError::Unsupported(format!(
                "the conformance suite has no tolerance for {other}"
            ))),
        }
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Index => {
                let (words, _) = bytes.as_chunks();
                words
                    .iter()
                    .map(|&word| u32::from_le_bytes(word) as f32)
                    .collect()
            }
            Self::F32 => Dtype::F32.decode(bytes),
            Self::Bf16 => Dtype::Bf16.decode(bytes),
            Self::E4m3 => Dtype::E4m3.decode(bytes),
            Self::E5m2 => Dtype::E5m2.decode(bytes),
        }
    }
}

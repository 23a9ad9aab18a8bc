//! Finds a model's tensors: in a folder of safetensors files, or in a GGUF file.

mod error;
mod floats;
mod folder;
mod gguf_tensors;
mod header;
mod int4;
mod nvfp4;
mod quantized;
mod reading;
mod safetensors;
mod samples;
mod stored;

use std::path::Path;

pub use error::CheckpointError;
pub(crate) use folder::open_whole_file;
use gguf_tensors::GgufTensors;
pub use quantized::{JoinedMatrix, MatrixParts, TensorRows};
pub use reading::Reading;
use safetensors::SafetensorsFolder;
pub(crate) use stored::TensorBytes;
pub use stored::{Stored, StoredAs};

use crate::Gguf;
use crate::quantized::packing::BlockSource;

enum Files {
    Safetensors(SafetensorsFolder),
    Gguf(Box<GgufTensors>),
}

/// The tensors of a model, by their names in a Hugging Face checkpoint. Those of a GGUF file are found under the same
/// names, and are as they were before llama.cpp's converter changed them.
pub struct Checkpoint(Files);

impl Checkpoint {
    /// Whether `folder` holds weights, or any part of them, or is a GGUF file. [`Checkpoint::open`] says what is missing.
    pub fn exists(folder: &Path) -> bool {
        Gguf::is_at(folder) || folder::has_weights(folder)
    }

    /// Reads the headers of a folder or of a GGUF file, and checks that every shard is whole.
    pub fn open(folder: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        Ok(Self(if Gguf::is_at(folder) {
            Files::Gguf(Box::new(GgufTensors::open(folder, reading)?))
        } else {
            Files::Safetensors(SafetensorsFolder::open(folder, reading)?)
        }))
    }

    /// Whether the checkpoint has a tensor of that name.
    pub fn contains(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    /// The dimensions of a tensor, outermost first. In a GGUF file, an expert has those of all experts together.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match &self.0 {
            Files::Safetensors(folder) => Some(&folder.info(name)?.shape),
            Files::Gguf(tensors) => tensors.shape(name),
        }
    }

    /// A tensor of plain numbers that must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored, CheckpointError> {
        match &self.0 {
            Files::Safetensors(folder) => folder.get(name, shape),
            Files::Gguf(tensors) => tensors.get(name, shape),
        }
    }

    /// Whether a matrix has several weights to a byte, or is in GGUF's blocks, so that [`Checkpoint::get`] refuses it.
    #[doc(hidden)]
    pub fn is_quantized(&self, name: &str) -> bool {
        match &self.0 {
            Files::Safetensors(folder) => int4::has(folder, name) || nvfp4::has(folder, name),
            Files::Gguf(tensors) => tensors.is_quantized(name),
        }
    }

    /// Some of its bytes, which differ from those of other weights.
    #[doc(hidden)]
    pub fn sample(&self) -> Result<Vec<u8>, CheckpointError> {
        match &self.0 {
            Files::Safetensors(folder) => folder.sample(),
            Files::Gguf(tensors) => tensors.sample(),
        }
    }

    /// Cuts and joins tensors into a matrix that keeps each in its format.
    #[doc(hidden)]
    pub fn join(&self, parts: &MatrixParts) -> Result<JoinedMatrix, CheckpointError> {
        quantized::join(parts, |piece| self.block_source(piece, parts))
    }

    fn block_source(
        &self,
        piece: &TensorRows,
        parts: &MatrixParts,
    ) -> Result<Box<dyn BlockSource>, CheckpointError> {
        let name = &piece.name;
        if let Some(cause) = parts.formats.only_simulated
            && self.is_quantized(name)
        {
            let problem = format!("{cause}, which is only simulated");
            return Err(CheckpointError::in_tensor(name, problem));
        }
        match &self.0 {
            Files::Gguf(tensors) if tensors.is_quantized(name) => {
                tensors.blocks(name, &piece.shape)
            }
            Files::Safetensors(folder) if int4::has(folder, name) => {
                int4::open(folder, piece, parts)
            }
            Files::Safetensors(folder) if nvfp4::has(folder, name) => nvfp4::open(folder, piece),
            _ => floats::open(self.get(name, &piece.shape)?, piece),
        }
    }
}

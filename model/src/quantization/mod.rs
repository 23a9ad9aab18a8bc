//! Which matrices a checkpoint stores in which format: as its metadata states, or as a user assumes.
//!
//! `scheme` and a file for each tool turn the metadata into rules over module names (`patterns`), and `matrices` applies
//! those to each matrix of the model.

mod compressed_tensors;
mod cuts;
mod format;
mod gptq;
mod matrices;
mod modelopt;
mod patterns;
mod scheme;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use cuts::{CutGroup, FP8_BLOCK_SIDE};
pub use format::{Storage, WeightFormat};
pub(crate) use matrices::{Exception, Exceptions};

use crate::layers::{BlockCounts, BlockRole};
use crate::{ModelError, ModelSpec, Shard};
use scheme::Metadata;

/// The format of each kind of projection. Where a checkpoint's layers or matrices differ it is that of the first, and
/// the memory plan and the operations follow each matrix's own. Routers, gates and norms are 16 bits,
/// unless a GGUF file has them otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightFormats {
    /// Attention projections.
    pub attention: WeightFormat,
    /// GDN projections.
    pub gdn: WeightFormat,
    /// Dense MLPs.
    pub mlp: WeightFormat,
    /// Routed experts.
    pub experts: WeightFormat,
    /// The shared expert.
    pub shared_expert: WeightFormat,
    pub(crate) kv_cache: KvScheme,
    /// `None` if the checkpoint has no such integers.
    pub(crate) int4_packing: Option<Int4Packing>,
    /// What the checkpoint states that keeps its packed weights from being run, as in "is packed for Marlin".
    pub(crate) only_simulated: Option<&'static str>,
}

/// Whose arrangement a checkpoint's 4-bit integers are in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Int4Packing {
    Gptq {
        /// Zero points are stored less this.
        zero_point_bias: u8,
        /// Whether a tensor must list each column's group.
        is_reordered: bool,
    },
    Awq,
    CompressedTensors {
        has_zero_points: bool,
        is_reordered: bool,
    },
}

/// What a checkpoint says of the KV cache's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum KvScheme {
    #[default]
    Unstated,
    Fp8,
    /// Such as NVFP4 or INT8.
    NotModelled,
}

/// A kind of projection: a field of [`WeightFormats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its field")]
pub enum ModuleKind {
    Attention,
    Gdn,
    Mlp,
    Experts,
    SharedExpert,
}

impl ModuleKind {
    const ALL: [Self; 5] = [
        Self::Attention,
        Self::Gdn,
        Self::Mlp,
        Self::Experts,
        Self::SharedExpert,
    ];

    fn of(role: BlockRole) -> Option<Self> {
        match role {
            BlockRole::Attention => Some(Self::Attention),
            BlockRole::Gdn => Some(Self::Gdn),
            BlockRole::DenseMlp => Some(Self::Mlp),
            BlockRole::Moe => Some(Self::Experts),
            BlockRole::SharedExpert => Some(Self::SharedExpert),
            _ => None,
        }
    }
}

/// A quantisation to assume, whatever the config says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// None.
    #[serde(alias = "bfloat16", alias = "none")]
    Bf16,
    /// FP8, on the modules that the family's published FP8 checkpoints quantise.
    Fp8,
    /// NVFP4, on the routed experts, or on every projection of a dense model.
    #[serde(alias = "fp4", alias = "modelopt_fp4")]
    Nvfp4,
    /// Four-bit integers, on the same.
    #[serde(alias = "awq", alias = "gptq")]
    Int4,
    /// MXFP4, on the same.
    Mxfp4,
}

impl Quantization {
    /// Whether a checkpoint that is mostly in `format` is one of this kind.
    #[doc(hidden)]
    pub fn covers(self, format: WeightFormat) -> bool {
        use WeightFormat::{Bf16, Fp8, Fp8A16, Fp8Block, Int4, Mxfp4, Nvfp4, Nvfp4A16};
        matches!(
            (self, format),
            (Self::Bf16, Bf16)
                | (Self::Fp8, Fp8 | Fp8Block | Fp8A16)
                | (Self::Nvfp4, Nvfp4 | Nvfp4A16)
                | (Self::Int4, Int4)
                | (Self::Mxfp4, Mxfp4)
        )
    }
}

/// What a family's published FP8 checkpoints quantise.
#[derive(Clone, Copy)]
pub(crate) struct PublishedFp8 {
    pub(crate) format: WeightFormat,
    /// Whether a model with experts keeps its other projections in 16 bits.
    pub(crate) experts_only: bool,
}

impl WeightFormats {
    pub(crate) fn all(format: WeightFormat) -> Self {
        Self {
            attention: format,
            gdn: format,
            mlp: format,
            experts: format,
            shared_expert: format,
            kv_cache: KvScheme::Unstated,
            int4_packing: None,
            only_simulated: None,
        }
    }

    fn of(&self, kind: ModuleKind) -> WeightFormat {
        match kind {
            ModuleKind::Attention => self.attention,
            ModuleKind::Gdn => self.gdn,
            ModuleKind::Mlp => self.mlp,
            ModuleKind::Experts => self.experts,
            ModuleKind::SharedExpert => self.shared_expert,
        }
    }

    fn set(&mut self, kind: ModuleKind, format: WeightFormat) {
        match kind {
            ModuleKind::Attention => self.attention = format,
            ModuleKind::Gdn => self.gdn = format,
            ModuleKind::Mlp => self.mlp = format,
            ModuleKind::Experts => self.experts = format,
            ModuleKind::SharedExpert => self.shared_expert = format,
        }
    }

    fn assumed(quantization: Quantization, model: &ModelSpec) -> Self {
        let fp8 = model.architecture.family().fp8;
        let (format, experts_only) = match quantization {
            Quantization::Bf16 => (WeightFormat::Bf16, false),
            Quantization::Fp8 => (fp8.format, fp8.experts_only),
            Quantization::Nvfp4 => (WeightFormat::Nvfp4, true),
            Quantization::Int4 => (WeightFormat::Int4, true),
            Quantization::Mxfp4 => (WeightFormat::Mxfp4, true),
        };
        if experts_only && model.moe.is_some() {
            return Self {
                experts: format,
                ..Self::all(WeightFormat::Bf16)
            };
        }
        Self::all(format)
    }
}

impl ModelSpec {
    /// Stores every projection of a kind in `format`, whatever the checkpoint says of single layers.
    pub fn set_format(&mut self, kind: ModuleKind, format: WeightFormat) {
        self.formats.set(kind, format);
        Arc::make_mut(&mut self.exceptions).remove(kind);
    }

    /// The format that names the checkpoint: of those below 16 bits, the one that has the most weights.
    pub fn main_format(&self) -> WeightFormat {
        let mut weights = std::collections::BTreeMap::<WeightFormat, usize>::new();
        for (block, count) in BlockCounts::of_trunk(&Shard::whole(self), 0).by_role() {
            for matrix in &block.matrices {
                *weights.entry(matrix.storage.format).or_default() +=
                    count * matrix.count() * matrix.weights();
            }
        }
        weights.remove(&WeightFormat::Bf16);
        let most = weights.into_iter().max_by_key(|&(_, weights)| weights);
        most.map_or(WeightFormat::Bf16, |(format, _)| format)
    }

    /// This model, which is in 16 bits, in the formats that the `sources` of its [`Metadata`] state, unless `asked` is of
    /// another kind.
    pub(crate) fn quantized(
        mut self,
        sources: &[&Value],
        asked: Option<Quantization>,
    ) -> Result<Self, ModelError> {
        if let Some(asked) = asked {
            self.formats = WeightFormats::assumed(asked, &self);
        }
        if sources.is_empty() {
            return Ok(self);
        }
        match (self.stored_as(sources), asked) {
            (stated, None) => stated.map_err(with_advice),
            (Ok(stated), Some(asked)) if asked.covers(stated.main_format()) => Ok(stated),
            // Another checkpoint is meant.
            (Ok(_), Some(_)) => Ok(self),
            // This one is meant, so what can be read of its cache still holds.
            (Err(_), Some(_)) => {
                let kv_scheme = Metadata::new(sources).and_then(|metadata| metadata.kv_scheme());
                self.formats.kv_cache = kv_scheme.unwrap_or_default();
                Ok(self)
            }
        }
    }

    fn stored_as(&self, sources: &[&Value]) -> Result<Self, ModelError> {
        let (formats, exceptions) = matrices::stated(&Metadata::new(sources)?, self)?;
        Ok(self.with_formats(formats, exceptions))
    }

    /// This model, which is in 16 bits, with each matrix stored as `storage_of` says of its tensors' names.
    pub(crate) fn with_stored_formats(
        &self,
        storage_of: impl Fn(&[String]) -> Result<Storage, ModelError>,
    ) -> Result<Self, ModelError> {
        let (formats, exceptions) = matrices::of_tensors(self, storage_of)?;
        Ok(self.with_formats(formats, exceptions))
    }

    fn with_formats(&self, formats: WeightFormats, exceptions: Exceptions) -> Self {
        Self {
            formats,
            exceptions: Arc::new(exceptions),
            ..self.clone()
        }
    }
}

fn with_advice(error: ModelError) -> ModelError {
    ModelError::Config(format!(
        "quantization_config: {error}; to assume a format instead, set model.quantization to bf16, fp8, nvfp4, mxfp4 or int4"
    ))
}

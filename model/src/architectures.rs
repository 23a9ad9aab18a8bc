//! The families of models that are known, and how they differ.
//!
//! To add one, give it a variant of [`Architecture`] and a row of [`FAMILIES`]. No other code names a family: the config
//! reader and the [layer descriptions](crate::layers) read its row.
//!
//! A row assumes Llama's names of tensors, RMS norms, gated MLPs, no biases, and attention over the whole context. A family
//! that differs in one of these needs [a new kind of layer](crate::layers), and `config.rs` must read or refuse its keys
//! for it, such as Mistral's `sliding_window`.

use crate::ModelError;
use crate::quantization::{PublishedFp8, WeightFormat};

/// A family of checkpoints with one forward pass and one naming of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// Qwen3.5 and Qwen3.6, dense or MoE.
    Qwen35,
    /// Qwen3.8: Qwen3.5's text model on its own.
    Qwen38,
    /// Qwen3-Next.
    Qwen3Next,
    /// Qwen3, dense or MoE.
    Qwen3,
    /// Llama.
    Llama,
}

/// What a family's `config.json` leaves unsaid.
pub(crate) struct Family {
    pub(crate) architecture: Architecture,
    /// The values of `model_type` that name the family.
    pub(crate) model_types: &'static [&'static str],
    pub(crate) defaults: ConfigDefaults,
    /// Whether `mamba_ssm_dtype` sets the format of the recurrent state.
    pub(crate) follows_mamba_ssm_dtype: bool,
    /// Whether queries and keys are normalised per head.
    pub(crate) qk_norm: bool,
    /// Whether an RMS norm multiplies by one plus its weight.
    pub(crate) norm_adds_one: bool,
    pub(crate) gdn_layout: GdnLayout,
    /// What `quantization = "fp8"` assumes when the config states no FP8 scheme.
    pub(crate) fp8: PublishedFp8,
}

/// The values of keys that a `config.json` may leave out. Each field is named after its key.
pub(crate) struct ConfigDefaults {
    pub(crate) full_attention_interval: usize,
    pub(crate) partial_rotary_factor: f64,
    pub(crate) attn_output_gate: bool,
    pub(crate) norm_topk_prob: bool,
    pub(crate) mtp_num_hidden_layers: u8,
}

/// How a checkpoint stores the input projections of a GDN layer.
#[derive(Clone, Copy)]
pub(crate) enum GdnLayout {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
    /// `in_proj_qkvz` and `in_proj_ba`, in which each key head has its parts together.
    ByKeyHead,
}

const FAMILIES: &[Family] = &[QWEN35, QWEN38, QWEN3_NEXT, QWEN3, LLAMA];

const LLAMA: Family = Family {
    architecture: Architecture::Llama,
    model_types: &["llama"],
    defaults: ConfigDefaults {
        full_attention_interval: 1,
        partial_rotary_factor: 1.0,
        attn_output_gate: false,
        norm_topk_prob: false,
        mtp_num_hidden_layers: 0,
    },
    follows_mamba_ssm_dtype: true,
    qk_norm: false,
    norm_adds_one: false,
    gdn_layout: GdnLayout::Separate,
    fp8: PublishedFp8 {
        format: WeightFormat::Fp8,
        experts_only: false,
    },
};

const QWEN3: Family = Family {
    architecture: Architecture::Qwen3,
    model_types: &["qwen3", "qwen3_moe"],
    qk_norm: true,
    fp8: PublishedFp8 {
        format: WeightFormat::Fp8Block,
        experts_only: false,
    },
    ..LLAMA
};

const QWEN35: Family = Family {
    architecture: Architecture::Qwen35,
    model_types: &["qwen3_5", "qwen3_5_moe", "qwen3_5_text"],
    defaults: ConfigDefaults {
        full_attention_interval: 4,
        partial_rotary_factor: 0.25,
        attn_output_gate: true,
        norm_topk_prob: true,
        mtp_num_hidden_layers: 0,
    },
    norm_adds_one: true,
    ..QWEN3
};

const QWEN38: Family = Family {
    architecture: Architecture::Qwen38,
    model_types: &["qwen3_5_moe_text"],
    fp8: PublishedFp8 {
        format: WeightFormat::Fp8Block,
        experts_only: true,
    },
    ..QWEN35
};

const QWEN3_NEXT: Family = Family {
    architecture: Architecture::Qwen3Next,
    model_types: &["qwen3_next"],
    defaults: ConfigDefaults {
        // Its checkpoints have an MTP head that the config does not mention.
        mtp_num_hidden_layers: 1,
        ..QWEN35.defaults
    },
    follows_mamba_ssm_dtype: false,
    gdn_layout: GdnLayout::ByKeyHead,
    ..QWEN35
};

impl Architecture {
    /// Whether it mixes GDN and gated attention layers, and its norms multiply by one plus their weight.
    pub fn is_hybrid_family(self) -> bool {
        self.family().defaults.full_attention_interval > 1
    }

    pub(crate) fn family(self) -> &'static Family {
        FAMILIES
            .iter()
            .find(|family| family.architecture == self)
            .expect("an architecture comes from its row of FAMILIES")
    }
}

impl Family {
    /// The family of a config with this `model_type`.
    pub(crate) fn of_model_type(model_type: &str) -> Result<&'static Self, ModelError> {
        FAMILIES
            .iter()
            .find(|family| family.model_types.contains(&model_type))
            .ok_or_else(|| unknown(model_type))
    }
}

fn unknown(model_type: &str) -> ModelError {
    let known: Vec<&str> = FAMILIES
        .iter()
        .flat_map(|family| family.model_types)
        .copied()
        .collect();
    ModelError::Config(format!(
        "the architecture `{model_type}` is not supported; model_type must be one of {}",
        known.join(", ")
    ))
}

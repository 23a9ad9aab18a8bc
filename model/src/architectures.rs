//! The families of models that are known, and how they differ.
//!
//! To add one, give it a variant of [`Architecture`] and a row of [`FAMILIES`]. No other code names a family: the config
//! reader and the [layer descriptions](crate::layers) read its row. A family that differs in a way that no field
//! covers needs [a new kind of layer](crate::layers).

use std::fmt;

use serde_json::{Value, json};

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
    /// Qwen2 and Qwen2.5, dense.
    Qwen2,
    /// Mistral.
    Mistral,
    /// Mixtral.
    Mixtral,
    /// MiniMax-M2 and its successors of the same shape.
    MiniMaxM2,
    /// gpt-oss.
    GptOss,
    /// Gemma 3.
    Gemma3,
    /// DeepSeek-V2, V3 and R1.
    DeepSeek,
    /// Kimi-K2 and K2.5: DeepSeek-V3's layers, and in K2.5 a vision tower.
    KimiK2,
}

/// What a family's `config.json` leaves unsaid.
pub(crate) struct Family {
    pub(crate) architecture: Architecture,
    name: &'static str,
    /// The values of `model_type` that name the family.
    pub(crate) model_types: &'static [&'static str],
    /// The values of keys that a `config.json` may leave out, as transformers has them.
    pub(crate) defaults: fn() -> Value,
    /// Whether `mamba_ssm_dtype` sets the format of the recurrent state.
    pub(crate) follows_mamba_ssm_dtype: bool,
    /// Whether its attention is multi-head latent attention (MLA).
    pub(crate) has_latent_attention: bool,
    pub(crate) windows: WindowRule,
    /// Whether each head has a learned logit that takes attention away from the tokens.
    pub(crate) has_sinks: bool,
    pub(crate) qk_norm: QkNorm,
    pub(crate) biases: Biases,
    /// Whether an RMS norm multiplies by one plus its weight.
    pub(crate) norm_adds_one: bool,
    /// Whether the outputs of attention and the MLP are normalised, as well as their inputs.
    pub(crate) has_output_norms: bool,
    pub(crate) gdn_layout: GdnLayout,
    pub(crate) moe: MoeLayout,
    /// Whether the checkpoint has the MTP head's layers after the trunk's, and not under `mtp`.
    pub(crate) mtp_follows_trunk: bool,
    pub(crate) tower: TowerKind,
    /// Whether `max_position_embeddings` counts the positions after any rotary scaling.
    pub(crate) states_scaled_positions: bool,
    /// What `quantization = "fp8"` assumes when the config states no FP8 scheme.
    pub(crate) fp8: PublishedFp8,
    /// What it needs that no backend computes, if it can only be simulated.
    missing_kernels: Option<&'static str>,
}

/// Which layers have a sliding window, when the config has no `layer_types`.
#[derive(Clone, Copy)]
pub(crate) enum WindowRule {
    None,
    /// All, unless `sliding_window` is null.
    EveryLayer,
    /// Those from `max_window_layers` on, if `use_sliding_window` is set.
    LastLayers,
    /// All but the last of each `sliding_window_pattern` layers.
    Interleaved,
}

/// Over what queries and keys are normalised.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QkNorm {
    None,
    EachHead,
    AllHeads,
}

/// The projections that have a bias.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Biases {
    None,
    Qkv,
    /// Those of attention, the router and the experts.
    All,
}

/// How a checkpoint stores the input projections of a GDN layer.
#[derive(Clone, Copy)]
pub(crate) enum GdnLayout {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
    /// `in_proj_qkvz` and `in_proj_ba`, in which each key head has its parts together.
    ByKeyHead,
}

/// The names of a mixture of experts, in the config and in the checkpoint.
#[derive(Clone, Copy)]
pub(crate) struct MoeLayout {
    /// The key with an expert's inner width.
    pub(crate) width_key: &'static str,
    pub(crate) module: &'static str,
    pub(crate) router: &'static str,
    /// An expert's gate, up and down projections.
    pub(crate) expert: [&'static str; 3],
    /// The same of the shared expert.
    pub(crate) shared_expert: [&'static str; 3],
    /// The gate that scales the shared expert's output, if there is one.
    pub(crate) shared_gate: Option<&'static str>,
}

const QWEN_MOE: MoeLayout = MoeLayout {
    width_key: "moe_intermediate_size",
    module: "mlp",
    router: "gate.weight",
    expert: [
        "experts.{expert}.gate_proj.weight",
        "experts.{expert}.up_proj.weight",
        "experts.{expert}.down_proj.weight",
    ],
    shared_expert: [
        "shared_expert.gate_proj.weight",
        "shared_expert.up_proj.weight",
        "shared_expert.down_proj.weight",
    ],
    shared_gate: Some("shared_expert_gate.weight"),
};

const MIXTRAL_MOE: MoeLayout = MoeLayout {
    width_key: "intermediate_size",
    module: "block_sparse_moe",
    expert: [
        "experts.{expert}.w1.weight",
        "experts.{expert}.w3.weight",
        "experts.{expert}.w2.weight",
    ],
    ..QWEN_MOE
};

/// The vision tower that `vision_config` describes.
#[derive(Clone, Copy)]
pub(crate) enum TowerKind {
    Qwen,
    Siglip,
    MoonVit,
}

const FAMILIES: &[Family] = &[
    QWEN35, QWEN38, QWEN3_NEXT, QWEN3, QWEN2, LLAMA, MISTRAL, MIXTRAL, MINIMAX_M2, GPT_OSS, GEMMA3,
    DEEPSEEK, KIMI_K2,
];

const BLOCK_FP8: PublishedFp8 = PublishedFp8 {
    format: WeightFormat::Fp8Block,
    experts_only: false,
};

const LLAMA: Family = Family {
    architecture: Architecture::Llama,
    name: "Llama",
    model_types: &["llama"],
    defaults: || json!({}),
    follows_mamba_ssm_dtype: true,
    has_latent_attention: false,
    windows: WindowRule::None,
    has_sinks: false,
    qk_norm: QkNorm::None,
    biases: Biases::None,
    norm_adds_one: false,
    has_output_norms: false,
    gdn_layout: GdnLayout::Separate,
    moe: QWEN_MOE,
    mtp_follows_trunk: false,
    tower: TowerKind::Qwen,
    states_scaled_positions: false,
    fp8: PublishedFp8 {
        format: WeightFormat::Fp8,
        experts_only: false,
    },
    missing_kernels: None,
};

const MISTRAL: Family = Family {
    architecture: Architecture::Mistral,
    name: "Mistral",
    model_types: &["mistral"],
    defaults: || json!({"sliding_window": 4096}),
    windows: WindowRule::EveryLayer,
    ..LLAMA
};

const MIXTRAL: Family = Family {
    architecture: Architecture::Mixtral,
    name: "Mixtral",
    model_types: &["mixtral"],
    defaults: || json!({"norm_topk_prob": true, "rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    moe: MIXTRAL_MOE,
    ..MISTRAL
};

const QWEN2: Family = Family {
    architecture: Architecture::Qwen2,
    name: "Qwen2",
    model_types: &["qwen2"],
    defaults: || json!({"max_window_layers": 28, "sliding_window": 4096}),
    windows: WindowRule::LastLayers,
    biases: Biases::Qkv,
    ..LLAMA
};

const QWEN3: Family = Family {
    architecture: Architecture::Qwen3,
    name: "Qwen3",
    model_types: &["qwen3", "qwen3_moe"],
    qk_norm: QkNorm::EachHead,
    biases: Biases::None,
    fp8: BLOCK_FP8,
    ..QWEN2
};

fn qwen_hybrid_defaults() -> Value {
    json!({
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "attn_output_gate": true,
        "norm_topk_prob": true,
    })
}

const QWEN35: Family = Family {
    architecture: Architecture::Qwen35,
    name: "Qwen3.5",
    model_types: &["qwen3_5", "qwen3_5_moe", "qwen3_5_text"],
    defaults: qwen_hybrid_defaults,
    norm_adds_one: true,
    ..QWEN3
};

const QWEN38: Family = Family {
    architecture: Architecture::Qwen38,
    name: "Qwen3.8",
    model_types: &["qwen3_5_moe_text"],
    fp8: PublishedFp8 {
        experts_only: true,
        ..BLOCK_FP8
    },
    ..QWEN35
};

const QWEN3_NEXT: Family = Family {
    architecture: Architecture::Qwen3Next,
    name: "Qwen3-Next",
    model_types: &["qwen3_next"],
    defaults: || {
        let mut defaults = qwen_hybrid_defaults();
        // Its checkpoints have an MTP head that the config does not mention.
        defaults["mtp_num_hidden_layers"] = 1.into();
        defaults
    },
    follows_mamba_ssm_dtype: false,
    gdn_layout: GdnLayout::ByKeyHead,
    ..QWEN35
};

/// Its config names MTP modules, but its checkpoints have none.
const MINIMAX_M2: Family = Family {
    architecture: Architecture::MiniMaxM2,
    name: "MiniMax-M2",
    model_types: &["minimax_m2"],
    defaults: || json!({"norm_topk_prob": true}),
    qk_norm: QkNorm::AllHeads,
    fp8: BLOCK_FP8,
    missing_kernels: Some("a sigmoid router and a norm over all heads"),
    ..MIXTRAL
};

const GPT_OSS: Family = Family {
    architecture: Architecture::GptOss,
    name: "gpt-oss",
    model_types: &["gpt_oss"],
    defaults: || json!({"sliding_window": 128, "sliding_window_pattern": 2, "norm_topk_prob": true}),
    windows: WindowRule::Interleaved,
    has_sinks: true,
    biases: Biases::All,
    moe: MoeLayout {
        width_key: "intermediate_size",
        router: "router.weight",
        ..QWEN_MOE
    },
    missing_kernels: Some("sliding windows, attention sinks and a clamped SwiGLU"),
    ..LLAMA
};

const GEMMA3: Family = Family {
    architecture: Architecture::Gemma3,
    name: "Gemma 3",
    model_types: &["gemma3", "gemma3_text"],
    defaults: || {
        json!({
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": true,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "hidden_act": "gelu_pytorch_tanh",
        })
    },
    windows: WindowRule::Interleaved,
    qk_norm: QkNorm::EachHead,
    norm_adds_one: true,
    has_output_norms: true,
    tower: TowerKind::Siglip,
    states_scaled_positions: true,
    missing_kernels: Some("sliding windows and GELU"),
    ..LLAMA
};

const DEEPSEEK: Family = Family {
    architecture: Architecture::DeepSeek,
    name: "DeepSeek",
    model_types: &["deepseek_v2", "deepseek_v3"],
    defaults: || json!({"q_lora_rank": 1536}),
    has_latent_attention: true,
    moe: MoeLayout {
        shared_expert: [
            "shared_experts.gate_proj.weight",
            "shared_experts.up_proj.weight",
            "shared_experts.down_proj.weight",
        ],
        shared_gate: None,
        ..QWEN_MOE
    },
    mtp_follows_trunk: true,
    fp8: BLOCK_FP8,
    missing_kernels: Some("latent attention (MLA)"),
    ..LLAMA
};

const KIMI_K2: Family = Family {
    architecture: Architecture::KimiK2,
    name: "Kimi-K2",
    model_types: &["kimi_k2", "kimi_k25"],
    tower: TowerKind::MoonVit,
    ..DEEPSEEK
};

impl Architecture {
    /// Whether it mixes GDN and gated attention layers, and its norms multiply by one plus their weight.
    pub fn is_hybrid_family(self) -> bool {
        let defaults = (self.family().defaults)();
        defaults["full_attention_interval"].as_u64() > Some(1)
    }

    /// What it needs that the real engine has no kernels for; `None` if the engine runs it.
    pub fn missing_kernels(self) -> Option<&'static str> {
        self.family().missing_kernels
    }

    pub(crate) fn family(self) -> &'static Family {
        FAMILIES
            .iter()
            .find(|family| family.architecture == self)
            .expect("an architecture comes from its row of FAMILIES")
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.family().name)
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

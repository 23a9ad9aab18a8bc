//! The formats of weight matrices, and which projections a quantised checkpoint stores in which.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Bytes, ModelError};

/// A float32 scale for each block of 128 x 128 weights.
const FP8_BLOCK_SCALE_BYTES_PER_WEIGHT: f64 = 4.0 / (128.0 * 128.0);
/// An FP8 scale for each 16 weights.
const NVFP4_SCALE_BYTES_PER_WEIGHT: f64 = 1.0 / 16.0;
/// A 16-bit scale and a 4-bit zero for each 128 weights.
const INT4_SCALE_BYTES_PER_WEIGHT: f64 = 2.5 / 128.0;

/// The keys under which a `quantization_config` lists the modules that it leaves in 16 bits.
const EXEMPTION_KEYS: [&str; 4] = [
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
];

/// How a weight matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightFormat {
    /// Sixteen bits.
    #[serde(alias = "bfloat16", alias = "none")]
    Bf16,
    /// FP8 with a scale per tensor or per row.
    Fp8,
    /// FP8 with a scale per 128 x 128 block.
    Fp8Block,
    /// Four bits, with an FP8 scale per 16 weights.
    #[serde(alias = "fp4")]
    Nvfp4,
    /// Four-bit integers with a scale and a zero per 128 weights (AWQ, GPTQ), which are widened to be multiplied.
    #[serde(alias = "awq", alias = "gptq")]
    Int4,
}

impl WeightFormat {
    /// Bytes per weight, scales included.
    pub fn bytes_per_weight(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Fp8 => 1.0,
            Self::Fp8Block => 1.0 + FP8_BLOCK_SCALE_BYTES_PER_WEIGHT,
            Self::Nvfp4 => 0.5 + NVFP4_SCALE_BYTES_PER_WEIGHT,
            Self::Int4 => 0.5 + INT4_SCALE_BYTES_PER_WEIGHT,
        }
    }

    /// Bytes per activation that is multiplied by such weights.
    pub(crate) fn bytes_per_input(self) -> f64 {
        match self {
            Self::Int4 => Self::Bf16.bytes_per_weight(),
            _ => self.bytes_per_weight(),
        }
    }

    fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Block)
    }

    /// The size of a matrix.
    pub fn size(self, rows: usize, columns: usize) -> Bytes {
        (Bytes(1) * rows * columns).scale(self.bytes_per_weight())
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The format of each kind of projection. Embeddings, the head, routers, gates and norms are always 16 bits.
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
}

/// What a family's published FP8 checkpoints quantise.
#[derive(Clone, Copy)]
pub(crate) struct PublishedFp8 {
    pub(crate) format: WeightFormat,
    /// Whether a model with experts keeps its other projections in 16 bits.
    pub(crate) experts_only: bool,
}

impl WeightFormats {
    fn all(format: WeightFormat) -> Self {
        Self {
            attention: format,
            gdn: format,
            mlp: format,
            experts: format,
            shared_expert: format,
        }
    }

    /// `config` is the `quantization_config` of a `config.json`. It is followed unless `asked` is of another kind.
    pub(crate) fn resolve(
        config: Option<&Value>,
        asked: Option<Quantization>,
        fp8: PublishedFp8,
        has_experts: bool,
    ) -> Result<Self, ModelError> {
        let unquantized = Self::all(WeightFormat::Bf16);
        let (format, experts_only) = match (asked, config) {
            (None, Some(config)) => return Ok(Self::stated(config, stated_format(config)?)),
            (None, None) | (Some(Quantization::Bf16), _) => return Ok(unquantized),
            (Some(Quantization::Fp8), _) => (fp8.format, fp8.experts_only),
            (Some(Quantization::Nvfp4), _) => (WeightFormat::Nvfp4, true),
            (Some(Quantization::Int4), _) => (WeightFormat::Int4, true),
        };
        if let Some(config) = config
            && let Ok(stated) = stated_format(config)
            && (stated == format || (stated.is_fp8() && format.is_fp8()))
        {
            return Ok(Self::stated(config, stated));
        }
        if experts_only && has_experts {
            return Ok(Self {
                experts: format,
                ..unquantized
            });
        }
        Ok(Self::all(format))
    }

    /// A kind of projection stays in 16 bits if the config exempts it, or its whole module, in the text trunk.
    fn stated(config: &Value, format: WeightFormat) -> Self {
        let exempt = exempt_modules(config);
        let unless_exempt = |endings: &[&str]| {
            let is_exempt = exempt
                .iter()
                .any(|name| endings.iter().any(|ending| name.ends_with(ending)));
            if is_exempt {
                WeightFormat::Bf16
            } else {
                format
            }
        };
        Self {
            attention: unless_exempt(&["self_attn", "self_attn.q_proj"]),
            gdn: unless_exempt(&["linear_attn", "in_proj_qkv", "in_proj_qkvz"]),
            mlp: unless_exempt(&["mlp", "mlp.gate_proj"]),
            experts: unless_exempt(&["mlp", "experts"]),
            shared_expert: unless_exempt(&["mlp", "shared_expert", "shared_expert.gate_proj"]),
        }
    }
}

/// The modules of the text trunk that stay in 16 bits, without the wildcards that may end their names.
fn exempt_modules(config: &Value) -> Vec<&str> {
    EXEMPTION_KEYS
        .iter()
        .filter_map(|key| config[key].as_array())
        .flatten()
        .filter_map(Value::as_str)
        .filter(|name| !name.contains("mtp") && !name.contains("visual"))
        .map(|name| name.trim_end_matches(['*', '.', '$']))
        .collect()
}

/// Reads the spellings of transformers (`quant_method`), ModelOpt (`quant_algo`) and compressed-tensors
/// (`config_groups`).
fn stated_format(config: &Value) -> Result<WeightFormat, ModelError> {
    let method = config["quant_method"]
        .as_str()
        .unwrap_or("an unnamed method");
    let algorithm = config["quant_algo"].as_str().unwrap_or_default();
    let group = &config["config_groups"]["group_0"]["weights"];
    let float_bits = match group["type"].as_str() {
        Some("float") => group["num_bits"].as_u64(),
        _ => None,
    };
    if algorithm == "NVFP4" || float_bits == Some(4) {
        Ok(WeightFormat::Nvfp4)
    } else if method == "fp8" || algorithm == "FP8" || float_bits == Some(8) {
        let in_blocks = config["weight_block_size"].is_array() || group["strategy"] == "block";
        Ok(if in_blocks {
            WeightFormat::Fp8Block
        } else {
            WeightFormat::Fp8
        })
    } else {
        Err(ModelError::Config(format!(
            "quantization_config uses {method}, which is not modelled; set model.quantization to bf16, fp8, nvfp4 or int4"
        )))
    }
}

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Architecture, Bytes, ModelError};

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
            Self::Fp8Block => 1.0 + 4.0 / (128.0 * 128.0),
            Self::Nvfp4 => 0.5 + 1.0 / 16.0,
            Self::Int4 => 0.5 + 2.5 / 128.0,
        }
    }

    /// Bytes per activation that is multiplied by such weights.
    pub(crate) fn bytes_per_input(self) -> f64 {
        if self == Self::Int4 {
            2.0
        } else {
            self.bytes_per_weight()
        }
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
        architecture: Architecture,
        has_experts: bool,
    ) -> Result<Self, ModelError> {
        let stated = config
            .map(|config| stated_format(config).map(|format| (config, format)))
            .transpose();
        let Some(asked) = asked else {
            return Ok(
                stated?.map_or(Self::all(WeightFormat::Bf16), |(config, format)| {
                    Self::stated(config, format)
                }),
            );
        };
        let (format, experts_only) = match asked {
            Quantization::Bf16 => return Ok(Self::all(WeightFormat::Bf16)),
            Quantization::Fp8 if architecture == Architecture::Llama => (WeightFormat::Fp8, false),
            Quantization::Fp8 => (WeightFormat::Fp8Block, architecture == Architecture::Qwen38),
            Quantization::Nvfp4 => (WeightFormat::Nvfp4, true),
            Quantization::Int4 => (WeightFormat::Int4, true),
        };
        Ok(match stated {
            Ok(Some((config, stated)))
                if stated == format
                    || [stated, format]
                        .iter()
                        .all(|format| format.bytes_per_weight() >= 1.0) =>
            {
                Self::stated(config, stated)
            }
            _ if experts_only && has_experts => Self {
                experts: format,
                ..Self::all(WeightFormat::Bf16)
            },
            _ => Self::all(format),
        })
    }

    /// A kind of projection stays in 16 bits if the config exempts it, or its whole module, in the text trunk.
    fn stated(config: &Value, format: WeightFormat) -> Self {
        let lists = [
            "modules_to_not_convert",
            "ignored_layers",
            "ignore",
            "exclude_modules",
        ];
        let exempt: Vec<&str> = (lists
            .iter()
            .filter_map(|key| config[key].as_array())
            .flatten())
        .filter_map(Value::as_str)
        .filter(|name| !name.contains("mtp") && !name.contains("visual"))
        .map(|name| name.trim_end_matches(['*', '.', '$']))
        .collect();
        let unless = |endings: &[&str]| {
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
            attention: unless(&["self_attn", "self_attn.q_proj"]),
            gdn: unless(&["linear_attn", "in_proj_qkv", "in_proj_qkvz"]),
            mlp: unless(&["mlp", "mlp.gate_proj"]),
            experts: unless(&["mlp", "experts"]),
            shared_expert: unless(&["mlp", "shared_expert", "shared_expert.gate_proj"]),
        }
    }
}

fn stated_format(config: &Value) -> Result<WeightFormat, ModelError> {
    let method = config["quant_method"]
        .as_str()
        .unwrap_or("an unnamed method");
    let algorithm = config["quant_algo"].as_str().unwrap_or_default();
    let group = &config["config_groups"]["group_0"]["weights"];
    let float_bits = group["num_bits"]
        .as_u64()
        .filter(|_| group["type"] == "float");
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

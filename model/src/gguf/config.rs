//! From a GGUF file's metadata to a [`ModelSpec`], by way of the `config.json` that the converter read.

use serde_json::{Map, Value, json};

use super::file::{Gguf, TensorType};
use super::names::Renamer;
use crate::config::{Keys, refuse};
use crate::quantization::Storage;
use crate::quantized::layout::FloatType;
use crate::{ModelError, ModelSpec, Quantization, Reading, RopeScaling, WeightFormat};

/// Each `general.architecture` that is read, with its `model_type`.
const ARCHITECTURES: [(&str, &str); 6] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe"),
];
/// The architecture of the files that hold a vision tower.
const VISION_ARCHITECTURE: &str = "clip";

/// Keys that follow the architecture's name, each with the same key of a `config.json`.
type KeyNames = [(&'static str, &'static str)];

const REQUIRED_KEYS: &KeyNames = &[
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
];
const OPTIONAL_KEYS: &KeyNames = &[
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("full_attention_interval", "full_attention_interval"),
];
const EXPERT_KEYS: &KeyNames = &[
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    (
        "expert_shared_feed_forward_length",
        "shared_expert_intermediate_size",
    ),
];
const GDN_KEYS: &KeyNames = &[
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];
const SCALING_KEYS: &KeyNames = &[
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    (
        "rope.scaling.original_context_length",
        "original_max_position_embeddings",
    ),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
/// What Llama 3's scaling becomes: a divisor for each rotary frequency.
const ROTARY_DIVISORS: &str = "rope_freqs.weight";

impl ModelSpec {
    /// The model in a GGUF file, with each matrix in the format that it has there, unless `quantization` is given.
    #[doc(hidden)]
    pub fn from_gguf(gguf: &Gguf, quantization: Option<Quantization>) -> Result<Self, ModelError> {
        let settings = gguf.settings();
        let config = ModelKeys::new(&settings)?.config(gguf)?;
        let mut model = Self::from_value(&config, None, quantization)?;
        if !model.attention.heads.dim.is_multiple_of(2) {
            return refuse("attention.key_length is odd");
        }
        if let Some(divisors) = rotary_divisors(gguf, model.attention.rotary.dims / 2)? {
            model.attention.rotary.scaling = RopeScaling::Divisors(divisors);
        }
        if quantization.is_some() {
            return Ok(model);
        }
        let renamer = Renamer {
            tensors: gguf.tensors.clone(),
            model,
        };
        renamer
            .model
            .with_stored_formats(|tensors| storage_of(&renamer, tensors))
    }
}

/// The metadata of one architecture.
struct ModelKeys<'a> {
    all: Keys<'a>,
    architecture: &'static str,
    model_type: &'static str,
}

impl<'a> ModelKeys<'a> {
    fn new(settings: &'a Value) -> Result<Self, ModelError> {
        let all = Keys(vec![settings]);
        let stated: String = all.need("general.architecture")?;
        if stated == VISION_ARCHITECTURE {
            return refuse(
                "it is a vision file (mmproj), which is not read; name the language model's own GGUF file",
            );
        }
        if let Some(kind) = all.get::<String>("general.type")?
            && kind != "model"
        {
            return refuse(format!("its general.type is `{kind}`; name a whole model"));
        }
        let Some((architecture, model_type)) =
            ARCHITECTURES.into_iter().find(|pair| pair.0 == stated)
        else {
            let known = ARCHITECTURES.map(|pair| pair.0).join(", ");
            return refuse(format!(
                "the architecture `{stated}` is not read from GGUF; general.architecture must be one of {known}"
            ));
        };
        Ok(Self {
            all,
            architecture,
            model_type,
        })
    }

    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn count(&self, key: &str) -> Result<Option<usize>, ModelError> {
        self.all.get(&self.name(key))
    }

    fn needed_count(&self, key: &str) -> Result<usize, ModelError> {
        self.all.need(&self.name(key))
    }

    /// Those of `keys` that the file has, under their names in a config.
    fn renamed(&self, keys: &KeyNames) -> Map<String, Value> {
        let entry = |&(own, in_config): &(&str, &str)| {
            let value = self.all.value(&self.name(own))?;
            Some((in_config.into(), value.clone()))
        };
        keys.iter().filter_map(entry).collect()
    }

    fn required(&self, keys: &KeyNames) -> Result<Map<String, Value>, ModelError> {
        for (key, _) in keys {
            self.needed_count(key)?;
        }
        Ok(self.renamed(keys))
    }

    fn config(&self, gguf: &Gguf) -> Result<Value, ModelError> {
        let Some(embedding) = gguf.tensors.get(EMBEDDING) else {
            return refuse(format!("it has no tensor `{EMBEDDING}`"));
        };
        let mut keys = self.required(REQUIRED_KEYS)?;
        keys.extend(self.renamed(OPTIONAL_KEYS));
        let has_experts = self.count("expert_count")?.is_some_and(|count| count > 0);
        if has_experts {
            keys.extend(self.renamed(EXPERT_KEYS));
        }
        let is_hybrid = self.architecture.starts_with("qwen35");
        if is_hybrid {
            keys.extend(self.required(GDN_KEYS)?);
        }

        let mtp_layers = self.count("nextn_predict_layers")?.unwrap_or(0);
        let blocks = self.needed_count("block_count")?;
        let mut config = Value::Object(keys);
        config["model_type"] = match self.model_type {
            "llama" if has_experts => "mixtral".into(),
            other => other.into(),
        };
        config["vocab_size"] = embedding.shape[0].into();
        config["tie_word_embeddings"] = (!gguf.tensors.contains_key(HEAD)).into();
        config["num_hidden_layers"] = blocks.saturating_sub(mtp_layers).into();
        config["mtp_num_hidden_layers"] = mtp_layers.into();
        config["eos_token_id"] = json!(self.all.value("tokenizer.ggml.eos_token_id"));
        config["rope_parameters"] = self.rotary(&config)?;
        // As llama.cpp has them, whatever the original config said.
        config["norm_topk_prob"] = true.into();
        config["sliding_window"] = Value::Null;
        if is_hybrid {
            let value_heads = self.needed_count("ssm.time_step_rank")?;
            let value_dim = self.needed_count("ssm.inner_size")? / value_heads.max(1);
            config["linear_value_head_dim"] = value_dim.into();
            config["mamba_ssm_dtype"] = "float32".into();
        }
        Ok(config)
    }

    fn rotary(&self, config: &Value) -> Result<Value, ModelError> {
        let mut rotary = Value::Object(self.renamed(SCALING_KEYS));
        if rotary["rope_type"] == "none" {
            rotary = json!({});
        }
        if let Some(dims) = self.count("rope.dimension_count")? {
            let hidden = self.needed_count("embedding_length")?;
            let heads = self.needed_count("attention.head_count")?;
            let head_dim = Keys(vec![config]).get_or("head_dim", hidden / heads.max(1))?;
            // Half a value more keeps the share from being rounded down.
            let share = (dims as f64 + 0.5) / head_dim as f64;
            rotary["partial_rotary_factor"] = share.min(1.0).into();
        }
        let sections = self.name("rope.dimension_sections");
        if let Some([time, rows, columns, _]) = self.all.get::<[u16; 4]>(&sections)? {
            rotary["mrope_section"] = json!([time, rows, columns]);
        }
        Ok(rotary)
    }
}

fn rotary_divisors(gguf: &Gguf, pairs: usize) -> Result<Option<Vec<f32>>, ModelError> {
    let Some(tensor) = gguf.tensors.get(ROTARY_DIVISORS) else {
        return Ok(None);
    };
    if tensor.tensor_type != TensorType::Float(FloatType::F32) || tensor.shape != [pairs] {
        return refuse(format!(
            "the tensor `{ROTARY_DIVISORS}` is not {pairs} numbers in F32"
        ));
    }
    let bytes = tensor
        .read(Reading::Parallel, 0, pairs)
        .map_err(|error| ModelError::Config(error.to_string()))?;
    let divisors = (0..pairs).map(|pair| FloatType::F32.value_at(&bytes, pair));
    Ok(Some(divisors.collect()))
}

/// How a matrix is stored that is joined from these tensors. Plain numbers count as 16 bits, as the fast mode has them.
fn storage_of(renamer: &Renamer, names: &[String]) -> Result<Storage, ModelError> {
    let mut parts = Vec::new();
    for name in names {
        let Some(view) = renamer.find(name) else {
            let stored = renamer.stored_name(name).unwrap_or(name.clone());
            return refuse(format!("it has no tensor `{stored}`"));
        };
        let weights = view.tensor.numbers() / view.parts;
        parts.push(match view.tensor.tensor_type {
            TensorType::Float(_) => (WeightFormat::Bf16, weights),
            TensorType::Blocks(blocks) => (blocks.format(), weights),
        });
    }
    Ok(Storage::of_parts(&parts))
}

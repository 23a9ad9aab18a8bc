//! From a Hugging Face `config.json` to a [`ModelSpec`].

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Architecture, Attention, Gdn, Heads, Layer, Mixer, Mlp, ModelError, ModelSpec, Moe,
    Quantization, RopeScaling, Rotary, Vision, WeightFormats,
};

const MOST_LAYERS: usize = 1 << 12;
const MOST_HEADS: usize = 1 << 12;
const MOST_WIDTH: usize = 1 << 22;

/// Objects to look a key up in, most specific first.
struct Keys<'a>(Vec<&'a Value>);

impl<'a> Keys<'a> {
    fn value(&self, key: &str) -> Option<&'a Value> {
        self.0
            .iter()
            .map(|object| &object[key])
            .find(|value| !value.is_null())
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let parse = |value| {
            T::deserialize(value).map_err(|error| ModelError::Config(format!("{key}: {error}")))
        };
        self.value(key).map(parse).transpose()
    }

    fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.get(key)?
            .ok_or_else(|| ModelError::Config(format!("{key} is missing")))
    }

    fn size_or(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize, ModelError> {
        let size = match default {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.need(key)?,
        };
        require((1..=most).contains(&size), || {
            format!("{key} is {size}, but must be from 1 to {most}")
        })?;
        Ok(size)
    }

    fn size(&self, key: &str, most: usize) -> Result<usize, ModelError> {
        self.size_or(key, None, most)
    }
}

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<(), ModelError> {
    if holds {
        Ok(())
    } else {
        Err(ModelError::Config(message()))
    }
}

impl ModelSpec {
    /// Reads the text of a `config.json`. `quantization` overrides what it says of its weights.
    pub fn from_config(text: &str, quantization: Option<Quantization>) -> Result<Self, ModelError> {
        let config = serde_json::from_str(text)
            .map_err(|error| ModelError::Config(format!("not JSON: {error}")))?;
        Self::from_value(&config, quantization)
    }

    pub(crate) fn from_value(
        config: &Value,
        quantization: Option<Quantization>,
    ) -> Result<Self, ModelError> {
        let (top, keys) = (
            Keys(vec![config, &config["text_config"]]),
            Keys(vec![&config["text_config"], config]),
        );
        let architecture = architecture(&top.need::<String>("model_type")?)?;
        require(keys.get("use_sliding_window")? != Some(true), || {
            "sliding windows are not supported".into()
        })?;
        let hidden = keys.size("hidden_size", MOST_WIDTH)?;
        let moe = moe(&keys, architecture)?;
        let layers = layers(&keys, architecture, moe.is_some())?;
        let has_gdn = layers.iter().any(|layer| layer.mixer == Mixer::Gdn);
        let has_dense = layers.iter().any(|layer| layer.mlp == Mlp::Dense);
        let eos_tokens = match keys.value("eos_token_id") {
            Some(Value::Array(_)) => keys.need("eos_token_id")?,
            _ => keys.get("eos_token_id")?.into_iter().collect(),
        };
        Ok(Self {
            architecture,
            hidden,
            vocab: keys.size("vocab_size", MOST_WIDTH)?,
            max_positions: keys.need("max_position_embeddings")?,
            tied_embeddings: top.get("tie_word_embeddings")?.unwrap_or(false),
            norm_eps: keys.get("rms_norm_eps")?.unwrap_or(1e-6),
            eos_tokens,
            attention: attention(&keys, architecture, hidden)?,
            gdn: has_gdn.then(|| gdn(&keys)).transpose()?,
            state_dtype: keys
                .get("mamba_ssm_dtype")?
                .filter(|_| architecture != Architecture::Qwen3Next),
            mlp_width: if has_dense {
                keys.size("intermediate_size", MOST_WIDTH)?
            } else {
                0
            },
            moe: moe.filter(|_| layers.iter().any(|layer| layer.mlp == Mlp::Moe)),
            // Qwen3-Next ships a head that its config does not mention.
            mtp_layers: (keys.get::<u8>("mtp_num_hidden_layers")?).map_or(
                usize::from(architecture == Architecture::Qwen3Next),
                usize::from,
            ),
            vision: top
                .value("vision_config")
                .map(|tower| vision(&Keys(vec![tower]), &top))
                .transpose()?,
            formats: WeightFormats::resolve(
                top.value("quantization_config"),
                quantization,
                architecture,
                moe.is_some(),
            )?,
            layers,
        })
    }
}

fn architecture(model_type: &str) -> Result<Architecture, ModelError> {
    match model_type {
        "qwen3_5" | "qwen3_5_moe" | "qwen3_5_text" => Ok(Architecture::Qwen35),
        "qwen3_5_moe_text" => Ok(Architecture::Qwen38),
        "qwen3_next" => Ok(Architecture::Qwen3Next),
        "qwen3" | "qwen3_moe" => Ok(Architecture::Qwen3),
        "llama" => Ok(Architecture::Llama),
        other => Err(ModelError::Config(format!(
            "the architecture `{other}` is not supported; model_type must be qwen3_5, qwen3_5_moe, qwen3_5_moe_text, \
             qwen3_next, qwen3, qwen3_moe or llama"
        ))),
    }
}

fn layers(
    keys: &Keys,
    architecture: Architecture,
    has_experts: bool,
) -> Result<Vec<Layer>, ModelError> {
    let count = keys.size("num_hidden_layers", MOST_LAYERS)?;
    let usual_interval = if architecture.is_hybrid_family() {
        4
    } else {
        1
    };
    let interval = keys.size_or("full_attention_interval", Some(usual_interval), MOST_LAYERS)?;
    let sparse_step = keys.size_or("decoder_sparse_step", Some(1), MOST_LAYERS)?;
    let dense_only: Vec<usize> = keys.get("mlp_only_layers")?.unwrap_or_default();
    let types: Option<Vec<String>> = keys.get("layer_types")?;
    let listed = types.as_ref().map_or(count, Vec::len);
    require(listed == count, || {
        format!("layer_types lists {listed} layers, but num_hidden_layers is {count}")
    })?;
    let layer = |index: usize| {
        let mixer = match types.as_ref().map(|types| types[index].as_str()) {
            Some("full_attention") => Mixer::Attention,
            Some("linear_attention") => Mixer::Gdn,
            Some(other) => {
                return Err(ModelError::Config(format!(
                    "layer_types: `{other}` is not supported"
                )));
            }
            None if (index + 1).is_multiple_of(interval) => Mixer::Attention,
            None => Mixer::Gdn,
        };
        let sparse =
            has_experts && (index + 1).is_multiple_of(sparse_step) && !dense_only.contains(&index);
        Ok(Layer {
            mixer,
            mlp: if sparse { Mlp::Moe } else { Mlp::Dense },
        })
    };
    let layers = (0..count).map(layer).collect::<Result<Vec<_>, _>>()?;
    require(
        layers.iter().any(|layer| layer.mixer == Mixer::Attention),
        || "there is no attention layer".into(),
    )?;
    Ok(layers)
}

fn attention(
    keys: &Keys,
    architecture: Architecture,
    hidden: usize,
) -> Result<Attention, ModelError> {
    let query = keys.size("num_attention_heads", MOST_HEADS)?;
    let kv = keys.size_or("num_key_value_heads", Some(query), MOST_HEADS)?;
    require(query.is_multiple_of(kv), || {
        format!("num_key_value_heads {kv} does not divide the {query} query heads")
    })?;
    let dim = keys.size_or("head_dim", Some(hidden / query), MOST_HEADS)?;
    let hybrid = architecture.is_hybrid_family();

    let tables = ["rope_parameters", "rope_scaling"]
        .into_iter()
        .filter_map(|key| keys.value(key));
    let rope = Keys(tables.chain(keys.0.iter().copied()).collect());
    let share: f64 = rope
        .get("partial_rotary_factor")?
        .unwrap_or(if hybrid { 0.25 } else { 1.0 });
    require((0.0..=1.0).contains(&share), || {
        format!("partial_rotary_factor is {share}, but must be from 0 to 1")
    })?;
    let scaling = match rope
        .get::<String>("rope_type")?
        .or(rope.get("type")?)
        .as_deref()
    {
        None | Some("default") => RopeScaling::None,
        Some("llama3") => RopeScaling::Llama3 {
            factor: rope.need("factor")?,
            low: rope.need("low_freq_factor")?,
            high: rope.need("high_freq_factor")?,
            original_positions: rope.need("original_max_position_embeddings")?,
        },
        Some(other) => RopeScaling::Other(other.into()),
    };
    let sections = rope
        .get::<[u16; 3]>("mrope_section")?
        .unwrap_or([11, 11, 10])
        .map(usize::from);
    let theta = rope.get("rope_theta")?.unwrap_or(10_000.0);
    Ok(Attention {
        heads: Heads { query, kv, dim },
        gated: keys.get("attn_output_gate")?.unwrap_or(hybrid),
        qk_norm: architecture != Architecture::Llama,
        rotary: Rotary {
            dims: (dim as f64 * share) as usize / 2 * 2,
            theta,
            scaling,
            sections,
        },
    })
}

fn gdn(keys: &Keys) -> Result<Gdn, ModelError> {
    let gdn = Gdn {
        key_heads: keys.size("linear_num_key_heads", MOST_HEADS)?,
        value_heads: keys.size("linear_num_value_heads", MOST_HEADS)?,
        key_dim: keys.size("linear_key_head_dim", MOST_HEADS)?,
        value_dim: keys.size("linear_value_head_dim", MOST_HEADS)?,
        conv_kernel: keys.size_or("linear_conv_kernel_dim", Some(4), 8)?,
    };
    let message = || "linear_num_key_heads does not divide linear_num_value_heads".into();
    require(gdn.value_heads.is_multiple_of(gdn.key_heads), message)?;
    Ok(gdn)
}

fn moe(keys: &Keys, architecture: Architecture) -> Result<Option<Moe>, ModelError> {
    // transformers 5 saves Qwen3's experts under the second name.
    let Some(key) = ["num_experts", "num_local_experts"]
        .into_iter()
        .find(|key| keys.value(key).is_some())
    else {
        return Ok(None);
    };
    let experts = keys.size(key, 1 << 16)?;
    let shared_width: u32 = keys.get("shared_expert_intermediate_size")?.unwrap_or(0);
    Ok(Some(Moe {
        experts,
        top_k: keys.size("num_experts_per_tok", experts)?,
        width: keys.size("moe_intermediate_size", MOST_WIDTH)?,
        shared_width: shared_width as usize,
        renormalize: keys
            .get("norm_topk_prob")?
            .unwrap_or(architecture.is_hybrid_family()),
    }))
}

fn vision(keys: &Keys, top: &Keys) -> Result<Vision, ModelError> {
    let token = |name: &str, published: u32| {
        top.get(&format!("{name}_token_id"))
            .map(|id| id.unwrap_or(published))
    };
    Ok(Vision {
        depth: keys.size("depth", MOST_LAYERS)?,
        hidden: keys.size("hidden_size", MOST_WIDTH)?,
        mlp_width: keys.size("intermediate_size", MOST_WIDTH)?,
        heads: keys.size("num_heads", MOST_HEADS)?,
        patch: keys.size_or("patch_size", Some(16), 256)?,
        merge: keys.size_or("spatial_merge_size", Some(2), 16)?,
        frames: keys.size_or("temporal_patch_size", Some(2), 16)?,
        table_side: keys
            .size_or("num_position_embeddings", Some(48 * 48), MOST_WIDTH)?
            .isqrt(),
        placeholders: [token("image", 248_056)?, token("video", 248_057)?],
        markers: [
            token("vision_start", 248_053)?,
            token("vision_end", 248_054)?,
        ],
    })
}

//! From a Hugging Face `config.json` to a [`ModelSpec`].

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::architectures::Family;
use crate::{
    Attention, Dtype, Gdn, Heads, Layer, Mixer, Mlp, ModelError, ModelSpec, Moe, Quantization,
    RopeScaling, Rotary, Vision, WeightFormats,
};

// Limits far above any real model's sizes, which keep products of sizes from overflowing.
const MAX_LAYERS: usize = 1 << 12;
const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_DIM: usize = 1 << 12;
const MAX_WIDTH: usize = 1 << 22;
const MAX_EXPERTS: usize = 1 << 16;
const MAX_CONV_TAPS: usize = 8;
const MAX_PATCH_SIZE: usize = 256;
const MAX_MERGE_SIZE: usize = 16;
const MAX_PATCH_FRAMES: usize = 16;

// What every family takes for a key that is left out.
const DEFAULT_ACTIVATION: &str = "silu";
const DEFAULT_NORM_EPS: f32 = 1e-6;
const DEFAULT_ROPE_THETA: f64 = 10_000.0;

// The same for keys that only Qwen's hybrid and multimodal models have: the values of the published Qwen3.5 configs.
const DEFAULT_CONV_TAPS: usize = 4;
const DEFAULT_MROPE_SECTION: [u16; 3] = [11, 11, 10];
const DEFAULT_PATCH_SIZE: usize = 16;
const DEFAULT_MERGE_SIZE: usize = 2;
const DEFAULT_PATCH_FRAMES: usize = 2;
const DEFAULT_PATCH_POSITIONS: usize = 48 * 48;
const DEFAULT_IMAGE_TOKEN: u32 = 248_056;
const DEFAULT_VIDEO_TOKEN: u32 = 248_057;
const DEFAULT_VISION_START_TOKEN: u32 = 248_053;
const DEFAULT_VISION_END_TOKEN: u32 = 248_054;

/// JSON objects to look a key up in, the most specific first.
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

    fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T, ModelError> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.get(key)?
            .ok_or_else(|| ModelError::Config(format!("{key} is missing")))
    }

    /// A count from 1 to `max`.
    fn size(&self, key: &str, max: usize) -> Result<usize, ModelError> {
        checked_size(key, self.need(key)?, max)
    }

    fn size_or(&self, key: &str, default: usize, max: usize) -> Result<usize, ModelError> {
        checked_size(key, self.get_or(key, default)?, max)
    }
}

fn checked_size(key: &str, size: usize, max: usize) -> Result<usize, ModelError> {
    if !(1..=max).contains(&size) {
        return refuse(format!("{key} is {size}, but must be from 1 to {max}"));
    }
    Ok(size)
}

fn refuse<T>(message: impl Into<String>) -> Result<T, ModelError> {
    Err(ModelError::Config(message.into()))
}

impl ModelSpec {
    /// Reads the text of a `config.json`. `quantization` overrides what the config says of its weights.
    pub fn from_config(text: &str, quantization: Option<Quantization>) -> Result<Self, ModelError> {
        let config = serde_json::from_str(text)
            .map_err(|error| ModelError::Config(format!("not JSON: {error}")))?;
        Self::from_value(&config, quantization)
    }

    pub(crate) fn from_value(
        config: &Value,
        quantization: Option<Quantization>,
    ) -> Result<Self, ModelError> {
        // A multimodal config keeps the text model's keys in `text_config`.
        let top = Keys(vec![config, &config["text_config"]]);
        let keys = Keys(vec![&config["text_config"], config]);
        let family = Family::of_model_type(&top.need::<String>("model_type")?)?;
        if keys.get_or("use_sliding_window", false)? {
            return refuse("sliding windows are not supported");
        }
        let hidden = keys.size("hidden_size", MAX_WIDTH)?;
        let moe = moe(&keys, family)?;
        let layers = layers(&keys, family, moe.is_some())?;
        let has_moe_layers = layers.iter().any(|layer| layer.mlp == Mlp::Moe);
        let mtp_layers = family.defaults.mtp_num_hidden_layers;
        let stated_quantization = top.value("quantization_config");
        Ok(Self {
            architecture: family.architecture,
            hidden,
            eos_tokens: eos_tokens(&keys)?,
            vocab: keys.size("vocab_size", MAX_WIDTH)?,
            max_positions: keys.need("max_position_embeddings")?,
            tied_embeddings: top.get_or("tie_word_embeddings", false)?,
            norm_eps: keys.get_or("rms_norm_eps", DEFAULT_NORM_EPS)?,
            attention: attention(&keys, family, hidden)?,
            gdn: gdn(&keys, &layers)?,
            state_dtype: state_dtype(&keys, family)?,
            mlp_width: mlp_width(&keys, &layers)?,
            activation: keys.get_or("hidden_act", DEFAULT_ACTIVATION.into())?,
            moe: if has_moe_layers { moe } else { None },
            mtp_layers: keys.get_or("mtp_num_hidden_layers", mtp_layers)?.into(),
            vision: vision(&top)?,
            formats: WeightFormats::resolve(
                stated_quantization,
                quantization,
                family.fp8,
                moe.is_some(),
            )?,
            layers,
        })
    }
}

/// `eos_token_id` is one token or a list.
fn eos_tokens(keys: &Keys) -> Result<Vec<u32>, ModelError> {
    match keys.value("eos_token_id") {
        Some(Value::Array(_)) => keys.need("eos_token_id"),
        Some(_) => Ok(vec![keys.need("eos_token_id")?]),
        None => Ok(Vec::new()),
    }
}

fn layers(keys: &Keys, family: &Family, has_experts: bool) -> Result<Vec<Layer>, ModelError> {
    let mixers = mixers(keys, family)?;
    if !mixers.contains(&Mixer::Attention) {
        return refuse("there is no attention layer");
    }
    let sparse_step = keys.size_or("decoder_sparse_step", 1, MAX_LAYERS)?;
    let dense_only: Vec<usize> = keys.get_or("mlp_only_layers", Vec::new())?;
    let layer = |(index, mixer): (usize, Mixer)| {
        let is_sparse =
            has_experts && (index + 1).is_multiple_of(sparse_step) && !dense_only.contains(&index);
        let mlp = if is_sparse { Mlp::Moe } else { Mlp::Dense };
        Layer { mixer, mlp }
    };
    Ok(mixers.into_iter().enumerate().map(layer).collect())
}

/// Each layer's mixer, from `layer_types` or else from `full_attention_interval`.
fn mixers(keys: &Keys, family: &Family) -> Result<Vec<Mixer>, ModelError> {
    let count = keys.size("num_hidden_layers", MAX_LAYERS)?;
    let usual_interval = family.defaults.full_attention_interval;
    let interval = keys.size_or("full_attention_interval", usual_interval, MAX_LAYERS)?;
    let Some(types) = keys.get::<Vec<String>>("layer_types")? else {
        let mixer = |number: usize| match number % interval {
            0 => Mixer::Attention,
            _ => Mixer::Gdn,
        };
        return Ok((1..=count).map(mixer).collect());
    };
    if types.len() != count {
        let listed = types.len();
        return refuse(format!(
            "layer_types lists {listed} layers, but num_hidden_layers is {count}"
        ));
    }
    let mixer = |name: &String| match name.as_str() {
        "full_attention" => Ok(Mixer::Attention),
        "linear_attention" => Ok(Mixer::Gdn),
        other => refuse(format!("layer_types: `{other}` is not supported")),
    };
    types.iter().map(mixer).collect()
}

fn attention(keys: &Keys, family: &Family, hidden: usize) -> Result<Attention, ModelError> {
    let query = keys.size("num_attention_heads", MAX_HEADS)?;
    let kv = keys.size_or("num_key_value_heads", query, MAX_HEADS)?;
    if !query.is_multiple_of(kv) {
        return refuse(format!(
            "num_key_value_heads {kv} does not divide the {query} query heads"
        ));
    }
    let dim = keys.size_or("head_dim", hidden / query, MAX_HEAD_DIM)?;
    Ok(Attention {
        heads: Heads { query, kv, dim },
        rotary: rotary(keys, family, dim)?,
        gated: keys.get_or("attn_output_gate", family.defaults.attn_output_gate)?,
        qk_norm: family.qk_norm,
    })
}

fn rotary(keys: &Keys, family: &Family, head_dim: usize) -> Result<Rotary, ModelError> {
    // Configs give these keys in either of two tables, or beside the others.
    let tables = ["rope_parameters", "rope_scaling"]
        .into_iter()
        .filter_map(|key| keys.value(key));
    let rope = Keys(tables.chain(keys.0.iter().copied()).collect());
    let usual_share = family.defaults.partial_rotary_factor;
    let share = rope.get_or("partial_rotary_factor", usual_share)?;
    if !(0.0..=1.0).contains(&share) {
        return refuse(format!(
            "partial_rotary_factor is {share}, but must be from 0 to 1"
        ));
    }
    let pairs = (head_dim as f64 * share) as usize / 2;
    Ok(Rotary {
        dims: 2 * pairs,
        scaling: rope_scaling(&rope)?,
        sections: rope
            .get_or("mrope_section", DEFAULT_MROPE_SECTION)?
            .map(usize::from),
        theta: rope.get_or("rope_theta", DEFAULT_ROPE_THETA)?,
    })
}

fn rope_scaling(rope: &Keys) -> Result<RopeScaling, ModelError> {
    let kind: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
    Ok(match kind.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("llama3") => RopeScaling::Llama3 {
            factor: rope.need("factor")?,
            low: rope.need("low_freq_factor")?,
            high: rope.need("high_freq_factor")?,
            original_positions: rope.need("original_max_position_embeddings")?,
        },
        Some(other) => RopeScaling::Other(other.into()),
    })
}

fn gdn(keys: &Keys, layers: &[Layer]) -> Result<Option<Gdn>, ModelError> {
    if layers.iter().all(|layer| layer.mixer != Mixer::Gdn) {
        return Ok(None);
    }
    let gdn = Gdn {
        key_heads: keys.size("linear_num_key_heads", MAX_HEADS)?,
        value_heads: keys.size("linear_num_value_heads", MAX_HEADS)?,
        key_dim: keys.size("linear_key_head_dim", MAX_HEAD_DIM)?,
        value_dim: keys.size("linear_value_head_dim", MAX_HEAD_DIM)?,
        conv_kernel: keys.size_or("linear_conv_kernel_dim", DEFAULT_CONV_TAPS, MAX_CONV_TAPS)?,
    };
    if !gdn.value_heads.is_multiple_of(gdn.key_heads) {
        return refuse("linear_num_key_heads does not divide linear_num_value_heads");
    }
    Ok(Some(gdn))
}

fn state_dtype(keys: &Keys, family: &Family) -> Result<Option<Dtype>, ModelError> {
    if !family.follows_mamba_ssm_dtype {
        return Ok(None);
    }
    keys.get("mamba_ssm_dtype")
}

fn mlp_width(keys: &Keys, layers: &[Layer]) -> Result<usize, ModelError> {
    if layers.iter().all(|layer| layer.mlp != Mlp::Dense) {
        return Ok(0);
    }
    keys.size("intermediate_size", MAX_WIDTH)
}

fn moe(keys: &Keys, family: &Family) -> Result<Option<Moe>, ModelError> {
    // transformers 5 saves Qwen3's experts under the second name.
    let Some(key) = ["num_experts", "num_local_experts"]
        .into_iter()
        .find(|key| keys.value(key).is_some())
    else {
        return Ok(None);
    };
    let experts = keys.size(key, MAX_EXPERTS)?;
    let shared_width: u32 = keys.get_or("shared_expert_intermediate_size", 0)?;
    Ok(Some(Moe {
        experts,
        top_k: keys.size("num_experts_per_tok", experts)?,
        width: keys.size("moe_intermediate_size", MAX_WIDTH)?,
        shared_width: shared_width as usize,
        renormalize: keys.get_or("norm_topk_prob", family.defaults.norm_topk_prob)?,
    }))
}

fn vision(top: &Keys) -> Result<Option<Vision>, ModelError> {
    let Some(tower) = top.value("vision_config") else {
        return Ok(None);
    };
    let keys = Keys(vec![tower]);
    let positions = keys.size_or(
        "num_position_embeddings",
        DEFAULT_PATCH_POSITIONS,
        MAX_WIDTH,
    )?;
    Ok(Some(Vision {
        depth: keys.size("depth", MAX_LAYERS)?,
        hidden: keys.size("hidden_size", MAX_WIDTH)?,
        mlp_width: keys.size("intermediate_size", MAX_WIDTH)?,
        heads: keys.size("num_heads", MAX_HEADS)?,
        patch: keys.size_or("patch_size", DEFAULT_PATCH_SIZE, MAX_PATCH_SIZE)?,
        merge: keys.size_or("spatial_merge_size", DEFAULT_MERGE_SIZE, MAX_MERGE_SIZE)?,
        frames: keys.size_or(
            "temporal_patch_size",
            DEFAULT_PATCH_FRAMES,
            MAX_PATCH_FRAMES,
        )?,
        table_side: positions.isqrt(),
        placeholders: [
            top.get_or("image_token_id", DEFAULT_IMAGE_TOKEN)?,
            top.get_or("video_token_id", DEFAULT_VIDEO_TOKEN)?,
        ],
        markers: [
            top.get_or("vision_start_token_id", DEFAULT_VISION_START_TOKEN)?,
            top.get_or("vision_end_token_id", DEFAULT_VISION_END_TOKEN)?,
        ],
    }))
}

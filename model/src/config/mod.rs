//! From a Hugging Face `config.json` to a [`ModelSpec`].

mod attention;
mod keys;
mod vision;
mod yarn;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use keys::{Keys, refuse};

use crate::architectures::Family;
use crate::{
    Dtype, Gdn, Layer, Mixer, Mlp, ModelError, ModelSpec, Moe, Quantization, WeightFormat,
    WeightFormats,
};
use keys::{MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};

/// Where a config states its quantisation: as transformers does, as older llm-compressors did, and as MLX does.
const METADATA_KEYS: [&str; 3] = ["quantization_config", "compression_config", "quantization"];

const MAX_EXPERTS: usize = 1 << 16;
const MAX_CONV_TAPS: usize = 8;

// What a family takes for a key that is left out, unless it has a default of its own.
const DEFAULT_ACTIVATION: &str = "silu";
const DEFAULT_NORM_EPS: f32 = 1e-6;
const DEFAULT_CONV_TAPS: usize = 4;

impl ModelSpec {
    /// The files beside a `config.json` in which ModelOpt, GPTQ and AWQ may state the quantisation.
    pub const QUANTIZATION_FILES: &[&str] = &[
        "hf_quant_config.json",
        "quantize_config.json",
        "quant_config.json",
    ];

    /// Reads the text of a `config.json`. `quantization` overrides what the config says of its weights.
    pub fn from_config(text: &str, quantization: Option<Quantization>) -> Result<Self, ModelError> {
        Self::from_value(&parsed(text, "not JSON")?, None, quantization)
    }

    /// The same for a checkpoint that also has one of the [`QUANTIZATION_FILES`](Self::QUANTIZATION_FILES), whose text
    /// gives whatever the config leaves out.
    pub fn from_config_and_quantization_file(
        text: &str,
        quantization_file: &str,
        quantization: Option<Quantization>,
    ) -> Result<Self, ModelError> {
        let beside = parsed(
            quantization_file,
            "the quantisation file beside it is not JSON",
        )?;
        Self::from_value(&parsed(text, "not JSON")?, Some(&beside), quantization)
    }

    pub(crate) fn from_value(
        config: &Value,
        quantization_file: Option<&Value>,
        quantization: Option<Quantization>,
    ) -> Result<Self, ModelError> {
        let stated = Keys(vec![config, &config["text_config"]]);
        let in_config = stated.value(stated.spelling(&METADATA_KEYS));
        let metadata: Vec<&Value> = in_config.into_iter().chain(quantization_file).collect();
        let family = Family::of_model_type(&stated.need::<String>("model_type")?)?;
        unquantized(config, family)?.quantized(&metadata, quantization)
    }
}

fn parsed(text: &str, problem: &str) -> Result<Value, ModelError> {
    serde_json::from_str(text).map_err(|error| ModelError::Config(format!("{problem}: {error}")))
}

fn unquantized(config: &Value, family: &Family) -> Result<ModelSpec, ModelError> {
    // A multimodal config keeps the text model's keys in `text_config`.
    let defaults = (family.defaults)();
    let top = Keys(vec![config, &config["text_config"], &defaults]);
    let keys = Keys(vec![&config["text_config"], config, &defaults]);

    let hidden = keys.size("hidden_size", MAX_WIDTH)?;
    let moe = moe(&keys, family)?;
    let layers = layers(&keys, moe.is_some())?;
    let has_moe_layers = layers.iter().any(|layer| layer.mlp == Mlp::Moe);
    let max_positions = attention::max_positions(&keys, family)?;
    let sliding_window = attention::sliding_window(&keys, family, layers.len(), max_positions)?;
    let gdn = gdn(&keys, &layers)?;
    if sliding_window.is_some() && gdn.is_some() {
        return refuse("sliding_window: a model with both windows and GDN layers is not supported");
    }
    let mtp_key = keys.spelling(&["mtp_num_hidden_layers", "num_nextn_predict_layers"]);
    Ok(ModelSpec {
        architecture: family.architecture,
        hidden,
        eos_tokens: eos_tokens(&keys)?,
        vocab: keys.size("vocab_size", MAX_WIDTH)?,
        max_positions,
        tied_embeddings: top.get_or("tie_word_embeddings", false)?,
        norm_eps: keys.get_or("rms_norm_eps", DEFAULT_NORM_EPS)?,
        attention: attention::attention(&keys, family, hidden)?,
        sliding_window,
        gdn,
        state_dtype: state_dtype(&keys, family)?,
        mlp_width: mlp_width(&keys, &layers)?,
        activation: keys.get_or("hidden_act", DEFAULT_ACTIVATION.into())?,
        moe: if has_moe_layers { moe } else { None },
        mtp_layers: keys.get_or::<u8>(mtp_key, 0)?.into(),
        mtp_layer_number: family.mtp_follows_trunk.then_some(layers.len()),
        vision: vision::vision(&top, family.tower)?,
        formats: WeightFormats::all(WeightFormat::Bf16),
        exceptions: Arc::default(),
        layers,
    })
}

/// `eos_token_id` is one token or a list.
fn eos_tokens(keys: &Keys) -> Result<Vec<u32>, ModelError> {
    match keys.value("eos_token_id") {
        Some(Value::Array(_)) => keys.need("eos_token_id"),
        Some(_) => Ok(vec![keys.need("eos_token_id")?]),
        None => Ok(Vec::new()),
    }
}

fn layers(keys: &Keys, has_experts: bool) -> Result<Vec<Layer>, ModelError> {
    let mixers = mixers(keys)?;
    if !mixers.contains(&Mixer::Attention) {
        return refuse("there is no attention layer");
    }
    // Qwen and DeepSeek each have two keys that say which layers are dense.
    let sparse_step = keys.size_or("decoder_sparse_step", 1, MAX_LAYERS)?;
    let dense_only: Vec<usize> = keys.get_or("mlp_only_layers", Vec::new())?;
    let first_sparse: usize = keys.get_or("first_k_dense_replace", 0)?;
    let sparse_period = keys.size_or("moe_layer_freq", 1, MAX_LAYERS)?;
    let layer = |(index, mixer): (usize, Mixer)| {
        let is_dense_for_qwen =
            !(index + 1).is_multiple_of(sparse_step) || dense_only.contains(&index);
        let is_dense_for_deepseek = index < first_sparse || !index.is_multiple_of(sparse_period);
        let is_dense = !has_experts || is_dense_for_qwen || is_dense_for_deepseek;
        let mlp = if is_dense { Mlp::Dense } else { Mlp::Moe };
        Layer { mixer, mlp }
    };
    Ok(mixers.into_iter().enumerate().map(layer).collect())
}

/// Each layer's mixer, from `layer_types` or else from `full_attention_interval`.
fn mixers(keys: &Keys) -> Result<Vec<Mixer>, ModelError> {
    let count = keys.size("num_hidden_layers", MAX_LAYERS)?;
    let interval = keys.size_or("full_attention_interval", 1, MAX_LAYERS)?;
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
        "full_attention" | attention::WINDOWED_LAYER => Ok(Mixer::Attention),
        "linear_attention" => Ok(Mixer::Gdn),
        other => refuse(format!("layer_types: `{other}` is not supported")),
    };
    types.iter().map(mixer).collect()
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
    let key = keys.spelling(&["num_experts", "num_local_experts", "n_routed_experts"]);
    if keys.value(key).is_none() {
        return Ok(None);
    }
    let experts = keys.size(key, MAX_EXPERTS)?;
    let width = keys.size(family.moe.width_key, MAX_WIDTH)?;
    let top_k_key = keys.spelling(&["num_experts_per_tok", "experts_per_token"]);
    // Several shared experts run as one wider one.
    let shared_width = match keys.get::<u8>("n_shared_experts")? {
        Some(count) => usize::from(count) * width,
        None => keys.get_or::<u32>("shared_expert_intermediate_size", 0)? as usize,
    };
    Ok(Some(Moe {
        experts,
        top_k: keys.size(top_k_key, experts)?,
        width,
        shared_width,
        renormalize: keys.get_or("norm_topk_prob", false)?,
    }))
}

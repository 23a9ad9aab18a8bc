//! What a config says of attention: its heads, its sliding window and its positions.

use twinfer_scheduler::Config;

use super::keys::{Keys, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, refuse};
use super::yarn::yarn;
use crate::architectures::{Family, QkNorm, WindowRule};
use crate::{Attention, Heads, Latent, ModelError, RopeScaling, Rotary, SlidingWindow};

const DEFAULT_ROPE_THETA: f64 = 10_000.0;
/// That of the published Qwen3.5 configs.
const DEFAULT_MROPE_SECTION: [u16; 3] = [11, 11, 10];

/// The name of a windowed layer in `layer_types`.
pub(super) const WINDOWED_LAYER: &str = "sliding_attention";

pub(super) fn attention(
    keys: &Keys,
    family: &Family,
    hidden: usize,
) -> Result<Attention, ModelError> {
    let query = keys.size("num_attention_heads", MAX_HEADS)?;
    if family.has_latent_attention {
        return latent_attention(keys, query);
    }
    let kv = keys.size_or("num_key_value_heads", query, MAX_HEADS)?;
    if !query.is_multiple_of(kv) {
        return refuse(format!(
            "num_key_value_heads {kv} does not divide the {query} query heads"
        ));
    }
    let dim = keys.size_or("head_dim", hidden / query, MAX_HEAD_DIM)?;
    Ok(Attention {
        heads: Heads { query, kv, dim },
        rotary: rotary(keys, rotating_dims(keys, dim)?)?,
        gated: keys.get_or("attn_output_gate", false)?,
        qk_norm: family.qk_norm == QkNorm::EachHead,
        latent: None,
    })
}

fn latent_attention(keys: &Keys, query: usize) -> Result<Attention, ModelError> {
    let latent = Latent {
        query_rank: keys.size_unless_null("q_lora_rank", MAX_WIDTH)?,
        kv_rank: keys.size("kv_lora_rank", MAX_WIDTH)?,
        nope_dim: keys.size("qk_nope_head_dim", MAX_HEAD_DIM)?,
        rope_dim: keys.size("qk_rope_head_dim", MAX_HEAD_DIM)?,
        value_dim: keys.size("v_head_dim", MAX_HEAD_DIM)?,
    };
    Ok(Attention {
        heads: Heads {
            query,
            kv: 1,
            dim: latent.key_dim(),
        },
        rotary: rotary(keys, latent.rope_dim)?,
        gated: false,
        qk_norm: false,
        latent: Some(latent),
    })
}

/// Configs give the rotary keys in either of two tables, or beside the others. As in transformers, a `rope_scaling`
/// that was added to a config goes before its `rope_parameters`.
fn rope_keys<'a>(keys: &Keys<'a>) -> Keys<'a> {
    let tables = ["rope_scaling", "rope_parameters"]
        .into_iter()
        .filter_map(|key| keys.value(key));
    Keys(tables.chain(keys.0.iter().copied()).collect())
}

fn rotating_dims(keys: &Keys, head_dim: usize) -> Result<usize, ModelError> {
    let rope = rope_keys(keys);
    let Some(share) = rope.get::<f64>("partial_rotary_factor")? else {
        return rope.size_or("rotary_dim", head_dim, head_dim);
    };
    if !(0.0..=1.0).contains(&share) {
        return refuse(format!(
            "partial_rotary_factor is {share}, but must be from 0 to 1"
        ));
    }
    Ok((head_dim as f64 * share) as usize)
}

fn rotary(keys: &Keys, dims: usize) -> Result<Rotary, ModelError> {
    let rope = rope_keys(keys);
    let pairs = dims / 2;
    Ok(Rotary {
        dims: 2 * pairs,
        scaling: rope_scaling(keys, &rope)?,
        sections: rope
            .get_or("mrope_section", DEFAULT_MROPE_SECTION)?
            .map(usize::from),
        theta: rope.get_or("rope_theta", DEFAULT_ROPE_THETA)?,
    })
}

/// That of the first table that has one, under either name.
fn scaling_kind(rope: &Keys) -> Result<Option<String>, ModelError> {
    for &table in &rope.0 {
        let table = Keys(vec![table]);
        if let Some(kind) = table.get(table.spelling(&["rope_type", "type"]))? {
            return Ok(Some(kind));
        }
    }
    Ok(None)
}

fn rope_scaling(keys: &Keys, rope: &Keys) -> Result<RopeScaling, ModelError> {
    Ok(match scaling_kind(rope)?.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("llama3") => RopeScaling::Llama3 {
            factor: rope.need("factor")?,
            low: rope.need("low_freq_factor")?,
            high: rope.need("high_freq_factor")?,
            original_positions: rope.need("original_max_position_embeddings")?,
        },
        Some("yarn") => RopeScaling::Yarn(yarn(keys, rope)?),
        Some(other) => RopeScaling::Other(other.into()),
    })
}

/// The longest context. A scaling that is added to a config to extend it leaves `max_position_embeddings` as it was.
pub(super) fn max_positions(keys: &Keys, family: &Family) -> Result<u32, ModelError> {
    let stated: u32 = keys.need("max_position_embeddings")?;
    let rope = rope_keys(keys);
    let unscaled = match scaling_kind(&rope)?.as_deref() {
        _ if family.states_scaled_positions => return Ok(stated),
        Some("yarn" | "deepseek_yarn") => {
            rope.get_or("original_max_position_embeddings", stated)?
        }
        Some("linear" | "dynamic") => stated,
        _ => return Ok(stated),
    };
    let factor: f64 = rope.get_or("factor", 1.0)?;
    let scaled = f64::from(unscaled) * factor;
    Ok(stated.max(scaled as u32))
}

/// `None` if no layer has a window, or the window holds the longest context.
pub(super) fn sliding_window(
    keys: &Keys,
    family: &Family,
    num_layers: usize,
    max_positions: u32,
) -> Result<Option<SlidingWindow>, ModelError> {
    let layers = windowed_layers(keys, family, num_layers)?;
    if layers.is_empty() {
        return Ok(None);
    }
    let Some(tokens) = keys.size_unless_null("sliding_window", Config::MAX_TOKENS as usize)? else {
        return Ok(None);
    };
    let tokens = tokens as u32;
    Ok((tokens < max_positions).then_some(SlidingWindow { tokens, layers }))
}

fn windowed_layers(
    keys: &Keys,
    family: &Family,
    num_layers: usize,
) -> Result<Vec<usize>, ModelError> {
    let all = 0..num_layers;
    if let Some(types) = keys.get::<Vec<String>>("layer_types")? {
        return Ok(all
            .filter(|&layer| types[layer] == WINDOWED_LAYER)
            .collect());
    }
    Ok(match family.windows {
        WindowRule::EveryLayer => all.collect(),
        WindowRule::LastLayers if keys.get_or("use_sliding_window", false)? => {
            all.skip(keys.get_or("max_window_layers", 0)?).collect()
        }
        WindowRule::Interleaved => {
            let period = keys.size("sliding_window_pattern", MAX_LAYERS)?;
            all.filter(|layer| !(layer + 1).is_multiple_of(period))
                .collect()
        }
        WindowRule::LastLayers | WindowRule::None => Vec::new(),
    })
}

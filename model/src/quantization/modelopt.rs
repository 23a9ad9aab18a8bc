//! The metadata that NVIDIA's ModelOpt writes, into `config.json` or into `hf_quant_config.json`.

use serde_json::{Map, Value};

use super::format::{Storage, WeightFormat};
use super::patterns::Modules;
use super::scheme::{MXFP8, Scheme, ZeroPoints, integers, not_modelled};
use super::{KvScheme, compressed_tensors};
use crate::ModelError;
use crate::config::{Keys, refuse};

const MIXED_PRECISION: &str = "MIXED_PRECISION";
const DEFAULT_INT4_GROUP_SIZE: i32 = 128;

pub(super) fn read(keys: &Keys) -> Result<Scheme, ModelError> {
    let mut scheme = Scheme::with_exclusions(keys)?;
    let layers: Map<String, Value> = keys.get_or("quantized_layers", Map::new())?;
    match algorithm(keys)?.as_deref() {
        Some(MIXED_PRECISION) if !layers.is_empty() => add_layers(&mut scheme, layers)?,
        Some(MIXED_PRECISION) if keys.value("config_groups").is_none() => {
            return refuse(format!(
                "quant_algo is {MIXED_PRECISION}, but quantized_layers is missing"
            ));
        }
        Some(MIXED_PRECISION) | None => compressed_tensors::add_groups(&mut scheme, keys)?,
        Some(name) => scheme.add(Modules::Linear, storage(name, keys)?),
    }
    Ok(scheme)
}

fn algorithm(keys: &Keys) -> Result<Option<String>, ModelError> {
    let name: Option<String> = keys.get("quant_algo")?;
    Ok(name.map(|name| name.to_uppercase()))
}

pub(super) fn kv_scheme(keys: &Keys) -> Result<KvScheme, ModelError> {
    let key = keys.spelling(&["kv_cache_scheme", "kv_cache_quant_algo"]);
    let Some(Value::String(name)) = keys.value(key) else {
        return compressed_tensors::kv_scheme(keys, key);
    };
    Ok(match name.to_uppercase().as_str() {
        "FP8" => KvScheme::Fp8,
        "NONE" | "" => KvScheme::Unstated,
        _ => KvScheme::NotModelled,
    })
}

/// `quantized_layers` says more than `config_groups`, which cannot tell all algorithms apart.
fn add_layers(scheme: &mut Scheme, layers: Map<String, Value>) -> Result<(), ModelError> {
    let mut by_storage: Vec<(Storage, Vec<String>)> = Vec::new();
    for (name, layer) in layers {
        if layer.get("quant_algo").is_none() {
            return refuse(format!("quantized_layers has no quant_algo for `{name}`"));
        }
        let layer = Keys(vec![&layer]);
        let Some(algorithm) = algorithm(&layer)? else {
            continue;
        };
        let storage = storage(&algorithm, &layer)?;
        match by_storage.iter_mut().find(|(other, _)| *other == storage) {
            Some((_, names)) => names.push(name),
            None => by_storage.push((storage, vec![name])),
        }
    }
    for (storage, names) in by_storage {
        scheme.add(Modules::within(names)?, storage);
    }
    Ok(())
}

fn storage(algorithm: &str, keys: &Keys) -> Result<Storage, ModelError> {
    let format = match algorithm {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => WeightFormat::Fp8,
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => WeightFormat::Fp8Block,
        "W8A16_FP8" => WeightFormat::Fp8A16,
        "NVFP4" | "NVFP4_AWQ" => WeightFormat::Nvfp4,
        "W4A16_NVFP4" => WeightFormat::Nvfp4A16,
        "W4A16_MXFP4" => WeightFormat::Mxfp4,
        "MXFP8" => return Ok(MXFP8),
        "W4A16_AWQ" => {
            let group_size = keys.get_or("group_size", DEFAULT_INT4_GROUP_SIZE)?;
            return integers(4, group_size, ZeroPoints::None);
        }
        other => return not_modelled(format!("quant_algo `{other}`")),
    };
    Ok(format.into())
}

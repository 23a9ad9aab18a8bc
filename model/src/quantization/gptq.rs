//! The metadata of GPTQ and AWQ checkpoints.

use serde_json::{Map, Value};

use super::Int4Packing;
use super::format::Storage;
use super::patterns::Modules;
use super::scheme::{Scheme, ZeroPoints, exclusions, integers};
use crate::ModelError;
use crate::config::Keys;

const DEFAULT_GROUP_SIZE: i32 = 128;

/// `all_keys` include those of a file beside the config, which may be alone in saying how the tensors are packed.
pub(super) fn read_gptq(keys: &Keys, all_keys: &Keys) -> Result<Scheme, ModelError> {
    let mut scheme = Scheme::with_exclusions(keys)?;
    let is_set = |key| all_keys.value(key) == Some(&Value::Bool(true));
    let format = arrangement(all_keys, &["checkpoint_format", "format"]);
    let format = format.as_deref().unwrap_or("gptq");
    scheme.int4_packing = Some(Int4Packing::Gptq {
        zero_point_bias: if format == "gptq_v2" { 0 } else { 1 },
        is_reordered: is_set("desc_act"),
    });
    if is_set("is_marlin_format") || !matches!(format, "gptq" | "gptq_v2") {
        scheme.only_simulated = Some(
            "is packed for one kernel, such as Marlin, and not in GPTQ's format `gptq` or `gptq_v2`",
        );
    }
    add_head(&mut scheme, keys)?;
    let dynamic: Map<String, Value> = keys.get_or("dynamic", Map::new())?;
    for (pattern, overrides) in &dynamic {
        if let Some(expression) = pattern.strip_prefix("-:") {
            scheme.exclude(Modules::matching(expression)?);
        } else {
            let expression = pattern.strip_prefix("+:").unwrap_or(pattern);
            let overridden = Keys([&[overrides], &keys.0[..]].concat());
            let modules = Modules::matching(expression)?;
            scheme.add_to_linear(modules, storage(&overridden)?);
        }
    }
    let chosen: Vec<Value> = keys.get_or("modules_in_block_to_quantize", Vec::new())?;
    if chosen.is_empty() {
        scheme.add(Modules::Linear, storage(keys)?);
    } else {
        scheme.add_to_linear(Modules::within(flattened(&chosen))?, storage(keys)?);
    }
    Ok(scheme)
}

pub(super) fn read_awq(keys: &Keys) -> Result<Scheme, ModelError> {
    let mut scheme = Scheme::default();
    scheme.int4_packing = Some(Int4Packing::Awq);
    let is_gemm = arrangement(keys, &["version", "format"]).is_none_or(|name| name == "gemm");
    let is_llm_awq = arrangement(keys, &["backend"]).is_some_and(|name| name == "llm-awq");
    if !is_gemm || is_llm_awq {
        scheme.only_simulated = Some("is packed in another version than AutoAWQ's `gemm`");
    }
    scheme.exclude(Modules::Containing(exclusions(keys)?));
    add_head(&mut scheme, keys)?;
    scheme.add(Modules::Linear, storage(keys)?);
    Ok(scheme)
}

/// The name of the way in which the tool has packed its tensors, in lower case.
fn arrangement(keys: &Keys, spellings: &[&str]) -> Option<String> {
    let name = keys.value(keys.spelling(spellings))?.as_str()?;
    Some(name.to_lowercase())
}

fn add_head(scheme: &mut Scheme, keys: &Keys) -> Result<(), ModelError> {
    if keys.get_or("lm_head", false)? {
        scheme.add(Modules::named(["lm_head".into()])?, storage(keys)?);
    }
    Ok(())
}

/// Both tools store zero points, even for symmetric weights.
fn storage(keys: &Keys) -> Result<Storage, ModelError> {
    let bits = keys.need(keys.spelling(&["bits", "w_bit"]))?;
    let group_key = keys.spelling(&["group_size", "q_group_size"]);
    integers(
        bits,
        keys.get_or(group_key, DEFAULT_GROUP_SIZE)?,
        ZeroPoints::Stored,
    )
}

/// The names in a list that may have lists in it.
fn flattened(list: &[Value]) -> Vec<String> {
    let mut names = Vec::new();
    for item in list {
        match item {
            Value::Array(inner) => names.extend(flattened(inner)),
            other => names.extend(other.as_str().map(String::from)),
        }
    }
    names
}

//! The metadata of compressed-tensors, which llm-compressor writes and ModelOpt imitates.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::format::{Storage, WeightFormat};
use super::patterns::Modules;
use super::scheme::{MXFP8, Scheme, ZeroPoints, exclusions, fp8_in_blocks, integers, not_modelled};
use super::{Int4Packing, KvScheme};
use crate::ModelError;
use crate::config::Keys;

/// The target that stands for every projection.
const LINEAR_CLASS: &str = "Linear";
/// Those that stand for the routed experts.
const EXPERT_CLASSES: [&str; 2] = ["RoutedExperts", "FusedMoE"];
/// The weights that share a scale in MXFP4 and MXFP8.
const MX_GROUP_SIZE: i32 = 32;
const WHOLE_ROW: i32 = -1;

/// How the weights, the activations or the cache are quantised.
#[derive(Deserialize)]
struct Arguments {
    num_bits: u32,
    #[serde(rename = "type", default)]
    kind: NumberKind,
    strategy: Option<String>,
    group_size: Option<i32>,
    block_structure: Option<[NonZeroU16; 2]>,
    symmetric: Option<bool>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum NumberKind {
    #[default]
    #[serde(alias = "INT")]
    Int,
    #[serde(alias = "FLOAT")]
    Float,
}

impl Arguments {
    fn is_float(&self) -> bool {
        self.kind == NumberKind::Float
    }

    fn name(&self) -> String {
        let kind = if self.is_float() { "FP" } else { "INT" };
        format!("{kind}{}", self.num_bits)
    }
}

pub(super) fn read(keys: &Keys) -> Result<Scheme, ModelError> {
    let mut scheme = Scheme::default();
    scheme.int4_packing = Some(int4_packing(keys));
    if transforms_activations(keys) {
        scheme.only_simulated =
            Some("needs the activations to be rotated, as transform_config says");
    }
    scheme.exclude(Modules::named(exclusions(keys)?)?);
    add_groups(&mut scheme, keys)?;
    Ok(scheme)
}

/// A tensor is required only if every group needs it.
fn int4_packing(keys: &Keys) -> Int4Packing {
    let all_have = |key: &str, is_meant: fn(&Value) -> bool| {
        values_of(keys.value("config_groups")).all(|group| is_meant(&group["weights"][key]))
    };
    Int4Packing::CompressedTensors {
        has_zero_points: all_have("symmetric", |symmetric| symmetric == false),
        is_reordered: all_have("actorder", |order| order == "group" || order == true),
    }
}

/// As QuIP and SpinQuant may. Other transforms are part of the stored weights.
fn transforms_activations(keys: &Keys) -> bool {
    let groups = keys
        .value("transform_config")
        .map(|config| &config["config_groups"]);
    let mut uses = values_of(groups)
        .filter_map(|group| group["apply"].as_array())
        .flatten();
    uses.any(|each| each["location"] != "weight_input" && each["location"] != "weight_output")
}

fn values_of(object: Option<&Value>) -> impl Iterator<Item = &Value> {
    object
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(Map::values)
}

pub(super) fn kv_scheme(keys: &Keys, key: &str) -> Result<KvScheme, ModelError> {
    Ok(match keys.get::<Arguments>(key)? {
        None => KvScheme::Unstated,
        Some(cache) if cache.is_float() && cache.num_bits == 8 => KvScheme::Fp8,
        Some(_) => KvScheme::NotModelled,
    })
}

/// As in vLLM, a group that names a module goes before one for the experts' class, and that before one for all
/// linear layers.
pub(super) fn add_groups(scheme: &mut Scheme, keys: &Keys) -> Result<(), ModelError> {
    let groups: Map<String, Value> = keys.get_or("config_groups", Map::new())?;
    let mut of_experts = None;
    let mut of_linear_layers = None;
    for (name, group) in &groups {
        if !group.is_object() {
            return not_modelled(format!("the group `{name}`, which has no weights,"));
        }
        let group = Keys(vec![group]);
        let Some(weights) = group.get("weights")? else {
            continue;
        };
        let storage = storage(&weights, group.get("input_activations")?.as_ref())?;
        let targets: Vec<String> = group.get_or("targets", vec![LINEAR_CLASS.into()])?;
        if targets.iter().any(|target| target == LINEAR_CLASS) {
            of_linear_layers = Some(storage);
        }
        if targets
            .iter()
            .any(|target| EXPERT_CLASSES.contains(&target.as_str()))
        {
            of_experts = Some(storage);
        }
        scheme.add(Modules::named(targets)?, storage);
    }
    if let Some(storage) = of_experts {
        scheme.add(Modules::Experts, storage);
    }
    if let Some(storage) = of_linear_layers {
        scheme.add(Modules::Linear, storage);
    }
    Ok(())
}

fn storage(weights: &Arguments, activations: Option<&Arguments>) -> Result<Storage, ModelError> {
    let Some(activations) = activations.filter(|activations| activations.num_bits < 16) else {
        return weight_only_storage(weights);
    };
    if activations.name() != weights.name() {
        return not_modelled(format!(
            "multiplying {} weights by {} activations",
            weights.name(),
            activations.name()
        ));
    }
    let is_microscaled = weights.group_size == Some(MX_GROUP_SIZE);
    let is_in_blocks = weights.strategy.as_deref() == Some("block");
    Ok(match (weights.name().as_str(), weights.block_structure) {
        ("FP8", Some(block)) => fp8_in_blocks(block),
        ("FP8", None) if is_in_blocks => WeightFormat::Fp8Block.into(),
        ("FP8", None) if is_microscaled => MXFP8,
        ("FP8", None) => WeightFormat::Fp8.into(),
        ("FP4", _) if is_microscaled => WeightFormat::Mxfp4.into(),
        ("FP4", _) => WeightFormat::Nvfp4.into(),
        ("INT8", _) => WeightFormat::Int8.into(),
        (other, _) => return not_modelled(format!("arithmetic in {other}")),
    })
}

fn weight_only_storage(weights: &Arguments) -> Result<Storage, ModelError> {
    if !weights.is_float() {
        let zeros = match weights.symmetric {
            Some(false) => ZeroPoints::Stored,
            _ => ZeroPoints::None,
        };
        return integers(
            weights.num_bits,
            weights.group_size.unwrap_or(WHOLE_ROW),
            zeros,
        );
    }
    let format = match (weights.num_bits, weights.group_size) {
        (8, _) => WeightFormat::Fp8A16,
        (4, Some(MX_GROUP_SIZE)) => WeightFormat::Mxfp4,
        (4, _) => WeightFormat::Nvfp4A16,
        _ => return not_modelled(weights.name()),
    };
    Ok(format.into())
}

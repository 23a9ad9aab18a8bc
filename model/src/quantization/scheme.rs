//! Reads a checkpoint's quantisation metadata, in each tool's spelling, into one list of rules.

use serde_json::Value;

use super::KvScheme;
use super::format::{Scales, Storage, WeightFormat};
use super::patterns::{ModuleNames, Modules};
use super::{compressed_tensors, gptq, modelopt};
use crate::ModelError;
use crate::config::{Keys, refuse};

/// The keys under which schemes list the modules that they leave in 16 bits.
const EXCLUSION_KEYS: [&str; 4] = [
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
];

/// The bits of a float32 scale.
const BLOCK_SCALE_BITS: u32 = 32;
/// The bits of the scale of a group of integers.
const GROUP_SCALE_BITS: u32 = 16;

/// How a checkpoint stores its modules.
#[derive(Default)]
pub(super) struct Scheme {
    /// The first rule that has a module decides. A module that none has is in 16 bits.
    rules: Vec<(Modules, Storage)>,
    pub(super) kv_cache: KvScheme,
}

impl Scheme {
    /// `metadata` is a `quantization_config`, a file that lies beside the config, or the first and then the second.
    pub(super) fn read(metadata: &[&Value]) -> Result<Self, ModelError> {
        // ModelOpt's own file has its keys a level down.
        let levels = metadata
            .iter()
            .flat_map(|&each| [&each["quantization"], each]);
        let keys = Keys(levels.collect());
        match method(&keys)?.as_str() {
            "fp8" | "fbgemm_fp8" => fp8(&keys),
            "mxfp4" | "gpt_oss_mxfp4" => mxfp4(&keys),
            "compressed_tensors" => compressed_tensors::read(&keys),
            "gptq" | "gptq_marlin" | "auto_gptq" => gptq::read_gptq(&keys),
            "awq" | "awq_marlin" | "auto_awq" => gptq::read_awq(&keys),
            name if name.starts_with("modelopt") => modelopt::read(&keys),
            other => not_modelled(format!("the method `{other}`")),
        }
    }

    /// A scheme whose first rule leaves out the modules that `keys` list, or that those contain.
    pub(super) fn with_exclusions(keys: &Keys) -> Result<Self, ModelError> {
        let mut scheme = Self::default();
        scheme.exclude(Modules::within(exclusions(keys)?)?);
        Ok(scheme)
    }

    pub(super) fn add(&mut self, modules: Modules, storage: impl Into<Storage>) {
        self.rules.push((modules, storage.into()));
    }

    /// The same for a loose pattern, which is not meant for the embedding or the head even if it fits their names.
    pub(super) fn add_to_linear(&mut self, modules: Modules, storage: Storage) {
        self.add(Modules::LinearAmong(Box::new(modules)), storage);
    }

    pub(super) fn exclude(&mut self, modules: Modules) {
        self.add(modules, WeightFormat::Bf16);
    }

    pub(super) fn storage_of(&self, module: &ModuleNames) -> Storage {
        let rule = self
            .rules
            .iter()
            .find(|(modules, _)| modules.contains(module));
        rule.map_or(WeightFormat::Bf16.into(), |&(_, storage)| storage)
    }
}

/// `quant_method`, in lower case and with underscores. Files that lie beside a config leave it out.
fn method(keys: &Keys) -> Result<String, ModelError> {
    if let Some(stated) = keys.get::<String>("quant_method")? {
        return Ok(stated.to_lowercase().replace('-', "_"));
    }
    let telling_keys = [
        ("quant_algo", "modelopt"),
        ("kv_cache_quant_algo", "modelopt"),
        ("config_groups", "compressed_tensors"),
        ("desc_act", "gptq"),
        ("zero_point", "awq"),
    ];
    match telling_keys
        .iter()
        .find(|(key, _)| keys.value(key).is_some())
    {
        Some(&(_, method)) => Ok(method.into()),
        None => refuse("quant_method is missing"),
    }
}

pub(super) fn exclusions(keys: &Keys) -> Result<Vec<String>, ModelError> {
    let mut names = Vec::new();
    for key in EXCLUSION_KEYS {
        names.extend(keys.get_or::<Vec<String>>(key, Vec::new())?);
    }
    Ok(names)
}

pub(super) fn not_modelled<T>(what: impl std::fmt::Display) -> Result<T, ModelError> {
    refuse(format!("{what} is not modelled"))
}

fn fp8(keys: &Keys) -> Result<Scheme, ModelError> {
    let expert_key = keys.spelling(&["store_dtype", "expert_dtype"]);
    if let Some(dtype) = keys.get::<String>(expert_key)?
        && dtype != "fp8"
    {
        return not_modelled(format!("{expert_key} `{dtype}`"));
    }
    let storage = match keys.get("weight_block_size")? {
        Some(block) => fp8_in_blocks(block),
        None => WeightFormat::Fp8.into(),
    };
    let mut scheme = Scheme::with_exclusions(keys)?;
    scheme.add(Modules::Linear, storage);
    Ok(scheme)
}

/// transformers and vLLM apply this method to the experts alone.
fn mxfp4(keys: &Keys) -> Result<Scheme, ModelError> {
    let mut scheme = Scheme::with_exclusions(keys)?;
    scheme.add(Modules::Experts, WeightFormat::Mxfp4);
    Ok(scheme)
}

pub(super) fn fp8_in_blocks([rows, columns]: [std::num::NonZeroU16; 2]) -> Storage {
    Storage {
        format: WeightFormat::Fp8Block,
        scales: Scales {
            bits: BLOCK_SCALE_BITS,
            group: u32::from(rows.get()) * u32::from(columns.get()),
        },
    }
}

pub(super) const MXFP8: Storage = Storage {
    format: WeightFormat::Fp8Block,
    scales: Scales::MX,
};

/// Whether each group of integers has a zero point beside its scale.
#[derive(Clone, Copy)]
pub(super) enum ZeroPoints {
    Stored,
    None,
}

/// Integers that are widened to be multiplied. A `group_size` of -1 stands for a whole row.
pub(super) fn integers(
    bits: u32,
    group_size: i32,
    zeros: ZeroPoints,
) -> Result<Storage, ModelError> {
    let format = match bits {
        4 => WeightFormat::Int4,
        8 => WeightFormat::Int8A16,
        _ => return not_modelled(format!("an integer of {bits} bits")),
    };
    let zero_bits = match zeros {
        ZeroPoints::Stored => bits,
        ZeroPoints::None => 0,
    };
    let scales = match group_size {
        -1 => Scales::NONE,
        1.. => Scales {
            bits: GROUP_SCALE_BITS + zero_bits,
            group: group_size as u32,
        },
        _ => {
            return refuse(format!(
                "group_size is {group_size}, but must be -1 or above 0"
            ));
        }
    };
    Ok(Storage { format, scales })
}

//! Reads a checkpoint's quantisation metadata, in each tool's spelling, into one list of rules.

use serde_json::Value;

use super::format::{Scales, Storage, WeightFormat};
use super::patterns::{ModuleNames, Modules};
use super::{Int4Packing, KvScheme, compressed_tensors, gptq, modelopt};
use crate::ModelError;
use crate::config::{Keys, refuse};

/// The keys under which schemes list the modules that they leave in 16 bits.
const EXCLUSION_KEYS: [&str; 4] = [
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
];

const COMPRESSED_TENSORS: &str = "compressed_tensors";

/// The bits of a float32 scale.
const BLOCK_SCALE_BITS: u32 = 32;
/// The bits of the scale of a group of integers.
const GROUP_SCALE_BITS: u32 = 16;

/// What a checkpoint says of its quantisation, and the tool that it is in the words of.
pub(super) struct Metadata<'a> {
    keys: Keys<'a>,
    /// Those of all its sources.
    all_keys: Keys<'a>,
    /// `quant_method`, in lower case and with underscores.
    method: String,
}

impl<'a> Metadata<'a> {
    /// `sources` are a config's `quantization_config`, a file that lies beside the config, or the first and then the
    /// second. Only ModelOpt spreads one scheme over both.
    pub(super) fn new(sources: &[&'a Value]) -> Result<Self, ModelError> {
        // ModelOpt's own file has its keys a level down.
        let levels = |source: &'a Value| [&source["quantization"], source];
        let mut metadata = Self {
            keys: Keys(levels(sources[0]).into()),
            all_keys: Keys(sources.iter().copied().flat_map(levels).collect()),
            method: method(&Keys(levels(sources[0]).into()))?,
        };
        if metadata.is_modelopts() {
            metadata.keys = Keys(metadata.all_keys.0.clone());
        }
        Ok(metadata)
    }

    fn is_modelopts(&self) -> bool {
        self.method.starts_with("modelopt")
    }

    /// Whether `text` is in any of its names or patterns.
    pub(super) fn mentions(&self, text: &str) -> bool {
        let unescaped = |source: &&Value| source.to_string().replace('\\', "");
        self.keys
            .0
            .iter()
            .any(|source| unescaped(source).contains(text))
    }

    /// As in vLLM, no other method changes the cache's format.
    pub(super) fn kv_scheme(&self) -> Result<KvScheme, ModelError> {
        if self.is_modelopts() {
            modelopt::kv_scheme(&self.keys)
        } else if self.method == COMPRESSED_TENSORS {
            compressed_tensors::kv_scheme(&self.keys, "kv_cache_scheme")
        } else {
            Ok(KvScheme::Unstated)
        }
    }

    pub(super) fn scheme(&self) -> Result<Scheme, ModelError> {
        let keys = &self.keys;
        refuse_sparse_weights(keys)?;
        let scheme = match self.method.as_str() {
            "fp8" | "fbgemm_fp8" => fp8(keys),
            "mxfp4" | "gpt_oss_mxfp4" => mxfp4(keys),
            COMPRESSED_TENSORS => compressed_tensors::read(keys),
            "gptq" | "gptq_marlin" | "auto_gptq" => gptq::read_gptq(keys, &self.all_keys),
            "awq" | "awq_marlin" | "auto_awq" => gptq::read_awq(keys),
            _ if self.is_modelopts() => modelopt::read(keys),
            other => not_modelled(format!("the method `{other}`")),
        }?;
        if !scheme.quantizes_weights() && self.kv_scheme()? == KvScheme::Unstated {
            return refuse("it gives no format, by quant_algo, quantized_layers or config_groups");
        }
        Ok(scheme)
    }
}

/// How a checkpoint stores its modules.
#[derive(Default)]
pub(super) struct Scheme {
    /// The first rule that has a module decides. A module that none has is in 16 bits.
    rules: Vec<(Modules, Storage)>,
    pub(super) int4_packing: Option<Int4Packing>,
    pub(super) only_simulated: Option<&'static str>,
}

impl Scheme {
    /// Whether any rule has a format below 16 bits. A checkpoint may quantise its KV cache alone.
    pub(super) fn quantizes_weights(&self) -> bool {
        self.rules
            .iter()
            .any(|(_, storage)| storage.format != WeightFormat::Bf16)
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

/// Files that lie beside a config leave `quant_method` out, but each tool has keys of its own.
fn method(keys: &Keys) -> Result<String, ModelError> {
    if let Some(stated) = keys.get::<String>("quant_method")? {
        return Ok(stated.to_lowercase().replace('-', "_"));
    }
    let telling_keys = [
        ("quant_algo", "modelopt"),
        ("kv_cache_quant_algo", "modelopt"),
        ("config_groups", COMPRESSED_TENSORS),
        ("desc_act", "gptq"),
        ("sym", "gptq"),
        ("zero_point", "awq"),
    ];
    match telling_keys
        .iter()
        .find(|(key, _)| keys.value(key).is_some())
    {
        Some(&(_, method)) => Ok(method.into()),
        None => refuse("quant_method is missing, and no other key tells it"),
    }
}

/// Weights of which only some are stored. Marlin's formats for that have `24`, for two in four, in their names.
fn refuse_sparse_weights(keys: &Keys) -> Result<(), ModelError> {
    let compression = keys
        .value("sparsity_config")
        .and_then(|config| config["format"].as_str());
    let layout = keys
        .value(keys.spelling(&["format", "checkpoint_format"]))
        .and_then(Value::as_str);
    match (compression, layout) {
        (Some(name), _) if name != "dense" => not_modelled(format!("the sparse format `{name}`")),
        (_, Some(name)) if name.contains("24") => {
            not_modelled(format!("the sparse format `{name}`"))
        }
        _ => Ok(()),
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
    let scales = Scales {
        bits: BLOCK_SCALE_BITS,
        group: u32::from(rows.get()) * u32::from(columns.get()),
    };
    Storage::new(WeightFormat::Fp8Block, scales)
}

pub(super) const MXFP8: Storage = Storage::new(WeightFormat::Fp8Block, Scales::MX);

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
    Ok(Storage::new(format, scales))
}

//! The built-in models, whose dimensions are in `presets.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::quantization::KvScheme;
use crate::{ModelSpec, Quantization};

/// A table of `presets.toml`, which says what the keys mean.
#[derive(Deserialize)]
struct ModelPreset {
    id: Option<String>,
    #[serde(default)]
    aliases: Vec<String>,
    like: Option<String>,
    #[serde(default)]
    nulls: Vec<String>,
    nvfp4_exclusions: Option<Vec<String>>,
    #[serde(flatten)]
    config: Map<String, Value>,
}

static PRESETS: LazyLock<BTreeMap<String, ModelPreset>> = LazyLock::new(|| {
    toml::from_str(include_str!("presets.toml")).expect("the presets are valid TOML")
});

/// The Hugging Face organisations whose ids name a preset.
const PUBLISHERS: [&str; 9] = [
    "qwen/",
    "meta-llama/",
    NVIDIA,
    "mistralai/",
    "minimaxai/",
    "openai/",
    "google/",
    "deepseek-ai/",
    "moonshotai/",
];
/// Its quantised checkpoints state an FP8 KV cache.
const NVIDIA: &str = "nvidia/";

const QUANTIZATION_SUFFIXES: [(&str, Quantization); 3] = [
    ("-fp8", Quantization::Fp8),
    ("-nvfp4", Quantization::Nvfp4),
    ("-fp4", Quantization::Nvfp4),
];

/// The parts of a name that say how a model was tuned.
const TUNINGS: [&str; 3] = ["instruct", "it", "chat"];

impl ModelSpec {
    /// The names of the built-in models.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.keys().map(String::as_str)
    }

    /// A built-in model, by its name in any letter case or by its Hugging Face id. A name that ends in `-fp8` or
    /// `-nvfp4` implies that quantisation, unless `quantization` says otherwise.
    pub fn preset(name: &str, quantization: Option<Quantization>) -> Option<Self> {
        let (preset, implied) = find(name)?;
        let quantization = quantization.or(implied);
        let model = Self::from_value(&preset.config(quantization), None, quantization);
        let mut model = model.expect("the presets are valid configs");
        let is_nvidias = name.to_lowercase().starts_with(NVIDIA);
        if is_nvidias && implied.is_some() && implied == quantization {
            model.formats.kv_cache = KvScheme::Fp8;
        }
        Some(model)
    }

    /// The Hugging Face id of a built-in model, where that does not follow from the spelling of its name.
    pub fn preset_id(name: &str) -> Option<&'static str> {
        let (preset, _) = find(name)?;
        preset.id.as_deref()
    }
}

impl ModelPreset {
    fn base(&self) -> &Self {
        self.like.as_ref().map_or(self, |name| &PRESETS[name])
    }

    /// The `config.json` of the published checkpoint that is nearest to `quantization`.
    fn config(&self, quantization: Option<Quantization>) -> Value {
        let mut config = self.base().config.clone();
        config.extend(self.config.clone());
        config.extend(self.nulls.iter().map(|key| (key.clone(), Value::Null)));
        if let Some(exclusions) = &self.base().nvfp4_exclusions
            && quantization == Some(Quantization::Nvfp4)
        {
            let scheme = json!({"quant_algo": "NVFP4", "exclude_modules": exclusions});
            config.insert("quantization_config".into(), scheme);
        }
        config.into()
    }
}

/// The preset of a name, and the quantisation that the name's suffix implies.
fn find(name: &str) -> Option<(&'static ModelPreset, Option<Quantization>)> {
    let name = name.to_lowercase();
    let (name, implied) = split_quantization(without_publisher(&name));
    let parts = name.trim_start_matches("meta-").split('-');
    let untuned: Vec<&str> = parts.filter(|part| !TUNINGS.contains(part)).collect();
    let name = untuned.join("-");
    let by_alias = || {
        PRESETS
            .values()
            .find(|preset| preset.aliases.contains(&name))
    };
    let preset = PRESETS.get(&name).or_else(by_alias)?;
    Some((preset, implied))
}

fn without_publisher(id: &str) -> &str {
    PUBLISHERS
        .iter()
        .find_map(|publisher| id.strip_prefix(publisher))
        .unwrap_or(id)
}

/// A name without its suffix, and the quantisation that the suffix implies.
fn split_quantization(name: &str) -> (&str, Option<Quantization>) {
    for (suffix, implied) in QUANTIZATION_SUFFIXES {
        if let Some(stem) = name.strip_suffix(suffix) {
            return (stem, Some(implied));
        }
    }
    (name, None)
}

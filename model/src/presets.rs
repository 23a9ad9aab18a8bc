//! The built-in models, whose dimensions are in `presets.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;

use crate::{ModelSpec, Quantization};

static PRESETS: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    toml::from_str(include_str!("presets.toml")).expect("the presets are valid TOML")
});

/// The Hugging Face organisations whose ids name a preset.
const PUBLISHERS: [&str; 3] = ["qwen/", "meta-llama/", "nvidia/"];

const QUANTIZATION_SUFFIXES: [(&str, Quantization); 2] =
    [("-fp8", Quantization::Fp8), ("-nvfp4", Quantization::Nvfp4)];

impl ModelSpec {
    /// The names of the built-in models.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.keys().map(String::as_str)
    }

    /// A built-in model, by its name in any letter case or by its Hugging Face id. A name that ends in `-fp8` or
    /// `-nvfp4` implies that quantisation, unless `quantization` says otherwise.
    pub fn preset(name: &str, quantization: Option<Quantization>) -> Option<Self> {
        let name = name.to_lowercase();
        let (name, implied) = split_quantization(without_publisher(&name));
        let name = name
            .trim_start_matches("meta-")
            .trim_end_matches("-instruct");
        let model = Self::from_value(PRESETS.get(name)?, quantization.or(implied));
        Some(model.expect("the presets are valid configs"))
    }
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

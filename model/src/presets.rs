use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;

use crate::{ModelSpec, Quantization};

static PRESETS: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    toml::from_str(include_str!("presets.toml")).expect("the presets are valid TOML")
});

impl ModelSpec {
    /// The names of the built-in models.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.keys().map(String::as_str)
    }

    /// A built-in model, by its name in any letter case or by its Hugging Face id. A name that ends in `-fp8` or
    /// `-nvfp4` implies that quantisation, unless `quantization` says otherwise.
    pub fn preset(name: &str, quantization: Option<Quantization>) -> Option<Self> {
        let name = name.to_lowercase();
        let publishers = ["qwen/", "meta-llama/", "nvidia/"];
        let name = publishers
            .iter()
            .find_map(|publisher| name.strip_prefix(publisher))
            .unwrap_or(&name);
        let suffixes = [("-fp8", Quantization::Fp8), ("-nvfp4", Quantization::Nvfp4)];
        let suffixed = suffixes
            .iter()
            .find_map(|&(suffix, implied)| Some((name.strip_suffix(suffix)?, Some(implied))));
        let (name, implied) = suffixed.unwrap_or((name, None));
        let config = PRESETS.get(
            name.trim_start_matches("meta-")
                .trim_end_matches("-instruct"),
        )?;
        Some(
            Self::from_value(config, quantization.or(implied))
                .expect("the presets are valid configs"),
        )
    }
}

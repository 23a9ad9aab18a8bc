//! The `[model]` table.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use twinfer_model::{ModelSpec, Quantization, WeightFormat};

use super::anchor;
use crate::input::{SETTINGS_MIB, choices, hub, read_text};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelChoice {
    pub(crate) name: String,
    quantization: Option<Quantization>,
    attention_quantization: Option<WeightFormat>,
    gdn_quantization: Option<WeightFormat>,
    mlp_quantization: Option<WeightFormat>,
    experts_quantization: Option<WeightFormat>,
    shared_expert_quantization: Option<WeightFormat>,
}

pub(crate) fn read_config(file: &Path, quantization: Option<Quantization>) -> Result<ModelSpec> {
    ModelSpec::from_config(&read_text(file, SETTINGS_MIB)?, quantization)
        .with_context(|| file.display().to_string())
}

impl ModelChoice {
    pub(super) fn load(&mut self) -> Result<ModelSpec> {
        ensure!(
            !self.name.is_empty(),
            "model.name is empty; name a preset, a folder or a Hugging Face id"
        );
        let path = Path::new(&self.name);
        let file = if path.exists() {
            let file = if path.is_dir() {
                path.join("config.json")
            } else {
                path.into()
            };
            anchor(&mut self.name)?;
            file
        } else if let Some(spec) = ModelSpec::preset(&self.name, self.quantization) {
            return Ok(self.by_module(spec));
        } else if hub::is_id(&self.name) {
            hub::config(&self.name)?
        } else {
            let advice = choices(&self.name.to_lowercase(), ModelSpec::preset_names());
            bail!(
                "model.name: `{}` is not a file, a folder, a Hugging Face id or a preset; {advice}",
                self.name
            )
        };
        self.read(&file)
    }

    /// The name under which an engine finds it. A preset gets its publisher's spelling.
    pub(crate) fn published_name(&self) -> String {
        if self.name.contains('/') {
            return self.name.clone();
        }
        let (name, suffix) = (
            self.name.to_uppercase(),
            if self.quantization == Some(Quantization::Fp8) {
                "-FP8"
            } else {
                ""
            },
        );
        let families = [
            ("QWEN", "Qwen/Qwen"),
            ("NEXT", "Next"),
            ("LLAMA", "meta-llama/Llama"),
            ("SMOLLM", "HuggingFaceTB/SmolLM"),
            ("INSTRUCT", "Instruct"),
        ];
        let name = families.iter().fold(name, |name, (plain, published)| {
            name.replace(plain, published)
        });
        if name.starts_with("Qwen") && !name.ends_with(suffix) {
            name + suffix
        } else {
            name
        }
    }

    /// A config, in the formats that this table asks for.
    pub(crate) fn read(&self, file: &Path) -> Result<ModelSpec> {
        read_config(file, self.quantization).map(|spec| self.by_module(spec))
    }

    fn by_module(&self, mut spec: ModelSpec) -> ModelSpec {
        let formats = &mut spec.formats;
        for (format, asked) in [
            (&mut formats.attention, self.attention_quantization),
            (&mut formats.gdn, self.gdn_quantization),
            (&mut formats.mlp, self.mlp_quantization),
            (&mut formats.experts, self.experts_quantization),
            (&mut formats.shared_expert, self.shared_expert_quantization),
        ] {
            *format = asked.unwrap_or(*format);
        }
        spec
    }
}

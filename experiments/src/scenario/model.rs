//! The `[model]` table.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twinfer_model::{Gguf, ModelSpec, ModuleKind, Quantization, WeightFormat};

use crate::error::{Error, Locate, Result, require};
use crate::input::{Inputs, MAX_SETTINGS_MIB, absolute, hub, list_folder, suggest};

/// Its value keeps its case, and is a name even if it looks like a number, as the tag `1.10` does.
pub(crate) const REVISION_KEY: &str = "model.revision";

/// The parts of a published name that do not make it another model.
const NAME_VARIANTS: [&str; 4] = ["-fp8", "-nvfp4", "-instruct", "meta-"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ModelSettings {
    pub(crate) name: String,
    /// A branch, a tag or a commit on Hugging Face.
    pub(crate) revision: Option<String>,
    pub(super) quantization: Option<Quantization>,
    attention_quantization: Option<WeightFormat>,
    gdn_quantization: Option<WeightFormat>,
    mlp_quantization: Option<WeightFormat>,
    experts_quantization: Option<WeightFormat>,
    shared_expert_quantization: Option<WeightFormat>,
}

/// Reads a config, and the file beside it that states the quantisation, if there is one. A GGUF file is its own.
pub(crate) fn read_config(
    file: &Path,
    quantization: Option<Quantization>,
    inputs: &Inputs,
) -> Result<ModelSpec> {
    if Gguf::is_at(file) {
        let load = || ModelSpec::from_gguf(&Gguf::open(file)?, quantization).at(file.display());
        return inputs.loaded((file, quantization), load);
    }
    let text = inputs.text(file, MAX_SETTINGS_MIB)?;
    let Some(beside) = quantization_file(file) else {
        return ModelSpec::from_config(&text, quantization).at(file.display());
    };
    let stated = inputs.text(&beside, MAX_SETTINGS_MIB)?;
    ModelSpec::from_config_and_quantization_file(&text, &stated, quantization).at(format_args!(
        "{} with {}",
        file.display(),
        beside.display()
    ))
}

/// The file that says what the model at `path` is.
pub(crate) fn config_of(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    if let Some(file) = gguf_in_place_of_config(path)? {
        let message = format!(
            "model.name: {} has no config.json; for GGUF name the file itself, such as {}",
            path.display(),
            file.display()
        );
        return Err(Error::setting("model.name", message));
    }
    Ok(path.join("config.json"))
}

/// The first GGUF file of a folder that has no config.
pub(crate) fn gguf_in_place_of_config(folder: &Path) -> Result<Option<PathBuf>> {
    if folder.join("config.json").exists() {
        return Ok(None);
    }
    let mut files = list_folder(folder)?.into_iter();
    Ok(files.find(|file| Gguf::is_at(file)))
}

/// As in `models/x.gguf`, or in llama.cpp's `publisher/X-GGUF:Q4_K_M`.
fn names_gguf(name: &str) -> bool {
    let name = name.to_lowercase();
    name.ends_with(".gguf") || name.contains("gguf:")
}

/// Fails if `name` gives no model of a known architecture, in whatever format its weights may be.
pub(crate) fn check_model(name: &str, revision: Option<&str>, inputs: &Inputs) -> Result<()> {
    let mut settings = ModelSettings {
        revision: revision.map(String::from),
        quantization: Some(Quantization::Bf16),
        ..ModelSettings::named(name)
    };
    settings.load(inputs).map(drop)
}

/// Beside `config.json` it has its usual name. Beside `X.json` it has `X.` before that.
fn quantization_file(config: &Path) -> Option<PathBuf> {
    let stem = config.file_stem()?.to_string_lossy();
    let prefix = if stem == "config" {
        String::new()
    } else {
        format!("{stem}.")
    };
    let names = ModelSpec::QUANTIZATION_FILES.iter();
    names
        .map(|name| config.with_file_name(format!("{prefix}{name}")))
        .find(|path| path.is_file())
}

impl ModelSettings {
    /// In the formats that its checkpoint states.
    pub(super) fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Looks the name up as a path, a preset and a Hugging Face id, in that order. A path is made absolute.
    pub(super) fn load(&mut self, inputs: &Inputs) -> Result<ModelSpec> {
        let rule = "is empty; name a preset, a folder, a GGUF file or a Hugging Face id";
        require(!self.name.is_empty(), "model.name", rule)?;
        let revision = self.revision.as_deref();
        let rule =
            "is no name of a branch, a tag or a commit; write it as in \"main\" or \"refs/pr/3\"";
        require(revision.is_none_or(hub::is_revision), REVISION_KEY, rule)?;
        let path = PathBuf::from(&self.name);
        if path.exists() {
            self.name = absolute(&path)?;
            return self.read(&config_of(&path)?, inputs);
        }
        if let Some(spec) = ModelSpec::preset(&self.name, self.quantization) {
            return Ok(self.with_module_formats(spec));
        }
        if names_gguf(&self.name) {
            let message = format!(
                "model.name: there is no file `{}`; a GGUF file is not fetched from Hugging Face, so download it and give its path",
                self.name
            );
            return Err(Error::setting("model.name", message));
        }
        if hub::is_id(&self.name) {
            return self.read(&hub::config(&self.name, revision)?, inputs);
        }
        let advice = suggest(&self.name.to_lowercase(), ModelSpec::preset_names());
        let message = format!(
            "model.name: `{}` is not a file, a folder, a Hugging Face id or a preset; {advice}",
            self.name
        );
        Err(Error::setting("model.name", message))
    }

    /// A config, in the formats that this table asks for.
    pub(crate) fn read(&self, config: &Path, inputs: &Inputs) -> Result<ModelSpec> {
        let spec = read_config(config, self.quantization, inputs)?;
        Ok(self.with_module_formats(spec))
    }

    /// Its name without the publisher, the precision and the like.
    pub(crate) fn plain_name(&self) -> String {
        let last_part = self.name.rsplit('/').next().unwrap_or_default();
        let mut name = last_part.to_lowercase();
        for variant in NAME_VARIANTS {
            name = name.replace(variant, "");
        }
        name
    }

    /// Whether it is a GGUF file, with the formats that its weights have there.
    pub(crate) fn is_gguf_as_stored(&self) -> bool {
        let mut of_modules = self.module_formats().into_iter();
        let assumes_formats =
            self.quantization.is_some() || of_modules.any(|(_, asked)| asked.is_some());
        !assumes_formats && Gguf::is_at(Path::new(&self.name))
    }

    fn module_formats(&self) -> [(ModuleKind, Option<WeightFormat>); 5] {
        [
            (ModuleKind::Attention, self.attention_quantization),
            (ModuleKind::Gdn, self.gdn_quantization),
            (ModuleKind::Mlp, self.mlp_quantization),
            (ModuleKind::Experts, self.experts_quantization),
            (ModuleKind::SharedExpert, self.shared_expert_quantization),
        ]
    }

    fn with_module_formats(&self, mut spec: ModelSpec) -> ModelSpec {
        for (kind, asked) in self.module_formats() {
            if let Some(format) = asked {
                spec.set_format(kind, format);
            }
        }
        spec
    }
}

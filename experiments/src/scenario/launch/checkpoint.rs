//! Which checkpoint a command names, so that the weights have the format that was simulated.

use std::path::Path;

use twinfer_model::{ModelSpec, Quantization, WeightFormat};

use crate::scenario::model::ModelSettings;
use crate::scenario::resolved::Scenario;

/// How publishers spell the parts of a preset's name, which is taken in upper case.
const PUBLISHED_SPELLINGS: [(&str, &str); 6] = [
    ("QWEN", "Qwen/Qwen"),
    ("NEXT-80B-A3B", "Next-80B-A3B-Instruct"),
    ("META-", ""),
    ("LLAMA", "meta-llama/Llama"),
    ("SMOLLM", "HuggingFaceTB/SmolLM"),
    ("INSTRUCT", "Instruct"),
];
const FORMAT_SUFFIXES: [&str; 3] = ["-fp8", "-nvfp4", "-fp4"];
/// Qwen publishes an FP8 checkpoint of each of its third generation's presets but these.
const WITHOUT_FP8_CHECKPOINT: [&str; 2] = ["Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-9B"];
/// The models of which NVIDIA publishes an NVFP4 checkpoint, under its own name and this suffix.
const WITH_NVFP4_CHECKPOINT: [&str; 5] = [
    "Qwen3.5-397B-A17B",
    "Qwen3.6-27B",
    "MiniMax-M2.5",
    "DeepSeek-V3.1",
    "Kimi-K2.5",
];

pub(super) struct Checkpoint {
    /// A Hugging Face id or a path.
    pub(super) name: String,
    pub(super) revision: Option<String>,
    /// Whether the engine makes FP8 weights of its 16-bit ones.
    pub(super) is_quantized_on_loading: bool,
    /// The format that was simulated, if neither it nor a flag gives that.
    pub(super) lacks: Option<Quantization>,
    /// Whether it is another than the scenario names, and states an FP8 cache, as NVIDIA's do.
    pub(super) may_change_cache_format: bool,
}

impl Checkpoint {
    /// Kimi's tokenizer is Python code in its repository.
    pub(super) fn has_own_code(&self) -> bool {
        ["moonshotai/Kimi-", "nvidia/Kimi-"]
            .iter()
            .any(|start| self.name.starts_with(start))
    }
}

impl Scenario {
    pub(super) fn checkpoint(&self) -> Checkpoint {
        let given = &self.model.name;
        let is_preset = !given.contains('/');
        let asked = self
            .model
            .quantization
            .or_else(|| implied_by_suffix(given).filter(|_| is_preset));
        let mut checkpoint = Checkpoint {
            name: if is_preset {
                published_id(given)
            } else {
                folder_or_id(given)
            },
            revision: self.model.revision.clone(),
            is_quantized_on_loading: false,
            lacks: None,
            may_change_cache_format: false,
        };
        let Some(asked) = asked else {
            return checkpoint;
        };
        let stored = self.stored_format(if is_preset { &checkpoint.name } else { given });
        if stored.is_none_or(|format| asked.covers(format)) {
            return checkpoint;
        }
        match quantized_id(&checkpoint.name, asked) {
            Some(id) if is_preset => {
                checkpoint.name = id;
                // It was one of another repository.
                checkpoint.revision = None;
                checkpoint.may_change_cache_format = asked == Quantization::Nvfp4;
            }
            _ if asked == Quantization::Fp8 && stored == Some(WeightFormat::Bf16) => {
                checkpoint.is_quantized_on_loading = true
            }
            _ => checkpoint.lacks = Some(asked),
        }
        checkpoint
    }

    pub(in crate::scenario) fn is_quantized_on_loading(&self) -> bool {
        self.model.quantization == Some(Quantization::Fp8)
            && self.checkpoint().is_quantized_on_loading
    }

    /// What a checkpoint itself states. `None` if that cannot be read.
    fn stored_format(&self, name: &str) -> Option<WeightFormat> {
        let inputs = &self.document.inputs;
        let revision = &self.model.revision;
        let mut stored = ModelSettings::named(name);
        stored.revision = revision.clone();
        let load = || Ok(stored.load(inputs)?.main_format());
        inputs.loaded((name, revision), load).ok()
    }
}

fn implied_by_suffix(name: &str) -> Option<Quantization> {
    let name = name.to_lowercase();
    match *FORMAT_SUFFIXES
        .iter()
        .find(|suffix| name.ends_with(*suffix))?
    {
        "-fp8" => Some(Quantization::Fp8),
        _ => Some(Quantization::Nvfp4),
    }
}

/// That of a preset, in the format in which it was first published.
fn published_id(preset: &str) -> String {
    if let Some(id) = ModelSpec::preset_id(preset) {
        return id.into();
    }
    let preset = preset.to_lowercase();
    let stem = FORMAT_SUFFIXES
        .iter()
        .find_map(|suffix| preset.strip_suffix(suffix));
    let mut name = stem.unwrap_or(&preset).to_uppercase();
    for (plain, published) in PUBLISHED_SPELLINGS {
        name = name.replace(plain, published);
    }
    name.replace("Instruct-Instruct", "Instruct")
}

/// An engine takes the folder of a `config.json`.
fn folder_or_id(name: &str) -> String {
    let path = Path::new(name);
    match path.parent() {
        Some(folder) if path.ends_with("config.json") => folder.display().to_string(),
        _ => name.into(),
    }
}

fn quantized_id(id: &str, quantization: Quantization) -> Option<String> {
    let (_publisher, model) = id.split_once('/')?;
    match quantization {
        Quantization::Fp8
            if id.starts_with("Qwen/Qwen3") && !WITHOUT_FP8_CHECKPOINT.contains(&id) =>
        {
            Some(format!("{id}-FP8"))
        }
        Quantization::Nvfp4 if WITH_NVFP4_CHECKPOINT.contains(&model) => {
            Some(format!("nvidia/{model}-NVFP4"))
        }
        _ => None,
    }
}

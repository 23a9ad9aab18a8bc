//! What the server knows of the model that it serves.

use twinfer_model::{EngineSettings, ModelSpec, Vision};

use crate::images::ImageProcessor;
use crate::tokenizer::Tokenizer;

/// A model as clients see it: its names, its limits, and how their text and images become tokens.
pub struct ServedModel {
    pub(crate) names: Vec<String>,
    pub(crate) vocab_size: usize,
    pub(crate) max_model_len: u32,
    pub(crate) num_speculative_tokens: u32,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) image_processor: Option<ImageProcessor>,
    pub(crate) is_simulated: bool,
}

impl ServedModel {
    /// Clients may ask for any of `names`, and the first is the model's own. `tower` is the vision tower, if the twin
    /// has loaded one.
    pub fn new(
        names: Vec<String>,
        spec: &ModelSpec,
        engine: &EngineSettings,
        tower: Option<Vision>,
        tokenizer: Tokenizer,
    ) -> Self {
        Self {
            names,
            vocab_size: spec.vocab,
            max_model_len: engine.max_model_len,
            num_speculative_tokens: engine.num_speculative_tokens,
            stop_tokens: tokenizer.stop_tokens(spec),
            image_processor: tower.map(|tower| ImageProcessor::new(tower, engine, &tokenizer)),
            tokenizer,
            is_simulated: false,
        }
    }

    /// For a twin that runs no model. Answers are placeholder text, and prompts need no `tokenizer.json` or template.
    #[must_use]
    pub fn simulated(mut self) -> Self {
        self.is_simulated = true;
        self.tokenizer.estimate_what_is_missing();
        self
    }
}

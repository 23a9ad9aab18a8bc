//! What the server knows of the model that it serves.

use std::sync::OnceLock;

use twinfer_model::{EngineSettings, ModelSpec, Vision};

use crate::answer::tags::TOKEN_TAGS;
use crate::format::GrammarCompiler;
use crate::images::ImageProcessor;
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Vocabulary;

/// A model as clients see it: its names, its limits, and how their text and images become tokens.
pub struct ServedModel {
    pub(crate) names: Vec<String>,
    pub(crate) vocab_size: usize,
    pub(crate) max_model_len: u32,
    pub(crate) num_speculative_tokens: u32,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) tower: Option<Vision>,
    pub(crate) image_processor: Option<ImageProcessor>,
    pub(crate) is_simulated: bool,
    /// The tags that the tokenizer has as special tokens, and so would leave out of a text.
    special_tags: Vec<(u32, &'static str)>,
    /// These two take long to make, and wait for the first request that needs them.
    vocabulary: OnceLock<Vocabulary>,
    grammar_compiler: OnceLock<GrammarCompiler>,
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
            tower,
            special_tags: special_tags(&tokenizer),
            tokenizer,
            is_simulated: false,
            vocabulary: OnceLock::new(),
            grammar_compiler: OnceLock::new(),
        }
    }

    /// For a twin that runs no model. Answers are placeholder text, and prompts need no `tokenizer.json` or template.
    #[must_use]
    pub fn simulated(mut self) -> Self {
        self.is_simulated = true;
        self.tokenizer.estimate_what_is_missing();
        self
    }

    pub(crate) fn special_tag(&self, token: u32) -> Option<&'static str> {
        let found = self.special_tags.iter().find(|(id, _)| *id == token);
        found.map(|(_, tag)| *tag)
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        self.vocabulary
            .get_or_init(|| self.tokenizer.vocabulary(self.vocab_size))
    }

    pub(crate) fn grammar_compiler(&self) -> Result<&GrammarCompiler, String> {
        if !self.tokenizer.has_vocabulary() {
            return Err(
                "the model has no tokenizer, so its answer can be held to no format".into(),
            );
        }
        let new = || GrammarCompiler::new(self.vocabulary(), &self.stop_tokens);
        Ok(self.grammar_compiler.get_or_init(new))
    }
}

fn special_tags(tokenizer: &Tokenizer) -> Vec<(u32, &'static str)> {
    let special = TOKEN_TAGS
        .into_iter()
        .filter(|tag| tokenizer.is_special(tag));
    special
        .filter_map(|tag| Some((tokenizer.token_id(tag)?, tag)))
        .collect()
}

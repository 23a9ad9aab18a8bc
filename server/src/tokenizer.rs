//! A checkpoint's tokenizer, chat template and stop tokens.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use twinfer_model::{CheckpointError, Gguf, ModelSpec};

use crate::gguf_tokenizer::GgufText;
use crate::long_text::{PART_BYTES, TokenizedParts};
use crate::template::ChatTemplate;
use crate::tokenizer_files::{self, ChatTemplates, read_json};
use crate::vocabulary::Vocabulary;

/// The chat template of a simulated model that has none.
const PLAIN_TEMPLATE: &str = "{% if tools %}{{ tools | tojson }}\n{% endif %}\
    {% for message in messages %}{{ message.role }}: {{ message.content }}\
    {% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}{{ '\n' }}{% endfor %}";
/// The length of a token of a simulated model that has no `tokenizer.json`.
const ESTIMATED_TOKEN_BYTES: usize = 4;
/// Estimated tokens have ids below this, so that they fit the vocabulary of a tiny model too.
const ESTIMATED_VOCAB_SIZE: u64 = 251;

pub(crate) type Cause = Box<dyn Error + Send + Sync>;

/// Why a tokenizer cannot be loaded, or cannot handle a text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TokenizerError {
    /// A file cannot be read.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// The file of this name is malformed.
    #[error("{0}")]
    Malformed(&'static str, #[source] Cause),
    /// Text was given to a model that takes only token ids.
    #[error(
        "the model has no tokenizer, in a tokenizer.json or in its GGUF file; give token ids instead of text"
    )]
    NoTokenizer,
    /// Messages were given to a model that takes only raw prompts.
    #[error("the model has no chat template; give a raw prompt")]
    NoChatTemplate,
    /// The chat template is malformed, or refuses the messages.
    #[error("the chat template")]
    ChatTemplate(#[source] Cause),
    /// The text cannot be tokenized.
    #[error("cannot tokenize the prompt")]
    Encode(#[source] Cause),
    /// The tokens cannot be turned into text.
    #[error(transparent)]
    Decode(Cause),
    /// A GGUF file cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// The tokenizer in this GGUF file is malformed, or of a kind that is not read.
    #[error("the tokenizer in {}", .0.display())]
    Gguf(PathBuf, #[source] Cause),
}

pub(crate) type Result<T, E = TokenizerError> = std::result::Result<T, E>;

/// Whether the tokenizer puts its special tokens around a text.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SpecialTokens {
    Add,
    AreInText,
}

impl SpecialTokens {
    /// From a request's `add_special_tokens`.
    pub(crate) fn added_if(adds: bool) -> Self {
        if adds { Self::Add } else { Self::AreInText }
    }
}

/// A checkpoint's tokenizer, with the chat template and the settings that lie beside it. A checkpoint may lack any of
/// these. The default lacks them all: it takes token ids, and writes ids as its text.
#[derive(Default)]
pub struct Tokenizer {
    inner: Option<tokenizers::Tokenizer>,
    templates: ChatTemplates,
    /// Such as `eos_token`.
    named_tokens: BTreeMap<String, String>,
    generation_config: Value,
    preprocessor_config: Value,
    /// Whether a missing `tokenizer.json` is replaced by an estimate.
    estimates: bool,
    estimate_key: RandomState,
}

/// Where the decoding of one request's tokens stands. A token's text can depend on its neighbours.
pub(crate) struct DecodeState {
    skip_special_tokens: bool,
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

impl DecodeState {
    pub(crate) fn new(skip_special_tokens: bool) -> Self {
        Self {
            skip_special_tokens,
            ids: Vec::new(),
            prefix: String::new(),
            prefix_index: 0,
        }
    }
}

impl Tokenizer {
    /// Reads the files that a checkpoint's folder has, or the same from the metadata of a GGUF file.
    pub fn open(folder: &Path) -> Result<Self> {
        if Gguf::is_at(folder) {
            return Self::of_gguf(&GgufText::new(&Gguf::open(folder)?));
        }
        let config = tokenizer_files::read_tokenizer_config(folder)?;
        Ok(Self {
            inner: tokenizer_files::read_tokenizer(folder, &config)?,
            templates: tokenizer_files::read_templates(folder, &config)?,
            named_tokens: tokenizer_files::named_tokens(&config),
            generation_config: read_json(folder, "generation_config.json")?,
            preprocessor_config: read_json(folder, "preprocessor_config.json")?,
            ..Self::default()
        })
    }

    fn of_gguf(text: &GgufText) -> Result<Self> {
        Ok(Self {
            inner: text.tokenizer()?,
            templates: text.templates(),
            named_tokens: text.named_tokens(),
            generation_config: text.generation_config(),
            ..Self::default()
        })
    }

    /// For a simulated model, where only the length of a prompt and its shared prefixes matter.
    pub(crate) fn estimate_what_is_missing(&mut self) {
        self.estimates = true;
        let plain = || ChatTemplate::new(PLAIN_TEMPLATE);
        self.templates.default.get_or_insert_with(plain);
    }

    /// The end-of-sequence tokens of `generation_config.json`, of the tokenizer and of the model's config.
    pub fn stop_tokens(&self, model: &ModelSpec) -> Vec<u32> {
        let listed = match &self.generation_config["eos_token_id"] {
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        };
        let listed = listed.iter().filter_map(Value::as_u64);
        let mut tokens: Vec<u32> = listed.map(|id| id as u32).collect();
        if let Some(eos) = self.named_tokens.get("eos_token") {
            tokens.extend(self.token_id(eos));
        }
        tokens.extend(&model.eos_tokens);
        tokens
    }

    /// A sampling parameter of `generation_config.json`.
    pub(crate) fn sampling_default(&self, key: &str) -> Option<f64> {
        self.generation_config[key].as_f64()
    }

    /// A bound on an image's pixels, under `size` in `preprocessor_config.json`.
    pub(crate) fn image_size_bound(&self, key: &str) -> Option<u32> {
        let pixels = self.preprocessor_config["size"][key].as_u64()?;
        u32::try_from(pixels).ok()
    }

    /// Whether the checkpoint has a `tokenizer.json`.
    pub(crate) fn has_vocabulary(&self) -> bool {
        self.inner.is_some()
    }

    /// The bytes of each of a model's `size` tokens. This takes long.
    pub(crate) fn vocabulary(&self, size: usize) -> Vocabulary {
        Vocabulary::new(self.inner.as_ref(), size)
    }

    pub(crate) fn token_id(&self, name: &str) -> Option<u32> {
        self.inner.as_ref()?.token_to_id(name)
    }

    /// A token as `tokenizer.json` spells it.
    pub(crate) fn token_name(&self, id: u32) -> Option<String> {
        self.inner.as_ref()?.id_to_token(id)
    }

    pub(crate) fn is_special(&self, name: &str) -> bool {
        let added = self
            .inner
            .as_ref()
            .map(|inner| inner.get_added_vocabulary());
        added.is_some_and(|added| added.is_special_token(name))
    }

    /// The template for a chat, which may depend on whether `variables` has tools.
    pub(crate) fn template(&self, variables: &Map<String, Value>) -> Result<&ChatTemplate> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        match &self.templates {
            ChatTemplates {
                tool_use: Some(template),
                ..
            } if has_tools => Ok(template),
            ChatTemplates { default, .. } => default.as_ref().ok_or(TokenizerError::NoChatTemplate),
        }
    }

    /// Tokenizes a raw prompt, and adds the special tokens that the tokenizer puts around one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize(text, SpecialTokens::Add, |_| Ok(()))
    }

    pub(crate) fn encode_without_special_tokens(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize(text, SpecialTokens::AreInText, |_| Ok(()))
    }

    /// After each part of a long text, `check` is told the number of tokens so far, and may end the work.
    pub(crate) fn tokenize<E: From<TokenizerError>>(
        &self,
        text: &str,
        special_tokens: SpecialTokens,
        check: impl Fn(usize) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let inner = match &self.inner {
            Some(inner) => inner,
            None if self.estimates => return Ok(estimate_tokens(text, &self.estimate_key)),
            None => return Err(TokenizerError::NoTokenizer.into()),
        };
        let add_special_tokens = special_tokens == SpecialTokens::Add;
        if text.len() <= PART_BYTES {
            let encoding = inner.encode_fast(text, add_special_tokens);
            return Ok(encoding.map_err(TokenizerError::Encode)?.get_ids().into());
        }
        let mut tokens = Vec::new();
        for part in TokenizedParts::new(inner, text, add_special_tokens) {
            tokens.extend(part.map_err(TokenizerError::Encode)?);
            check(tokens.len())?;
        }
        Ok(tokens)
    }

    /// Renders `messages` as transformers does, up to where the assistant speaks, and tokenizes the result. The
    /// template also sees `variables`.
    pub fn encode_chat(
        &self,
        messages: &Value,
        variables: &Map<String, Value>,
    ) -> Result<Vec<u32>> {
        let mut prompt = Vec::new();
        self.render_chat(messages.clone(), variables.clone(), &mut prompt)?;
        self.encode_without_special_tokens(&String::from_utf8_lossy(&prompt))
    }

    /// Writes the text of a chat, with its special tokens.
    pub(crate) fn render_chat(
        &self,
        messages: Value,
        variables: Map<String, Value>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let template = self.template(&variables)?;
        let mut all_variables = Map::new();
        all_variables.insert("add_generation_prompt".into(), json!(true));
        all_variables.insert("tools".into(), Value::Null);
        all_variables.insert("documents".into(), Value::Null);
        for (name, token) in &self.named_tokens {
            all_variables.insert(name.clone(), json!(token));
        }
        all_variables.extend(variables);
        let rendered = template.render(messages, all_variables, out);
        rendered.map_err(|error| TokenizerError::ChatTemplate(error.into()))
    }

    /// The text of `tokens`, without special ones. `None` if there is no `tokenizer.json`.
    pub fn decode(&self, tokens: &[u32]) -> Result<Option<String>> {
        let skip_special_tokens = true;
        self.decode_with(tokens, skip_special_tokens)
    }

    /// The text of a prompt, with its special tokens. With no `tokenizer.json` it is their ids.
    pub(crate) fn decode_prompt(&self, tokens: &[u32]) -> Result<String> {
        let skip_special_tokens = false;
        let text = self.decode_with(tokens, skip_special_tokens)?;
        Ok(text.unwrap_or_else(|| tokens.iter().map(|&token| id_as_text(token)).collect()))
    }

    fn decode_with(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<Option<String>> {
        let Some(inner) = &self.inner else {
            return Ok(None);
        };
        let text = inner.decode(tokens, skip_special_tokens);
        text.map(Some).map_err(TokenizerError::Decode)
    }

    /// The text that `token` adds, which is empty until a character is whole. With no `tokenizer.json` it is the id.
    pub(crate) fn decode_next(&self, token: u32, state: &mut DecodeState) -> String {
        let Some(inner) = &self.inner else {
            return id_as_text(token);
        };
        let text = tokenizers::step_decode_stream(
            inner,
            vec![token],
            state.skip_special_tokens,
            &mut state.ids,
            &mut state.prefix,
            &mut state.prefix_index,
        );
        text.ok().flatten().unwrap_or_default()
    }

    /// What is left when the tokens end within a character.
    pub(crate) fn decode_rest(&self, state: &DecodeState) -> String {
        let text = self.decode_with(&state.ids, state.skip_special_tokens);
        let text = text.ok().flatten().unwrap_or_default();
        text.strip_prefix(&state.prefix).unwrap_or_default().into()
    }
}

/// Equal texts get equal tokens, so the prefix cache sees what prompts share. The ids are hashes under a secret key,
/// so that a client cannot choose another text that gets the same ones.
fn estimate_tokens(text: &str, key: &RandomState) -> Vec<u32> {
    let token = |bytes| (key.hash_one(bytes) % ESTIMATED_VOCAB_SIZE) as u32;
    text.as_bytes()
        .chunks(ESTIMATED_TOKEN_BYTES)
        .map(token)
        .collect()
}

/// What a model without a tokenizer writes for a token.
pub(crate) fn id_as_text(token: u32) -> String {
    format!(" {token}")
}

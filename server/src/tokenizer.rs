//! A checkpoint's tokenizer, chat template and stop tokens.

use std::error::Error;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};
use twinfer_model::ModelSpec;

use crate::long_text::{PART_BYTES, TokenizedParts};

/// The largest template or JSON file of settings that is read.
const MAX_SETTINGS_MIB: u64 = 16;
/// The chat template of a simulated model that has none.
const PLAIN_TEMPLATE: &str =
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}";
/// The length of a token of a simulated model that has no `tokenizer.json`.
const ESTIMATED_TOKEN_BYTES: usize = 4;
/// Estimated tokens have ids below this, so that they fit the vocabulary of a tiny model too.
const ESTIMATED_VOCAB_SIZE: u64 = 251;

type Cause = Box<dyn Error + Send + Sync>;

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
    #[error("the model has no tokenizer.json; give token ids instead of text")]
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
}

type Result<T, E = TokenizerError> = std::result::Result<T, E>;

/// Whether the tokenizer puts its special tokens around a text.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SpecialTokens {
    Add,
    AreInText,
}

/// A checkpoint's tokenizer, with the chat template and the settings that lie beside it. A checkpoint may lack any of
/// these. The default lacks them all: it takes token ids, and writes ids as its text.
#[derive(Default)]
pub struct Tokenizer {
    inner: Option<tokenizers::Tokenizer>,
    chat_template: Option<String>,
    tokenizer_config: Value,
    generation_config: Value,
    preprocessor_config: Value,
    /// Whether a missing `tokenizer.json` or template is replaced by an estimate.
    estimates: bool,
    estimate_key: RandomState,
}

/// Where the decoding of one request's tokens stands. A token's text can depend on its neighbours.
#[derive(Default)]
pub(crate) struct DecodeState {
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

impl Tokenizer {
    /// Reads the files that a checkpoint's folder has.
    pub fn open(folder: &Path) -> Result<Self> {
        let inner = read_tokenizer(folder)?;
        let tokenizer_config = read_json(folder, "tokenizer_config.json")?;
        let chat_template = read_text(folder, "chat_template.jinja")?
            .or_else(|| template_in_config(&tokenizer_config));
        Ok(Self {
            inner,
            chat_template,
            tokenizer_config,
            generation_config: read_json(folder, "generation_config.json")?,
            preprocessor_config: read_json(folder, "preprocessor_config.json")?,
            ..Self::default()
        })
    }

    /// For a simulated model, where only the length of a prompt and its shared prefixes matter.
    pub(crate) fn estimate_what_is_missing(&mut self) {
        self.estimates = true;
    }

    /// The end-of-sequence tokens of `generation_config.json`, of the tokenizer and of the model's config.
    pub fn stop_tokens(&self, model: &ModelSpec) -> Vec<u32> {
        let listed = match &self.generation_config["eos_token_id"] {
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        };
        let listed = listed.iter().filter_map(Value::as_u64);
        let mut tokens: Vec<u32> = listed.map(|id| id as u32).collect();
        if let (Some(inner), Some(eos)) = (&self.inner, self.special_token("eos_token")) {
            tokens.extend(inner.token_to_id(eos));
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

    fn special_token(&self, key: &str) -> Option<&str> {
        let token = &self.tokenizer_config[key];
        token.as_str().or(token["content"].as_str())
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
        let template = match &self.chat_template {
            Some(template) => template,
            None if self.estimates => PLAIN_TEMPLATE,
            None => return Err(TokenizerError::NoChatTemplate),
        };
        let mut context = json!({
            "add_generation_prompt": true,
            "bos_token": self.special_token("bos_token").unwrap_or_default(),
            "eos_token": self.special_token("eos_token").unwrap_or_default(),
        });
        for (name, value) in variables {
            context[name] = value;
        }
        context["messages"] = messages;
        render(template, context, out).map_err(|error| TokenizerError::ChatTemplate(error.into()))
    }

    /// The text of `tokens`, without special ones. `None` if there is no `tokenizer.json`.
    pub fn decode(&self, tokens: &[u32]) -> Result<Option<String>> {
        let Some(inner) = &self.inner else {
            return Ok(None);
        };
        let skip_special_tokens = true;
        let text = inner.decode(tokens, skip_special_tokens);
        text.map(Some).map_err(TokenizerError::Decode)
    }

    /// The text that `token` adds, which is empty until a character is whole. With no `tokenizer.json` it is the id.
    pub(crate) fn decode_next(&self, token: u32, state: &mut DecodeState) -> String {
        let Some(inner) = &self.inner else {
            return format!(" {token}");
        };
        let skip_special_tokens = true;
        let text = tokenizers::step_decode_stream(
            inner,
            vec![token],
            skip_special_tokens,
            &mut state.ids,
            &mut state.prefix,
            &mut state.prefix_index,
        );
        text.ok().flatten().unwrap_or_default()
    }

    /// What is left when the tokens end within a character.
    pub(crate) fn decode_rest(&self, state: &DecodeState) -> String {
        let text = self.decode(&state.ids).ok().flatten().unwrap_or_default();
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

/// Renders a Jinja template with the settings that transformers uses.
fn render(template: &str, context: Value, out: &mut dyn Write) -> Result<(), minijinja::Error> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()?;
    let mut jinja = Environment::new();
    jinja.set_syntax(syntax);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    let template = jinja.template_from_str(template)?;
    template.render_captured_to(Serde(context), out).map(drop)
}

/// `tokenizer_config.json` has one template, or a list of named ones.
fn template_in_config(config: &Value) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(named) => &named.iter().find(|each| each["name"] == "default")?["template"],
        template => template,
    };
    template.as_str().map(String::from)
}

/// A link that leads nowhere is no absent file, but what a download or a copy has left unfinished.
fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err()
}

fn read_tokenizer(folder: &Path) -> Result<Option<tokenizers::Tokenizer>> {
    let name = "tokenizer.json";
    let path = folder.join(name);
    if is_absent(&path) {
        return Ok(None);
    }
    tokenizers::Tokenizer::from_file(path)
        .map(Some)
        .map_err(|error| TokenizerError::Malformed(name, error))
}

/// Null if there is no such file.
fn read_json(folder: &Path, name: &'static str) -> Result<Value> {
    let Some(text) = read_text(folder, name)? else {
        return Ok(Value::Null);
    };
    serde_json::from_str(&text).map_err(|error| TokenizerError::Malformed(name, error.into()))
}

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark. `None` if there is no such file.
fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let path = folder.join(name);
    if is_absent(&path) {
        return Ok(None);
    }
    let bytes = read_limited(&path).map_err(|error| TokenizerError::Read(path, error))?;
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Some(text.into_owned()))
}

fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    let limit = MAX_SETTINGS_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is larger than the limit of {MAX_SETTINGS_MIB} MiB");
        return Err(io::Error::other(message));
    }
    Ok(bytes)
}

//! A checkpoint's tokenizer, chat template and stop tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;
use twinfer_model::ModelSpec;

use crate::input::{SETTINGS_MIB, read_text};

const PLAIN_TEMPLATE: &str =
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}";

/// A checkpoint may lack any of it.
#[derive(Default)]
pub(crate) struct Text {
    tokenizer: Option<Tokenizer>,
    template: Option<String>,
    /// `tokenizer_config.json` and `generation_config.json`.
    settings: Value,
    pub(crate) generation: Value,
    /// `preprocessor_config.json`.
    pub(super) images: Value,
    /// Whether, with no tokenizer, text is taken for a token to every four bytes.
    pub(crate) guesses: bool,
}

/// Where the decoding of one request's tokens stands. A token's text can depend on its neighbours.
#[derive(Default)]
pub(crate) struct Decoding {
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

impl Text {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let existing = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let read = |name: &str| {
            existing(name)
                .map(|path| read_text(&path, SETTINGS_MIB))
                .transpose()
        };
        let json = |name: &'static str| {
            read(name)?.map_or(Ok(Value::Null), |text| {
                serde_json::from_str(&text).context(name)
            })
        };
        let tokenizer = existing("tokenizer.json")
            .map(Tokenizer::from_file)
            .transpose()
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        let settings = json("tokenizer_config.json")?;
        let named = settings["chat_template"]
            .as_array()
            .and_then(|all| all.iter().find(|each| each["name"] == "default"));
        let listed = named
            .map_or(&settings["chat_template"], |each| &each["template"])
            .as_str()
            .map(String::from);
        Ok(Self {
            tokenizer,
            template: read("chat_template.jinja")?.or(listed),
            generation: json("generation_config.json")?,
            images: json("preprocessor_config.json")?,
            guesses: false,
            settings,
        })
    }

    fn special(&self, key: &str) -> Option<&str> {
        self.settings[key]
            .as_str()
            .or(self.settings[key]["content"].as_str())
    }

    /// Those of `generation_config.json`, the tokenizer and the model's config.
    pub(crate) fn stop_tokens(&self, model: &ModelSpec) -> impl Iterator<Item = u32> {
        let ids = &self.generation["eos_token_id"];
        let listed = ids
            .as_array()
            .map_or(std::slice::from_ref(ids), Vec::as_slice)
            .iter()
            .filter_map(Value::as_u64);
        let own = self
            .tokenizer
            .as_ref()
            .zip(self.special("eos_token"))
            .and_then(|(tokenizer, token)| tokenizer.token_to_id(token));
        listed
            .map(|id| id as u32)
            .chain(own)
            .chain(model.eos_tokens.iter().copied())
    }

    /// A raw prompt gets the tokenizer's special tokens; a template has written its own.
    pub(super) fn tokenize(&self, text: &str, raw: bool) -> Result<Vec<u32>> {
        if self.guesses && self.tokenizer.is_none() {
            let guess = |bytes: &[u8]| {
                bytes
                    .iter()
                    .fold(0, |id, &byte| (id * 31 + u32::from(byte)) % 251)
            };
            return Ok(text.as_bytes().chunks(4).map(guess).collect());
        }
        let tokenizer = self
            .tokenizer
            .as_ref()
            .context("the model has no tokenizer.json; give token ids instead of text")?;
        Ok(tokenizer
            .encode_fast(text, raw)
            .map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?
            .get_ids()
            .into())
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize(text, true)
    }

    /// Renders `messages` as transformers does, up to where the assistant speaks. The template also sees `variables`.
    pub(crate) fn encode_chat(
        &self,
        messages: &Value,
        variables: &Map<String, Value>,
    ) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_deref()
            .or(self.guesses.then_some(PLAIN_TEMPLATE));
        let template = template.context("the model has no chat template; give a raw prompt")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, text))
        });
        let [bos, eos] =
            ["bos_token", "eos_token"].map(|key| self.special(key).unwrap_or_default());
        let mut context =
            json!({"add_generation_prompt": true, "bos_token": bos, "eos_token": eos});
        variables
            .iter()
            .for_each(|(name, value)| context[name] = value.clone());
        context["messages"] = messages.clone();
        self.tokenize(
            &jinja
                .render_str(template, Serde(context))
                .context("the chat template")?,
            false,
        )
    }

    /// The text that `token` adds, which is empty until a character is whole. With no tokenizer it is the id.
    pub(crate) fn decode_next(
        &self,
        token: u32,
        Decoding {
            ids,
            prefix,
            prefix_index,
        }: &mut Decoding,
    ) -> String {
        let Some(tokenizer) = &self.tokenizer else {
            return format!(" {token}");
        };
        let text =
            tokenizers::step_decode_stream(tokenizer, vec![token], true, ids, prefix, prefix_index);
        text.ok().flatten().unwrap_or_default()
    }

    /// What is left when the tokens end within a character.
    pub(crate) fn decode_rest(&self, Decoding { ids, prefix, .. }: &Decoding) -> String {
        let text = self.decode(ids).ok().flatten().unwrap_or_default();
        text.strip_prefix(prefix).unwrap_or_default().into()
    }

    /// `None` without a tokenizer.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<Option<String>> {
        self.tokenizer
            .as_ref()
            .map(|tokenizer| tokenizer.decode(tokens, true))
            .transpose()
            .map_err(|error| anyhow!(error))
    }
}

//! A checkpoint's tokenizer, chat template and stop tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::input::{SETTINGS_MIB, read_text};

/// A checkpoint may lack any of it.
#[derive(Default)]
pub(crate) struct Text {
    tokenizer: Option<Tokenizer>,
    template: Option<String>,
    /// `tokenizer_config.json` and `generation_config.json`.
    settings: Value,
    generation: Value,
}

impl Text {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let existing = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let read = |name: &str| existing(name).map(|path| read_text(&path, SETTINGS_MIB)).transpose();
        let json =
            |name: &'static str| read(name)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text).context(name));
        let tokenizer = existing("tokenizer.json")
            .map(Tokenizer::from_file)
            .transpose()
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        let settings = json("tokenizer_config.json")?;
        let named =
            settings["chat_template"].as_array().and_then(|all| all.iter().find(|each| each["name"] == "default"));
        let listed = named.map_or(&settings["chat_template"], |each| &each["template"]).as_str().map(String::from);
        Ok(Self {
            tokenizer,
            template: read("chat_template.jinja")?.or(listed),
            generation: json("generation_config.json")?,
            settings,
        })
    }

    fn special(&self, key: &str) -> Option<&str> {
        self.settings[key].as_str().or(self.settings[key]["content"].as_str())
    }

    /// Those that the config does not have to list.
    pub(crate) fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let ids = &self.generation["eos_token_id"];
        let listed = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice).iter().filter_map(Value::as_u64);
        let own = self
            .tokenizer
            .as_ref()
            .zip(self.special("eos_token"))
            .and_then(|(tokenizer, token)| tokenizer.token_to_id(token));
        listed.map(|id| id as u32).chain(own)
    }

    /// A raw prompt gets the tokenizer's special tokens; a template has written its own.
    fn tokenize(&self, text: &str, raw: bool) -> Result<Vec<u32>> {
        let tokenizer =
            self.tokenizer.as_ref().context("the model has no tokenizer.json; give token ids instead of text")?;
        Ok(tokenizer
            .encode_fast(text, raw)
            .map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?
            .get_ids()
            .into())
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize(text, true)
    }

    /// Renders `messages` as transformers does, up to where the assistant speaks.
    pub(crate) fn encode_chat(&self, messages: &Value) -> Result<Vec<u32>> {
        let template = self.template.as_ref().context("the model has no chat template; give a raw prompt")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, text))
        });
        let [bos, eos] = ["bos_token", "eos_token"].map(|key| self.special(key).unwrap_or_default());
        let context = json!({"messages": messages, "add_generation_prompt": true, "bos_token": bos, "eos_token": eos});
        self.tokenize(&jinja.render_str(template, Serde(context)).context("the chat template")?, false)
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

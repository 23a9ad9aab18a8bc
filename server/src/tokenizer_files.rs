//! Reading a checkpoint's tokenizer and the files beside it, with the precedence that transformers gives them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::template::ChatTemplate;
use crate::tokenizer::{Result, TokenizerError};

/// The largest template or JSON file of settings that is read.
const MAX_SETTINGS_MIB: u64 = 16;
/// The key of `tokenizer_config.json` that lists the added tokens by their ids.
const ADDED_TOKENS: &str = "added_tokens_decoder";

/// A checkpoint's templates.
#[derive(Default)]
pub(crate) struct ChatTemplates {
    pub(crate) default: Option<ChatTemplate>,
    /// For chats with tools, if the checkpoint has a second template for those.
    pub(crate) tool_use: Option<ChatTemplate>,
}

/// `tokenizer_config.json`. One from before it listed the added tokens is overridden by `special_tokens_map.json`.
pub(crate) fn read_tokenizer_config(folder: &Path) -> Result<Map<String, Value>> {
    let mut config = read_object(folder, "tokenizer_config.json")?;
    if !config.contains_key(ADDED_TOKENS) {
        config.extend(read_object(folder, "special_tokens_map.json")?);
    }
    Ok(config)
}

/// The text of each token that the config has a name for, such as `eos_token`.
pub(crate) fn named_tokens(config: &Map<String, Value>) -> BTreeMap<String, String> {
    let extra = config
        .get("extra_special_tokens")
        .and_then(Value::as_object);
    let mut named = BTreeMap::new();
    for (name, token) in config.iter().chain(extra.into_iter().flatten()) {
        if name.ends_with("_token")
            && let Some(text) = token_text(token)
        {
            named.insert(name.clone(), text.into());
        }
    }
    named
}

fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// A file of its own goes before the tokenizer's config, and that before the file of an image processor.
pub(crate) fn read_templates(folder: &Path, config: &Map<String, Value>) -> Result<ChatTemplates> {
    if let Some(default) = read_text(folder, "chat_template.jinja")? {
        let tool_use = read_text(folder, "additional_chat_templates/tool_use.jinja")?;
        return Ok(ChatTemplates {
            default: Some(ChatTemplate::new(&default)),
            tool_use: tool_use.as_deref().map(ChatTemplate::new),
        });
    }
    match config.get("chat_template") {
        None | Some(Value::Null) => {
            let processor = read_json(folder, "chat_template.json")?;
            Ok(templates_in(&processor["chat_template"]))
        }
        Some(templates) => Ok(templates_in(templates)),
    }
}

/// A config has one template, or several by name, in a list or an object.
fn templates_in(value: &Value) -> ChatTemplates {
    let named = |name: &str| {
        let source = match value {
            Value::Array(list) => &list.iter().find(|each| each["name"] == name)?["template"],
            Value::Object(templates) => templates.get(name)?,
            only if name == "default" => only,
            _ => return None,
        };
        source.as_str().map(ChatTemplate::new)
    };
    ChatTemplates {
        default: named("default"),
        tool_use: named("tool_use"),
    }
}

/// `None` if the folder has no `tokenizer.json`.
pub(crate) fn read_tokenizer(
    folder: &Path,
    config: &Map<String, Value>,
) -> Result<Option<tokenizers::Tokenizer>> {
    let name = "tokenizer.json";
    let path = folder.join(name);
    if is_absent(&path) {
        return Ok(None);
    }
    let malformed = |error| TokenizerError::Malformed(name, error);
    let mut tokenizer = tokenizers::Tokenizer::from_file(path).map_err(malformed)?;
    // These are left over from training. transformers applies them only when a caller asks.
    tokenizer.with_truncation(None).map_err(malformed)?;
    tokenizer.with_padding(None);
    add_missing_tokens(&mut tokenizer, config);
    Ok(Some(tokenizer))
}

/// The config may have special tokens that `tokenizer.json` lacks, or has only as ordinary ones.
fn add_missing_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &Map<String, Value>) {
    let listed = config.get(ADDED_TOKENS).unwrap_or(&Value::Null);
    let by_id: BTreeMap<u32, AddedToken> =
        serde::Deserialize::deserialize(listed).unwrap_or_default();
    let unnamed = ["extra_special_tokens", "additional_special_tokens"]
        .into_iter()
        .filter_map(|key| config.get(key)?.as_array());
    let unnamed = unnamed.flatten().filter_map(token_text).map(String::from);
    let special = named_tokens(config).into_values().chain(unnamed);
    let special = special.map(|text| AddedToken::from(text, true));

    let known = tokenizer.get_added_vocabulary().get_vocab();
    let mut missing: Vec<AddedToken> = Vec::new();
    for token in by_id.into_values().chain(special) {
        let is_listed = missing.iter().any(|other| other.content == token.content);
        if !is_listed && !known.contains_key(&token.content) {
            missing.push(token);
        }
    }
    tokenizer.add_tokens(&missing);
}

/// A link that leads nowhere is no absent file, but what a download or a copy has left unfinished.
fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err()
}

/// Empty if there is no such file.
fn read_object(folder: &Path, name: &'static str) -> Result<Map<String, Value>> {
    match read_json(folder, name)? {
        Value::Object(object) => Ok(object),
        _ => Ok(Map::new()),
    }
}

/// Null if there is no such file.
pub(crate) fn read_json(folder: &Path, name: &'static str) -> Result<Value> {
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

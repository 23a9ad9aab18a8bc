//! The lengths of the messages in a ShareGPT file.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::Deserialize;

use crate::error::{Error, Locate, Result};
use crate::input::{Inputs, MAX_DATA_MIB};
use crate::locks::lock;
use crate::parallel;
use crate::scenario::{ALLOWED_TOKENS, MeanLengths};

/// Who answers, in the files that people have exported. All others add to the prompt.
const ASSISTANTS: [&str; 6] = ["gpt", "assistant", "chatgpt", "bing", "bard", "model"];
/// The usual rule of thumb for English. A character outside ASCII is taken as a token by itself.
const ASCII_CHARACTERS_PER_TOKEN: usize = 4;

/// The file that was read last. A program that simulates one scenario after another reads it once, since
/// counting its tokens can take minutes.
static LAST_READ: Mutex<Option<(FileVersion, Arc<Dataset>)>> = Mutex::new(None);

#[derive(PartialEq)]
struct FileVersion {
    path: String,
    tokenizer: Option<String>,
    size_and_time: Option<(u64, SystemTime)>,
}

/// For each conversation, the tokens of each prompt and its answer. There is at least one of each.
#[derive(Debug, Hash)]
pub(super) struct Dataset(Vec<Vec<[u32; 2]>>);

#[derive(Deserialize)]
struct Conversation {
    #[serde(alias = "conversation", alias = "messages")]
    conversations: Vec<Message>,
}

#[derive(Deserialize)]
struct Message {
    #[serde(alias = "role")]
    from: String,
    #[serde(alias = "content", default)]
    value: Option<String>,
}

type CountTokens = Box<dyn Fn(&str) -> Result<usize> + Sync>;

impl Dataset {
    /// `tokenizer` is a folder. Without one, tokens are estimated.
    pub(super) fn read(path: &str, tokenizer: Option<&str>, inputs: &Inputs) -> Result<Arc<Self>> {
        inputs.loaded((path, tokenizer), || Self::load(path, tokenizer, inputs))
    }

    fn load(path: &str, tokenizer: Option<&str>, inputs: &Inputs) -> Result<Arc<Self>> {
        let metadata = std::fs::metadata(path).ok();
        let version = FileVersion {
            path: path.into(),
            tokenizer: tokenizer.map(String::from),
            size_and_time: metadata.and_then(|file| Some((file.len(), file.modified().ok()?))),
        };
        let last_read = || lock(&LAST_READ);
        if let Some((last_version, dataset)) = &*last_read()
            && *last_version == version
        {
            return Ok(dataset.clone());
        }
        let count_tokens = token_counter(tokenizer).at("workload.dataset_tokenizer")?;
        let text = inputs.text(Path::new(path), MAX_DATA_MIB)?;
        let dataset =
            Arc::new(Self::parse(&text, &count_tokens).at(format_args!("the dataset {path}"))?);
        *last_read() = Some((version, dataset.clone()));
        Ok(dataset)
    }

    fn parse(text: &str, count_tokens: &CountTokens) -> Result<Self> {
        let conversations: serde_json::Result<Vec<Conversation>> =
            if text.trim_start().starts_with('[') {
                serde_json::from_str(text)
            } else {
                serde_json::Deserializer::from_str(text)
                    .into_iter()
                    .collect()
            };
        let conversations = conversations.map_err(|cause| {
            Error::malformed(format!("{cause}; ShareGPT's entries have `conversations`, each a list of `from` and `value`"))
        })?;
        let counted = parallel::map(&conversations, |each| {
            exchanges(&each.conversations, count_tokens)
        });
        let numbered = counted.into_iter().zip(1..);
        let located = numbered.map(|(each, number)| each.at(format_args!("conversation {number}")));
        let mut counted = located.collect::<Result<Vec<_>>>()?;
        counted.retain(|exchanges| !exchanges.is_empty());
        if counted.is_empty() {
            return Err(Error::malformed(
                "no conversation has a prompt and then an answer; add one",
            ));
        }
        tracing::info!(
            "{} of the dataset's {} conversations have a prompt and an answer",
            counted.len(),
            conversations.len()
        );
        Ok(Self(counted))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn exchanges(&self, conversation: usize) -> &[[u32; 2]] {
        &self.0[conversation]
    }

    /// Of what each of the first `turns` of a conversation adds, and how many of those it has.
    pub(super) fn means(&self, turns: usize) -> (MeanLengths, f64) {
        let used = self
            .0
            .iter()
            .flat_map(|exchanges| exchanges.iter().take(turns));
        let used: Vec<(u32, u32)> = used.map(|&[input, output]| (input, output)).collect();
        let mean_turns = used.len() as f64 / self.len() as f64;
        (MeanLengths::of(used.into_iter()), mean_turns)
    }
}

/// An answer that follows no prompt is left out.
fn exchanges(messages: &[Message], count_tokens: &CountTokens) -> Result<Vec<[u32; 2]>> {
    let mut exchanges = Vec::new();
    let mut prompt_tokens = 0;
    for message in messages {
        let tokens = count_tokens(message.value.as_deref().unwrap_or_default())?;
        if !ASSISTANTS.contains(&message.from.to_lowercase().as_str()) {
            prompt_tokens += tokens;
        } else if prompt_tokens > 0 && tokens > 0 {
            exchanges.push([within_limit(prompt_tokens)?, within_limit(tokens)?]);
            prompt_tokens = 0;
        }
    }
    Ok(exchanges)
}

fn within_limit(tokens: usize) -> Result<u32> {
    let [_, max] = ALLOWED_TOKENS;
    match u32::try_from(tokens) {
        Ok(tokens) if tokens <= max => Ok(tokens),
        _ => Err(Error::malformed(format!(
            "it has a prompt or an answer of {tokens} tokens, and the limit is {max}; shorten or remove it"
        ))),
    }
}

fn token_counter(tokenizer: Option<&str>) -> Result<CountTokens> {
    let Some(folder) = tokenizer else {
        tracing::warn!(
            "the dataset's tokens are estimated from its characters; set workload.dataset_tokenizer to count them"
        );
        return Ok(Box::new(|text| Ok(estimate_tokens(text))));
    };
    open_tokenizer(Path::new(folder))
}

#[cfg(feature = "engine")]
fn open_tokenizer(path: &Path) -> Result<CountTokens> {
    let folder = if path.is_file() && !twinfer_model::Gguf::is_at(path) {
        path.parent().unwrap_or(path)
    } else {
        path
    };
    let tokenizer = twinfer_server::Tokenizer::open(folder).map_err(Error::malformed)?;
    let count = move |text: &str| {
        tokenizer
            .encode(text)
            .map(|ids| ids.len())
            .map_err(Error::malformed)
    };
    // A tokenizer may put special tokens around any text.
    let special_tokens = count("")?;
    Ok(Box::new(move |text| {
        Ok(count(text)?.saturating_sub(special_tokens))
    }))
}

#[cfg(not(feature = "engine"))]
fn open_tokenizer(_: &Path) -> Result<CountTokens> {
    Err(Error::needs_engine("a tokenizer"))
}

fn estimate_tokens(text: &str) -> usize {
    let ascii = text.bytes().filter(u8::is_ascii).count();
    let others = text.chars().count() - ascii;
    ascii.div_ceil(ASCII_CHARACTERS_PER_TOKEN) + others
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_over_the_limit_is_refused_with_its_conversation() {
        let text = |prompt: u32| {
            let conversation = |prompt: u32| {
                format!(
                    r#"{{"messages": [{{"role": "user", "content": "{prompt}"}}, {{"role": "gpt", "content": "2"}}]}}"#
                )
            };
            conversation(5) + &conversation(prompt)
        };
        let count_tokens: CountTokens = Box::new(|text| Ok(text.parse().unwrap()));
        let dataset = Dataset::parse(&text(1 << 26), &count_tokens).unwrap();
        assert_eq!(dataset.exchanges(1), [[67_108_864, 2]]);

        let error = Dataset::parse(&text((1 << 26) + 1), &count_tokens).unwrap_err();
        let expected = "conversation 2: it has a prompt or an answer of 67108865 tokens";
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}

//! Reads a streamed answer, as twinfer, vLLM and SGLang each write it.

use std::io::BufRead;
use std::time::Instant;

use serde_json::Value;

use crate::error::{Error, Result};

/// vLLM and SGLang end a request that they have given up with one of these, under a status of 200.
const FAILED_FINISH_REASONS: [&str; 2] = ["abort", "error"];
/// Where a choice has generated text: in a completion, as reasoning, and in a chat. vLLM and SGLang each have a name for
/// reasoning, and twinfer sends it under both.
const TEXT_FIELDS: [&[&str]; 3] = [
    &["/text"],
    &["/delta/reasoning", "/delta/reasoning_content"],
    &["/delta/content"],
];

/// A whole answer.
pub(super) struct StreamedAnswer {
    /// When each chunk with tokens came. There is at least one.
    pub(super) chunk_times: Vec<Instant>,
    /// When the finish reason came.
    pub(super) end: Instant,
    pub(super) finish_reason: String,
    pub(super) usage: Usage,
    pub(super) output: Output,
}

/// What a server has generated.
#[derive(Default)]
pub(super) struct Output {
    /// With any reasoning.
    pub(super) text: String,
    /// Chunks have them only on request.
    pub(super) token_ids: Vec<u32>,
}

/// The counts that the server has given.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) prompt_tokens: Option<u32>,
    pub(super) completion_tokens: Option<u32>,
    pub(super) cached_tokens: Option<u32>,
}

impl Usage {
    fn new(usage: &Value) -> Self {
        Self {
            prompt_tokens: count(&usage["prompt_tokens"]),
            completion_tokens: count(&usage["completion_tokens"]),
            cached_tokens: count(&usage["prompt_tokens_details"]["cached_tokens"]),
        }
    }
}

impl StreamedAnswer {
    /// Fails unless the server has generated the answer to its end.
    pub(super) fn read(events: impl BufRead) -> Result<Self> {
        let mut chunk_times = Vec::new();
        let mut finish = None;
        let mut usage = Usage::default();
        let mut output = Output::default();
        for line in events.lines() {
            let received = Instant::now();
            let Some(chunk) = parse_event(&line.map_err(Error::external)?)? else {
                continue;
            };
            let choice = &chunk["choices"][0];
            if has_tokens(choice) {
                chunk_times.push(received);
                output.add(choice);
            }
            if let Some(reason) = finish_reason(choice) {
                finish = Some((reason.to_owned(), received));
            }
            if chunk["usage"].is_object() {
                usage = Usage::new(&chunk["usage"]);
            }
        }

        let Some((finish_reason, end)) = finish else {
            return Err(Error::external("the stream ended before the answer did"));
        };
        if FAILED_FINISH_REASONS.contains(&finish_reason.as_str()) {
            return Err(Error::external(format!(
                "the server ended it with the finish reason `{finish_reason}`"
            )));
        }
        if usage.completion_tokens == Some(0) {
            return Err(Error::external("the answer has no tokens"));
        }
        // An answer may be nothing but tokens without text.
        if chunk_times.is_empty() {
            chunk_times.push(end);
        }
        Ok(Self {
            end: end.max(chunk_times[chunk_times.len() - 1]),
            chunk_times,
            finish_reason,
            usage,
            output,
        })
    }
}

impl Output {
    fn add(&mut self, choice: &Value) {
        self.text.extend(texts(choice));
        self.token_ids.extend(token_ids(choice));
    }
}

/// A token may have no text: a special one, or a part of a character. But vLLM and SGLang open a chat with a chunk
/// that has only the role, and SGLang closes it with one that has only the finish reason.
fn has_tokens(choice: &Value) -> bool {
    if texts(choice).any(|text| !text.is_empty()) || token_ids(choice).next().is_some() {
        return true;
    }
    let opens_or_closes = choice["delta"]["role"].is_string() || finish_reason(choice).is_some();
    texts(choice).next().is_some() && !opens_or_closes
}

fn texts(choice: &Value) -> impl Iterator<Item = &str> {
    let text_at = |name: &&str| choice.pointer(name)?.as_str();
    let fields = TEXT_FIELDS.into_iter();
    fields.filter_map(move |names| names.iter().find_map(text_at))
}

fn token_ids(choice: &Value) -> impl Iterator<Item = u32> {
    let ids = choice["token_ids"].as_array().into_iter().flatten();
    ids.filter_map(count)
}

fn finish_reason(choice: &Value) -> Option<&str> {
    choice["finish_reason"].as_str()
}

fn count(value: &Value) -> Option<u32> {
    u32::try_from(value.as_u64()?).ok()
}

/// The chunk on a line of server-sent events, if the line has one.
fn parse_event(line: &str) -> Result<Option<Value>> {
    let data = match line.strip_prefix("data:").map(str::trim) {
        None | Some("[DONE]") => return Ok(None),
        Some(data) => data,
    };
    let chunk: Value = serde_json::from_str(data)
        .map_err(|cause| Error::external(cause).at("a chunk is not JSON"))?;
    let error = &chunk["error"];
    if !error.is_null() {
        let message = error["message"].as_str().or(error.as_str());
        return Err(Error::external(
            message.unwrap_or("an error with no message"),
        ));
    }
    Ok(Some(chunk))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasoning_that_comes_under_both_names_counts_once() {
        let choice = serde_json::json!({"delta": {"reasoning": "a", "reasoning_content": "a", "content": "b"}});
        assert_eq!(String::from_iter(texts(&choice)), "ab");
    }
}

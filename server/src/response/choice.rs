//! One of a response's `choices`, whole or a chunk at a time.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::logprobs::{JsonText, LogprobWriter};
use super::{ApiEndpoint, ResponseOptions};
use crate::answer::{AnswerDelta, AnswerParser, CallDelta};
use crate::handle::{FinishReason, RequestOutput};
use crate::model::ServedModel;

/// Mistral's templates refuse an id that is not nine letters and digits.
const CALL_ID_LEN: usize = 9;
const CALL_ID_ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

#[derive(Default, Serialize)]
pub(super) struct Choice {
    index: usize,
    /// One of these three.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Value>,
    logprobs: Option<JsonText>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prompt_logprobs: Option<JsonText>,
}

pub(super) struct ChoiceWriter {
    index: usize,
    parser: AnswerParser,
    has_begun: bool,
    has_calls: bool,
    text_offset: usize,
}

impl ChoiceWriter {
    pub(super) fn new(index: usize, options: &ResponseOptions) -> Self {
        Self {
            index,
            parser: AnswerParser::new(&options.answer),
            has_begun: false,
            has_calls: false,
            text_offset: 0,
        }
    }

    /// `output` is the choice's next, or all of it.
    pub(super) fn write(
        &mut self,
        output: RequestOutput,
        options: &ResponseOptions,
        model: &ServedModel,
    ) -> Choice {
        let logprob_writer = |num_top| LogprobWriter {
            vocabulary: model.vocabulary(),
            num_top,
            names_tokens_by_id: options.logprobs.names_tokens_by_id,
        };
        let logprobs = options.logprobs.output.map(logprob_writer);
        let mut choice = Choice {
            index: self.index,
            ..Choice::default()
        };
        match options.endpoint {
            ApiEndpoint::Completion => self.add_text(&mut choice, &output, options, logprobs),
            ApiEndpoint::Chat => {
                let field = if options.stream {
                    &mut choice.delta
                } else {
                    &mut choice.message
                };
                *field = Some(self.message(&output, options));
                choice.logprobs = logprobs.map(|writer| writer.for_chat(&output.logprobs));
            }
        }
        if let Some(finished) = output.finished {
            choice.finish_reason = Some(self.finish_reason(finished.reason, options));
        }
        if options.return_token_ids {
            choice.token_ids = Some(output.token_ids);
        }
        if let Some(num_top) = options.logprobs.prompt
            && !self.has_begun
        {
            choice.prompt_logprobs =
                Some(logprob_writer(num_top).for_prompt(&output.prompt_logprobs));
        }
        self.has_begun = true;
        choice
    }

    /// OpenAI gives `stop` for a call that the client has named.
    fn finish_reason(&self, reason: FinishReason, options: &ResponseOptions) -> &'static str {
        match reason {
            FinishReason::Stop if self.has_calls && !options.is_named_call => "tool_calls",
            reason => reason.name(),
        }
    }

    fn add_text(
        &mut self,
        choice: &mut Choice,
        output: &RequestOutput,
        options: &ResponseOptions,
        logprobs: Option<LogprobWriter>,
    ) {
        let (prompt, first_token, prompt_logprobs) =
            match options.echoes.get(self.index / options.choices_per_prompt) {
                Some(echo) if !self.has_begun => (
                    echo.text.as_str(),
                    echo.first_token,
                    &output.prompt_logprobs[..],
                ),
                _ => ("", None, &[][..]),
            };
        choice.text = Some([prompt, &output.text].concat());
        if let Some(writer) = logprobs {
            let positions = prompt_logprobs.iter().chain(&output.logprobs);
            choice.logprobs =
                Some(writer.for_completion(first_token, positions, &mut self.text_offset));
        }
    }

    /// A whole message, or a delta.
    fn message(&mut self, output: &RequestOutput, options: &ResponseOptions) -> Value {
        let AnswerDelta {
            reasoning,
            content,
            calls,
        } = self.parser.push(&output.text, output.finished.is_some());
        let is_only_content = reasoning.is_empty() && calls.is_empty();
        let mut message = Map::new();
        if !self.has_begun {
            message.insert("role".into(), "assistant".into());
        }
        if is_only_content || !content.is_empty() {
            message.insert("content".into(), content.into());
        } else if !options.stream {
            message.insert("content".into(), Value::Null);
        }
        if options.includes_reasoning && !reasoning.is_empty() {
            // vLLM's clients read the first, and those of SGLang and DeepSeek the second.
            message.insert("reasoning".into(), reasoning.clone().into());
            message.insert("reasoning_content".into(), reasoning.into());
        }
        if !calls.is_empty() {
            self.has_calls = true;
            let calls = calls
                .into_iter()
                .map(|call| tool_call(call, options.stream));
            message.insert("tool_calls".into(), calls.collect());
        }
        message.into()
    }
}

fn tool_call(
    CallDelta {
        index,
        name,
        arguments,
    }: CallDelta,
    is_streamed: bool,
) -> Value {
    let mut call = match name {
        Some(name) => json!({
            "id": new_call_id(),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }),
        None => json!({"function": {"arguments": arguments}}),
    };
    if is_streamed {
        call["index"] = index.into();
    }
    call
}

fn new_call_id() -> String {
    let random = RandomState::new();
    let character =
        |place| CALL_ID_ALPHABET[random.hash_one(place) as usize % CALL_ID_ALPHABET.len()];
    (0..CALL_ID_LEN).map(character).map(char::from).collect()
}

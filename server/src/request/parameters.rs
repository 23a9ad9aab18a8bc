//! A body's parameters. Each is taken out by the code that acts on it, and what is left must ask for nothing.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::api_error::{ApiError, parse_param};

/// These say how a provider should store, bill or speed up a request, so no value of theirs changes the answer.
const WITHOUT_EFFECT: [&str; 10] = [
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_retention",
    "prediction",
    "request_id",
    "session_id",
    "stream_interval",
    // These two matter only to a beam search, and to tokenizers without a `tokenizer.json`.
    "length_penalty",
    "spaces_between_special_tokens",
];

/// The parameters that have not been taken yet. None is null.
pub(super) struct Parameters(Map<String, Value>);

impl Parameters {
    /// JSON has one kind of number, so `1.0` is taken where an integer is needed.
    pub(super) fn new(mut fields: Map<String, Value>) -> Self {
        for value in fields.values_mut().filter(|value| value.is_f64()) {
            if let Some(number) = value.as_f64()
                && f64::from(number as i32) == number
            {
                *value = (number as i32).into();
            }
        }
        Self(fields)
    }

    pub(super) fn take_value(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name)
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.take_value(name);
        value.map(|value| parse_param(name, value)).transpose()
    }

    pub(super) fn take_or<T: DeserializeOwned>(
        &mut self,
        name: &str,
        default: T,
    ) -> Result<T, ApiError> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    /// To ignore a parameter that could change the answer would mislead the client, as would a misspelt one.
    pub(super) fn refuse_the_rest(self) -> Result<(), ApiError> {
        for (name, value) in &self.0 {
            if !WITHOUT_EFFECT.contains(&name.as_str()) && !asks_for_nothing(name, value) {
                return Err(unsupported(name));
            }
        }
        Ok(())
    }
}

pub(super) fn unsupported(name: &str) -> ApiError {
    let cure = match name {
        "functions" | "function_call" => "use tools and tool_choice",
        "enable_thinking" => "put it in chat_template_kwargs",
        _ if name.starts_with("guided_") => "use structured_outputs",
        _ => "leave it out",
    };
    let message = format!("the parameter `{name:.100}` is not supported; {cure}");
    ApiError::bad_request(message).for_param(name)
}

/// Whether a parameter that this route does not act on has a value with which it would change nothing.
fn asks_for_nothing(name: &str, value: &Value) -> bool {
    let is_empty = *value == json!([]) || *value == json!({}) || value == "";
    match name {
        "parallel_tool_calls" | "include_reasoning" | "early_stopping" => value.is_boolean(),
        "echo" | "use_beam_search" | "continue_final_message" | "watermarking" => *value == false,
        "add_generation_prompt" => *value == true,
        // These are SGLang's, and vllm-router adds them to every request.
        "no_stop_trim" | "return_hidden_states" => *value == false,
        "separate_reasoning" | "stream_reasoning" => *value == true,
        "top_logprobs" => *value == 0,
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "modalities" => *value == json!(["text"]),
        "verbosity" => value == "medium",
        "tools"
        | "functions"
        | "suffix"
        | "bad_words"
        | "vllm_xargs"
        | "mm_processor_kwargs"
        | "media_io_kwargs"
        | "chat_template_kwargs"
        | "extra_body" => is_empty,
        _ => false,
    }
}

//! Refusing what does not fit the context.
//!
//! The messages are worded as vLLM's are. Gateways such as LiteLLM look for that, and then shorten the chat or try
//! another model.

use std::fmt::Display;

use crate::api_error::ApiError;

/// No tokenizer has tokens this long on average, so a longer text is refused before it is tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;
/// Bytes beyond that, so that the JSON of a chat's messages fits a tiny context too.
const SPARE_PROMPT_BYTES: usize = 1024;
const SHORTEN_THE_PROMPT: &str = "Please reduce the length of the input prompt";

/// A model's `max_model_len`.
#[derive(Clone, Copy)]
pub(crate) struct Context(pub(crate) u32);

impl Context {
    pub(super) fn check_bytes(self, bytes: usize) -> Result<(), ApiError> {
        if bytes <= self.0 as usize * MAX_BYTES_PER_TOKEN + SPARE_PROMPT_BYTES {
            return Ok(());
        }
        Err(self.exceeded(format_args!(
            "your prompt contains {bytes} bytes, which is far over the context. {SHORTEN_THE_PROMPT}"
        )))
    }

    /// For a prompt that has only been tokenized in part.
    pub(super) fn check_tokens_so_far(self, tokens: usize) -> Result<(), ApiError> {
        if tokens <= self.0 as usize {
            return Ok(());
        }
        Err(self.exceeded(format_args!(
            "your prompt contains at least {tokens} input tokens. {SHORTEN_THE_PROMPT}"
        )))
    }

    /// The tokens that may follow a prompt. An error if there are none, or fewer than are `asked` for.
    pub(super) fn room_after(self, prompt_len: usize, asked: Option<u32>) -> Result<u32, ApiError> {
        let room = (self.0 as usize).saturating_sub(prompt_len) as u32;
        let needed = asked.unwrap_or(1).max(1);
        if needed <= room {
            return Ok(room);
        }
        let total = prompt_len + needed as usize;
        let error = self.exceeded(format_args!(
            "you requested {needed} output tokens and your prompt contains {prompt_len} input tokens, for a total of \
             {total} tokens. {SHORTEN_THE_PROMPT} or the number of requested output tokens"
        ));
        Err(error.for_param("max_tokens"))
    }

    pub(crate) fn exceeded(self, how: impl Display) -> ApiError {
        let tokens = self.0;
        ApiError::bad_request(format_args!(
            "This model's maximum context length is {tokens} tokens. However, {how}."
        ))
    }
}

//! From a request's `prompt` or `messages` to token ids. Work on one that is far too long, or no longer wanted, stops early.

use std::io;

use serde_json::{Map, Value};

use crate::api_error::ApiError;
use crate::chat::normalize_messages;
use crate::json::PromptField;
use crate::lane::Interest;
use crate::media::Media;
use crate::model::ServedModel;
use crate::tokenizer::SpecialTokens;

/// No tokenizer has tokens this long on average, so a longer text is refused before it is tokenized.
const MAX_BYTES_PER_TOKEN: usize = 64;
/// Bytes beyond that, so that the JSON of a chat's messages fits a tiny context too.
const SPARE_PROMPT_BYTES: usize = 1024;

/// Tokenizes the prompt of one request.
pub(crate) struct PromptEncoder<'a> {
    pub(crate) model: &'a ServedModel,
    pub(crate) interest: &'a Interest,
}

impl PromptEncoder<'_> {
    pub(crate) fn completion(&self, prompt: Option<PromptField>) -> Result<Vec<u32>, ApiError> {
        match prompt {
            Some(PromptField::Text(text)) => self.tokenize(&text, SpecialTokens::Add),
            Some(PromptField::TokenIds(ids)) => Ok(ids),
            _ => Err(ApiError::bad_request(
                "prompt must be one string or one list of token ids; \
                 send several prompts as several requests",
            )),
        }
    }

    /// Also returns the images and videos, for which the tokens have only placeholders.
    pub(crate) fn chat(
        &self,
        mut messages: Value,
        variables: Map<String, Value>,
    ) -> Result<(Vec<u32>, Vec<Media>), ApiError> {
        let media = normalize_messages(&mut messages)?;
        if !media.is_empty() && self.model.image_processor.is_none() {
            return Err(ApiError::bad_request("this model takes no images"));
        }
        self.check_bytes(messages.to_string().len())?;
        let mut rendered = RenderedChat {
            encoder: self,
            bytes: Vec::new(),
            refusal: None,
        };
        let tokenizer = &self.model.tokenizer;
        if let Err(error) = tokenizer.render_chat(messages, variables, &mut rendered) {
            return Err(rendered.refusal.unwrap_or(error.into()));
        }
        let text = String::from_utf8_lossy(&rendered.bytes);
        Ok((self.tokenize(&text, SpecialTokens::AreInText)?, media))
    }

    fn tokenize(&self, text: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>, ApiError> {
        self.check_bytes(text.len())?;
        let context = self.model.max_model_len as usize;
        let check = |tokens_so_far| {
            if tokens_so_far > context {
                return Err(ApiError::bad_request(format!(
                    "the maximum context length is {context} tokens; the prompt has over {tokens_so_far}"
                )));
            }
            self.interest.check()
        };
        self.model.tokenizer.tokenize(text, special_tokens, check)
    }

    fn check_bytes(&self, bytes: usize) -> Result<(), ApiError> {
        let context = self.model.max_model_len as usize;
        if bytes > context * MAX_BYTES_PER_TOKEN + SPARE_PROMPT_BYTES {
            return Err(ApiError::bad_request(format!(
                "a prompt of {bytes} bytes is far over the context of {context} tokens"
            )));
        }
        Ok(())
    }
}

/// What a template writes. It may be far longer than the body, if a long variable is repeated for each message.
struct RenderedChat<'a> {
    encoder: &'a PromptEncoder<'a>,
    bytes: Vec<u8>,
    /// Why a write has failed.
    refusal: Option<ApiError>,
}

impl io::Write for RenderedChat<'_> {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        let fits = self.encoder.check_bytes(self.bytes.len() + more.len());
        if let Err(refusal) = fits.and(self.encoder.interest.check()) {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::Other.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

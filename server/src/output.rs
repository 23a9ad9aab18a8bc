//! From one request's tokens to the outputs that its client reads.

use std::sync::Arc;

use axum::http::StatusCode;
use twinfer_engine::{CacheLocation, Submission, Token, is_model_failure};
use twinfer_scheduler::{Ending, Nanos, RequestRecord};

use crate::api_error::ApiError;
use crate::handle::{FinishReason, Finished, OutputSender, RequestOutput};
use crate::model::ServedModel;
use crate::stops::StopStrings;
use crate::tokenizer::DecodeState;

/// The simulator's output, a word to a token.
const PLACEHOLDER_WORDS: [&str; 8] = [
    "Simulated ",
    "output: ",
    "no ",
    "model ",
    "wrote ",
    "this ",
    "placeholder ",
    "text. ",
];

/// Why the server has cancelled a request. The twin may still give it tokens, which are dropped.
#[derive(Clone, Copy, PartialEq)]
enum Cutoff {
    StopString,
    Timeout,
}

/// How a request's tokens become text.
#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub(crate) stop_strings: Arc<[String]>,
    pub(crate) includes_stop_string: bool,
    pub(crate) skips_special_tokens: bool,
    /// Whether the tags of reasoning and tool calls are written even so, for a parser or a grammar that has them.
    pub(crate) shows_tags: bool,
}

/// The state of a request between its submission and its end.
pub(crate) struct OutputProcessor<'a> {
    model: &'a ServedModel,
    client: OutputSender,
    stop_tokens: Vec<u32>,
    stop_strings: StopStrings,
    /// No stop string ends the request within this many tokens.
    min_tokens: usize,
    text: TextOptions,
    pub(crate) deadline: Option<Nanos>,
    decode_state: DecodeState,
    num_output_tokens: usize,
    unsent: RequestOutput,
    cutoff: Option<Cutoff>,
}

impl<'a> OutputProcessor<'a> {
    pub(crate) fn new(
        model: &'a ServedModel,
        client: OutputSender,
        submission: &Submission,
        text: TextOptions,
        deadline: Option<Nanos>,
    ) -> Self {
        Self {
            model,
            client,
            stop_tokens: submission.stop_tokens.clone(),
            stop_strings: StopStrings::new(text.stop_strings.clone(), text.includes_stop_string),
            min_tokens: submission.min_tokens as usize,
            deadline,
            decode_state: DecodeState::new(text.skips_special_tokens),
            text,
            num_output_tokens: 0,
            unsent: RequestOutput::default(),
            cutoff: None,
        }
    }

    /// Adds a token to the next output. Returns whether the token completes a stop string.
    pub(crate) fn push(&mut self, token: Token) -> bool {
        if self.cutoff.is_some() {
            return false;
        }
        let text = self.text_of(token.id);
        let (text, is_stopped) = if self.num_output_tokens < self.min_tokens {
            (text, false)
        } else {
            self.stop_strings.push(&text)
        };
        self.unsent.text += &text;
        self.unsent.token_ids.push(token.id);
        self.unsent.logprobs.extend(token.logprobs);
        self.unsent.prompt_logprobs.extend(token.prompt_logprobs);
        self.num_output_tokens += 1;
        if is_stopped {
            self.cutoff = Some(Cutoff::StopString);
        }
        is_stopped
    }

    fn text_of(&mut self, token: u32) -> String {
        if self.model.is_simulated {
            return PLACEHOLDER_WORDS[self.num_output_tokens % PLACEHOLDER_WORDS.len()].into();
        }
        if self.stop_tokens.contains(&token) && !self.text.includes_stop_string {
            return String::new();
        }
        if self.text.shows_tags
            && let Some(tag) = self.model.special_tag(token)
        {
            return tag.into();
        }
        let tokenizer = &self.model.tokenizer;
        tokenizer.decode_next(token, &mut self.decode_state)
    }

    /// Sends the tokens that have been pushed since the previous output, if there are any.
    pub(crate) fn flush(&mut self) {
        if !self.unsent.token_ids.is_empty() {
            self.client.send(std::mem::take(&mut self.unsent));
        }
    }

    pub(crate) fn time_out(&mut self) {
        self.cutoff.get_or_insert(Cutoff::Timeout);
    }

    /// What the client is told of `ending`. A client that has cancelled its own request is no longer listening.
    pub(crate) fn finish_reason(&self, ending: &Ending) -> Result<FinishReason, ApiError> {
        match (ending, self.cutoff) {
            (_, Some(Cutoff::StopString)) | (Ending::Stop, None) => Ok(FinishReason::Stop),
            (Ending::Length | Ending::ContextFull, None) => Ok(FinishReason::Length),
            (Ending::Refused(refusal), _) if is_model_failure(refusal) => {
                Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, refusal))
            }
            (Ending::Refused(refusal), _) => Err(ApiError::bad_request(refusal)),
            _ => Err(ApiError::timed_out()),
        }
    }

    /// Sends the only output of a prefill, which has no token.
    pub(crate) fn finish_prefill(self, location: CacheLocation, cached_tokens: u32) {
        self.client.finish(Ok(RequestOutput {
            finished: Some(Finished {
                reason: FinishReason::Length,
                cached_tokens,
            }),
            lent: Some(location),
            ..RequestOutput::default()
        }));
    }

    /// Sends the last output, with any text that was held back.
    pub(crate) fn finish(mut self, record: &RequestRecord) {
        let reason = self.finish_reason(&record.ending);
        if self.cutoff.is_none() {
            self.unsent.text += self.stop_strings.held_back();
            self.unsent.text += &self.model.tokenizer.decode_rest(&self.decode_state);
        }
        self.client.finish(reason.map(|reason| RequestOutput {
            finished: Some(Finished {
                reason,
                cached_tokens: record.cached_tokens + record.loaded_tokens,
            }),
            ..self.unsent
        }));
    }
}

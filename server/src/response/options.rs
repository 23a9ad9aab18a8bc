//! What a response needs to know of its request.

use serde_json::Value;
use twinfer_engine::Submission;

use crate::answer::AnswerShape;
use crate::api_error::ApiError;
use crate::model::ServedModel;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ApiEndpoint {
    Chat,
    Completion,
}

impl ApiEndpoint {
    pub(crate) const ALL: [Self; 2] = [Self::Chat, Self::Completion];

    pub(crate) fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
        }
    }
}

pub(crate) struct ResponseOptions {
    pub(crate) endpoint: ApiEndpoint,
    pub(crate) model_name: String,
    /// The tokens of each prompt.
    pub(crate) prompt_lens: Vec<usize>,
    /// `n`. A prompt's choices are next to each other.
    pub(crate) choices_per_prompt: usize,
    pub(crate) stream: bool,
    /// Whether a stream ends with a chunk that has only the usage.
    pub(crate) include_usage: bool,
    /// Whether every chunk of a stream has the usage so far.
    pub(crate) continuous_usage: bool,
    pub(crate) return_token_ids: bool,
    pub(crate) logprobs: WantedLogprobs,
    /// One for each prompt, if the choices begin with their prompts.
    pub(crate) echoes: Vec<PromptEcho>,
    /// Whether they have nothing else.
    pub(crate) drops_output: bool,
    pub(crate) answer: AnswerShape,
    pub(crate) includes_reasoning: bool,
    /// Whether `tool_choice` names a tool.
    pub(crate) is_named_call: bool,
    /// Those of a prefill's response.
    pub(crate) kv_transfer_params: Option<Value>,
}

/// Each count is of the likeliest tokens at a position, and is `None` if no log probabilities are wanted there.
#[derive(Clone, Copy, Default)]
pub(crate) struct WantedLogprobs {
    /// OpenAI's `logprobs`, which covers an echoed prompt too.
    pub(crate) output: Option<usize>,
    /// vLLM's `prompt_logprobs`.
    pub(crate) prompt: Option<usize>,
    pub(crate) names_tokens_by_id: bool,
}

/// A prompt that its choices repeat.
pub(crate) struct PromptEcho {
    pub(super) text: String,
    /// The one token that the twin gives no log probability for.
    pub(super) first_token: Option<u32>,
}

impl ResponseOptions {
    /// One whole answer of plain text, to prompts that have yet to be added.
    pub(crate) fn new(endpoint: ApiEndpoint, model_name: String) -> Self {
        Self {
            endpoint,
            model_name,
            prompt_lens: Vec::new(),
            choices_per_prompt: 1,
            stream: false,
            include_usage: false,
            continuous_usage: false,
            return_token_ids: false,
            logprobs: WantedLogprobs::default(),
            echoes: Vec::new(),
            drops_output: false,
            answer: AnswerShape::PLAIN,
            includes_reasoning: true,
            is_named_call: false,
            kv_transfer_params: None,
        }
    }

    /// Asks the twin for the log probabilities that the response shows. The simulator has none, and shows null.
    pub(crate) fn want_logprobs_of(
        &mut self,
        submission: &mut Submission,
        echoes: bool,
        model: &ServedModel,
    ) {
        let wanted = self.logprobs;
        submission.logprobs = wanted.output;
        submission.prompt_logprobs = wanted.prompt;
        if echoes {
            submission.prompt_logprobs = wanted.prompt.max(wanted.output);
        }
        if model.is_simulated {
            self.logprobs = WantedLogprobs::default();
        }
        if self.has_logprobs() {
            // The first call takes long, and so must not be the HTTP thread's.
            model.vocabulary();
        }
    }

    fn has_logprobs(&self) -> bool {
        self.logprobs.output.is_some() || self.logprobs.prompt.is_some()
    }
}

impl PromptEcho {
    /// `text` is the prompt as it was sent, unless that was as `tokens`.
    pub(crate) fn new(
        tokens: &[u32],
        text: Option<String>,
        model: &ServedModel,
    ) -> Result<Self, ApiError> {
        let text = match text {
            Some(text) => text,
            None => model.tokenizer.decode_prompt(tokens)?,
        };
        Ok(Self {
            text,
            first_token: tokens.first().copied(),
        })
    }
}

//! From the body of a completion request to what the twin generates, and the format of the response.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use twinfer_engine::{Sampling, Submission};
use twinfer_scheduler::{Nanos, RequestId, Turn};

use crate::api_error::{ApiError, parse_param};
use crate::handle::GenerationRequest;
use crate::json::{PromptField, read_fields};
use crate::lane::Interest;
use crate::media::Media;
use crate::model::ServedModel;
use crate::prompt::PromptEncoder;
use crate::response::{ApiEndpoint, ResponseOptions};

/// The most stop strings, and the most stop tokens.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 256;
/// A longer `user` is cut here.
const MAX_CLASS_BYTES: usize = 256;
const MAX_TIMEOUT_SECS: f64 = 1e6;
/// OpenAI's default `max_tokens` for `/v1/completions`.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Where the simulator ends an answer that has no `max_tokens`.
const SIMULATED_ANSWER_TOKENS: u32 = 256;

/// The parameters of either endpoint.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RequestBody {
    model: Option<String>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    seed: Option<i64>,
    stop: Value,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    priority: i32,
    timeout: Option<f64>,
    stream: bool,
    stream_options: StreamOptions,
    return_token_ids: bool,
    /// The messages and the like, until they are taken out, and any parameter that is not supported.
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// A request whose text has been tokenized, and whose images have yet to be decoded.
pub(crate) struct ParsedRequest {
    pub(crate) submission: Submission,
    pub(crate) media: Vec<Media>,
    /// When its time-out passes.
    pub(crate) deadline: Option<Instant>,
    endpoint: ApiEndpoint,
    model_name: String,
    stop_strings: Vec<String>,
    body: RequestBody,
}

impl ParsedRequest {
    /// This can take long, so it must not run on the HTTP thread.
    pub(crate) fn new(
        model: &ServedModel,
        endpoint: ApiEndpoint,
        id: RequestId,
        bytes: &[u8],
        received: Instant,
        mut interest: Interest,
    ) -> Result<Self, ApiError> {
        let fields = read_fields(bytes, model.max_model_len)?;
        let mut body: RequestBody = parse_param("", fields.others.into())?;
        let model_name = body.model_name(model)?;
        let stop_strings = body.take_stop_strings()?;
        body.check_timeout()?;
        interest.deadline = body
            .timeout
            .map(|seconds| received + Duration::from_secs_f64(seconds));

        let encoder = PromptEncoder {
            model,
            interest: &interest,
        };
        let (prompt, media) = body.take_prompt(fields.prompt, endpoint, &encoder)?;
        let mut submission = Submission::new(id, Nanos::ZERO, prompt, 0);
        body.take_identity(&mut submission);
        body.refuse_unsupported()?;
        submission.priority = body.priority;
        submission.sampling = body.sampling(model, id);
        // Pictures only lengthen a prompt, so what is refused now need not be decoded.
        body.max_tokens(model, endpoint, submission.prompt.len())?;
        check_submission(&submission, model)?;
        Ok(Self {
            submission,
            media,
            deadline: interest.deadline,
            endpoint,
            model_name,
            stop_strings,
            body,
        })
    }

    /// For a submission that has its pictures.
    pub(crate) fn finish(
        self,
        model: &ServedModel,
    ) -> Result<(GenerationRequest, ResponseOptions), ApiError> {
        let mut submission = self.submission;
        let body = self.body;
        body.set_limits(model, self.endpoint, &mut submission)?;
        let options = ResponseOptions {
            id: submission.id,
            model_name: self.model_name,
            endpoint: self.endpoint,
            prompt_tokens: submission.prompt.len(),
            stream: body.stream,
            include_usage: body.stream_options.include_usage == Some(true),
            continuous_usage: body.stream_options.continuous_usage_stats == Some(true),
            return_token_ids: body.return_token_ids,
        };
        if !submission.pictures.is_empty() {
            check_submission(&submission, model)?;
        }
        let request = GenerationRequest {
            submission,
            stop_strings: self.stop_strings,
            timeout: body.timeout.map(Nanos::from_secs),
            pictures_memory: None,
        };
        Ok((request, options))
    }
}

fn check_submission(submission: &Submission, model: &ServedModel) -> Result<(), ApiError> {
    match submission.problem(model.vocab_size) {
        Some(problem) => Err(ApiError::bad_request(problem)),
        None => Ok(()),
    }
}

impl RequestBody {
    fn model_name(&self, model: &ServedModel) -> Result<String, ApiError> {
        let own_name = &model.names[0];
        let name = self.model.as_ref().unwrap_or(own_name);
        if !model.names.contains(name) {
            let message = format!("the model `{name}` is not served; ask for `{own_name}`");
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        Ok(name.clone())
    }

    /// The prompt's tokens, and its images and videos.
    fn take_prompt(
        &mut self,
        prompt: Option<PromptField>,
        endpoint: ApiEndpoint,
        encoder: &PromptEncoder,
    ) -> Result<(Vec<u32>, Vec<Media>), ApiError> {
        if endpoint == ApiEndpoint::Completion {
            let tokens = encoder.completion(prompt);
            return Ok((
                tokens.map_err(|error| error.for_param("prompt"))?,
                Vec::new(),
            ));
        }
        let messages = self.others.remove("messages").unwrap_or_default();
        let variables = match self.others.remove("chat_template_kwargs") {
            None => Map::new(),
            Some(Value::Object(variables)) => variables,
            Some(_) => {
                let error = ApiError::bad_request("chat_template_kwargs must be an object");
                return Err(error.for_param("chat_template_kwargs"));
            }
        };
        let chat = encoder.chat(messages, variables);
        let chat = chat.map_err(|error| error.for_param("messages"))?;
        match prompt {
            Some(_) => Err(unsupported("prompt")),
            None => Ok(chat),
        }
    }

    /// For policies and routers, OpenAI's `user` is a request's class, and its `prompt_cache_key` names its
    /// conversation.
    fn take_identity(&mut self, submission: &mut Submission) {
        if let Some(Value::String(user)) = self.others.remove("user") {
            submission.class = Some(user[..user.floor_char_boundary(MAX_CLASS_BYTES)].into());
        }
        if let Some(Value::String(key)) = self.others.remove("prompt_cache_key") {
            let conversation = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
            submission.turn = Some(Turn::new(conversation, 0));
        }
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        for (name, value) in &self.others {
            if !asks_for_nothing(name, value) {
                return Err(unsupported(name));
            }
        }
        Ok(())
    }

    fn asked_tokens(&self) -> Option<u32> {
        self.max_completion_tokens.or(self.max_tokens)
    }

    /// An error if the context has no room for them after the prompt.
    fn max_tokens(
        &self,
        model: &ServedModel,
        endpoint: ApiEndpoint,
        prompt_len: usize,
    ) -> Result<u32, ApiError> {
        let context = model.max_model_len;
        let room = (context as usize).saturating_sub(prompt_len) as u32;
        let max_tokens = self.asked_tokens().unwrap_or(match endpoint {
            ApiEndpoint::Chat => room,
            ApiEndpoint::Completion => room.min(DEFAULT_COMPLETION_TOKENS),
        });
        if room == 0 || max_tokens > room {
            let message = format!(
                "the maximum context length is {context} tokens; \
                 the prompt has {prompt_len}, and max_tokens is {max_tokens}"
            );
            return Err(ApiError::bad_request(message).for_param("max_tokens"));
        }
        Ok(max_tokens)
    }

    /// Fills in where the twin ends the submission.
    fn set_limits(
        &self,
        model: &ServedModel,
        endpoint: ApiEndpoint,
        submission: &mut Submission,
    ) -> Result<(), ApiError> {
        submission.max_tokens = self.max_tokens(model, endpoint, submission.prompt.len())?;
        if !self.ignore_eos {
            submission.stop_tokens.extend(&model.stop_tokens);
            if model.is_simulated && self.asked_tokens().is_none() {
                submission.stop_after = Some(SIMULATED_ANSWER_TOKENS);
            }
        }
        submission.stop_tokens.extend(&self.stop_token_ids);
        Ok(())
    }

    /// A value that the request leaves out is the checkpoint's, as in vLLM, or else OpenAI's.
    fn sampling(&self, model: &ServedModel, id: RequestId) -> Sampling {
        let default = |key, openai_default| {
            model
                .tokenizer
                .sampling_default(key)
                .unwrap_or(openai_default)
        };
        let top_k = self.top_k.unwrap_or(default("top_k", 0.0) as i64);
        let mut sampling = Sampling::default();
        sampling.temperature = self
            .temperature
            .unwrap_or(default("temperature", 1.0) as f32);
        sampling.top_p = self.top_p.unwrap_or(default("top_p", 1.0) as f32);
        sampling.top_k = top_k.max(0) as usize;
        sampling.seed = match self.seed {
            Some(seed) => seed.cast_unsigned(),
            None => RandomState::new().hash_one(id),
        };
        sampling
    }

    fn take_stop_strings(&mut self) -> Result<Vec<String>, ApiError> {
        let stops: Vec<String> = match self.stop.take() {
            Value::Null => Vec::new(),
            Value::String(one) => vec![one],
            list => parse_param("stop", list)?,
        };
        let are_too_many = stops.len().max(self.stop_token_ids.len()) > MAX_STOPS;
        let has_bad_length = |stop: &String| !(1..=MAX_STOP_BYTES).contains(&stop.len());
        if are_too_many || stops.iter().any(has_bad_length) {
            let message =
                format!("give at most {MAX_STOPS} stops, each of 1 to {MAX_STOP_BYTES} bytes");
            return Err(ApiError::bad_request(message).for_param("stop"));
        }
        Ok(stops)
    }

    fn check_timeout(&self) -> Result<(), ApiError> {
        if let Some(seconds) = self.timeout
            && (seconds <= 0.0 || seconds > MAX_TIMEOUT_SECS)
        {
            let message = format!("timeout is in seconds, above 0 and at most {MAX_TIMEOUT_SECS}");
            return Err(ApiError::bad_request(message).for_param("timeout"));
        }
        Ok(())
    }
}

fn unsupported(name: &str) -> ApiError {
    let message = format!("the parameter `{name:.100}` is not supported; leave it out");
    ApiError::bad_request(message).for_param(name)
}

/// Whether a parameter that is not supported has a value with which it would change nothing.
fn asks_for_nothing(name: &str, value: &Value) -> bool {
    match name {
        "n" | "best_of" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" | "top_logprobs" => {
            value.as_f64() == Some(0.0)
        }
        "logprobs"
        | "parallel_tool_calls"
        | "echo"
        | "store"
        | "use_beam_search"
        | "include_stop_str_in_output" => *value == false,
        "skip_special_tokens" | "add_generation_prompt" => *value == true,
        "logit_bias" => *value == json!({}),
        "tools" => *value == json!([]),
        "suffix" => value == "",
        "tool_choice" => value == "none",
        "response_format" => *value == json!({"type": "text"}),
        _ => false,
    }
}

//! From the body of a completion request to what the twin generates, and the format of the response.

mod answer_plan;
mod context;
mod format;
mod json;
mod limits;
mod messages;
mod parameters;
mod prompt;
mod sampling;
mod tokenize;
mod tools;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use answer_plan::AnswerPlan;
pub(crate) use answer_plan::UncompiledGrammar;
use axum::http::StatusCode;
pub(crate) use context::Context;
use json::{PromptField, read_fields};
use limits::Limits;
use parameters::{Parameters, unsupported};
use prompt::{Chat, EncodedPrompt, PromptEncoder, TemplateHints};
use serde::Deserialize;
use serde_json::Value;
pub(crate) use tokenize::{detokenize, tokenize};
use tools::{ToolChoice, ToolUse};
use twinfer_engine::Submission;
use twinfer_scheduler::{Nanos, RequestId, Turn};

use crate::answer::Calls;
use crate::api_error::ApiError;
use crate::handle::GenerationRequest;
use crate::lane::Interest;
use crate::media::Media;
use crate::model::ServedModel;
use crate::output::TextOptions;
use crate::peer::{PARAMS_FIELD, TransferParams};
use crate::response::{ApiEndpoint, MAX_LOGPROBS, PromptEcho, ResponseOptions};

/// A longer `user` is cut here.
const MAX_CLASS_BYTES: usize = 256;
/// OpenAI's limit on `n`.
const MAX_CHOICES_PER_PROMPT: usize = 128;
/// The twin's thread hashes it for each choice.
const MAX_SALT_BYTES: usize = 1024;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
    /// OpenAI can pad its chunks, which changes nothing in them.
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: Option<bool>,
}

/// A request whose text has been tokenized, and whose grammar and images have yet to be compiled and decoded.
pub(crate) struct ParsedRequest {
    /// One for each prompt. They get their ids when they are submitted.
    pub(crate) submissions: Vec<Submission>,
    /// Only a chat has any, and it has one prompt.
    pub(crate) media: Vec<Media>,
    pub(crate) grammar: Option<UncompiledGrammar>,
    /// When its time-out passes.
    pub(crate) deadline: Option<Instant>,
    timeout: Option<Duration>,
    limits: Limits,
    text: TextOptions,
    response: ResponseOptions,
    transfer: Option<TransferParams>,
}

/// The prompts of a request to either route.
struct Prompts {
    each: Vec<EncodedPrompt>,
    media: Vec<Media>,
    hints: TemplateHints,
    tools: ToolUse,
}

impl ParsedRequest {
    /// This can take long, so it must not run on the HTTP thread.
    pub(crate) fn new(
        model: &ServedModel,
        endpoint: ApiEndpoint,
        bytes: &[u8],
        received: Instant,
        mut interest: Interest,
    ) -> Result<Self, ApiError> {
        let fields = read_fields(bytes, model.max_model_len)?;
        let mut parameters = Parameters::new(fields.others);
        let mut response = take_response_options(&mut parameters, model, endpoint)?;
        let timeout = limits::take_timeout(&mut parameters)?;
        interest.deadline = timeout.map(|timeout| received + timeout);
        let mut limits = Limits::take(&mut parameters, endpoint)?;
        let transfer = TransferParams::read(parameters.take_value(PARAMS_FIELD))?;
        if matches!(transfer, Some(TransferParams::RemoteDecode)) {
            // The answer's limits are for the decode worker, whose context may be longer.
            limits.max_tokens = Some(1);
            limits.min_tokens = 0;
        }
        let mut text = take_text_options(&mut parameters)?;
        let mut common = take_submission(&mut parameters, model)?;
        let format = format::take_format(&mut parameters)?;
        let echoes = endpoint == ApiEndpoint::Completion && parameters.take_or("echo", false)?;

        let encoder = PromptEncoder {
            model,
            interest: &interest,
            allows_overlong: false,
        };
        let prompts = take_prompts(&mut parameters, fields.prompt, endpoint, &encoder)?;
        parameters.refuse_the_rest()?;

        let plan = if model.is_simulated {
            AnswerPlan::plain()
        } else {
            AnswerPlan::new(prompts.hints, &prompts.tools, format)
        };
        text.shows_tags = endpoint == ApiEndpoint::Chat || plan.grammar.is_some();
        // Stops are for content, and would only cut a call in two.
        if matches!(plan.shape.calls, Calls::Forced) {
            text.stop_strings = Arc::default();
            limits.stop_token_ids.clear();
        }
        response.answer = plan.shape;
        response.is_named_call = prompts.tools.choice == ToolChoice::Named;
        response.want_logprobs_of(&mut common, echoes, model);
        // A twin ends a request with a token, so one is generated for a prompt that is only to be scored.
        if echoes && limits.max_tokens == Some(0) {
            limits.max_tokens = Some(1);
            response.drops_output = true;
        }

        let mut submissions = Vec::with_capacity(prompts.each.len());
        for EncodedPrompt { tokens, text } in prompts.each {
            let mut submission = common.clone();
            submission.prompt = tokens;
            // Pictures only lengthen a prompt, so what is refused now need not be decoded.
            limits.apply(&mut submission, model)?;
            check_submission(&submission, model)?;
            if echoes {
                response
                    .echoes
                    .push(PromptEcho::new(&submission.prompt, text, model)?);
            }
            submissions.push(submission);
        }
        Ok(Self {
            submissions,
            media: prompts.media,
            grammar: plan.grammar,
            deadline: interest.deadline,
            timeout,
            limits,
            text,
            response,
            transfer,
        })
    }

    /// Whether another worker generates its output.
    pub(crate) fn is_prefill(&self) -> bool {
        matches!(self.transfer, Some(TransferParams::RemoteDecode))
    }

    /// For submissions that have their pictures.
    pub(crate) fn finish(
        mut self,
        model: &ServedModel,
    ) -> Result<(GenerationRequest, ResponseOptions), ApiError> {
        for submission in &mut self.submissions {
            if !submission.pictures.is_empty() {
                self.limits.apply(submission, model)?;
                check_submission(submission, model)?;
            }
            self.response.prompt_lens.push(submission.prompt.len());
        }
        self.check_prompt_logprobs()?;
        let request = GenerationRequest {
            submissions: self.submissions,
            choices_per_prompt: self.response.choices_per_prompt,
            text: self.text,
            timeout: self.timeout.map(Nanos::from),
            pictures_memory: None,
            transfer: self.transfer,
            front_id: None,
        };
        Ok((request, self.response))
    }

    fn check_prompt_logprobs(&self) -> Result<(), ApiError> {
        let Some(num_top) = self.submissions[0].prompt_logprobs else {
            return Ok(());
        };
        let tokens: usize = self.response.prompt_lens.iter().sum();
        let count = tokens * self.response.choices_per_prompt * (num_top + 1);
        if count > MAX_LOGPROBS {
            return Err(ApiError::bad_request(format_args!(
                "the prompts would have {count} log probabilities, and a response has up to {MAX_LOGPROBS}; \
                 send fewer prompts at once, or ask for fewer of the likeliest tokens"
            )));
        }
        Ok(())
    }
}

fn check_submission(submission: &Submission, model: &ServedModel) -> Result<(), ApiError> {
    match submission.problem(model.vocab_size) {
        Some(problem) => Err(ApiError::bad_request(problem)),
        None => Ok(()),
    }
}

fn take_model_name(parameters: &mut Parameters, model: &ServedModel) -> Result<String, ApiError> {
    let own_name = &model.names[0];
    let name = parameters.take_or("model", own_name.clone())?;
    if !model.names.contains(&name) {
        let message = format!("the model `{name}` is not served; ask for `{own_name}`");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(name)
}

fn take_response_options(
    parameters: &mut Parameters,
    model: &ServedModel,
    endpoint: ApiEndpoint,
) -> Result<ResponseOptions, ApiError> {
    let mut options = ResponseOptions::new(endpoint, take_model_name(parameters, model)?);
    options.choices_per_prompt = take_num_choices(parameters)?;
    options.stream = parameters.take_or("stream", false)?;
    let stream = parameters.take_or("stream_options", StreamOptions::default())?;
    options.include_usage = stream.include_usage == Some(true);
    options.continuous_usage = stream.continuous_usage_stats == Some(true);
    options.return_token_ids = parameters.take_or("return_token_ids", false)?;
    options.includes_reasoning = parameters.take_or("include_reasoning", true)?;
    options.logprobs = sampling::take_logprobs(parameters, endpoint)?;
    Ok(options)
}

fn take_num_choices(parameters: &mut Parameters) -> Result<usize, ApiError> {
    let count = parameters.take_or("n", 1)?;
    if !(1..=MAX_CHOICES_PER_PROMPT).contains(&count) {
        let problem = format!("it must be from 1 to {MAX_CHOICES_PER_PROMPT}");
        return Err(ApiError::of_param("n", problem));
    }
    if parameters.take_or("best_of", count)? > count {
        return Err(unsupported("best_of"));
    }
    Ok(count)
}

fn take_text_options(parameters: &mut Parameters) -> Result<TextOptions, ApiError> {
    Ok(TextOptions {
        stop_strings: limits::take_stop_strings(parameters)?.into(),
        includes_stop_string: parameters.take_or("include_stop_str_in_output", false)?,
        skips_special_tokens: parameters.take_or("skip_special_tokens", true)?,
        shows_tags: false,
    })
}

/// What all prompts of a request have in common. For policies and routers, OpenAI's `user` is a request's class, and
/// its `prompt_cache_key` names its conversation.
fn take_submission(
    parameters: &mut Parameters,
    model: &ServedModel,
) -> Result<Submission, ApiError> {
    let mut submission = Submission::new(RequestId(0), Nanos::ZERO, Vec::new(), 0);
    submission.priority = parameters.take_or("priority", 0)?;
    submission.sampling = sampling::take_sampling(parameters, &model.tokenizer)?;
    submission.logit_bias = sampling::take_logit_bias(parameters)?;
    submission.cache_salt = take_cache_salt(parameters)?;
    if let Some(Value::String(user)) = parameters.take_value("user") {
        submission.class = Some(user[..user.floor_char_boundary(MAX_CLASS_BYTES)].into());
    }
    if let Some(Value::String(key)) = parameters.take_value("prompt_cache_key") {
        let conversation = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        submission.turn = Some(Turn::new(conversation, 0));
    }
    Ok(submission)
}

fn take_cache_salt(parameters: &mut Parameters) -> Result<Option<Arc<str>>, ApiError> {
    let salt: Option<Arc<str>> = parameters.take("cache_salt")?;
    if salt
        .as_ref()
        .is_some_and(|salt| salt.len() > MAX_SALT_BYTES)
    {
        let problem = format!("it may have up to {MAX_SALT_BYTES} bytes");
        return Err(ApiError::of_param("cache_salt", problem));
    }
    Ok(salt)
}

fn take_prompts(
    parameters: &mut Parameters,
    prompt: Option<PromptField>,
    endpoint: ApiEndpoint,
    encoder: &PromptEncoder,
) -> Result<Prompts, ApiError> {
    if endpoint == ApiEndpoint::Completion {
        return Ok(Prompts {
            each: encoder.completion(parameters, prompt)?,
            media: Vec::new(),
            hints: TemplateHints::OF_A_RAW_PROMPT,
            tools: ToolUse::none(),
        });
    }
    let definitions: Vec<Value> = parameters.take_or("tools", Vec::new())?;
    let tools = ToolUse::take(parameters, &definitions)?;
    let chat = encoder.chat(Chat::take(parameters, definitions)?)?;
    if prompt.is_some() {
        return Err(unsupported("prompt"));
    }
    Ok(Prompts {
        each: vec![EncodedPrompt {
            tokens: chat.tokens,
            text: None,
        }],
        media: chat.media,
        hints: chat.hints,
        tools,
    })
}

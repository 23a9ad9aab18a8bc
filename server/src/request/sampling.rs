//! The parameters that say how tokens are picked, and which of their log probabilities are wanted.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use serde_json::Value;
use twinfer_engine::Sampling;

use super::parameters::Parameters;
use crate::api_error::{ApiError, parse_param};
use crate::response::{ApiEndpoint, WantedLogprobs};
use crate::tokenizer::Tokenizer;

/// OpenAI's limit, and vLLM's by default.
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_BIASED_TOKENS: usize = 1024;
/// A bias is cut down to this on either side of 0, as in vLLM.
const MAX_BIAS: f32 = 100.0;

/// A value that the request leaves out is the checkpoint's, as in vLLM, or else OpenAI's.
pub(super) fn take_sampling(
    parameters: &mut Parameters,
    tokenizer: &Tokenizer,
) -> Result<Sampling, ApiError> {
    let mut take = |name, openai_default| {
        let default = tokenizer.sampling_default(name).unwrap_or(openai_default);
        parameters.take_or(name, default as f32)
    };
    let mut sampling = Sampling::default();
    sampling.temperature = take("temperature", 1.0)?;
    sampling.top_p = take("top_p", 1.0)?;
    sampling.min_p = take("min_p", 0.0)?;
    sampling.repetition_penalty = take("repetition_penalty", 1.0)?;
    sampling.presence_penalty = take("presence_penalty", 0.0)?;
    sampling.frequency_penalty = take("frequency_penalty", 0.0)?;

    let default_top_k = tokenizer.sampling_default("top_k").unwrap_or(0.0) as i64;
    sampling.top_k = parameters.take_or("top_k", default_top_k)?.max(0) as usize;
    sampling.seed = match parameters.take::<i64>("seed")? {
        Some(seed) => seed.cast_unsigned(),
        None => RandomState::new().hash_one(()),
    };
    Ok(sampling)
}

pub(super) fn take_logit_bias(parameters: &mut Parameters) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases: BTreeMap<u32, f32> = parameters.take_or("logit_bias", BTreeMap::new())?;
    if biases.len() > MAX_BIASED_TOKENS {
        let message = format!("logit_bias may have up to {MAX_BIASED_TOKENS} tokens");
        return Err(ApiError::bad_request(message).for_param("logit_bias"));
    }
    let bounded = |(token, bias): (u32, f32)| (token, bias.clamp(-MAX_BIAS, MAX_BIAS));
    Ok(biases.into_iter().map(bounded).collect())
}

pub(super) fn take_logprobs(
    parameters: &mut Parameters,
    endpoint: ApiEndpoint,
) -> Result<WantedLogprobs, ApiError> {
    let output = match endpoint {
        ApiEndpoint::Completion => take_count(parameters, "logprobs")?,
        ApiEndpoint::Chat => take_chat_count(parameters)?,
    };
    Ok(WantedLogprobs {
        output,
        prompt: take_count(parameters, "prompt_logprobs")?,
        names_tokens_by_id: parameters.take_or("return_tokens_as_token_ids", false)?,
    })
}

/// A chat has a switch and a count, where a completion has only the count.
fn take_chat_count(parameters: &mut Parameters) -> Result<Option<usize>, ApiError> {
    let count = take_count(parameters, "top_logprobs")?.unwrap_or(0);
    if parameters.take_or("logprobs", false)? {
        return Ok(Some(count));
    }
    if count > 0 {
        let error = ApiError::bad_request("top_logprobs needs logprobs to be true");
        return Err(error.for_param("top_logprobs"));
    }
    Ok(None)
}

/// How many of the likeliest tokens are wanted. Some clients give a switch in the place of that.
fn take_count(parameters: &mut Parameters, name: &str) -> Result<Option<usize>, ApiError> {
    let count = match parameters.take_value(name) {
        None | Some(Value::Bool(false)) => return Ok(None),
        Some(Value::Bool(true)) => 1,
        Some(count) => parse_param(name, count)?,
    };
    if count > MAX_TOP_LOGPROBS {
        let message = format!("{name} must be from 0 to {MAX_TOP_LOGPROBS}");
        return Err(ApiError::bad_request(message).for_param(name));
    }
    Ok(Some(count))
}

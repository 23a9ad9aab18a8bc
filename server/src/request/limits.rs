//! The parameters that say where an answer ends.

use std::time::Duration;

use serde_json::Value;
use twinfer_engine::Submission;

use super::context::Context;
use super::parameters::Parameters;
use crate::api_error::{ApiError, parse_param};
use crate::model::ServedModel;
use crate::response::ApiEndpoint;

/// The most stop strings, and the most stop tokens.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 256;
const MAX_TIMEOUT_SECS: f64 = 1e6;
/// OpenAI's default `max_tokens` for `/v1/completions`.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Where the simulator ends an answer that has no `max_tokens`.
const SIMULATED_ANSWER_TOKENS: u32 = 256;

/// Where the twin ends an answer.
pub(super) struct Limits {
    endpoint: ApiEndpoint,
    pub(super) max_tokens: Option<u32>,
    pub(super) min_tokens: u32,
    ignore_eos: bool,
    pub(super) stop_token_ids: Vec<u32>,
}

impl Limits {
    pub(super) fn take(
        parameters: &mut Parameters,
        endpoint: ApiEndpoint,
    ) -> Result<Self, ApiError> {
        let max_tokens = parameters.take("max_tokens")?;
        let limits = Self {
            endpoint,
            max_tokens: parameters.take("max_completion_tokens")?.or(max_tokens),
            min_tokens: parameters.take_or("min_tokens", 0)?,
            ignore_eos: parameters.take_or("ignore_eos", false)?,
            stop_token_ids: parameters.take_or("stop_token_ids", Vec::new())?,
        };
        if limits.stop_token_ids.len() > MAX_STOPS {
            return Err(too_many_stops().for_param("stop_token_ids"));
        }
        Ok(limits)
    }

    /// An error if the context has no room for the answer after the submission's prompt.
    pub(super) fn apply(
        &self,
        submission: &mut Submission,
        model: &ServedModel,
    ) -> Result<(), ApiError> {
        let context = Context(model.max_model_len);
        let room = context.room_after(submission.prompt.len(), self.max_tokens)?;
        submission.max_tokens = self.max_tokens.unwrap_or(match self.endpoint {
            ApiEndpoint::Chat => room,
            ApiEndpoint::Completion => room.min(DEFAULT_COMPLETION_TOKENS),
        });
        if self.min_tokens > submission.max_tokens {
            let message = format!("min_tokens is over max_tokens, {}", submission.max_tokens);
            return Err(ApiError::bad_request(message).for_param("min_tokens"));
        }
        submission.min_tokens = self.min_tokens;
        submission.stop_tokens.clone_from(&self.stop_token_ids);
        if !self.ignore_eos {
            submission.stop_tokens.extend(&model.stop_tokens);
            if model.is_simulated && self.max_tokens.is_none() {
                submission.stop_after = Some(SIMULATED_ANSWER_TOKENS.max(self.min_tokens));
            }
        }
        Ok(())
    }
}

pub(super) fn take_stop_strings(parameters: &mut Parameters) -> Result<Vec<String>, ApiError> {
    let stops: Vec<String> = match parameters.take_value("stop") {
        None => Vec::new(),
        Some(Value::String(one)) => vec![one],
        Some(list) => parse_param("stop", list)?,
    };
    let has_bad_length = |stop: &String| !(1..=MAX_STOP_BYTES).contains(&stop.len());
    if stops.len() > MAX_STOPS || stops.iter().any(has_bad_length) {
        return Err(too_many_stops().for_param("stop"));
    }
    Ok(stops)
}

fn too_many_stops() -> ApiError {
    ApiError::bad_request(format_args!(
        "give at most {MAX_STOPS} stops, each of 1 to {MAX_STOP_BYTES} bytes"
    ))
}

pub(super) fn take_timeout(parameters: &mut Parameters) -> Result<Option<Duration>, ApiError> {
    let Some(seconds) = parameters.take::<f64>("timeout")? else {
        return Ok(None);
    };
    if seconds <= 0.0 || seconds > MAX_TIMEOUT_SECS {
        let message = format!("timeout is in seconds, above 0 and at most {MAX_TIMEOUT_SECS}");
        return Err(ApiError::bad_request(message).for_param("timeout"));
    }
    Ok(Some(Duration::from_secs_f64(seconds)))
}

//! From a request's outputs to its response, whole or as server-sent events.

use std::convert::Infallible;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use twinfer_scheduler::RequestId;

use crate::api_error::ApiError;
use crate::handle::{OutputStream, RequestOutput};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ApiEndpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completion,
}

/// What a response needs to know of its request.
pub(crate) struct ResponseOptions {
    pub(crate) id: RequestId,
    pub(crate) model_name: String,
    pub(crate) endpoint: ApiEndpoint,
    pub(crate) prompt_tokens: usize,
    pub(crate) stream: bool,
    /// Whether a stream ends with a chunk that has only the usage.
    pub(crate) include_usage: bool,
    /// Whether every chunk of a stream has the usage so far.
    pub(crate) continuous_usage: bool,
    pub(crate) return_token_ids: bool,
}

pub(crate) fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Waits for the first output even when streaming, so that a request that is refused gets a status that says so.
pub(crate) async fn respond(
    options: ResponseOptions,
    outputs: OutputStream,
) -> Result<Response, ApiError> {
    let mut writer = ResponseWriter {
        options,
        outputs,
        created: unix_time(),
        completion_tokens: 0,
    };
    let first = writer.next_output().await?;
    if writer.options.stream {
        Ok(writer.into_event_stream(first))
    } else {
        writer.into_whole_response(first).await
    }
}

struct ResponseWriter {
    options: ResponseOptions,
    outputs: OutputStream,
    created: u64,
    /// The tokens of all outputs that have been read.
    completion_tokens: usize,
}

impl ResponseWriter {
    async fn next_output(&mut self) -> Result<RequestOutput, ApiError> {
        let output = self.outputs.next().await?;
        self.completion_tokens += output.token_ids.len();
        Ok(output)
    }

    async fn into_whole_response(mut self, mut whole: RequestOutput) -> Result<Response, ApiError> {
        while !self.outputs.is_over() {
            whole.append(self.next_output().await?);
        }
        Ok(Json(self.to_json(&whole)).into_response())
    }

    fn into_event_stream(self, first: RequestOutput) -> Response {
        let first_events = self.events(Ok(first));
        let later_events = stream::unfold(self, |mut writer| async {
            if writer.outputs.is_over() {
                return None;
            }
            let output = writer.next_output().await;
            Some((writer.events(output), writer))
        });
        let events = stream::iter([first_events])
            .chain(later_events)
            .flat_map(stream::iter)
            .map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
        Sse::new(events).into_response()
    }

    /// The data of the events for the output that was read last.
    fn events(&self, output: Result<RequestOutput, ApiError>) -> Vec<String> {
        let mut events = Vec::new();
        match output {
            Ok(output) => {
                let mut chunk = self.to_json(&output);
                events.push(chunk.to_string());
                if output.finished.is_some() && self.options.include_usage {
                    chunk["choices"] = json!([]);
                    chunk["usage"] = self.usage(&output);
                    events.push(chunk.to_string());
                }
            }
            Err(error) => events.push(error.to_json().to_string()),
        }
        if self.outputs.is_over() {
            events.push("[DONE]".into());
        }
        events
    }

    /// A whole response, or one chunk of a stream.
    fn to_json(&self, output: &RequestOutput) -> Value {
        let options = &self.options;
        let (id_prefix, object) = match options.endpoint {
            ApiEndpoint::Completion => ("cmpl", "text_completion"),
            ApiEndpoint::Chat if options.stream => ("chatcmpl", "chat.completion.chunk"),
            ApiEndpoint::Chat => ("chatcmpl", "chat.completion"),
        };
        let mut json = json!({
            "id": format!("{id_prefix}-{}-{}", self.created, options.id.0),
            "object": object,
            "created": self.created,
            "model": options.model_name,
            "choices": [self.choice(output)],
        });
        if !options.stream || options.continuous_usage {
            json["usage"] = self.usage(output);
        }
        json
    }

    fn choice(&self, output: &RequestOutput) -> Value {
        let finish_reason = output.finished.map(|finished| finished.reason.name());
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": finish_reason});
        match self.options.endpoint {
            ApiEndpoint::Completion => choice["text"] = json!(output.text),
            ApiEndpoint::Chat if self.options.stream => choice["delta"] = self.message(output),
            ApiEndpoint::Chat => choice["message"] = self.message(output),
        }
        if self.options.return_token_ids {
            choice["token_ids"] = json!(output.token_ids);
        }
        choice
    }

    fn message(&self, output: &RequestOutput) -> Value {
        let mut message = json!({"content": output.text});
        let begins_the_answer = output.token_ids.len() == self.completion_tokens;
        if begins_the_answer {
            message["role"] = "assistant".into();
        }
        message
    }

    fn usage(&self, output: &RequestOutput) -> Value {
        let details = output
            .finished
            .map(|finished| json!({"cached_tokens": finished.cached_tokens}));
        json!({
            "prompt_tokens": self.options.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.options.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": details,
        })
    }
}

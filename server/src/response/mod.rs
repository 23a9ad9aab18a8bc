//! From a request's outputs to its response, whole or as server-sent events.

mod choice;
mod logprobs;
mod options;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::http::StatusCode;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use choice::ChoiceWriter;
use futures_util::{StreamExt, stream};
pub(crate) use options::{ApiEndpoint, PromptEcho, ResponseOptions, WantedLogprobs};
use serde_json::{Value, json};

use crate::api_error::ApiError;
use crate::handle::{ChoiceOutput, OutputStream, RequestOutput};
use crate::model::ServedModel;

pub(crate) fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Waits for the first output even when streaming, so that a request that is refused gets a status that says so.
pub(crate) async fn respond(
    model: Arc<ServedModel>,
    options: ResponseOptions,
    outputs: OutputStream,
) -> Result<Response, ApiError> {
    let indices = 0..outputs.num_choices();
    let mut writer = ResponseWriter {
        choices: indices
            .map(|index| ChoiceWriter::new(index, &options))
            .collect(),
        model,
        options,
        outputs,
        created: unix_time(),
        completion_tokens: 0,
        cached_tokens: 0,
    };
    if !writer.options.stream {
        return writer.into_whole_response().await;
    }
    let first = writer.next_output().await?;
    Ok(writer.into_event_stream(first))
}

struct ResponseWriter {
    model: Arc<ServedModel>,
    options: ResponseOptions,
    outputs: OutputStream,
    choices: Vec<ChoiceWriter>,
    created: u64,
    /// The tokens of all outputs that have been read.
    completion_tokens: usize,
    /// A prompt counts once, with its first choice.
    cached_tokens: u32,
}

impl ResponseWriter {
    async fn next_output(&mut self) -> Result<ChoiceOutput, ApiError> {
        let mut next = self.outputs.next().await?;
        if self.options.drops_output {
            next.output.drop_generated();
        }
        self.completion_tokens += next.output.token_ids.len();
        if let Some(finished) = next.output.finished
            && next.index.is_multiple_of(self.options.choices_per_prompt)
        {
            self.cached_tokens += finished.cached_tokens;
        }
        Ok(next)
    }

    async fn into_whole_response(mut self) -> Result<Response, ApiError> {
        let mut wholes: Vec<RequestOutput> = self
            .choices
            .iter()
            .map(|_| RequestOutput::default())
            .collect();
        while !self.outputs.is_over() {
            let next = self.next_output().await?;
            wholes[next.index].append(next.output);
        }
        let has_logprobs = self.options.has_logprobs();
        let write = move || {
            let outputs = wholes.into_iter().enumerate();
            let outputs = outputs.map(|(index, output)| ChoiceOutput { index, output });
            Json(self.write_json(outputs)).into_response()
        };
        if !has_logprobs {
            return Ok(write());
        }
        // There may be a million, which would hold up every other client.
        let written = tokio::task::spawn_blocking(write).await;
        written.map_err(|panic| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, panic))
    }

    fn into_event_stream(mut self, first: ChoiceOutput) -> Response {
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
    fn events(&mut self, output: Result<ChoiceOutput, ApiError>) -> Vec<String> {
        let mut events = Vec::new();
        match output {
            Ok(output) => {
                events.push(self.write_json([output]).to_string());
                if self.outputs.is_over() && self.options.include_usage {
                    let mut chunk = self.write_json([]);
                    chunk["usage"] = self.usage();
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
    fn write_json(&mut self, outputs: impl IntoIterator<Item = ChoiceOutput>) -> Value {
        let options = &self.options;
        let (id_prefix, object) = match options.endpoint {
            ApiEndpoint::Completion => ("cmpl", "text_completion"),
            ApiEndpoint::Chat if options.stream => ("chatcmpl", "chat.completion.chunk"),
            ApiEndpoint::Chat => ("chatcmpl", "chat.completion"),
        };
        let mut json = json!({
            "id": format!("{id_prefix}-{}-{}", self.created, self.outputs.first_id().0),
            "object": object,
            "created": self.created,
            "model": options.model_name,
        });
        let mut choices = Vec::new();
        for ChoiceOutput { index, output } in outputs {
            let mut choice = self.choices[index].write(output, options, &self.model);
            // vLLM has a chat's beside its choices, and a completion's in each.
            if options.endpoint == ApiEndpoint::Chat
                && let Some(of_prompt) = choice
                    .as_object_mut()
                    .and_then(|keys| keys.remove("prompt_logprobs"))
            {
                json["prompt_logprobs"] = of_prompt;
            }
            choices.push(choice);
        }
        json["choices"] = choices.into();
        if !options.stream || options.continuous_usage {
            json["usage"] = self.usage();
        }
        json
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.options.prompt_lens.iter().sum();
        let details = self
            .outputs
            .is_over()
            .then(|| json!({"cached_tokens": self.cached_tokens}));
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": details,
        })
    }
}

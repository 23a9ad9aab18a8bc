//! From a request's outputs to its response, whole or as server-sent events.

mod choice;
mod logprobs;
mod options;

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use choice::{Choice, ChoiceWriter};
use futures_util::{StreamExt, stream};
use logprobs::JsonText;
pub(crate) use options::{ApiEndpoint, PromptEcho, ResponseOptions, WantedLogprobs};
use serde::Serialize;
use serde_json::{Value, json};
use twinfer_engine::CacheLocation;

use crate::api_error::ApiError;
use crate::handle::{ChoiceOutput, OutputStream, RequestOutput};
use crate::model::ServedModel;
use crate::peer::random_id;

/// The most log probabilities in one whole response. It is made in memory, where each takes some hundred bytes.
pub(crate) const MAX_LOGPROBS: usize = 1 << 20;
/// Writing this many takes about a millisecond.
const FEW_LOGPROBS: usize = 1000;

/// Keeps the ids of responses from several workers apart.
static PROCESS_ID: LazyLock<String> = LazyLock::new(random_id);

/// A whole response, or one chunk of a stream.
#[derive(Serialize)]
struct Completion {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    /// vLLM has a chat's here, and a completion's in each choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<JsonText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<Value>,
}

impl Completion {
    fn to_text(&self) -> String {
        serde_json::to_string(self).expect("its keys are strings")
    }
}

/// While `write` has many log probabilities to write, another thread serves the other clients.
fn without_stalling<T>(num_logprobs: usize, write: impl FnOnce() -> T) -> T {
    if num_logprobs <= FEW_LOGPROBS {
        return write();
    }
    tokio::task::block_in_place(write)
}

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
        if let (Some(params), 0) = (&mut self.options.kv_transfer_params, next.index) {
            let blocks = next.output.lent.as_ref().map(CacheLocation::blocks);
            params["remote_block_ids"] = json!(blocks.unwrap_or_default());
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
        let mut num_logprobs = 0;
        while !self.outputs.is_over() {
            let next = self.next_output().await?;
            num_logprobs += next.output.num_logprobs();
            if num_logprobs > MAX_LOGPROBS {
                let problem = format!(
                    "the response has passed {MAX_LOGPROBS} of them; stream it, or ask for fewer"
                );
                return Err(ApiError::of_param("logprobs", problem));
            }
            wholes[next.index].append(next.output);
        }
        let outputs = wholes.into_iter().enumerate();
        let outputs = outputs.map(|(index, output)| ChoiceOutput { index, output });
        Ok(without_stalling(num_logprobs, || {
            Json(self.write(outputs)).into_response()
        }))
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
                let num_logprobs = output.output.num_logprobs();
                events.push(without_stalling(num_logprobs, || {
                    self.write([output]).to_text()
                }));
                if self.outputs.is_over() && self.options.include_usage {
                    let mut chunk = self.write([]);
                    chunk.usage = Some(self.usage());
                    events.push(chunk.to_text());
                }
            }
            Err(error) => events.push(error.to_json().to_string()),
        }
        if self.outputs.is_over() {
            events.push("[DONE]".into());
        }
        events
    }

    fn write(&mut self, outputs: impl IntoIterator<Item = ChoiceOutput>) -> Completion {
        let options = &self.options;
        let (id_prefix, object) = match options.endpoint {
            ApiEndpoint::Completion => ("cmpl", "text_completion"),
            ApiEndpoint::Chat if options.stream => ("chatcmpl", "chat.completion.chunk"),
            ApiEndpoint::Chat => ("chatcmpl", "chat.completion"),
        };
        let mut choices = Vec::new();
        let mut prompt_logprobs = None;
        for ChoiceOutput { index, output } in outputs {
            let mut choice = self.choices[index].write(output, options, &self.model);
            if options.endpoint == ApiEndpoint::Chat {
                prompt_logprobs = choice.prompt_logprobs.take();
            }
            choices.push(choice);
        }
        let has_usage = !options.stream || options.continuous_usage;
        Completion {
            id: format!("{id_prefix}-{}-{}", *PROCESS_ID, self.outputs.first_id().0),
            object,
            created: self.created,
            model: options.model_name.clone(),
            choices,
            usage: has_usage.then(|| self.usage()),
            prompt_logprobs,
            kv_transfer_params: options.kv_transfer_params.clone(),
        }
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

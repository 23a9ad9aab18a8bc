//! From a request's body to an order for the driver.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, bail, ensure};
use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use twinfer_engine::Submission;
use twinfer_scheduler::{Nanos, RequestId};

use super::Model;
use super::answer::Form;
use super::error::ApiError;
use crate::input::typed;
use crate::real::Media;

/// No tokenizer has tokens this long on average, so a longer text is refused before it is tokenized.
const MOST_BYTES_PER_TOKEN: usize = 64;
/// The most stop strings or stop tokens, and the most bytes in one.
const MOST_STOPS: usize = 256;
/// Where the simulator ends an answer that has no `max_tokens`.
const SIMULATED_ANSWER: u32 = 256;

pub(super) struct Order {
    pub(super) submission: Submission,
    pub(super) stop: Vec<String>,
    pub(super) timeout: Option<Nanos>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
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
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// Whether a parameter that is not supported has the value that asks for nothing.
fn is_neutral(name: &str, value: &Value) -> bool {
    match name {
        "user" | "metadata" => true,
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

/// The files in a data URL. A video's frames are set apart by commas, as vLLM takes them.
fn files(url: &Value) -> anyhow::Result<Vec<Vec<u8>>> {
    let data = url["url"]
        .as_str()
        .or(url.as_str())
        .and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    let (_, data) = data
        .context("the server fetches no URL; send the file itself, as data:image/png;base64,...")?;
    data.split(',')
        .map(|file| {
            STANDARD
                .decode(file.trim())
                .context("a data URL is not valid base64")
        })
        .collect()
}

/// Takes the files out of a message, and leaves its content in the form that chat templates read.
fn take_media(message: &mut Value, media: &mut Vec<Media>) -> anyhow::Result<()> {
    let role = message["role"].as_str().context("a message has no role")?;
    ensure!(
        ["system", "developer", "user", "assistant"].contains(&role),
        "the role `{role}` is not supported"
    );
    ensure!(
        message["tool_calls"].as_array().is_none_or(Vec::is_empty),
        "tool calls are not supported"
    );
    if role == "developer" {
        message["role"] = "system".into();
    }
    let (content, before) = (&mut message["content"], media.len());
    let Some(parts) = content.as_array_mut() else {
        return content
            .is_string()
            .then_some(())
            .context("a message's content must be a string or a list of parts");
    };
    for part in parts.iter_mut() {
        let (kind, found) = match part["type"].as_str() {
            Some("text") if part["text"].is_string() => continue,
            Some("image_url") => (
                "image",
                Media::Image(files(&part["image_url"])?.swap_remove(0)),
            ),
            Some("video_url") => ("video", Media::Video(files(&part["video_url"])?)),
            Some("video") => {
                let frames = part["video"]
                    .as_array()
                    .context("a video is a list of frames")?
                    .iter()
                    .map(files);
                (
                    "video",
                    Media::Video(frames.collect::<anyhow::Result<Vec<_>>>()?.concat()),
                )
            }
            _ => bail!("a part must be text, image_url, video_url or video, with that field"),
        };
        media.push(found);
        *part = json!({"type": kind});
    }
    if media.len() == before {
        *content = Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str()))
            .join("\n")
            .into();
    }
    Ok(())
}

impl Model {
    fn check_size(&self, bytes: usize) -> anyhow::Result<()> {
        let most = self.max_model_len as usize;
        ensure!(
            bytes <= (most + 16) * MOST_BYTES_PER_TOKEN,
            "a prompt of {bytes} bytes is far over the context of {most} tokens"
        );
        Ok(())
    }

    fn chat(&self, rest: &mut Map<String, Value>, request: &mut Submission) -> anyhow::Result<()> {
        let (mut messages, mut media) = (rest.remove("messages").unwrap_or_default(), Vec::new());
        let list = messages
            .as_array_mut()
            .filter(|list| !list.is_empty())
            .context("messages must be a list of at least one")?;
        list.iter_mut()
            .try_for_each(|message| take_media(message, &mut media))?;
        ensure!(
            media.is_empty() || self.preprocessor.is_some(),
            "this model takes no images"
        );
        self.check_size(messages.to_string().len())?;
        let variables = typed(
            "chat_template_kwargs",
            rest.remove("chat_template_kwargs").unwrap_or(json!({})),
        )?;
        request.prompt = self.text.encode_chat(&messages, &variables)?;
        if let Some(preprocessor) = self.preprocessor.as_ref().filter(|_| !media.is_empty()) {
            (request.prompt, request.pictures) =
                preprocessor.place(&request.prompt, &media, &self.text)?;
        }
        Ok(())
    }

    fn completion(&self, prompt: Value) -> anyhow::Result<Vec<u32>> {
        match prompt {
            Value::String(text) => self
                .check_size(text.len())
                .and_then(|()| self.text.encode(&text)),
            Value::Array(ref ids) if ids.iter().all(Value::is_number) => typed("prompt", prompt),
            Value::Array(mut list) if list.len() == 1 => self.completion(list.remove(0)),
            _ => bail!(
                "prompt must be one string or one list of token ids; send several prompts as several requests"
            ),
        }
    }

    /// A value that the request leaves out is the checkpoint's, as in vLLM, or else OpenAI's.
    fn set_sampling(&self, body: &Body, request: &mut Submission) {
        let (sampling, own) = (&mut request.sampling, |key: &str| {
            self.text.generation[key].as_f64()
        });
        sampling.temperature = body
            .temperature
            .unwrap_or(own("temperature").unwrap_or(1.0) as f32);
        sampling.top_p = body.top_p.unwrap_or(own("top_p").unwrap_or(1.0) as f32);
        sampling.top_k = body
            .top_k
            .unwrap_or(own("top_k").unwrap_or(0.0) as i64)
            .max(0) as usize;
        sampling.seed = body.seed.map_or_else(
            || RandomState::new().hash_one(request.id),
            i64::cast_unsigned,
        );
    }

    pub(super) fn parse(
        &self,
        id: RequestId,
        is_chat: bool,
        bytes: &[u8],
    ) -> Result<(Order, Form), ApiError> {
        let mut fields: Map<String, Value> =
            serde_json::from_slice(bytes).context("the body is not a JSON object")?;
        fields.retain(|_, value| !value.is_null());
        let mut body: Body = typed("", Value::from(fields))?;
        let name = body.model.take().unwrap_or_else(|| self.names[0].clone());
        if !self.names.contains(&name) {
            return Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "the model `{name}` is not served; ask for `{}`",
                    self.names[0]
                ),
            ));
        }

        let mut request = Submission::new(id, Nanos::ZERO, Vec::new(), 0);
        if is_chat {
            self.chat(&mut body.rest, &mut request)
                .map_err(|error| ApiError::of("messages", error))?;
        } else {
            let prompt = body.rest.remove("prompt").unwrap_or_default();
            request.prompt = self
                .completion(prompt)
                .map_err(|error| ApiError::of("prompt", error))?;
        }
        if let Some((name, _)) = body
            .rest
            .iter()
            .find(|(name, value)| !is_neutral(name, value))
        {
            return Err(ApiError::of(
                name,
                format!("the parameter `{name}` is not supported; leave it out"),
            ));
        }

        let (length, context) = (request.prompt.len(), self.max_model_len);
        let (room, asked) = (
            (context as usize).saturating_sub(length) as u32,
            body.max_completion_tokens.or(body.max_tokens),
        );
        request.max_tokens = asked.unwrap_or(if is_chat { room } else { room.min(16) });
        if room == 0 || request.max_tokens > room {
            let message = format!(
                "the maximum context length is {context} tokens; the prompt has {length}, and max_tokens is {}",
                request.max_tokens
            );
            return Err(ApiError::of("max_tokens", message));
        }
        request.stop_after =
            (self.is_simulated && asked.is_none() && !body.ignore_eos).then_some(SIMULATED_ANSWER);
        request.stop_tokens = self
            .stop_tokens
            .iter()
            .filter(|_| !body.ignore_eos)
            .chain(&body.stop_token_ids)
            .copied()
            .collect();
        request.priority = body.priority;
        self.set_sampling(&body, &mut request);
        if let Some(problem) = request.problem(self.vocab) {
            return Err(ApiError::new(StatusCode::BAD_REQUEST, problem));
        }

        let stop: Vec<String> = match body.stop {
            Value::String(one) => vec![one],
            list => typed::<Option<_>>("stop", list)?.unwrap_or_default(),
        };
        if stop.len().max(body.stop_token_ids.len()) > MOST_STOPS
            || stop
                .iter()
                .any(|stop| !(1..=MOST_STOPS).contains(&stop.len()))
        {
            return Err(ApiError::of(
                "stop",
                format!("give at most {MOST_STOPS} stops, each of 1 to {MOST_STOPS} bytes"),
            ));
        }
        if body
            .timeout
            .is_some_and(|seconds| seconds <= 0.0 || seconds > 1e6)
        {
            return Err(ApiError::of(
                "timeout",
                "timeout is in seconds, above 0 and at most 1000000",
            ));
        }
        let StreamOptions {
            include_usage,
            continuous_usage_stats,
        } = body.stream_options;
        let form = Form {
            id,
            model: name,
            is_chat,
            prompt_tokens: length,
            stream: body.stream,
            final_usage: include_usage == Some(true),
            continuous_usage: continuous_usage_stats == Some(true),
            token_ids: body.return_token_ids,
        };
        Ok((
            Order {
                submission: request,
                stop,
                timeout: body.timeout.map(Nanos::from_secs),
            },
            form,
        ))
    }
}

//! A client for the completions route of any OpenAI-compatible server.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::error::{Error, Result};

const MAX_ANSWER_BYTES: u64 = 1 << 30;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(30);
/// What users may leave on the end of a server's address, in the order in which it is cut off.
const URL_ENDINGS: [&str; 4] = ["/", "/completions", "/chat", "/v1"];

pub(super) struct Endpoint {
    agent: Agent,
    /// Up to and with `/v1`.
    base_url: String,
    api_key: Option<String>,
}

/// A model as its server lists it.
pub(super) struct ModelCard {
    pub(super) name: String,
    /// twinfer, vLLM and SGLang state this, and OpenAI's API does not.
    pub(super) max_model_len: Option<u64>,
}

/// A completion as it was streamed.
pub(super) struct StreamedAnswer {
    /// When each chunk with a choice came. There is at least one.
    pub(super) chunk_times: Vec<Instant>,
    /// The last `usage` object, or null.
    pub(super) usage: Value,
    /// Those of its chunks, which have them only on request.
    pub(super) token_ids: Vec<u32>,
}

impl Endpoint {
    /// `timeout` is for one whole request.
    pub(super) fn new(url: &str, api_key: Option<String>, timeout: Duration) -> Self {
        let mut root = url.trim();
        for ending in URL_ENDINGS {
            root = root.trim_end_matches(ending);
        }
        let scheme = if root.contains("://") { "" } else { "http://" };
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(timeout.min(MAX_CONNECT_TIME)))
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            .max_redirects(0);
        Self {
            agent: config.build().new_agent(),
            base_url: format!("{scheme}{root}/v1"),
            api_key,
        }
    }

    pub(super) fn models(&self) -> Result<Vec<ModelCard>> {
        let request = self.with_key(self.agent.get(format!("{}/models", self.base_url)));
        let body = successful_body(request.call())?;
        let list: Value = serde_json::from_reader(body).map_err(Error::external)?;
        let card = |card: &Value| {
            Some(ModelCard {
                name: card["id"].as_str()?.into(),
                max_model_len: card["max_model_len"].as_u64(),
            })
        };
        let cards = list["data"].as_array().into_iter().flatten();
        Ok(cards.filter_map(card).collect())
    }

    /// Sends a request for a streamed completion, and reads the stream to its end or until `patience` has run out.
    pub(super) fn complete(
        &self,
        body: &impl Serialize,
        patience: Option<Duration>,
    ) -> Result<StreamedAnswer> {
        let mut request = self.with_key(self.agent.post(format!("{}/completions", self.base_url)));
        if patience.is_some() {
            request = request.config().timeout_global(patience).build();
        }
        let response = request
            .content_type("application/json")
            .send(serde_json::to_vec(body).map_err(Error::external)?);
        let mut answer = StreamedAnswer {
            chunk_times: Vec::new(),
            usage: Value::Null,
            token_ids: Vec::new(),
        };
        let mut is_finished = false;
        for line in successful_body(response)?.lines() {
            let received = Instant::now();
            let Some(mut chunk) = parse_event(&line.map_err(Error::external)?)? else {
                continue;
            };
            if let Some(choice) = chunk["choices"].get(0) {
                answer.chunk_times.push(received);
                is_finished |= choice["finish_reason"].is_string();
                let ids = choice["token_ids"].as_array().into_iter().flatten();
                answer
                    .token_ids
                    .extend(ids.filter_map(|id| u32::try_from(id.as_u64()?).ok()));
            }
            if chunk["usage"].is_object() {
                answer.usage = chunk["usage"].take();
            }
        }
        if !is_finished {
            return Err(Error::external("the stream ended before the answer did"));
        }
        Ok(answer)
    }

    fn with_key<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.api_key {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }
}

/// The chunk on a line of server-sent events, if the line has one.
fn parse_event(line: &str) -> Result<Option<Value>> {
    let data = match line.strip_prefix("data:").map(str::trim) {
        None | Some("[DONE]") => return Ok(None),
        Some(data) => data,
    };
    let chunk: Value = serde_json::from_str(data)
        .map_err(|cause| Error::external(cause).at("a chunk is not JSON"))?;
    if !chunk["error"].is_null() {
        return Err(Error::external(&chunk["error"]["message"]));
    }
    Ok(Some(chunk))
}

fn successful_body(response: Result<Response<Body>, ureq::Error>) -> Result<impl BufRead> {
    let response = response.map_err(Error::external)?;
    let status = response.status();
    let body = BufReader::new(response.into_body().into_reader().take(MAX_ANSWER_BYTES));
    if status.is_success() {
        return Ok(body);
    }
    let json: Value = serde_json::from_reader(body).unwrap_or_default();
    let reason = json["error"]["message"]
        .as_str()
        .or(json["message"].as_str());
    let mut message = format!("{status}: {}", reason.unwrap_or("no reason given"));
    if status == StatusCode::UNAUTHORIZED {
        message += "; set OPENAI_API_KEY";
    }
    Err(Error::external(message))
}

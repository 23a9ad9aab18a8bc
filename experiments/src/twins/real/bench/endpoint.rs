//! A client for the two completion routes of any OpenAI-compatible server.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::answer::StreamedAnswer;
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

    /// Sends a request for a streamed completion to a `route` below `/v1`, and reads the stream to its end or until
    /// `patience` has run out.
    pub(super) fn complete(
        &self,
        route: &str,
        body: Vec<u8>,
        patience: Option<Duration>,
    ) -> Result<StreamedAnswer> {
        let mut request = self.with_key(self.agent.post(format!("{}/{route}", self.base_url)));
        if patience.is_some() {
            request = request.config().timeout_global(patience).build();
        }
        let response = request.content_type("application/json").send(body);
        StreamedAnswer::read(successful_body(response)?)
    }

    fn with_key<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.api_key {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }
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

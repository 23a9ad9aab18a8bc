//! Calls from a front to its workers, and from a decode to a prefill worker.

use std::error::Error;
use std::fmt::Display;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::uri::Authority;
use axum::http::{Method, Request, Response, StatusCode, header, request};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A worker that says nothing for this long, where it should, is taken to be gone.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// Shorter than the time after which a worker closes a quiet connection, so that none is closed under a request.
const IDLE_CONNECTION_TIME: Duration = Duration::from_secs(20);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RESPONSE_BYTES: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    /// The request has not reached the worker.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Broken(String),
    #[error("it answers {0}: {1}")]
    Status(StatusCode, String),
}

impl CallError {
    pub(crate) fn broken(error: impl Error) -> Self {
        Self::Broken(root_cause(&error))
    }

    /// For a body that has ended too soon, of which hyper says only where in its framing that was.
    pub(crate) fn cut_off(_: axum::Error) -> Self {
        Self::Broken("its connection has closed".into())
    }

    pub(crate) fn silent() -> Self {
        Self::Broken(format!("it has not answered for {PATIENCE:?}"))
    }
}

fn root_cause(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().unwrap_or(error).to_string()
}

/// One worker's HTTP server.
#[derive(Clone)]
pub(crate) struct WorkerClient {
    client: Client<HttpConnector, Body>,
    address: Authority,
    key: Option<String>,
}

impl WorkerClient {
    pub(crate) fn new(address: Authority, key: Option<String>) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(PATIENCE));
        connector.set_keepalive(Some(PATIENCE));
        connector.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_CONNECTION_TIME)
            .build(connector);
        Self {
            client,
            address,
            key,
        }
    }

    pub(crate) fn address(&self) -> &Authority {
        &self.address
    }

    pub(crate) fn request(&self, method: Method, route: impl Display) -> request::Builder {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}{route}", self.address))
            .header(header::CONTENT_TYPE, "application/json");
        match &self.key {
            Some(key) => request.header(header::AUTHORIZATION, format!("Bearer {key}")),
            None => request,
        }
    }

    /// Waits for the response's header, for however long that takes. Dropping the response closes its connection.
    pub(crate) async fn send(
        &self,
        request: request::Builder,
        body: Bytes,
    ) -> Result<Response<Body>, CallError> {
        let request = request.body(body.into()).map_err(CallError::broken)?;
        match self.client.request(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if error.is_connect() => Err(CallError::Unreachable(root_cause(&error))),
            Err(error) => Err(CallError::broken(error)),
        }
    }

    /// For a route that answers at once.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        route: &str,
        question: &impl Serialize,
    ) -> Result<T, CallError> {
        let body = serde_json::to_vec(question).expect("its keys are strings");
        let answer = async {
            let request = self.request(Method::POST, route);
            read_json(self.send(request, body.into()).await?).await
        };
        let answer = tokio::time::timeout(PATIENCE, answer).await;
        answer.map_err(|_| CallError::silent())?
    }
}

pub(crate) async fn read_whole(body: Body) -> Result<Bytes, CallError> {
    let bytes = to_bytes(body, MAX_RESPONSE_BYTES).await;
    bytes.map_err(CallError::broken)
}

/// The body of a response that says that all is well.
pub(crate) async fn successful(response: Response<Body>) -> Result<Body, CallError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response.into_body());
    }
    let body = read_whole(response.into_body()).await?;
    Err(CallError::Status(status, error_message(&body)))
}

pub(crate) async fn read_json<T: DeserializeOwned>(
    response: Response<Body>,
) -> Result<T, CallError> {
    let body = read_whole(successful(response).await?).await?;
    serde_json::from_slice(&body).map_err(CallError::broken)
}

/// That of an error in OpenAI's shape.
pub(crate) fn error_message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = json["error"]["message"].as_str();
    message.unwrap_or("no reason given").into()
}

/// Cuts a stream's bytes after a `mark`, so that nothing is passed on in halves.
pub(crate) struct Reassembler {
    mark: &'static [u8],
    rest: Vec<u8>,
}

impl Reassembler {
    pub(crate) fn new(mark: &'static [u8]) -> Self {
        let rest = Vec::new();
        Self { mark, rest }
    }

    /// Returns what has come so far, up to and with the last mark.
    pub(crate) fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let searched = self.rest.len().saturating_sub(self.mark.len() - 1);
        self.rest.extend_from_slice(chunk);
        let mut windows = self.rest[searched..].windows(self.mark.len());
        let Some(place) = windows.rposition(|window| window == self.mark) else {
            return Vec::new();
        };
        let later = self.rest.split_off(searched + place + self.mark.len());
        std::mem::replace(&mut self.rest, later)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_out_whole_wherever_the_stream_is_cut() {
        let stream = b"data: 1\n\ndata: 22\n\ndata: 3";
        for size in 1..stream.len() {
            let mut events = Reassembler::new(b"\n\n");
            let pieces = Vec::from_iter(stream.chunks(size).map(|chunk| events.push(chunk)));
            assert!(
                pieces
                    .iter()
                    .all(|piece| piece.is_empty() || piece.ends_with(b"\n\n"))
            );
            assert_eq!(pieces.concat(), b"data: 1\n\ndata: 22\n\n");
        }
    }
}

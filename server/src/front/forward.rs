//! One request's way through the routers, a prefill worker and a decode worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{Method, Response, StatusCode};
use futures_util::future::join_all;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::oneshot;
use twinfer_scheduler::RequestId;

use super::links::{FrontCommand, Links, Placement, WorkerLink};
use super::metrics::Outcome;
use crate::api_error::ApiError;
use crate::http_client::{CallError, read_json};
use crate::peer::{PARAMS_FIELD, TransferParams};
use crate::protocol::{ABANDON_ROUTE, CACHED_ROUTE, CacheablePrompt, Description, FRONT_ID_HEADER};

/// A worker that takes longer to say what it has cached counts as having nothing.
const CACHE_LOOKUP_TIME: Duration = Duration::from_millis(250);
/// What a client is told of. After any other failure the decode worker computes the prompt, but behind a full queue that
/// would only fill its own.
const PREFILL_REFUSALS: [StatusCode; 3] = [
    StatusCode::BAD_REQUEST,
    StatusCode::REQUEST_TIMEOUT,
    StatusCode::TOO_MANY_REQUESTS,
];
/// Time for a decode worker to notice a cancellation, so that it does not take the lease's end for a failure.
const ABANDON_DELAY: Duration = Duration::from_millis(100);

/// Why a request has no answer from its worker.
pub(super) enum Failure {
    /// Its decode worker or replica never got it, so another may.
    NotDelivered(ApiError),
    Final(ApiError),
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let (Failure::NotDelivered(error) | Failure::Final(error)) = failure;
        error
    }
}

/// A request that the routers know of. Dropping it before its answer is whole cancels it.
pub(super) struct OpenRequest {
    links: Arc<Links>,
    id: RequestId,
    placement: oneshot::Receiver<Placement>,
    /// A prefill worker that may still hold its cache.
    lender: Option<usize>,
    /// How it ends if it is dropped now.
    outcome: Outcome,
}

impl OpenRequest {
    pub(super) async fn new(links: Arc<Links>, description: Description) -> Self {
        let id = description.request.id;
        let cached = ask_for_cached_tokens(&links, &description.prompt).await;
        let (reply, placement) = oneshot::channel();
        links.send(FrontCommand::Route {
            description,
            cached,
            reply,
        });
        Self {
            links,
            id,
            placement,
            lender: None,
            outcome: Outcome::Cancelled,
        }
    }

    /// Posts `body` to a `route` of its workers. Returns the last of them, and the beginning of its response.
    pub(super) async fn send(
        &mut self,
        route: &str,
        body: &[u8],
    ) -> Result<(usize, Response<Body>), Failure> {
        let Ok(Placement { prefill, decode }) = (&mut self.placement).await else {
            let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no worker is up");
            self.outcome = Outcome::Failed;
            return Err(Failure::Final(error));
        };
        let mut fields = Vec::new();
        if let Some(prefill) = prefill
            && let Some(params) = self.prefill(prefill, route, body).await?
        {
            fields.push((PARAMS_FIELD, params));
        }
        let body = with_fields(body, &fields).map_err(Failure::Final)?;

        let links = self.links.clone();
        let worker = &links.workers[decode];
        let mut response = Err(CallError::Unreachable("it has gone down".into()));
        if worker.is_up() {
            response = worker.unless_lost(self.post(worker, route, body)).await;
        }
        match response {
            Ok(response) => {
                if response.status().is_success() {
                    self.lender = None;
                }
                Ok((decode, response))
            }
            Err(cause @ CallError::Unreachable(_)) => {
                let error = self.lose(decode, &cause);
                self.outcome = Outcome::Undelivered;
                Err(Failure::NotDelivered(error))
            }
            Err(cause) => Err(Failure::Final(self.lose(decode, &cause))),
        }
    }

    pub(super) fn links(&self) -> Arc<Links> {
        self.links.clone()
    }

    /// Its worker has answered in full, and reports its end.
    pub(super) fn finish(&mut self) {
        self.outcome = Outcome::Answered;
    }

    pub(super) fn fail(&mut self, reason: String) {
        self.outcome = Outcome::Failed;
        self.links.send(FrontCommand::Abort(self.id, Some(reason)));
    }

    /// Fails it because of a worker, and returns what its client is told.
    pub(super) fn lose(&mut self, worker: usize, cause: &CallError) -> ApiError {
        let error = worker_failed(&self.links.workers[worker], cause);
        self.fail("its worker has gone down".into());
        error
    }

    /// The `kv_transfer_params` for the decode worker. Without any, that one computes the prompt.
    async fn prefill(
        &mut self,
        index: usize,
        route: &str,
        body: &[u8],
    ) -> Result<Option<Value>, Failure> {
        let fields = [
            (PARAMS_FIELD, TransferParams::for_prefill()),
            ("stream", false.into()),
        ];
        let body = with_fields(body, &fields).map_err(Failure::Final)?;
        let links = self.links.clone();
        let worker = &links.workers[index];
        self.lender = Some(index);
        let answer = async { read_json::<Value>(self.post(worker, route, body).await?).await };
        match worker.unless_lost(answer).await {
            Ok(mut answer) => Ok(answer.get_mut(PARAMS_FIELD).map(Value::take)),
            Err(CallError::Status(status, message)) if PREFILL_REFUSALS.contains(&status) => {
                self.fail(message.clone());
                Err(Failure::Final(ApiError::new(status, message)))
            }
            Err(cause) => {
                tracing::warn!(
                    "{worker} has failed, so the decode worker computes the prompt: {cause}"
                );
                links.metrics.failed_prefills.inc();
                Ok(None)
            }
        }
    }

    async fn post(
        &self,
        worker: &WorkerLink,
        route: &str,
        body: Bytes,
    ) -> Result<Response<Body>, CallError> {
        let request = worker.client.request(Method::POST, route);
        let request = request.header(FRONT_ID_HEADER, self.id.0);
        worker.client.send(request, body).await
    }
}

/// A worker cancels a request when its connection closes. A prefill worker may have answered already, and so must be told.
impl Drop for OpenRequest {
    fn drop(&mut self) {
        if self.outcome == Outcome::Cancelled {
            self.links.send(FrontCommand::Abort(self.id, None));
        }
        self.links.metrics.record_outcome(self.outcome);
        if let Some(index) = self.lender {
            let client = self.links.workers[index].client.clone();
            let id = self.id;
            tokio::spawn(async move {
                tokio::time::sleep(ABANDON_DELAY).await;
                client.call::<()>(ABANDON_ROUTE, &id).await
            });
        }
    }
}

pub(super) fn worker_failed(worker: &WorkerLink, cause: &CallError) -> ApiError {
    let message = format!("the {} has failed: {cause}", worker.role_name());
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

/// Asks the workers whose routers want to know.
async fn ask_for_cached_tokens(links: &Links, prompt: &CacheablePrompt) -> Vec<(usize, u32)> {
    let mut lookups = Vec::new();
    for (index, worker) in links.workers.iter().enumerate() {
        if worker.is_up() && worker.is_asked_for_cache.load(Ordering::Relaxed) {
            let tokens = worker.client.call(CACHED_ROUTE, prompt);
            lookups.push(async move {
                let tokens = tokio::time::timeout(CACHE_LOOKUP_TIME, tokens).await;
                Some((index, tokens.ok()?.ok()?))
            });
        }
    }
    join_all(lookups).await.into_iter().flatten().collect()
}

/// A JSON object with some fields set. The others keep their text.
fn with_fields(body: &[u8], fields: &[(&str, Value)]) -> Result<Bytes, ApiError> {
    if fields.is_empty() {
        return Ok(Bytes::copy_from_slice(body));
    }
    let mut object: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(body).map_err(ApiError::bad_request)?;
    for (name, value) in fields {
        let value = to_raw_value(value).expect("its keys are strings");
        object.insert((*name).into(), value);
    }
    Ok(serde_json::to_vec(&object)
        .expect("its keys are strings")
        .into())
}

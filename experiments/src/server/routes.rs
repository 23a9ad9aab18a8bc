//! The routes, and what guards them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use axum::body::{HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, mpsc};
use twinfer_scheduler::RequestId;

use super::answer::{Answer, unix_time};
use super::driver::{Command, Mailbox};
use super::error::ApiError;
use super::{Metrics, Model};

const BODY_MIB: usize = 32;
const BODY_TIME: Duration = Duration::from_secs(120);

pub(super) struct Shared {
    pub(super) model: Model,
    pub(super) metrics: Metrics,
    pub(super) mailbox: Mailbox,
    /// One for each request that may run or wait.
    pub(super) seats: Arc<Semaphore>,
    pub(super) key: Option<String>,
    pub(super) next_id: AtomicU64,
}

/// As in vLLM, the key guards /v1 alone.
pub(super) fn router(shared: Arc<Shared>) -> Router {
    let metrics = async |State(shared): State<Arc<Shared>>| {
        (
            [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)],
            shared.metrics.to_text(),
        )
    };
    Router::new()
        .route(
            "/v1/chat/completions",
            post(|shared, request| complete(shared, true, request)),
        )
        .route(
            "/v1/completions",
            post(|shared, request| complete(shared, false, request)),
        )
        .route("/v1/models", get(models))
        .route_layer(middleware::from_fn_with_state(shared.clone(), check_key))
        .route("/health", get(async || ()))
        .route("/metrics", get(metrics))
        .fallback(async || {
            ApiError::new(
                StatusCode::NOT_FOUND,
                "there is no such route; try /v1/chat/completions",
            )
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route takes another method",
            )
        })
        .with_state(shared)
}

async fn check_key(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let sent = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    let is_sent = |key: &String| {
        sent.is_some_and(|(scheme, sent)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && sent.ct_eq(key.as_bytes()).into()
        })
    };
    if !shared.key.as_ref().is_none_or(is_sent) {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the API key is missing or wrong",
        ));
    }
    Ok(next.run(request).await)
}

async fn models(State(shared): State<Arc<Shared>>) -> Json<Value> {
    let Model {
        names,
        max_model_len,
        is_simulated,
        ..
    } = &shared.model;
    let card = |name| json!({"id": name, "object": "model", "created": unix_time(), "owned_by": "twinfer", "max_model_len": max_model_len, "simulated": is_simulated});
    Json(json!({"object": "list", "data": Vec::from_iter(names.iter().map(card))}))
}

async fn complete(
    State(shared): State<Arc<Shared>>,
    is_chat: bool,
    request: Request,
) -> Result<Response, ApiError> {
    let (received, body) = (Instant::now(), request.into_body());
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {BODY_MIB} MiB"),
        )
    };
    if body.size_hint().lower() > (BODY_MIB << 20) as u64 {
        return Err(too_large());
    }
    let full = |_| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "the queue is full; try again later",
        )
    };
    let seat = shared.seats.clone().try_acquire_owned().map_err(full)?;
    let late = |_| {
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "the body did not arrive in time",
        )
    };
    let bytes = tokio::time::timeout(BODY_TIME, to_bytes(body, BODY_MIB << 20))
        .await
        .map_err(late)?
        .map_err(|_| too_large())?;

    let (id, own) = (
        RequestId(shared.next_id.fetch_add(1, Ordering::Relaxed)),
        shared.clone(),
    );
    let parsed = tokio::task::spawn_blocking(move || own.model.parse(id, is_chat, &bytes)).await;
    let (order, form) =
        parsed.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))??;
    let (client, pieces) = mpsc::unbounded_channel();
    shared.mailbox.send(Command::Start {
        order: Box::new(order),
        received,
        client,
        seat,
    });
    Answer::new(form, pieces, shared).into_response().await
}

//! The routes, and what guards them.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::api_error::ApiError;
use crate::body::{BodyReader, check_stated_size};
use crate::handle::TwinHandle;
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::prepare::{Preparer, TokenizerRoute};
use crate::queue::QueueSlots;
use crate::request;
use crate::response::{ApiEndpoint, respond, unix_time};

/// What every route can reach.
pub(crate) struct AppState {
    pub(crate) model: Arc<ServedModel>,
    pub(crate) metrics: ServerMetrics,
    pub(crate) twin: TwinHandle,
    pub(crate) queue_slots: QueueSlots,
    pub(crate) api_key: Option<String>,
    pub(crate) bodies: BodyReader,
    pub(crate) preparer: Preparer,
}

/// The key guards all but the routes that a monitor reads.
pub(crate) fn router(state: Arc<AppState>) -> Router {
    let chat = |state, request| complete(state, ApiEndpoint::Chat, request);
    let completion = |state, request| complete(state, ApiEndpoint::Completion, request);
    let tokenize = |state, request| use_tokenizer(state, request::tokenize, request);
    let detokenize = |state, request| use_tokenizer(state, request::detokenize, request);
    Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(completion))
        .route("/v1/models", get(models))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route_layer(middleware::from_fn_with_state(state.clone(), check_key))
        .route("/health", get(async || ()))
        .route("/metrics", get(metrics))
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(state)
}

async fn check_key(
    State(state): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Some(key) = &state.api_key
        && !has_bearer_token(request.headers(), key)
    {
        let message = "the API key is missing or wrong";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    }
    Ok(next.run(request).await)
}

/// The comparison takes the same time wherever the token differs from the key.
fn has_bearer_token(headers: &HeaderMap, key: &str) -> bool {
    const SCHEME: &[u8] = b"Bearer ";
    let Some(authorization) = headers.get(header::AUTHORIZATION) else {
        return false;
    };
    let Some((scheme, token)) = authorization.as_bytes().split_at_checked(SCHEME.len()) else {
        return false;
    };
    scheme.eq_ignore_ascii_case(SCHEME) && token.ct_eq(key.as_bytes()).into()
}

async fn complete(
    State(state): State<Arc<AppState>>,
    endpoint: ApiEndpoint,
    request: Request,
) -> Result<Response, ApiError> {
    let received = Instant::now();
    let body = request.into_body();
    check_stated_size(&body)?;
    let mut slots = state.queue_slots.take_one()?;
    let body = state.bodies.read(body).await?;
    let (request, options) = state.preparer.prepare(endpoint, body, received).await?;
    state
        .queue_slots
        .extend(&mut slots, request.num_choices())?;
    let outputs = state.twin.submit(request, received, slots);
    respond(state.model.clone(), options, outputs).await
}

async fn use_tokenizer(
    State(state): State<Arc<AppState>>,
    route: TokenizerRoute,
    request: Request,
) -> Result<Response, ApiError> {
    let body = request.into_body();
    check_stated_size(&body)?;
    let _slot = state.queue_slots.take_one()?;
    let body = state.bodies.read(body).await?;
    let json = state.preparer.answer(route, body).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

async fn models(State(state): State<Arc<AppState>>) -> Json<Value> {
    let model = &state.model;
    let model_card = |name| {
        json!({
            "id": name,
            "object": "model",
            "created": unix_time(),
            "owned_by": "twinfer",
            "max_model_len": model.max_model_len,
            "simulated": model.is_simulated,
        })
    };
    let cards: Vec<Value> = model.names.iter().map(model_card).collect();
    Json(json!({"object": "list", "data": cards}))
}

async fn metrics(State(state): State<Arc<AppState>>) -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)];
    (headers, state.metrics.to_text())
}

async fn no_such_route() -> ApiError {
    let message = "there is no such route; try /v1/chat/completions";
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method() -> ApiError {
    let message = "this route takes another method";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

//! The routes of OpenAI's API, and those that a monitor reads.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::guard::{with_fallbacks, with_key};
use crate::handoff::WorkerRole;
use crate::prepare::{Purpose, TokenizerRoute};
use crate::response::{ApiEndpoint, unix_time};
use crate::{request, worker_routes};

/// The key guards all but the routes that a monitor reads.
pub(crate) fn router(state: Arc<AppState>, api_key: Option<String>, is_measured: bool) -> Router {
    let chat = |state, request| complete(state, ApiEndpoint::Chat, request);
    let completion = |state, request| complete(state, ApiEndpoint::Completion, request);
    let tokenize = |state, request| use_tokenizer(state, request::tokenize, request);
    let detokenize = |state, request| use_tokenizer(state, request::detokenize, request);
    let guarded = worker_routes::for_fronts(is_measured)
        .route(ApiEndpoint::Chat.route(), post(chat))
        .route(ApiEndpoint::Completion.route(), post(completion))
        .route("/v1/models", get(models))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize));
    let mut routes = with_key(guarded, api_key)
        .route("/health", get(async || ()))
        .route("/metrics", get(metrics));
    if let WorkerRole::Prefill(lender) = &state.role {
        routes = routes.merge(worker_routes::for_decode_workers(lender));
    }
    with_fallbacks(routes).with_state(state)
}

async fn complete(
    State(state): State<Arc<AppState>>,
    endpoint: ApiEndpoint,
    request: Request,
) -> Result<Response, ApiError> {
    let received = Instant::now();
    let front_id = AppState::front_id(&request);
    let (slot, body) = state.receive(request).await?;
    let prepared = state
        .preparer
        .prepare(endpoint, body, received, Purpose::Serve);
    let (mut request, options) = prepared.await?;
    request.front_id = front_id;
    state.serve(request, options, received, slot).await
}

async fn use_tokenizer(
    State(state): State<Arc<AppState>>,
    route: TokenizerRoute,
    request: Request,
) -> Result<Response, ApiError> {
    let (_slot, body) = state.receive(request).await?;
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

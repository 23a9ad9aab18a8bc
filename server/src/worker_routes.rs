//! The routes that a front or another worker calls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::stream;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::unbounded_channel;
use twinfer_engine::Submission;
use twinfer_scheduler::Arrival;

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::guard::with_key;
use crate::handle::{GenerationRequest, PeerCommand, TwinCommand};
use crate::handoff::has_cache_to_hand_over;
use crate::output::TextOptions;
use crate::peer::{
    CLAIM_ROUTE, Grant, HANDSHAKE_ROUTE, Lender, PARAMS_FIELD, RELEASE_ROUTE, TransferParams,
};
use crate::prepare::Purpose;
use crate::protocol::{
    ABANDON_ROUTE, CACHED_ROUTE, DESCRIBE_ROUTE, Description, REPORTS_ROUTE, WORKLOAD_ROUTE,
    WorkloadRequest,
};
use crate::response::{ApiEndpoint, ResponseOptions};

type App = State<Arc<AppState>>;

/// These take the API key. Only the worker of a measured run takes a workload's requests.
pub(crate) fn for_fronts(is_measured: bool) -> Router<Arc<AppState>> {
    let mut routes = Router::new()
        .route(REPORTS_ROUTE, get(reports))
        .route(CACHED_ROUTE, post(cached_tokens))
        .route(ABANDON_ROUTE, post(abandon));
    for endpoint in ApiEndpoint::ALL {
        let route = format!("{DESCRIBE_ROUTE}{}", endpoint.route());
        routes = routes.route(
            &route,
            post(move |app, request| describe(app, endpoint, request)),
        );
    }
    if is_measured {
        routes = routes.route(WORKLOAD_ROUTE, post(serve_workload_request));
    }
    routes
}

/// These take what only a holder of the transfer key can make.
pub(crate) fn for_decode_workers(lender: &Lender) -> Router<Arc<AppState>> {
    let handshake = (
        [(header::CONTENT_TYPE, "application/json")],
        lender.handshake.clone(),
    );
    let routes = Router::new()
        .route(HANDSHAKE_ROUTE, post(handshake))
        .route(CLAIM_ROUTE, post(claim))
        .route(RELEASE_ROUTE, post(release));
    with_key(routes, Some(lender.token.clone()))
}

async fn read_json<T: DeserializeOwned>(app: &AppState, request: Request) -> Result<T, ApiError> {
    let body = app.bodies.read(request.into_body()).await?;
    serde_json::from_slice(body.bytes()).map_err(ApiError::bad_request)
}

async fn reports(State(app): App) -> Body {
    let (sender, mut lines) = unbounded_channel();
    app.twin.send(TwinCommand::Report(sender));
    let next = move |context: &mut std::task::Context| {
        lines
            .poll_recv(context)
            .map(|line| line.map(Ok::<_, Infallible>))
    };
    Body::from_stream(stream::poll_fn(next))
}

/// A request for several prompts or choices is routed as its first.
async fn describe(
    State(app): App,
    endpoint: ApiEndpoint,
    request: Request,
) -> Result<Json<Description>, ApiError> {
    let (_slot, body) = app.receive(request).await?;
    let prepared = app
        .preparer
        .prepare(endpoint, body, Instant::now(), Purpose::Describe);
    let (request, _) = prepared.await?;
    if request.transfer.is_some() {
        let problem = "the front sets these itself; leave them out";
        return Err(ApiError::of_param(PARAMS_FIELD, problem));
    }
    let first = &request.submissions[0];
    let mut description = Description::of(first);
    description.request.is_whole = !has_cache_to_hand_over(first);
    Ok(Json(description))
}

async fn cached_tokens(State(app): App, request: Request) -> Result<Json<u32>, ApiError> {
    let prompt = read_json(&app, request).await?;
    let tokens = app
        .twin
        .ask(|reply| TwinCommand::CountCached(prompt, reply));
    tokens.await.map(Json)
}

async fn abandon(State(app): App, request: Request) -> Result<Json<()>, ApiError> {
    let front_id = read_json(&app, request).await?;
    app.twin.send(TwinCommand::Abandon(front_id));
    Ok(Json(()))
}

async fn claim(State(app): App, request: Request) -> Result<Json<Option<Grant>>, ApiError> {
    let claim = read_json(&app, request).await?;
    let command = |reply| TwinCommand::Peer(PeerCommand::Claim(claim, reply));
    app.twin.ask(command).await.map(Json)
}

async fn release(State(app): App, request: Request) -> Result<Json<bool>, ApiError> {
    let lease = read_json(&app, request).await?;
    let command = |reply| TwinCommand::Peer(PeerCommand::Release(lease, reply));
    app.twin.ask(command).await.map(Json)
}

async fn serve_workload_request(State(app): App, request: Request) -> Result<Response, ApiError> {
    let received = Instant::now();
    let front_id = AppState::front_id(&request);
    let (slot, body) = app.receive(request).await?;
    let sent: WorkloadRequest =
        serde_json::from_slice(body.bytes()).map_err(ApiError::bad_request)?;
    drop(body);

    let mut arrival = Arrival::new(sent.request);
    arrival.output_len = sent.output_len;
    let mut submission = Submission::made_up(&arrival, app.model.vocab_size, app.model.tower);
    submission.prompt = sent.prompt;
    // The front cancels a request whose client has given up.
    submission.timeout = None;
    let mut options = ResponseOptions::new(ApiEndpoint::Completion, app.model.names[0].clone());
    options.prompt_lens.push(submission.prompt.len());
    let request = GenerationRequest {
        submissions: vec![submission],
        choices_per_prompt: 1,
        text: TextOptions::default(),
        timeout: None,
        pictures_memory: None,
        transfer: TransferParams::read(sent.kv_transfer_params)?,
        front_id,
    };
    app.serve(request, options, received, slot).await
}

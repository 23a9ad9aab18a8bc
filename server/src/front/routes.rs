//! A front's own routes: those of a server, served by its workers.

use std::hash::{BuildHasher, RandomState};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{Method, Response, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use twinfer_scheduler::{Observer, RequestId};

use super::forward::{Failure, OpenRequest, worker_failed};
use super::links::{FrontCommand, Links};
use super::relay::{relay, with_head_of};
use super::routing::Front;
use crate::api_error::ApiError;
use crate::body::BodyReader;
use crate::connections::raise_file_limit;
use crate::guard::{with_fallbacks, with_key};
use crate::http_client::read_whole;
use crate::lifecycle::{Stoppable, shut_down, spawn_http};
use crate::protocol::{DESCRIBE_ROUTE, Description};
use crate::queue::QueueSlots;
use crate::response::ApiEndpoint;
use crate::server::{ServerError, ServerOptions};

/// How often a request is routed, if its worker turns out to be gone before it has got it.
const MAX_ROUTINGS: u32 = 3;
/// Time for the routers to learn that it is gone.
const REROUTING_DELAY: Duration = Duration::from_millis(100);
/// A request has a connection to its client, and one to a worker.
const FILES_PER_REQUEST: u32 = 2;

struct FrontState {
    links: Arc<Links>,
    queue_slots: QueueSlots,
    bodies: BodyReader,
    /// Time zero on the routers' clock.
    origin: Instant,
    next_id: AtomicU64,
    /// Spreads the work of tokenizing over the workers.
    num_questions: AtomicUsize,
}

type App = State<Arc<FrontState>>;

struct Unobserved;

impl Observer for Unobserved {}

impl Front {
    /// Serves OpenAI's API until SIGTERM or SIGINT, and then until the running requests have ended. Returns how many
    /// requests there were. `on_listening` is called once the signals are handled.
    pub fn serve(
        mut self,
        listener: TcpListener,
        options: ServerOptions,
        on_listening: impl FnOnce(),
    ) -> Result<u64, ServerError> {
        if options.api_key.as_deref() == Some("") {
            return Err(ServerError::EmptyApiKey);
        }
        raise_file_limit(options.max_requests.saturating_mul(FILES_PER_REQUEST));
        // Several fronts may share a worker, which reports to all of them.
        let first_id = RandomState::new().hash_one(()) >> 1;
        let state = Arc::new(FrontState {
            links: self.links.clone(),
            queue_slots: QueueSlots::new(options.max_requests),
            bodies: BodyReader::default(),
            origin: self.origin,
            next_id: AtomicU64::new(first_id),
            num_questions: AtomicUsize::new(0),
        });
        let routes = router(state.clone(), options.api_key);
        spawn_http(&self.runtime, listener, routes, state)?;
        on_listening();

        let mut num_ended = 0;
        while !self.has_quit {
            num_ended += self.advance(None, &mut Unobserved).len() as u64;
        }
        shut_down(self.runtime);
        Ok(num_ended)
    }
}

impl Stoppable for FrontState {
    fn queue_slots(&self) -> &QueueSlots {
        &self.queue_slots
    }

    fn quit(&self) {
        self.links.send(FrontCommand::Quit);
    }
}

fn router(state: Arc<FrontState>, api_key: Option<String>) -> Router {
    let mut guarded = Router::new()
        .route("/v1/models", get(pass_on))
        .route("/tokenize", post(pass_on))
        .route("/detokenize", post(pass_on));
    for endpoint in ApiEndpoint::ALL {
        let handler = move |state, request| complete(state, endpoint.route(), request);
        guarded = guarded.route(endpoint.route(), post(handler));
    }
    let routes = with_key(guarded, api_key)
        .route("/health", get(health))
        .route("/metrics", get(metrics));
    with_fallbacks(routes).with_state(state)
}

async fn complete(
    State(state): App,
    route: &str,
    request: Request,
) -> Result<Response<Body>, ApiError> {
    let arrival = state.origin.elapsed().into();
    let received = state
        .bodies
        .read_in_turn(&state.queue_slots, request.into_body());
    let (slot, body) = received.await?;
    let describe = format!("{DESCRIBE_ROUTE}{route}");
    let described = state.ask_any(Method::POST, &describe, body.bytes()).await?;
    if !described.status().is_success() {
        return Ok(described.map(Body::from));
    }
    let mut description: Description = serde_json::from_slice(described.body())
        .map_err(|cause| ApiError::new(StatusCode::BAD_GATEWAY, cause))?;
    description.request.arrival = arrival;

    let mut num_routings = 0;
    loop {
        description.request.id = RequestId(state.next_id.fetch_add(1, Ordering::Relaxed));
        let mut open = OpenRequest::new(state.links.clone(), description.clone()).await;
        num_routings += 1;
        match open.send(route, body.bytes()).await {
            Ok((worker, response)) => return relay(open, worker, response, Some(slot)).await,
            Err(Failure::NotDelivered(_)) if num_routings < MAX_ROUTINGS => {}
            Err(failure) => return Err(failure.into()),
        }
        tokio::time::sleep(REROUTING_DELAY).await;
    }
}

/// For a route that any worker can answer.
async fn pass_on(State(state): App, request: Request) -> Result<Response<Body>, ApiError> {
    let (head, body) = request.into_parts();
    let (_slot, body) = state.bodies.read_in_turn(&state.queue_slots, body).await?;
    let answer = state.ask_any(head.method, head.uri.path(), body.bytes());
    Ok(answer.await?.map(Body::from))
}

async fn health(State(state): App) -> Result<(), ApiError> {
    let missing = state.links.missing();
    if missing.is_empty() {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::SERVICE_UNAVAILABLE,
        missing.join("; "),
    ))
}

async fn metrics(State(state): App) -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)];
    (headers, state.links.metrics.to_text())
}

impl FrontState {
    /// Asks the workers that generate output, since their limits count, one after another until one answers.
    async fn ask_any(
        &self,
        method: Method,
        route: &str,
        body: &[u8],
    ) -> Result<Response<Bytes>, ApiError> {
        let workers = &self.links.workers;
        let output_role = workers[workers.len() - 1].role;
        let able = workers
            .iter()
            .filter(|worker| worker.role == output_role && worker.is_up());
        let mut able = Vec::from_iter(able);
        let turn = self.num_questions.fetch_add(1, Ordering::Relaxed);
        let first = turn.checked_rem(able.len()).unwrap_or(0);
        able.rotate_left(first);

        let body = Bytes::copy_from_slice(body);
        let mut error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no worker is up");
        for worker in able {
            let answer = async {
                let request = worker.client.request(method.clone(), route);
                let (head, body) = worker
                    .client
                    .send(request, body.clone())
                    .await?
                    .into_parts();
                Ok(with_head_of(&head, read_whole(body).await?))
            };
            match worker.unless_lost(answer).await {
                Ok(answer) => return Ok(answer),
                Err(cause) => error = worker_failed(worker, &cause),
            }
        }
        Err(error)
    }
}

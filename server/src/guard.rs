//! The key, and the answers to requests that fit no route. A server and a front share them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::api_error::ApiError;

/// Puts all of `routes` behind `key`, if there is one.
pub(crate) fn with_key<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    key: Option<String>,
) -> Router<S> {
    match key {
        Some(key) => routes.route_layer(middleware::from_fn_with_state(Arc::from(key), check_key)),
        None => routes,
    }
}

pub(crate) fn with_fallbacks<S: Clone + Send + Sync + 'static>(routes: Router<S>) -> Router<S> {
    routes
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
}

async fn check_key(
    State(key): State<Arc<str>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if !has_bearer_token(request.headers(), &key) {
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

async fn no_such_route() -> ApiError {
    let message = "there is no such route; try /v1/chat/completions";
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method() -> ApiError {
    let message = "this route takes another method";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

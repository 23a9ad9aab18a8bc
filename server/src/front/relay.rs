//! Passes a worker's response on to the client.

use std::convert::Infallible;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::http::{Response, header, response};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::forward::OpenRequest;
use crate::api_error::ApiError;
use crate::http_client::{CallError, Reassembler, error_message, read_whole};

const EVENT_STREAM: &str = "text/event-stream";
const END_OF_EVENT: &[u8] = b"\n\n";

/// `slot` is held until the response has ended.
pub(super) async fn relay(
    mut request: OpenRequest,
    worker: usize,
    response: Response<Body>,
    slot: Option<OwnedSemaphorePermit>,
) -> Result<Response<Body>, ApiError> {
    let (head, body) = response.into_parts();
    let content_type = head.headers.get(header::CONTENT_TYPE);
    if content_type.is_some_and(|kind| kind == EVENT_STREAM) {
        let events = EventRelay {
            request,
            worker,
            chunks: Some(body.into_data_stream()),
            events: Reassembler::new(END_OF_EVENT),
            _slot: slot,
        };
        return Ok(with_head_of(&head, events.into_body()));
    }

    let links = request.links();
    let body = links.workers[worker].unless_lost(read_whole(body)).await;
    let body = body.map_err(|cause| request.lose(worker, &cause))?;
    if head.status.is_success() {
        request.finish();
    } else {
        request.fail(error_message(&body));
    }
    Ok(with_head_of(&head, body.into()))
}

/// The other headers are about the worker's connection.
pub(super) fn with_head_of<B>(head: &response::Parts, body: B) -> Response<B> {
    let mut response = Response::new(body);
    *response.status_mut() = head.status;
    for name in [header::CONTENT_TYPE, header::CACHE_CONTROL] {
        if let Some(value) = head.headers.get(&name) {
            response.headers_mut().insert(name, value.clone());
        }
    }
    response
}

/// Passes on whole events, so that one with an error can follow wherever the worker stops.
struct EventRelay {
    request: OpenRequest,
    worker: usize,
    /// `None` once the worker has failed.
    chunks: Option<BodyDataStream>,
    events: Reassembler,
    _slot: Option<OwnedSemaphorePermit>,
}

impl EventRelay {
    fn into_body(self) -> Body {
        Body::from_stream(stream::unfold(self, async |mut relay| {
            let events = relay.next().await?;
            Some((Ok::<_, Infallible>(events), relay))
        }))
    }

    async fn next(&mut self) -> Option<Bytes> {
        let chunks = self.chunks.as_mut()?;
        let chunk = async { chunks.next().await.transpose().map_err(CallError::cut_off) };
        let links = self.request.links();
        match links.workers[self.worker].unless_lost(chunk).await {
            Ok(Some(chunk)) => Some(self.events.push(&chunk).into()),
            Ok(None) => {
                self.request.finish();
                None
            }
            Err(cause) => {
                self.chunks = None;
                let error = self.request.lose(self.worker, &cause).to_json();
                Some(format!("data: {error}\n\ndata: [DONE]\n\n").into())
            }
        }
    }
}

//! What every route of a server can reach, and the steps that its routes share.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::response::Response;
use tokio::sync::OwnedSemaphorePermit;
use twinfer_scheduler::RequestId;

use crate::api_error::ApiError;
use crate::body::{BodyReader, ReceivedBody};
use crate::handle::{GenerationRequest, TwinCommand, TwinHandle};
use crate::handoff::WorkerRole;
use crate::lifecycle::Stoppable;
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::prepare::Preparer;
use crate::protocol::FRONT_ID_HEADER;
use crate::queue::QueueSlots;
use crate::response::{ResponseOptions, respond};

pub(crate) struct AppState {
    pub(crate) model: Arc<ServedModel>,
    pub(crate) metrics: ServerMetrics,
    pub(crate) twin: TwinHandle,
    pub(crate) role: WorkerRole,
    pub(crate) queue_slots: QueueSlots,
    pub(crate) bodies: BodyReader,
    pub(crate) preparer: Preparer,
}

impl AppState {
    pub(crate) fn front_id(request: &Request) -> Option<RequestId> {
        let header = request.headers().get(FRONT_ID_HEADER)?;
        Some(RequestId(header.to_str().ok()?.parse().ok()?))
    }

    pub(crate) async fn receive(
        &self,
        request: Request,
    ) -> Result<(OwnedSemaphorePermit, ReceivedBody), ApiError> {
        self.bodies
            .read_in_turn(&self.queue_slots, request.into_body())
            .await
    }

    /// `slots` is the one that the request has had since it was received.
    pub(crate) async fn serve(
        &self,
        request: GenerationRequest,
        mut options: ResponseOptions,
        received: Instant,
        mut slots: OwnedSemaphorePermit,
    ) -> Result<Response, ApiError> {
        self.queue_slots.extend(&mut slots, request.num_choices())?;
        let submitted = self
            .role
            .submit(&self.twin, request, &mut options, received, slots);
        let outputs = submitted.await?;
        respond(self.model.clone(), options, outputs).await
    }
}

impl Stoppable for AppState {
    fn queue_slots(&self) -> &QueueSlots {
        &self.queue_slots
    }

    fn begin_to_stop(&self) {
        self.twin.send(TwinCommand::Leave);
    }

    fn quit(&self) {
        self.twin.send(TwinCommand::Quit);
    }
}

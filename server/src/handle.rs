//! The channels between the HTTP thread and the twin's: submit, cancel and stream. Sending never waits.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use twinfer_engine::{Submission, Waker};
use twinfer_scheduler::{Nanos, RequestId};

use crate::api_error::ApiError;
use crate::budget::Reservation;

/// What to generate: the twin's request, and the conditions that the server itself watches.
pub(crate) struct GenerationRequest {
    pub(crate) submission: Submission,
    pub(crate) stop_strings: Vec<String>,
    pub(crate) timeout: Option<Nanos>,
    /// The memory of the submission's pictures, which the twin keeps until the request has ended.
    pub(crate) pictures_memory: Option<Reservation>,
}

/// What a request has generated since its previous output.
#[derive(Default)]
pub(crate) struct RequestOutput {
    pub(crate) text: String,
    pub(crate) token_ids: Vec<u32>,
    /// Only the last output has this.
    pub(crate) finished: Option<Finished>,
}

impl RequestOutput {
    pub(crate) fn append(&mut self, later: Self) {
        self.text += &later.text;
        self.token_ids.extend(later.token_ids);
        self.finished = later.finished;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Finished {
    pub(crate) reason: FinishReason,
    /// The prompt tokens that were found in the prefix cache, on the GPU or in a lower tier.
    pub(crate) cached_tokens: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum FinishReason {
    Stop,
    Length,
}

impl FinishReason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// The twin's end of one request's outputs.
pub(crate) struct OutputSender {
    channel: UnboundedSender<Result<RequestOutput, ApiError>>,
    queue_slot: OwnedSemaphorePermit,
    _pictures_memory: Option<Reservation>,
}

impl OutputSender {
    /// A client that has hung up misses the output, and its cancellation is already on the way.
    pub(crate) fn send(&self, output: RequestOutput) {
        let _ = self.channel.send(Ok(output));
    }

    pub(crate) fn finish(self, last: Result<RequestOutput, ApiError>) {
        // The slot is freed first, or the client's next request could find the queue still full.
        drop(self.queue_slot);
        let _ = self.channel.send(last);
    }
}

/// The client's end of one request's outputs. Dropping it early, as when the client hangs up, cancels the request.
pub(crate) struct OutputStream {
    id: RequestId,
    channel: UnboundedReceiver<Result<RequestOutput, ApiError>>,
    twin: TwinHandle,
    is_over: bool,
}

impl OutputStream {
    /// Whether the last output, or an error, has been read.
    pub(crate) fn is_over(&self) -> bool {
        self.is_over
    }

    pub(crate) async fn next(&mut self) -> Result<RequestOutput, ApiError> {
        let output = self.channel.recv().await.unwrap_or_else(|| {
            let status = StatusCode::SERVICE_UNAVAILABLE;
            Err(ApiError::new(status, "the engine has stopped"))
        });
        self.is_over = !matches!(output, Ok(RequestOutput { finished: None, .. }));
        output
    }
}

impl Drop for OutputStream {
    fn drop(&mut self) {
        if !self.is_over {
            self.twin.send(TwinCommand::Cancel(self.id));
        }
    }
}

pub(crate) enum TwinCommand {
    Submit {
        request: Box<GenerationRequest>,
        received: Instant,
        client: OutputSender,
    },
    Cancel(RequestId),
    Quit,
}

/// The twin, as the HTTP thread reaches it.
#[derive(Clone)]
pub(crate) struct TwinHandle {
    commands: Sender<TwinCommand>,
    waker: Waker,
}

impl TwinHandle {
    /// Also returns the commands, for the twin's thread to carry out.
    pub(crate) fn new(waker: Waker) -> (Self, Receiver<TwinCommand>) {
        let (commands, receiver) = channel();
        (Self { commands, waker }, receiver)
    }

    /// `queue_slot` is held until the request has ended.
    pub(crate) fn submit(
        &self,
        mut request: GenerationRequest,
        received: Instant,
        queue_slot: OwnedSemaphorePermit,
    ) -> OutputStream {
        let id = request.submission.id;
        let (sender, receiver) = unbounded_channel();
        let client = OutputSender {
            channel: sender,
            queue_slot,
            _pictures_memory: request.pictures_memory.take(),
        };
        self.send(TwinCommand::Submit {
            request: Box::new(request),
            received,
            client,
        });
        OutputStream {
            id,
            channel: receiver,
            twin: self.clone(),
            is_over: false,
        }
    }

    pub(crate) fn quit(&self) {
        self.send(TwinCommand::Quit);
    }

    /// If the twin's thread has stopped, the command is dropped, and so its client finds the stream closed.
    fn send(&self, command: TwinCommand) {
        let _ = self.commands.send(command);
        self.waker.wake();
    }
}

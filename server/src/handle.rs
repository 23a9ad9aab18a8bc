//! The channels between the HTTP thread and the twin's: submit, cancel and stream. Sending never waits.
//!
//! Each choice of a response is a request of its own to the twin.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use axum::body::Bytes;
use axum::http::StatusCode;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use twinfer_engine::{CacheLocation, Logprobs, Submission, Waker};
use twinfer_scheduler::{Nanos, RequestId};

use crate::api_error::ApiError;
use crate::budget::Reservation;
use crate::output::TextOptions;
use crate::peer::{Claim, Fetched, Grant, TransferParams};
use crate::protocol::CacheablePrompt;

/// What to generate: the twin's requests, and the conditions that the server itself watches.
pub(crate) struct GenerationRequest {
    /// One for each prompt.
    pub(crate) submissions: Vec<Submission>,
    pub(crate) choices_per_prompt: usize,
    pub(crate) text: TextOptions,
    pub(crate) timeout: Option<Nanos>,
    /// The memory of the submissions' pictures, which the twin keeps until the last choice has ended.
    pub(crate) pictures_memory: Option<Reservation>,
    pub(crate) transfer: Option<TransferParams>,
    /// The id that a front has given it, which stands for its first choice.
    pub(crate) front_id: Option<RequestId>,
}

impl GenerationRequest {
    pub(crate) fn num_choices(&self) -> usize {
        self.submissions.len() * self.choices_per_prompt
    }
}

/// One choice on its way to the twin.
pub(crate) struct ChoiceRequest {
    pub(crate) submission: Submission,
    pub(crate) text: TextOptions,
    pub(crate) timeout: Option<Nanos>,
    pub(crate) received: Instant,
    pub(crate) client: OutputSender,
    pub(crate) front_id: Option<RequestId>,
    pub(crate) handoff: Option<ChoiceHandoff>,
}

/// What happens when a choice is ready for its transfer.
pub(crate) enum ChoiceHandoff {
    /// Its blocks are held for whoever makes this claim.
    Lend(Claim),
    /// A task is told where the cache is to go.
    Fetch(oneshot::Sender<CacheLocation>),
}

/// What a request has generated since its previous output.
#[derive(Default)]
pub(crate) struct RequestOutput {
    pub(crate) text: String,
    pub(crate) token_ids: Vec<u32>,
    /// One for each token, if they were asked for.
    pub(crate) logprobs: Vec<Logprobs>,
    /// Only the first output has these.
    pub(crate) prompt_logprobs: Vec<Logprobs>,
    /// Only the last output has this.
    pub(crate) finished: Option<Finished>,
    /// The only output of a prefill says where the cache is.
    pub(crate) lent: Option<CacheLocation>,
}

impl RequestOutput {
    pub(crate) fn append(&mut self, later: Self) {
        self.text += &later.text;
        self.token_ids.extend(later.token_ids);
        self.logprobs.extend(later.logprobs);
        self.prompt_logprobs.extend(later.prompt_logprobs);
        self.finished = later.finished;
    }

    /// Those of its own tokens, of its prompt's, and of the likeliest in their places.
    pub(crate) fn num_logprobs(&self) -> usize {
        let positions = self.logprobs.iter().chain(&self.prompt_logprobs);
        positions.map(|position| 1 + position.top.len()).sum()
    }

    /// Makes it the output of a request for no tokens.
    pub(crate) fn drop_generated(&mut self) {
        self.text.clear();
        self.token_ids.clear();
        self.logprobs.clear();
        if let Some(finished) = &mut self.finished {
            finished.reason = FinishReason::Length;
        }
    }
}

/// An output, and the place of its choice in the response.
pub(crate) struct ChoiceOutput {
    pub(crate) index: usize,
    pub(crate) output: RequestOutput,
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

/// The twin's end of one choice's outputs.
pub(crate) struct OutputSender {
    index: usize,
    channel: UnboundedSender<Result<ChoiceOutput, ApiError>>,
    queue_slot: OwnedSemaphorePermit,
    _pictures_memory: Option<Arc<Reservation>>,
}

impl OutputSender {
    /// A client that has hung up misses the output, and its cancellation is already on the way.
    pub(crate) fn send(&self, output: RequestOutput) {
        let index = self.index;
        let _ = self.channel.send(Ok(ChoiceOutput { index, output }));
    }

    pub(crate) fn finish(self, last: Result<RequestOutput, ApiError>) {
        // The slot is freed first, or the client's next request could find the queue still full.
        drop(self.queue_slot);
        let index = self.index;
        let _ = self
            .channel
            .send(last.map(|output| ChoiceOutput { index, output }));
    }
}

/// The client's end of the outputs of all choices. Dropping it, as when the client hangs up or one choice has failed,
/// cancels those that are open.
pub(crate) struct OutputStream {
    /// The others follow it.
    first_id: RequestId,
    is_open: Vec<bool>,
    num_open: usize,
    has_failed: bool,
    channel: UnboundedReceiver<Result<ChoiceOutput, ApiError>>,
    twin: TwinHandle,
}

impl OutputStream {
    pub(crate) fn first_id(&self) -> RequestId {
        self.first_id
    }

    pub(crate) fn num_choices(&self) -> usize {
        self.is_open.len()
    }

    /// Whether the last output of every choice, or an error, has been read.
    pub(crate) fn is_over(&self) -> bool {
        self.num_open == 0 || self.has_failed
    }

    pub(crate) async fn next(&mut self) -> Result<ChoiceOutput, ApiError> {
        let next = self
            .channel
            .recv()
            .await
            .unwrap_or_else(|| Err(engine_stopped()));
        match &next {
            Ok(ChoiceOutput { index, output }) if output.finished.is_some() => {
                self.is_open[*index] = false;
                self.num_open -= 1;
            }
            Ok(_) => {}
            Err(_) => self.has_failed = true,
        }
        next
    }
}

impl Drop for OutputStream {
    fn drop(&mut self) {
        for (id, &is_open) in (self.first_id.0..).zip(&self.is_open) {
            if is_open {
                self.twin.send(TwinCommand::Cancel(RequestId(id)));
            }
        }
    }
}

pub(crate) enum TwinCommand {
    /// A response's choices arrive together, so that they share a step and their prompt's blocks.
    Submit(Vec<ChoiceRequest>),
    Cancel(RequestId),
    /// With the id that a front has given it.
    Abandon(RequestId),
    /// Send reports to a front, from now on.
    Report(UnboundedSender<Bytes>),
    /// Tell the fronts to send no more requests.
    Leave,
    CountCached(CacheablePrompt, oneshot::Sender<u32>),
    Peer(PeerCommand),
    Quit,
}

/// For a prefill worker, and then for a decode worker.
pub(crate) enum PeerCommand {
    Claim(Claim, oneshot::Sender<Option<Grant>>),
    /// With a `remote_request_id`.
    Release(String, oneshot::Sender<bool>),
    /// Nothing writes to the request's blocks any longer.
    FetchEnded(RequestId, Result<Fetched, String>),
    /// A request is served whole, since its prefill worker cannot be reached.
    Unreachable(String),
}

fn engine_stopped() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped")
}

/// The twin, as the HTTP thread reaches it.
#[derive(Clone)]
pub(crate) struct TwinHandle {
    commands: Sender<TwinCommand>,
    waker: Waker,
    next_id: Arc<AtomicU64>,
}

impl TwinHandle {
    /// Also returns the commands, for the twin's thread to carry out.
    pub(crate) fn new(waker: Waker) -> (Self, Receiver<TwinCommand>) {
        let (commands, receiver) = channel();
        let handle = Self {
            commands,
            waker,
            next_id: Arc::default(),
        };
        (handle, receiver)
    }

    /// The choices of a request, for [`TwinCommand::Submit`], and their outputs. `queue_slots` has a permit for each
    /// choice, which is held until that has ended.
    pub(crate) fn open(
        &self,
        request: GenerationRequest,
        received: Instant,
        mut queue_slots: OwnedSemaphorePermit,
    ) -> (Vec<ChoiceRequest>, OutputStream) {
        let num_choices = request.num_choices();
        let first_id = self
            .next_id
            .fetch_add(num_choices as u64, Ordering::Relaxed);
        let (sender, receiver) = unbounded_channel();
        let pictures_memory = request.pictures_memory.map(Arc::new);
        let mut choices = Vec::with_capacity(num_choices);
        for of_prompt in request.submissions {
            let copies = std::iter::repeat_n(of_prompt, request.choices_per_prompt);
            for (nth, mut submission) in (0..).zip(copies) {
                let index = choices.len();
                submission.id = RequestId(first_id + index as u64);
                submission.sampling.seed = submission.sampling.seed.wrapping_add(nth);
                let client = OutputSender {
                    index,
                    channel: sender.clone(),
                    queue_slot: queue_slots.split(1).expect("each choice has a slot"),
                    _pictures_memory: pictures_memory.clone(),
                };
                choices.push(ChoiceRequest {
                    submission,
                    text: request.text.clone(),
                    timeout: request.timeout,
                    received,
                    client,
                    front_id: None,
                    handoff: None,
                });
            }
        }
        choices[0].front_id = request.front_id;
        let outputs = OutputStream {
            first_id: RequestId(first_id),
            is_open: vec![true; num_choices],
            num_open: num_choices,
            has_failed: false,
            channel: receiver,
            twin: self.clone(),
        };
        (choices, outputs)
    }

    /// Sends a command that is answered.
    pub(crate) async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> TwinCommand,
    ) -> Result<T, ApiError> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.map_err(|_| engine_stopped())
    }

    /// If the twin's thread has stopped, the command is dropped, and so its client finds the stream closed.
    pub(crate) fn send(&self, command: TwinCommand) {
        let _ = self.commands.send(command);
        self.waker.wake();
    }
}

//! Submits a request as its `kv_transfer_params` ask: to be prefilled for another worker, to go on from another's cache,
//! or whole.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use twinfer_engine::{CacheLocation, Submission};
use twinfer_scheduler::RequestId;

use crate::answer::AnswerShape;
use crate::api_error::ApiError;
use crate::handle::{
    ChoiceHandoff, ChoiceRequest, GenerationRequest, OutputStream, PeerCommand, TwinCommand,
    TwinHandle,
};
use crate::peer::{
    Claim, Fetcher, LeaseId, Lender, PARAMS_FIELD, Peer, PromptDigest, TransferParams, random_id,
};
use crate::response::ResponseOptions;

/// A server's part in a deployment.
pub(crate) enum WorkerRole {
    /// It has all the workers that its requests need.
    Whole,
    Prefill(Lender),
    Decode(Fetcher),
}

/// A request's leases, on this worker or on a `peer`.
struct Leased {
    remote_request_id: String,
    /// One for each prompt. `None` for a prompt that has no cache to hand over.
    prompts: Vec<Option<PromptDigest>>,
    peer: Option<Arc<Peer>>,
}

impl WorkerRole {
    pub(crate) async fn submit(
        &self,
        twin: &TwinHandle,
        mut request: GenerationRequest,
        options: &mut ResponseOptions,
        received: Instant,
        slots: OwnedSemaphorePermit,
    ) -> Result<OutputStream, ApiError> {
        let leased = self.find_leases(twin, &mut request, options).await?;
        let choices_per_prompt = request.choices_per_prompt;
        let (mut choices, outputs) = twin.open(request, received, slots);
        let mut fetches = Vec::new();
        for (index, choice) in choices.iter_mut().enumerate() {
            let claim = leased
                .as_ref()
                .and_then(|leased| leased.claim(index, index / choices_per_prompt));
            choice.submission.is_whole = claim.is_none() && !matches!(self, Self::Whole);
            let peer = leased.as_ref().and_then(|leased| leased.peer.clone());
            match (claim, peer) {
                (Some(claim), Some(peer)) => fetches.push(plan_fetch(twin, choice, peer, claim)),
                (Some(claim), None) => choice.handoff = Some(ChoiceHandoff::Lend(claim)),
                (None, _) => {}
            }
        }
        twin.send(TwinCommand::Submit(choices));
        // A fetch may fail at once, and the twin must know its request by then.
        for fetch in fetches {
            tokio::spawn(fetch);
        }
        Ok(outputs)
    }

    async fn find_leases(
        &self,
        twin: &TwinHandle,
        request: &mut GenerationRequest,
        options: &mut ResponseOptions,
    ) -> Result<Option<Leased>, ApiError> {
        let refuse = |problem| Err(ApiError::of_param(PARAMS_FIELD, problem));
        match (self, request.transfer.take()) {
            (_, None) => Ok(None),
            (Self::Prefill(_), Some(TransferParams::RemoteDecode)) if options.stream => {
                refuse("a prefill cannot be streamed; set stream to false")
            }
            (Self::Prefill(lender), Some(TransferParams::RemoteDecode)) => {
                let remote_request_id = random_id();
                options.kv_transfer_params = Some(lender.params(remote_request_id.clone()));
                options.answer = AnswerShape::PLAIN;
                Ok(Some(Leased::new(remote_request_id, request, None)))
            }
            (Self::Decode(fetcher), Some(TransferParams::RemotePrefill(cache))) => {
                match fetcher.find(&cache).await? {
                    Ok(peer) => Ok(Some(Leased::new(
                        cache.remote_request_id,
                        request,
                        Some(peer),
                    ))),
                    Err(cause) => {
                        twin.send(TwinCommand::Peer(PeerCommand::Unreachable(cause)));
                        Ok(None)
                    }
                }
            }
            (_, Some(TransferParams::RemoteDecode)) => {
                refuse("do_remote_decode needs a server that was started with --role prefill")
            }
            (_, Some(TransferParams::RemotePrefill(_))) => {
                refuse("do_remote_prefill needs a server that was started with --role decode")
            }
        }
    }
}

impl Leased {
    fn new(
        remote_request_id: String,
        request: &GenerationRequest,
        peer: Option<Arc<Peer>>,
    ) -> Self {
        let digest =
            |submission| has_cache_to_hand_over(submission).then(|| PromptDigest::of(submission));
        let digests = || request.submissions.iter().map(digest).collect();
        let prompts = match request.pictures_memory {
            // Pixels take long to digest.
            Some(_) => tokio::task::block_in_place(digests),
            None => digests(),
        };
        Self {
            remote_request_id,
            prompts,
            peer,
        }
    }

    fn claim(&self, choice: usize, prompt: usize) -> Option<Claim> {
        Some(Claim {
            prompt: self.prompts[prompt].clone()?,
            lease: LeaseId {
                remote_request_id: self.remote_request_id.clone(),
                choice,
            },
        })
    }
}

/// The decode worker computes the last token of every prompt, and all tokens of one that is scored.
pub(crate) fn has_cache_to_hand_over(submission: &Submission) -> bool {
    submission.prompt.len() > 1 && submission.prompt_logprobs.is_none()
}

/// The task outlives a client that hangs up, since the twin holds the blocks until it has ended.
fn plan_fetch(
    twin: &TwinHandle,
    choice: &mut ChoiceRequest,
    peer: Arc<Peer>,
    claim: Claim,
) -> impl Future<Output = ()> + use<> {
    let (room_sender, room) = oneshot::channel();
    choice.handoff = Some(ChoiceHandoff::Fetch(room_sender));
    fetch(twin.clone(), choice.submission.id, peer, claim, room)
}

async fn fetch(
    twin: TwinHandle,
    id: RequestId,
    peer: Arc<Peer>,
    claim: Claim,
    room: oneshot::Receiver<CacheLocation>,
) {
    let result = peer.fetch(&claim, room).await.transpose();
    let is_released = matches!(result, Some(Ok(_)));
    if let Some(result) = result {
        twin.send(TwinCommand::Peer(PeerCommand::FetchEnded(id, result)));
    }
    if !is_released {
        peer.give_up(&claim).await;
    }
}

//! Submits a request as its `kv_transfer_params` ask: to be prefilled for another worker, to go on from another's cache,
//! or whole.
//!
//! Only a request's first choice is handed over. If a prefill worker held the blocks of some choices while it waited for
//! room for the others, a large request would wait for itself.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use twinfer_engine::{CacheLocation, Submission};
use twinfer_scheduler::RequestId;

use crate::answer::AnswerShape;
use crate::api_error::ApiError;
use crate::handle::{
    ChoiceHandoff, GenerationRequest, OutputStream, PeerCommand, TwinCommand, TwinHandle,
};
use crate::peer::{
    Claim, Fetcher, FindError, Lender, PARAMS_FIELD, Peer, PromptDigest, TransferParams, random_id,
};
use crate::response::ResponseOptions;

/// A server's part in a deployment.
pub(crate) enum WorkerRole {
    /// It has all the workers that its requests need.
    Whole,
    Prefill(Lender),
    Decode(Fetcher),
}

/// What becomes of the cache of a request's first choice.
enum Transfer {
    Lend(Claim),
    Fetch(Claim, Arc<Peer>),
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
        let transfer = self.plan_transfer(twin, &mut request, options).await?;
        let (mut choices, outputs) = twin.open(request, received, slots);
        if !matches!(self, Self::Whole) {
            for (index, choice) in choices.iter_mut().enumerate() {
                choice.submission.is_whole = index > 0 || transfer.is_none();
            }
        }
        let first = &mut choices[0];
        let mut fetching = None;
        match transfer {
            Some(Transfer::Lend(claim)) => first.handoff = Some(ChoiceHandoff::Lend(claim)),
            Some(Transfer::Fetch(claim, peer)) => {
                let (room_sender, room) = oneshot::channel();
                first.handoff = Some(ChoiceHandoff::Fetch(room_sender));
                fetching = Some(fetch(twin.clone(), first.submission.id, peer, claim, room));
            }
            None => {}
        }
        twin.send(TwinCommand::Submit(choices));
        // A fetch may fail at once, and the twin must know its request by then.
        if let Some(fetching) = fetching {
            tokio::spawn(fetching);
        }
        Ok(outputs)
    }

    async fn plan_transfer(
        &self,
        twin: &TwinHandle,
        request: &mut GenerationRequest,
        options: &mut ResponseOptions,
    ) -> Result<Option<Transfer>, ApiError> {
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
                request.submissions.truncate(1);
                request.choices_per_prompt = 1;
                Ok(claim_for(remote_request_id, request).map(Transfer::Lend))
            }
            (Self::Decode(fetcher), Some(TransferParams::RemotePrefill(cache))) => {
                match fetcher.find(&cache).await {
                    Ok(peer) => {
                        let claim = claim_for(cache.remote_request_id, request);
                        Ok(claim.map(|claim| Transfer::Fetch(claim, peer)))
                    }
                    Err(FindError::Refused(error)) => Err(error),
                    Err(FindError::Unreachable(cause)) => {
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

fn claim_for(remote_request_id: String, request: &GenerationRequest) -> Option<Claim> {
    let first = &request.submissions[0];
    if !has_cache_to_hand_over(first) {
        return None;
    }
    let prompt = if first.pictures.is_empty() {
        PromptDigest::of(first)
    } else {
        // Pixels take long to digest.
        tokio::task::block_in_place(|| PromptDigest::of(first))
    };
    Some(Claim {
        remote_request_id,
        prompt,
    })
}

/// The decode worker computes the last token of every prompt, and all tokens of one that is scored.
pub(crate) fn has_cache_to_hand_over(submission: &Submission) -> bool {
    submission.prompt.len() > 1 && submission.prompt_logprobs.is_none()
}

/// It outlives a client that hangs up, since the twin holds the blocks until it has ended.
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

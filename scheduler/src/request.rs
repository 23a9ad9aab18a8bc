use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::memory::Holding;
use crate::{BlockHash, Image, Nanos, Rank, RequestId};

/// What a worker does with the requests that it is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// It serves them whole.
    #[default]
    Combined,
    /// It computes their prompts, and holds the result until it has been transferred.
    Prefill,
    /// It is sent the cache of all but the last prompt token, since a GDN state cannot be wound back, and goes on.
    Decode,
}

/// What the scheduler is told about a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NewRequest {
    /// Its name.
    pub id: RequestId,
    /// When the client sent it.
    pub arrival: Nanos,
    /// Prompt tokens.
    pub prompt_len: u32,
    /// The most tokens that it may generate.
    pub max_tokens: u32,
    /// Smaller is more urgent.
    pub priority: i32,
    /// One hash for each leading full block. A block with no hash is taken to be unique to this request.
    pub hashes: Option<Arc<Vec<BlockHash>>>,
    /// The images and video frames in its prompt, in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<Arc<Vec<Image>>>,
}

impl NewRequest {
    /// A request of priority 0 that shares nothing with others.
    pub fn new(id: RequestId, arrival: Nanos, prompt_len: u32, max_tokens: u32) -> Self {
        Self {
            id,
            arrival,
            prompt_len,
            max_tokens,
            priority: 0,
            hashes: None,
            images: None,
        }
    }
}

/// A request as a policy sees it: everything but where it will really stop.
#[derive(Debug)]
pub struct Request {
    pub(crate) new: NewRequest,
    /// Its place among all the requests added.
    pub(crate) serial: u64,
    /// Its place in the queue, while it waits.
    pub(crate) place: (Rank, u64),
    /// Its memory, while it runs.
    pub(crate) holding: Option<Box<Holding>>,
    pub(crate) first_token: Nanos,
    pub(crate) last_token: Nanos,
    pub(crate) output_len: u32,
    /// Tokens computed once every planned step has run.
    pub(crate) computed: u32,
    /// Of those, the tokens whose step has not completed.
    pub(crate) in_flight: u32,
    /// Output tokens that the steps in flight give if every draft is accepted.
    pub(crate) pending: u32,
    /// Steps in flight that give it at least one token.
    pub(crate) pending_steps: u32,
    pub(crate) cached_tokens: u32,
    pub(crate) preemptions: u32,
    /// The last step that had it.
    pub(crate) planned_in: u32,
    /// It has sampled since admission, so drafts exist for it.
    pub(crate) decoding: bool,
    /// It is out of the policy's reach: not yet received, or holding blocks for a transfer.
    pub(crate) parked: bool,
    /// It is gone, and only keeps its slot until its steps in flight complete.
    pub(crate) ended: bool,
}

impl Request {
    pub(crate) fn new(new: NewRequest, serial: u64) -> Self {
        Self {
            new,
            serial,
            place: (Rank::BACK, 0),
            holding: None,
            first_token: Nanos::ZERO,
            last_token: Nanos::ZERO,
            output_len: 0,
            computed: 0,
            in_flight: 0,
            pending: 0,
            pending_steps: 0,
            cached_tokens: 0,
            preemptions: 0,
            planned_in: 0,
            decoding: false,
            parked: false,
            ended: false,
        }
    }

    /// Its name.
    pub fn id(&self) -> RequestId {
        self.new.id
    }

    /// When the client sent it.
    pub fn arrival(&self) -> Nanos {
        self.new.arrival
    }

    /// Prompt tokens.
    pub fn prompt_len(&self) -> u32 {
        self.new.prompt_len
    }

    /// The most tokens that it may generate.
    pub fn max_tokens(&self) -> u32 {
        self.new.max_tokens
    }

    /// Smaller is more urgent.
    pub fn priority(&self) -> i32 {
        self.new.priority
    }

    /// Tokens generated so far.
    pub fn output_len(&self) -> u32 {
        self.output_len
    }

    /// Prompt plus output so far.
    pub fn known(&self) -> u32 {
        self.new.prompt_len + self.output_len
    }

    /// Tokens in its cache once every planned step has run; 0 while it waits.
    pub fn computed(&self) -> u32 {
        self.computed
    }

    /// Whether it still has to compute its prompt (and, after a preemption, its output so far).
    pub fn is_prefilling(&self) -> bool {
        !self.decoding
    }

    /// How often it has been preempted.
    pub fn preemptions(&self) -> u32 {
        self.preemptions
    }

    /// When its first token came out.
    pub fn first_token(&self) -> Option<Nanos> {
        (self.output_len > 0).then_some(self.first_token)
    }

    /// When its latest token came out.
    pub fn last_token(&self) -> Option<Nanos> {
        (self.output_len > 0).then_some(self.last_token)
    }

    /// The images and video frames in its prompt.
    pub fn images(&self) -> &[Image] {
        self.new.images.as_deref().map_or(&[], Vec::as_slice)
    }

    /// From this position on, a step is a decode.
    pub(crate) fn prefill_end(&self) -> u32 {
        self.new.prompt_len.max(self.known() - 1)
    }

    pub(crate) fn shared_hash(&self, block: u32) -> Option<BlockHash> {
        self.new.hashes.as_ref()?.get(block as usize).copied()
    }

    pub(crate) fn hash(&self, block: u32) -> BlockHash {
        self.shared_hash(block)
            .unwrap_or_else(|| BlockHash(!self.serial).then(block.into()))
    }
}

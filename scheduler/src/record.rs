//! The record stream that both twins write and every report reads.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::copy::CopyKind;
use crate::cost::StepShape;
use crate::new_request::{NewRequest, Turn};
use crate::time_split::{Phase, PhaseClock, TimeSplit};
use crate::units::{Nanos, RequestId};

/// Why a request was not served.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Refusal {
    /// No prompt, or no output allowed.
    #[error("the prompt is empty or max_tokens is 0")]
    Empty,
    /// A request with that id is already there.
    #[error("another request has the same id")]
    DuplicateId,
    /// The prompt leaves no room for output.
    #[error("the prompt is not shorter than max_model_len")]
    TooLong,
    /// Even alone, the prompt cannot be held.
    #[error("the prompt needs more blocks than the pool has")]
    LargerThanPool,
    /// Even alone, the request cannot grow any more.
    #[error("the prompt and its output need more blocks than the pool has")]
    OutgrewPool,
    /// The prompt must go in one step, and cannot.
    #[error("the prompt is longer than max_num_batched_tokens, and chunked prefill is off")]
    OverBudget,
    /// It has too many images or frames.
    #[error(
        "the prompt has more images than limit_images_per_prompt, or more frames than limit_frames_per_prompt"
    )]
    TooManyImages,
    /// The policy or the driver turned it away.
    #[error("{0}")]
    Other(String),
}

/// How a request ended: vLLM's finish reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ending {
    /// It reached `max_tokens`.
    Length,
    /// It reached `max_model_len` first.
    ContextFull,
    /// It sampled a stop token.
    Stop,
    /// The client gave up.
    Cancelled,
    /// It was not served, or not to its end.
    Refused(Refusal),
    /// It goes on at another worker. Only the policy of the worker that it leaves sees this.
    Migrated,
}

impl Ending {
    /// Whether the client got a whole answer.
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull | Self::Stop)
    }
}

/// Prompt tokens that had been computed before, but that a request's first admission did not get
/// from any tier of the prefix cache. The rest of what it computed had never been seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheMisses {
    /// Their blocks, or the state at their end, had been evicted.
    pub evicted: u32,
    /// Another worker had them.
    pub other_worker: u32,
    /// Their attention blocks were there, but no GDN state or sliding window had been kept at that
    /// point.
    pub no_state: u32,
}

/// The life of one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestRecord {
    /// The request.
    pub id: RequestId,
    /// When the client sent it.
    pub arrival: Nanos,
    /// When its first token came out.
    pub first_token: Option<Nanos>,
    /// When it ended.
    pub end: Nanos,
    /// Prompt tokens.
    pub prompt_len: u32,
    /// Tokens generated.
    pub output_len: u32,
    /// Prompt tokens that its first admission found in the GPU's prefix cache.
    pub cached_tokens: u32,
    /// Further prompt tokens that it loaded from the lower tiers before that admission.
    pub loaded_tokens: u32,
    /// Those of the loaded tokens that came from the storage tier.
    pub storage_tokens: u32,
    /// How often it was preempted.
    pub preemptions: u32,
    /// How many of those times it was swapped out.
    pub swaps: u32,
    /// How often it moved to another worker.
    pub migrations: u32,
    /// Its priority.
    pub priority: i32,
    /// How it ended.
    pub ending: Ending,
    /// Its class, if it has one.
    pub class: Option<Arc<str>>,
    /// Its place in a conversation, if it is in one.
    pub turn: Option<Turn>,
    /// The worker that it was routed to, or migrated to last, as its cluster counts. In a split
    /// deployment, the one for decode.
    pub worker: Option<u32>,
    /// In a split deployment, the worker that its prompt was routed to.
    pub prefill_worker: Option<u32>,
    /// Where its time went.
    pub time_split: TimeSplit,
    /// Why it found no more in the prefix cache. Only a cluster can tell.
    pub cache_misses: CacheMisses,
}

impl RequestRecord {
    /// A request as a client saw it, with no tokens yet.
    pub fn new(request: &NewRequest, end: Nanos, ending: Ending) -> Self {
        let &NewRequest {
            id,
            arrival,
            prompt_len,
            priority,
            turn,
            ..
        } = request;
        Self {
            id,
            arrival,
            first_token: None,
            end,
            prompt_len,
            output_len: 0,
            cached_tokens: 0,
            loaded_tokens: 0,
            storage_tokens: 0,
            preemptions: 0,
            swaps: 0,
            migrations: 0,
            priority,
            ending,
            class: request.class.clone(),
            turn,
            worker: None,
            prefill_worker: None,
            time_split: PhaseClock::new(Phase::Queue, arrival).split_until(end),
            cache_misses: CacheMisses::default(),
        }
    }

    /// Prompt tokens that no worker had computed before. Those of the prompt's last block always
    /// count, since a request must compute some.
    pub fn never_seen_tokens(&self) -> u32 {
        let misses = self.cache_misses;
        let hit = self.cached_tokens + self.loaded_tokens;
        let seen = hit + misses.evicted + misses.other_worker + misses.no_state;
        self.prompt_len.saturating_sub(seen)
    }

    /// Time to first token, in milliseconds. `None` if no token came out.
    pub fn ttft_ms(&self) -> Option<f64> {
        let first_token = self.first_token?;
        Some((first_token - self.arrival).millis())
    }

    /// Mean time per output token after the first, in milliseconds. `None` with fewer than two
    /// tokens.
    pub fn tpot_ms(&self) -> Option<f64> {
        let first_token = self.first_token?;
        if self.output_len < 2 {
            return None;
        }
        Some((self.end - first_token).millis() / f64::from(self.output_len - 1))
    }

    /// End-to-end latency, in milliseconds.
    pub fn e2el_ms(&self) -> f64 {
        (self.end - self.arrival).millis()
    }
}

/// Tokens that a step gave one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Emitted {
    /// The request.
    pub id: RequestId,
    /// How many of the sampled tokens count: those past the request's end do not.
    pub tokens: u32,
    /// The time since its previous tokens; `None` for its first.
    pub gap: Option<Nanos>,
}

impl Emitted {
    /// Tokens as a client saw them.
    pub fn new(id: RequestId, tokens: u32, gap: Option<Nanos>) -> Self {
        Self { id, tokens, gap }
    }
}

/// How full a scheduler is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// Requests that have a running slot; at most `max_num_seqs`.
    pub running: u32,
    /// Requests in the queue, or waiting on a transfer or a copy.
    pub waiting: u32,
    /// Blocks that requests hold.
    pub used_blocks: u32,
    /// Blocks that nobody holds, cached ones included.
    pub free_blocks: u32,
    /// Those of the free blocks that the prefix cache has content in.
    pub cached_blocks: u32,
    /// Those of the cached blocks that hold GDN states. A separate pool of states does not count.
    pub cached_state_blocks: u32,
    /// Blocks of the host tier that hold anything.
    pub host_blocks: u32,
    /// Those of them that belong to swapped requests.
    pub swapped_blocks: u32,
    /// Blocks of the storage tier that hold anything. A tier that workers share is counted only in
    /// [the load of a batch](crate::Batch::load).
    pub storage_blocks: u32,
}

impl Load {
    /// The share of the pool that requests hold.
    pub fn pool_use(&self) -> f64 {
        f64::from(self.used_blocks) / f64::from(self.used_blocks + self.free_blocks)
    }
}

/// One step on a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepRecord<'a> {
    /// The worker, as its cluster counts.
    pub worker: usize,
    /// When the device began it.
    pub start: Nanos,
    /// When the device finished it.
    pub end: Nanos,
    /// What it computed.
    pub shape: &'a StepShape,
    /// The scheduler just after planning it.
    pub load: Load,
}

impl<'a> StepRecord<'a> {
    /// A step that ran from `start` to `end`.
    pub fn new(worker: usize, start: Nanos, end: Nanos, shape: &'a StepShape, load: Load) -> Self {
        Self {
            worker,
            start,
            end,
            shape,
            load,
        }
    }
}

/// A request's cache on its way from a prefill worker to a decode worker.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferRecord {
    /// From when both workers were ready until it had arrived.
    pub time: Nanos,
    /// For how long it kept the sender's and the receiver's links busy.
    pub busy: [Nanos; 2],
    /// Its size.
    pub bytes: u64,
}

impl TransferRecord {
    /// A transfer that has ended.
    pub fn new(time: Nanos, busy: [Nanos; 2], bytes: u64) -> Self {
        Self { time, busy, bytes }
    }
}

/// A [copy between tiers or workers](crate::CacheCopy) that has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CopyRecord {
    /// The worker that planned it, as its cluster counts.
    pub worker: usize,
    /// Why it was made.
    pub kind: CopyKind,
    /// When the steps that it had to follow had run, so that only its links could hold it up.
    pub ready: Nanos,
    /// When it ended.
    pub end: Nanos,
    /// Its size, over all of the worker's GPUs.
    pub bytes: u64,
    /// How much of that was written to the storage tier or read from it.
    pub storage_bytes: u64,
    /// For how long it kept the GPUs' links busy: to the host, or for a migration to the other worker.
    pub link_busy: Nanos,
    /// For how long it kept the link to the storage tier busy.
    pub storage_busy: Nanos,
    /// For a simulated copy to the GPU, the time that its tokens would have added to the steps.
    pub recompute: Option<Nanos>,
}

impl CopyRecord {
    /// A copy that kept no link busy.
    pub fn new(worker: usize, kind: CopyKind, ready: Nanos, end: Nanos, bytes: u64) -> Self {
        Self {
            worker,
            kind,
            ready,
            end,
            bytes,
            storage_bytes: 0,
            link_busy: Nanos::ZERO,
            storage_busy: Nanos::ZERO,
            recompute: None,
        }
    }
}

//! What a front and its workers say to each other, besides OpenAI's API. Both must be of one release.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinfer_engine::Submission;
use twinfer_scheduler::{
    BlockHash, Config, CopyRecord, Load, Nanos, NewRequest, RequestId, RequestRecord, StepShape,
    TransferRecord,
};

/// An endless response with a [`Report`] on each line.
pub(crate) const REPORTS_ROUTE: &str = "/twinfer/reports";
/// Before the route of a completion. It takes that route's body, and gives a [`Description`].
pub(crate) const DESCRIBE_ROUTE: &str = "/twinfer/describe";
/// Takes a [`CacheablePrompt`], and gives the number of its tokens that are cached.
pub(crate) const CACHED_ROUTE: &str = "/twinfer/cached";
/// Takes a front's id of a request, and cancels that.
pub(crate) const ABANDON_ROUTE: &str = "/twinfer/abandon";
/// Takes a [`WorkloadRequest`], and answers as `/v1/completions` does.
pub(crate) const WORKLOAD_ROUTE: &str = "/twinfer/workload";
/// The id that a front has given a request, under which the worker reports on it.
pub(crate) const FRONT_ID_HEADER: &str = "x-twinfer-request";
/// The longest that a worker goes without a report.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    /// The time on the worker's clock.
    pub(crate) now: Nanos,
    /// Only the first report has it.
    pub(crate) config: Option<Config>,
    /// `None` once the worker has been asked to stop. Its reports end with the last request of a front.
    pub(crate) load: Option<Load>,
    pub(crate) events: Vec<WorkerEvent>,
}

/// Each id is a front's. Only the worker of a measured run has the events without one.
#[derive(Serialize, Deserialize)]
pub(crate) enum WorkerEvent {
    Tokens {
        id: RequestId,
        count: u32,
        /// Empty but in a measured run, whose later turns quote them.
        token_ids: Vec<u32>,
    },
    Transfer(RequestId, TransferRecord),
    Ended(RequestRecord),
    Step {
        start: Nanos,
        end: Nanos,
        shape: StepShape,
        load: Load,
    },
    Copy(CopyRecord),
    CopyStall(Nanos),
}

/// What a router needs to know of a request, which takes a tokenizer to find out.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) request: NewRequest,
    pub(crate) prompt: CacheablePrompt,
}

impl Description {
    pub(crate) fn of(submission: &Submission) -> Self {
        let first_picture = submission.pictures.first();
        let end = first_picture.map_or(submission.prompt.len(), |picture| {
            picture.image().start as usize
        });
        Self {
            request: submission.describe(),
            prompt: CacheablePrompt {
                tokens: submission.prompt[..end].into(),
                salt: submission.cache_salt.clone(),
            },
        }
    }
}

/// A prompt up to its first picture, whose hash only the process that has decoded it knows.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CacheablePrompt {
    tokens: Vec<u32>,
    salt: Option<Arc<str>>,
}

impl CacheablePrompt {
    pub(crate) fn len(&self) -> u32 {
        self.tokens.len() as u32
    }

    /// Under this process's key.
    pub(crate) fn block_hashes(&self, config: &Config) -> Vec<BlockHash> {
        let mut submission = Submission::new(RequestId(0), Nanos::ZERO, self.tokens.clone(), 1);
        submission.cache_salt.clone_from(&self.salt);
        submission.block_hashes_for(config)
    }
}

/// A request of a workload, with its made-up prompt.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkloadRequest {
    pub(crate) request: NewRequest,
    pub(crate) output_len: u32,
    pub(crate) prompt: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kv_transfer_params: Option<serde_json::Value>,
}

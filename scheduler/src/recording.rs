//! A log of every call that a scheduler received, and of what it decided.

use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::config::Config;
use crate::copy::{CopyId, CopyKind};
use crate::migrant::Migrant;
use crate::new_request::NewRequest;
use crate::output::Outcome;
use crate::units::{Nanos, RequestId};

/// What one call of [`Scheduler::plan`](crate::Scheduler::plan) decided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// Each request with its tokens and the tokens already computed, in scheduling order.
    pub scheduled: Vec<(RequestId, u32, u32)>,
    /// The requests taken from the queue.
    pub admitted: Vec<RequestId>,
    /// The requests preempted.
    pub preempted: Vec<RequestId>,
    /// Blocks left free.
    pub free_blocks: u32,
    /// The time until which the policy asked to idle.
    pub idle_until: Option<Nanos>,
    /// Each copy that begins, with its request and its number of blocks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<(RequestId, CopyKind, u32)>,
}

impl Decision {
    pub(crate) fn new(batch: Batch, idle_until: Option<Nanos>) -> Self {
        let scheduled = batch.sequences().map(|sequence| {
            let chunk = sequence.chunk();
            (sequence.id(), chunk.tokens, chunk.start)
        });
        let admitted = batch.sequences().filter(|sequence| sequence.is_admitted());
        let copies = batch
            .table
            .copies
            .plan
            .iter()
            .flat_map(|plan| plan.copies());
        Self {
            copies: copies
                .map(|copy| (copy.request, copy.kind, copy.blocks.len() as u32))
                .collect(),
            scheduled: scheduled.collect(),
            admitted: admitted.map(|sequence| sequence.id()).collect(),
            preempted: batch.table.preempted.clone(),
            free_blocks: batch.load().free_blocks,
            idle_until,
        }
    }
}

/// One call of a scheduler's methods. The names of the variants and fields are the file format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RecordedCall {
    Add(NewRequest),
    Cancel {
        now: Nanos,
        id: RequestId,
    },
    Transferred {
        now: Nanos,
        id: RequestId,
    },
    TransferFailed {
        now: Nanos,
        id: RequestId,
    },
    Copied {
        now: Nanos,
        id: CopyId,
    },
    Migration {
        now: Nanos,
        call: MigrationCall,
    },
    Plan {
        now: Nanos,
        /// The cost model's answers, in the order in which the policy asked.
        estimates: Vec<Nanos>,
        decision: Decision,
    },
    Complete {
        now: Nanos,
        outcome: Outcome,
    },
}

/// What a cluster asks of a worker to move a request to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MigrationCall {
    // Of the worker that it leaves.
    Pause(RequestId),
    Resume(RequestId),
    Release(RequestId),
    // Of the worker that it goes to.
    Offer(Box<Migrant>),
    Withdraw(RequestId),
}

/// Every call that a scheduler received, with the cost model's answers and the decisions made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub(crate) config: Config,
    pub(crate) calls: Vec<RecordedCall>,
}

impl Recording {
    /// The recorded decisions, in order.
    pub fn decisions(&self) -> impl Iterator<Item = &Decision> {
        self.calls.iter().filter_map(|call| match call {
            RecordedCall::Plan { decision, .. } => Some(decision),
            _ => None,
        })
    }
}

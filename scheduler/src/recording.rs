use serde::{Deserialize, Serialize};

use crate::batch::Entry;
use crate::books::Books;
use crate::{
    Config, ConfigError, Nanos, NewRequest, Outcome, Policy, RequestId, Scheduler, StepShape,
};

/// What one call of [`Scheduler::plan`] decided.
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
}

impl Decision {
    pub(crate) fn new(books: &Books, entries: &[Entry], idle_until: Option<Nanos>) -> Self {
        let id = |entry: &Entry| books.request(entry.slot).id();
        Self {
            scheduled: entries
                .iter()
                .map(|entry| (id(entry), entry.chunk.tokens, entry.chunk.start))
                .collect(),
            admitted: entries
                .iter()
                .filter(|entry| entry.admitted)
                .map(id)
                .collect(),
            preempted: books.preempted.clone(),
            free_blocks: books.memory.free_blocks(),
            idle_until,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Add(NewRequest),
    Cancel {
        now: Nanos,
        id: RequestId,
    },
    Transferred {
        now: Nanos,
        id: RequestId,
    },
    Plan {
        now: Nanos,
        estimates: Vec<Nanos>,
        decision: Decision,
    },
    Complete {
        now: Nanos,
        outcome: Outcome,
    },
}

/// Every call that a scheduler received, with the cost model's answers and the decisions made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub(crate) config: Config,
    pub(crate) calls: Vec<Call>,
}

/// The first plan at which a replay parts from its recording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// Plans before it.
    pub step: usize,
    /// What was decided then.
    pub recorded: Decision,
    /// What is decided now.
    pub replayed: Decision,
}

impl Recording {
    /// The recorded decisions, in order.
    pub fn decisions(&self) -> impl Iterator<Item = &Decision> {
        self.calls.iter().filter_map(|call| {
            if let Call::Plan { decision, .. } = call {
                Some(decision)
            } else {
                None
            }
        })
    }

    /// Makes the same calls on a new scheduler under `policy`. `None` means that every decision was the same.
    pub fn replay(&self, policy: Box<dyn Policy>) -> Result<Option<Difference>, ConfigError> {
        let mut scheduler = Scheduler::new(self.config.clone(), policy)?;
        scheduler.start_recording();
        let mut step = 0;
        for call in &self.calls {
            match call {
                Call::Add(request) => scheduler.add(request.clone()),
                Call::Cancel { now, id } => scheduler.cancel(*now, *id),
                Call::Transferred { now, id } => scheduler.transferred(*now, *id),
                Call::Complete { now, outcome } => {
                    // An outcome that fits no batch is passed over, so a damaged file shows as a difference.
                    if scheduler.oldest_batch_len() == Some(outcome.sampled.len()) {
                        scheduler.complete(*now, outcome);
                    }
                }
                Call::Plan {
                    now,
                    estimates,
                    decision: recorded,
                } => {
                    let mut answers = estimates.iter().copied();
                    scheduler.plan(*now, &mut |_: &StepShape| {
                        answers.next().unwrap_or_default()
                    });
                    if let Some(Call::Plan {
                        decision: replayed, ..
                    }) = scheduler.take_last_call()
                        && replayed != *recorded
                    {
                        return Ok(Some(Difference {
                            step,
                            recorded: recorded.clone(),
                            replayed,
                        }));
                    }
                    step += 1;
                }
            }
            scheduler.take_ended().for_each(drop);
            scheduler.take_ready().for_each(drop);
        }
        Ok(None)
    }
}

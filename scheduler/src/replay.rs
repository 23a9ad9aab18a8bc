//! Plays a recording to a new scheduler, and finds the first decision that differs.

use serde::Serialize;

use crate::config_check::ConfigError;
use crate::cost::StepShape;
use crate::eviction::{Eviction, Lru};
use crate::policy::Policy;
use crate::recording::{Decision, RecordedCall, Recording};
use crate::scheduler::Scheduler;
use crate::units::Nanos;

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
    /// Makes the same calls on a new scheduler under `policy`. `None` means that every decision was
    /// the same.
    pub fn replay(&self, policy: Box<dyn Policy>) -> Result<Option<Difference>, ConfigError> {
        self.replay_with_eviction(policy, Box::new(Lru::default()))
    }

    /// The same for a scheduler that had an eviction policy.
    pub fn replay_with_eviction(
        &self,
        policy: Box<dyn Policy>,
        eviction: Box<dyn Eviction>,
    ) -> Result<Option<Difference>, ConfigError> {
        let mut scheduler = Scheduler::with_eviction(self.config.clone(), policy, eviction)?;
        scheduler.start_recording();
        let mut step = 0;
        for call in &self.calls {
            match call {
                RecordedCall::Add(request) => scheduler.add(request.clone()),
                RecordedCall::Cancel { now, id } => scheduler.cancel(*now, *id),
                RecordedCall::Transferred { now, id } => scheduler.finish_transfer(*now, *id),
                RecordedCall::TransferFailed { now, id } => scheduler.give_up_transfer(*now, *id),
                RecordedCall::Copied { now, id } => scheduler.copied(*now, *id),
                RecordedCall::Migration { now, call } => scheduler.migrate(*now, call.clone()),
                RecordedCall::Complete { now, outcome } => {
                    // An outcome that fits no batch is passed over, so that a damaged file shows as
                    // a difference and not as a panic.
                    if scheduler.oldest_batch_len() == Some(outcome.sampled.len()) {
                        scheduler.complete(*now, outcome);
                    }
                }
                RecordedCall::Plan {
                    now,
                    estimates,
                    decision,
                } => {
                    let replayed = plan_with_estimates(&mut scheduler, *now, estimates);
                    if replayed != *decision {
                        return Ok(Some(Difference {
                            step,
                            recorded: decision.clone(),
                            replayed,
                        }));
                    }
                    step += 1;
                }
            }
            drop(scheduler.take_ended());
            scheduler.take_ready_for_transfer();
            scheduler.take_copies();
            scheduler.table.migrations.updates.clear();
        }
        Ok(None)
    }
}

/// Plans a step on a scheduler that is recording, with `estimates` in place of the cost model.
fn plan_with_estimates(scheduler: &mut Scheduler, now: Nanos, estimates: &[Nanos]) -> Decision {
    let mut estimates = estimates.iter().copied();
    let mut cost = |_: &StepShape| estimates.next().unwrap_or_default();
    scheduler.plan(now, &mut cost);
    match scheduler.take_recorded_calls().pop() {
        Some(RecordedCall::Plan { decision, .. }) => decision,
        _ => unreachable!("a scheduler that is recording logs every plan"),
    }
}

//! One simulation of a sweep.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::metrics::{Keep, Run};
use crate::scenario::Deployment;
use crate::twins::{annotate, simulate_quietly};
use crate::workload::Workload;

/// What a simulation is for.
#[derive(Clone, Copy, PartialEq, Hash, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// A point's figures alone, by which it is ranked.
    Ranking,
    /// A point's result, which gets its interval and its evidence.
    Result,
}

/// What one simulation runs.
pub(super) struct Case {
    /// Its scenario has the workload's settings, as they were before it was lengthened.
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    pub(super) lengthened_by: u32,
}

impl Case {
    /// With `workload` lengthened so many `times`.
    pub(super) fn new(mut deployment: Deployment, workload: &Workload, times: u32) -> Self {
        deployment.scenario.workload = workload.settings().clone();
        Self {
            deployment,
            workload: workload.lengthened(times),
            lengthened_by: times,
        }
    }

    pub(super) fn simulate(&self, purpose: Purpose, keep: Keep) -> Result<Run> {
        let mut run = simulate_quietly(&self.deployment, &self.workload, keep)?;
        if purpose == Purpose::Result {
            annotate(&mut run.summary, &self.deployment, &self.workload)?;
        }
        Ok(run)
    }
}

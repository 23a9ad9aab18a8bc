//! A simulation that only asks whether a load is taken, and stops once it clearly is not.

use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Arrival, Emitted, Observer, RequestRecord};

use super::backlog::{Backlog, QueueFigures};
use super::misses::Misses;
use crate::error::Result;
use crate::scenario::Deployment;
use crate::twins::simulate_for;
use crate::workload::Workload;

/// Where chance decides the number of requests, a run is taken to have at most this many times its expected number.
const COUNT_SLACK: f64 = 1.25;
// A queue plainly diverges if it holds this share of the whole run, and requests wait this many times their service.
const DIVERGING_SHARE: f64 = 0.25;
const DIVERGING_WAIT: f64 = 4.0;

/// When a probe stops before its end. It also does if its queue plainly diverges.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct StopRule {
    /// The share of the requests that must meet the SLO.
    pub(super) attainment: f64,
    /// It stops once the misses alone would keep the mean of so many such runs below that share.
    pub(super) runs_to_fail: Option<u32>,
    /// It stops at this [excess of misses](Misses::worst_excess), from which a run is unlikely to recover.
    pub(super) max_excess: Option<f64>,
}

/// What a probe shows that has run to its end.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Probe {
    /// Those after the warm-up.
    pub(super) requests: f64,
    pub(super) attainment: Option<f64>,
    pub(super) worst_class_attainment: Option<f64>,
    pub(super) worst_excess: f64,
    pub(super) queue: QueueFigures,
}

/// `None` if it was stopped.
pub(super) fn probe(
    deployment: &Deployment,
    workload: &Workload,
    rule: StopRule,
) -> Result<Option<Probe>> {
    let mut judge = Judge::new(deployment, workload, rule);
    simulate_for(deployment, workload, &mut judge)?;
    tracing::debug!(
        requests = judge.requests,
        stopped = judge.is_done(),
        rate = workload.offered_rate(),
        clients = workload.num_clients(),
        "probed {}",
        deployment.scenario.topology()
    );
    if judge.is_done() {
        return Ok(None);
    }
    Ok(Some(Probe {
        requests: judge.requests as f64,
        attainment: judge.misses.attainment(),
        worst_class_attainment: judge.misses.worst_class_attainment(),
        worst_excess: judge.misses.worst_excess(),
        queue: judge.backlog.figures(),
    }))
}

/// `None` if that depends on how fast they are served.
fn most_requests(workload: &Workload) -> Option<f64> {
    let slack = if workload.has_exact_count() {
        1.0
    } else {
        COUNT_SLACK
    };
    let expected = workload.expected_requests();
    (expected > 0.0).then_some(slack * expected)
}

/// Of the tokens, it needs only each request's first.
struct Judge {
    misses: Misses,
    backlog: Backlog,
    requests: u64,
    max_misses: Option<u64>,
    max_excess: Option<f64>,
    max_open: Option<u64>,
}

impl Judge {
    fn new(deployment: &Deployment, workload: &Workload, rule: StopRule) -> Self {
        let clients = workload.num_clients();
        let mut max_misses = None;
        let mut max_open = None;
        if let Some(requests) = most_requests(workload) {
            let allowed = (1.0 - rule.attainment) * requests;
            max_misses = rule
                .runs_to_fail
                .map(|runs| (allowed * f64::from(runs)).ceil() as u64);
            // A closed loop's queue cannot outgrow its clients.
            if clients.is_none() {
                max_open = Some((DIVERGING_SHARE * requests) as u64);
            }
        }
        Self {
            misses: Misses::new(&deployment.scenario, rule.attainment, clients.unwrap_or(0)),
            backlog: Backlog::default(),
            requests: 0,
            max_misses,
            max_excess: rule.max_excess,
            max_open,
        }
    }
}

impl Observer for Judge {
    fn sent(&mut self, arrival: &Arrival) {
        self.backlog.sent(arrival);
        if self.misses.sent(arrival) {
            self.requests += 1;
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        for first in emitted.iter().filter(|tokens| tokens.gap.is_none()) {
            self.misses.first_token(first.id);
        }
    }

    fn can_skip(&self) -> bool {
        true
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.backlog.ended(record);
        self.misses.ended(record);
    }

    fn is_done(&self) -> bool {
        let has_missed = self.max_misses.is_some_and(|max| self.misses.total() > max);
        let is_hopeless = self
            .max_excess
            .is_some_and(|max| self.misses.worst_excess() > max);
        let is_backed_up = self
            .max_open
            .is_some_and(|max| self.backlog.num_open() > max);
        has_missed || is_hopeless || (is_backed_up && self.backlog.waits_over(DIVERGING_WAIT))
    }
}

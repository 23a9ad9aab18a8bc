//! Whether one deployment keeps up one load within the SLO.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

use super::bound::max_request_rate;
use super::capacity::Taken;
use super::delegation::{Question, delegate};
use super::evaluator::Evaluator;
use super::load_axis::LoadAxis;
use super::point::mean;
use super::probe::{Probe, StopRule, probe};
use super::run_length::{Effort, Queue, share_of_fewest_requests};
use crate::error::{Error, Result};
use crate::scenario::{Deployment, Slo};
use crate::workload::Workload;

/// No run is lengthened beyond this many requests.
const MAX_LENGTHENED_REQUESTS: f64 = 1e7;
/// Once users wait this many times as long as they are served, the batches are full, and more only join the queue.
const SATURATED_WAIT: f64 = 2.0;

/// What stands for the workload's own load among those of the ladder.
const OWN_LOAD: f64 = 0.0;

/// A probe for each seed. `None` if one was stopped.
type Probes = Option<Vec<Probe>>;

/// What the runs of one load show.
enum Verdict {
    KeptUp(Taken),
    Missed,
    /// No run can tell, for this reason.
    Undecidable(String),
}

/// A deployment with a workload whose load can be turned up.
pub(super) struct Trial<'a> {
    pub(super) evaluator: &'a Evaluator,
    pub(super) axis: LoadAxis,
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    /// By the bits of the load, and the lengthening.
    probed: RefCell<HashMap<(u64, u32), Probes>>,
    max_request_rate: OnceCell<f64>,
}

impl<'a> Trial<'a> {
    pub(super) fn new(
        evaluator: &'a Evaluator,
        axis: LoadAxis,
        deployment: Deployment,
        workload: Workload,
    ) -> Self {
        Self {
            evaluator,
            axis,
            deployment,
            workload,
            probed: RefCell::default(),
            max_request_rate: OnceCell::new(),
        }
    }

    /// For the workload as it is.
    pub(super) fn at_own_load(evaluator: &'a Evaluator, deployment: Deployment) -> Result<Self> {
        let workload = Workload::new(&deployment.scenario)?;
        let axis = match workload.num_clients() {
            Some(_) => LoadAxis::Users,
            None => LoadAxis::Rate,
        };
        Ok(Self::new(evaluator, axis, deployment, workload))
    }

    /// By the cost model and the mean lengths. `None` for a step cost of the user's, and for users, whose number
    /// depends on latency too.
    pub(super) fn max_request_rate(&self) -> Option<f64> {
        if self.axis == LoadAxis::Users || self.deployment.scenario.has_own_step_cost() {
            return None;
        }
        let attainment = self.evaluator.grid.attainment;
        let find = || max_request_rate(&self.deployment, self.workload.mean_lengths(), attainment);
        Some(*self.max_request_rate.get_or_init(find))
    }

    pub(super) fn workload_at(&self, rung: i32) -> Result<Workload> {
        self.axis.apply(&self.workload, self.axis.load_at(rung))
    }

    /// Runs are lengthened until their queue is steady or diverges. With `max_excess`, a load is also given up when its
    /// misses make it unlikely.
    pub(super) fn take(
        &self,
        rung: i32,
        effort: Effort,
        max_excess: Option<f64>,
    ) -> Result<Option<Taken>> {
        let workload = self.workload_at(rung)?;
        match self.judge(&workload, self.axis.load_at(rung), effort, max_excess)? {
            Verdict::KeptUp(taken) => Ok(Some(taken)),
            Verdict::Missed => Ok(None),
            Verdict::Undecidable(reason) => {
                Err(Error::no_result(format!("it has no most load: {reason}")))
            }
        }
    }

    /// The same for the workload as it is. What no run can tell counts as not kept up.
    pub(super) fn take_own_load(
        &self,
        effort: Effort,
        max_excess: Option<f64>,
    ) -> Result<Option<Taken>> {
        match self.judge(&self.workload, OWN_LOAD, effort, max_excess)? {
            Verdict::KeptUp(taken) => Ok(Some(taken)),
            Verdict::Missed | Verdict::Undecidable(_) => Ok(None),
        }
    }

    fn judge(
        &self,
        workload: &Workload,
        load: f64,
        effort: Effort,
        max_excess: Option<f64>,
    ) -> Result<Verdict> {
        let grid = &self.evaluator.grid;
        let mut times = effort.first_lengthening(workload, grid.attainment, grid.seeds);
        loop {
            let Some(probes) = self.probes(workload, load, times, max_excess)? else {
                return Ok(Verdict::Missed);
            };
            let attainment = lowest_attainment(&probes);
            let is_telling = probes
                .iter()
                .all(|probe| share_of_fewest_requests(probe) >= 1.0);
            if is_telling && attainment < grid.attainment {
                return Ok(Verdict::Missed);
            }
            let queues = probes
                .iter()
                .map(|probe| effort.judge_queue(probe, workload));
            match queues.fold(Queue::Steady, worse) {
                Queue::Diverging => return Ok(Verdict::Missed),
                Queue::Unknown(factor) => match longer(times, factor, &probes[0], workload) {
                    Some(longer) => times = longer,
                    None => {
                        return Ok(Verdict::Undecidable(format!(
                            "no run of up to {MAX_LENGTHENED_REQUESTS} requests reaches a steady queue; \
                             search with fewer replicas, or shorten workload.think_time_s or workload.warmup_s"
                        )));
                    }
                },
                Queue::Steady if self.has_unlimited_users(&probes[0]) => {
                    let reason = "further users only wait in the queue, which the SLO does not limit; set slo.ttft_ms";
                    return Ok(Verdict::Undecidable(reason.into()));
                }
                Queue::Steady => {
                    let excesses = probes.iter().map(|probe| probe.worst_excess);
                    return Ok(Verdict::KeptUp(Taken {
                        lengthened_by: times,
                        attainment,
                        worst_excess: excesses.fold(0.0, f64::max),
                    }));
                }
            }
        }
    }

    /// Whether a short run already has an excess of misses over `max_excess`, or a queue that plainly diverges.
    pub(super) fn is_hopeless(&self, rung: i32, max_excess: f64) -> Result<bool> {
        self.is_hopeless_for(&self.workload_at(rung)?, max_excess)
    }

    pub(super) fn is_hopeless_at_own_load(&self, max_excess: f64) -> Result<bool> {
        self.is_hopeless_for(&self.workload, max_excess)
    }

    fn is_hopeless_for(&self, workload: &Workload, max_excess: f64) -> Result<bool> {
        let grid = &self.evaluator.grid;
        let times = Effort::ROUGH.first_lengthening(workload, grid.attainment, grid.seeds);
        let rule = StopRule {
            attainment: grid.attainment,
            runs_to_fail: None,
            max_excess: Some(max_excess),
        };
        Ok(self.probe_seeds(workload, times, rule)?.is_none())
    }

    fn probes(
        &self,
        workload: &Workload,
        load: f64,
        times: u32,
        max_excess: Option<f64>,
    ) -> Result<Probes> {
        let key = (load.to_bits(), times);
        if let Some(probes) = self.probed.borrow().get(&key) {
            return Ok(probes.clone());
        }
        let rule = StopRule {
            attainment: self.evaluator.grid.attainment,
            runs_to_fail: Some(self.evaluator.grid.seeds),
            max_excess,
        };
        let probes = self.probe_seeds(workload, times, rule)?;
        // A run that was given up might have recovered.
        if probes.is_some() || max_excess.is_none() {
            self.probed.borrow_mut().insert(key, probes.clone());
        }
        Ok(probes)
    }

    fn probe_seeds(&self, workload: &Workload, times: u32, rule: StopRule) -> Result<Probes> {
        let mut probes = Vec::new();
        for nth in 0..self.evaluator.grid.seeds {
            let case = self
                .evaluator
                .case(&self.deployment, workload, nth, times)?;
            let run = || match delegate(&case, Question::Probe(rule)) {
                Some(probe) => Ok(probe),
                None => probe(&case.deployment, &case.workload, rule),
            };
            match self.evaluator.recall_or(&case, format!("{rule:?}"), run)? {
                Some(probe) => probes.push(probe),
                None => return Ok(None),
            }
        }
        Ok(Some(probes))
    }

    /// An SLO that does not count the time in the queue is met by any number of users, once the batches are full.
    fn has_unlimited_users(&self, probe: &Probe) -> bool {
        let scenario = &self.deployment.scenario;
        let limits_waiting = |slo: &Slo| slo.ttft_ms.is_some() || slo.e2el_ms.is_some();
        let is_limited = limits_waiting(scenario.slo())
            || scenario
                .classes
                .iter()
                .any(|class| limits_waiting(&class.slo))
            || scenario.workload().timeout_s.is_some();
        let is_saturated = probe.queue.waiting_s > SATURATED_WAIT * probe.queue.served_s;
        self.axis == LoadAxis::Users && is_saturated && !is_limited
    }
}

/// As a [`PointResult`](super::PointResult) has it, or 0 if no request had bounds.
fn lowest_attainment(probes: &[Probe]) -> f64 {
    let over_seeds = |share: fn(&Probe) -> Option<f64>| {
        let shares: Option<Vec<f64>> = probes.iter().map(share).collect();
        Some(mean(&shares?))
    };
    let of_all = over_seeds(|probe| probe.attainment).unwrap_or(0.0);
    of_all.min(over_seeds(|probe| probe.worst_class_attainment).unwrap_or(1.0))
}

fn worse(one: Queue, other: Queue) -> Queue {
    match (one, other) {
        (Queue::Diverging, _) | (_, Queue::Diverging) => Queue::Diverging,
        (Queue::Unknown(one), Queue::Unknown(other)) => Queue::Unknown(one.max(other)),
        (Queue::Steady, queue) | (queue, Queue::Steady) => queue,
    }
}

/// The lengthening that follows `times`, at which `probe` ran. `None` if that run would be too long.
fn longer(times: u32, factor: f64, probe: &Probe, workload: &Workload) -> Option<u32> {
    let longer = (f64::from(times) * factor).ceil();
    let expected = longer * workload.expected_requests();
    let requests = expected.max(factor * probe.queue.conversations);
    let is_too_long = requests > MAX_LENGTHENED_REQUESTS || longer > f64::from(u32::MAX);
    (!is_too_long).then_some(longer as u32)
}

//! The `mlfq` policy, after FastServe: Wu et al., "Fast Distributed Inference Serving for Large
//! Language Models" (arXiv:2305.05920).

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::interface::Policy;
use crate::blocked::Blocked;
use crate::config::Role;
use crate::cost::StepShape;
use crate::options::positive;
use crate::output::NewTokens;
use crate::rank::Rank;
use crate::record::RequestRecord;
use crate::request::Request;
use crate::step::Step;
use crate::units::{Nanos, RequestId};

/// The queue is searched for starving requests this often within `starvation_ms`.
const STARVATION_CHECKS: f64 = 8.0;

/// A skip-join multi-level feedback queue, which favours short jobs without knowing their lengths.
/// A request joins the first level whose quantum covers its prefill, and sinks a level whenever it
/// has run for a quantum. A waiting request preempts one of a lower level. FastServe swaps that one
/// out, as [`PreemptionMode::Swap`](crate::PreemptionMode::Swap) does here.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mlfq {
    /// The quantum of the top level. Each level has twice that of the one above.
    #[serde(deserialize_with = "positive")]
    pub quantum_ms: f64,
    /// A request that has waited this long goes to the top level.
    #[serde(deserialize_with = "positive")]
    pub starvation_ms: f64,
    #[serde(skip)]
    jobs: FxHashMap<RequestId, Job>,
    /// Requests whose prefill has yet to be estimated.
    #[serde(skip)]
    newcomers: Vec<RequestId>,
    #[serde(skip)]
    next_starvation_check: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
struct Job {
    /// 0 is the top.
    level: u32,
    /// How long it has run on that level.
    used: Nanos,
    /// Its arrival, its last admission or its last token.
    last_served: Nanos,
    /// Whether its last admission began a copy to the GPU, and it has had no token since.
    is_loading: bool,
}

impl Default for Mlfq {
    fn default() -> Self {
        Self {
            quantum_ms: 500.0,
            starvation_ms: 60_000.0,
            jobs: FxHashMap::default(),
            newcomers: Vec::new(),
            next_starvation_check: Nanos::ZERO,
        }
    }
}

impl Policy for Mlfq {
    fn on_arrival(&mut self, request: &Request) {
        self.job(request.id()).last_served = request.arrival();
        self.newcomers.push(request.id());
    }

    fn on_tokens(&mut self, tokens: NewTokens) {
        for (request, _) in tokens {
            let quantum = self.quantum(self.level(request));
            let now = request.last_token().unwrap_or_default();
            let job = self.job(request.id());
            // The wait for a copy is no service.
            if !std::mem::take(&mut job.is_loading) {
                job.used += now - job.last_served;
            }
            job.last_served = now;
            if job.used >= quantum {
                job.level += 1;
                job.used = Nanos::ZERO;
            }
        }
    }

    fn on_finish(&mut self, record: &RequestRecord) {
        self.jobs.remove(&record.id);
    }

    fn rank(&self, request: &Request) -> Rank {
        self.level(request).into()
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        let lowest = step.running().max_by_key(|request| self.level(request));
        lowest.map(Request::id)
    }

    fn plan(&mut self, step: &mut Step) {
        self.place_newcomers(step);
        self.promote_starving(step);
        step.advance_running(self);
        if step.preempted().is_empty() {
            self.admit_and_preempt(step);
        }
    }
}

impl Mlfq {
    fn job(&mut self, id: RequestId) -> &mut Job {
        self.jobs.entry(id).or_default()
    }

    fn level(&self, request: &Request) -> u32 {
        self.jobs.get(&request.id()).map_or(0, |job| job.level)
    }

    fn quantum(&self, level: u32) -> Nanos {
        Nanos::from_millis(self.quantum_ms * f64::from(level).exp2())
    }

    fn place_newcomers(&mut self, step: &mut Step) {
        for id in std::mem::take(&mut self.newcomers) {
            let Some(request) = step.request(id) else {
                // With `scheduler_recv_interval`, it may have yet to join the queue.
                if self.jobs.contains_key(&id) {
                    self.newcomers.push(id);
                }
                continue;
            };
            let prefill_time = step.estimate(&StepShape::of_prefill(step.uncached(request)));
            let covers_prefill = |&level: &u32| self.quantum(level) >= prefill_time;
            let level = (0..).find(covers_prefill).unwrap_or(u32::MAX);
            self.job(id).level = level;
            let _ = step.rerank(id, level.into());
        }
    }

    fn promote_starving(&mut self, step: &mut Step) {
        let now = step.now();
        if now < self.next_starvation_check {
            return;
        }
        self.next_starvation_check =
            now + Nanos::from_millis(self.starvation_ms / STARVATION_CHECKS);
        let patience = Nanos::from_millis(self.starvation_ms);
        for request in step.waiting() {
            let job = self.job(request.id());
            if now - job.last_served >= patience {
                job.level = 0;
                job.used = Nanos::ZERO;
            }
        }
        step.rerank_waiting(self);
    }

    fn admit_and_preempt(&mut self, step: &mut Step) {
        while step.budget() > 0
            && let Some(head) = step.head()
        {
            let id = head.id();
            let level = self.level(head);
            match step.admit(id, u32::MAX) {
                Ok(tokens) => {
                    let job = self.job(id);
                    job.last_served = step.now();
                    job.is_loading = tokens == 0 && step.config().role != Role::Decode;
                }
                Err(Blocked::Seats | Blocked::Memory) if self.preempt_below(level, step) => {}
                Err(_) => return,
            }
        }
    }

    /// Returns whether there was a running request below `level` that could be preempted.
    fn preempt_below(&self, level: u32, step: &mut Step) -> bool {
        match self.victim(step) {
            Some(victim) if self.jobs[&victim].level > level => step.preempt(victim, self).is_ok(),
            _ => false,
        }
    }
}

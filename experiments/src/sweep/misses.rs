//! Counts a run's misses of the SLO as soon as they are certain.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use twinfer_scheduler::{Arrival, Nanos, RequestId, RequestRecord};

use crate::scenario::{Scenario, Slo};

/// Covers the rounding of a deadline to nanoseconds.
const DEADLINE_GRACE: Nanos = Nanos(1000);

/// Of the requests that have bounds and are sent after the warm-up.
#[derive(Clone, Copy, Default)]
struct Count {
    sent: u64,
    missed: u64,
}

impl Count {
    fn attainment(self) -> Option<f64> {
        (self.sent > 0).then(|| (self.sent - self.missed) as f64 / self.sent as f64)
    }
}

struct Class {
    slo: Slo,
    warmup: Nanos,
    count: Count,
}

struct Undecided {
    class: usize,
    has_first_token: bool,
}

/// What is due.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Deadline {
    FirstToken,
    LastToken,
}

/// Once all requests have ended, its shares are those of the run's summary.
pub(super) struct Misses {
    /// The scenario's classes, and last the requests that are in none of them.
    classes: Vec<Class>,
    class_by_name: FxHashMap<Arc<str>, usize>,
    all: Count,
    /// The open requests that may still meet their bounds.
    undecided: FxHashMap<RequestId, Undecided>,
    deadlines: BinaryHeap<Reverse<(Nanos, RequestId, Deadline)>>,
    /// The share of the requests that may miss.
    allowed_share: f64,
    /// The clients of a closed loop all start at once, so their first misses say nothing of the rest of the run.
    clients: u32,
    worst_excess: f64,
}

impl Misses {
    pub(super) fn new(scenario: &Scenario, attainment: f64, clients: u32) -> Self {
        let names = scenario.classes.iter().map(|class| &class.name);
        let class = |name: Option<&str>| Class {
            slo: scenario.slo_of(name),
            warmup: scenario.warmup_of(name),
            count: Count::default(),
        };
        let mut classes: Vec<Class> = names.clone().map(|name| class(Some(name))).collect();
        classes.push(class(None));
        Self {
            classes,
            class_by_name: names.cloned().zip(0..).collect(),
            all: Count::default(),
            undecided: FxHashMap::default(),
            deadlines: BinaryHeap::new(),
            allowed_share: 1.0 - attainment,
            clients,
            worst_excess: 0.0,
        }
    }

    /// Returns whether the request was sent after the warm-up.
    pub(super) fn sent(&mut self, arrival: &Arrival) -> bool {
        let request = &arrival.request;
        self.count_overdue(request.arrival);
        let listed = request
            .class
            .as_ref()
            .and_then(|name| self.class_by_name.get(name));
        let place = listed.copied().unwrap_or(self.classes.len() - 1);
        let class = &mut self.classes[place];
        if request.arrival < class.warmup {
            return false;
        }
        if !class.slo.has_bounds() {
            return true;
        }
        class.count.sent += 1;
        self.all.sent += 1;
        let undecided = Undecided {
            class: place,
            has_first_token: false,
        };
        self.undecided.insert(request.id, undecided);
        for (deadline, bound_ms) in [
            (Deadline::FirstToken, class.slo.ttft_ms),
            (
                Deadline::LastToken,
                longest_latency_ms(&class.slo, arrival.output_len),
            ),
        ] {
            if let Some(ms) = bound_ms {
                let time = request.arrival + Nanos::from_millis(ms) + DEADLINE_GRACE;
                self.deadlines.push(Reverse((time, request.id, deadline)));
            }
        }
        true
    }

    pub(super) fn first_token(&mut self, id: RequestId) {
        if let Some(request) = self.undecided.get_mut(&id) {
            request.has_first_token = true;
        }
    }

    pub(super) fn ended(&mut self, record: &RequestRecord) {
        if let Some(request) = self.undecided.remove(&record.id)
            && !self.classes[request.class].slo.is_met_by(record)
        {
            self.add_miss(request.class);
        }
    }

    pub(super) fn total(&self) -> u64 {
        self.all.missed
    }

    /// The most by which the misses, of all requests or of a class, have been above their allowance. Its unit is the
    /// standard deviation that independent misses would have.
    pub(super) fn worst_excess(&self) -> f64 {
        self.worst_excess
    }

    pub(super) fn attainment(&self) -> Option<f64> {
        self.all.attainment()
    }

    pub(super) fn worst_class_attainment(&self) -> Option<f64> {
        let listed = &self.classes[..self.classes.len() - 1];
        let shares = listed.iter().filter_map(|class| class.count.attainment());
        shares.reduce(f64::min)
    }

    fn count_overdue(&mut self, now: Nanos) {
        while let Some(&Reverse((time, id, deadline))) = self.deadlines.peek()
            && time < now
        {
            self.deadlines.pop();
            let Entry::Occupied(request) = self.undecided.entry(id) else {
                continue;
            };
            if deadline == Deadline::LastToken || !request.get().has_first_token {
                let class = request.remove().class;
                self.add_miss(class);
            }
        }
    }

    fn add_miss(&mut self, class: usize) {
        self.all.missed += 1;
        self.classes[class].count.missed += 1;
        self.worst_excess = self.worst_excess.max(self.excess(self.all));
        let is_listed = class < self.class_by_name.len();
        if is_listed {
            let of_class = self.excess(self.classes[class].count);
            self.worst_excess = self.worst_excess.max(of_class);
        }
    }

    fn excess(&self, count: Count) -> f64 {
        let allowed = (self.allowed_share * count.sent as f64).max(1.0);
        (count.missed as f64 - f64::from(self.clients) - allowed) / allowed.sqrt()
    }
}

/// A request that takes longer than this has missed a bound, whenever its first token came.
fn longest_latency_ms(slo: &Slo, output_len: u32) -> Option<f64> {
    let later_tokens = f64::from(output_len.saturating_sub(1));
    let both = slo.ttft_ms.zip(slo.tpot_ms);
    let by_tokens = both.map(|(ttft, tpot)| ttft + tpot * later_tokens);
    [by_tokens, slo.e2el_ms]
        .into_iter()
        .flatten()
        .reduce(f64::min)
}

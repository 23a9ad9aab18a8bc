//! The `vtc` policy, after Sheng et al., "Fairness in Serving Large Language Models"
//! (arXiv:2401.00588).

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::interface::Policy;
use crate::options::{not_negative, positive_values};
use crate::output::NewTokens;
use crate::record::RequestRecord;
use crate::request::Request;
use crate::step::Step;
use crate::units::{Nanos, RequestId};

/// Past this many counters, those that a lift would overwrite anyway are dropped.
const MAX_COUNTERS: usize = 1 << 16;

/// Virtual Token Counter: each class has a counter of the tokens that it has been served, and the
/// class with the smallest is admitted next. Each worker counts for itself.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Vtc {
    /// What a prompt token counts.
    #[serde(deserialize_with = "not_negative")]
    pub input_cost: f64,
    /// What a generated token counts.
    #[serde(deserialize_with = "not_negative")]
    pub output_cost: f64,
    /// The share of each class that is not to have 1.
    #[serde(deserialize_with = "positive_values")]
    pub weights: BTreeMap<String, f64>,
    #[serde(skip)]
    counters: BTreeMap<String, f64>,
    /// The requests that have never been admitted, for each class that has any.
    #[serde(skip)]
    backlogs: BTreeMap<String, BTreeSet<(Nanos, RequestId)>>,
    /// The class whose backlog emptied last.
    #[serde(skip)]
    last_to_leave: String,
}

impl Default for Vtc {
    fn default() -> Self {
        Self {
            input_cost: 1.0,
            output_cost: 2.0,
            weights: BTreeMap::new(),
            counters: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            last_to_leave: String::new(),
        }
    }
}

impl Policy for Vtc {
    /// A class that has been away is lifted to the others' level, so it cannot save service up.
    fn on_arrival(&mut self, request: &Request) {
        let class = request.class();
        if !self.backlogs.contains_key(class) {
            let level = self.counter(self.least_served().unwrap_or(&self.last_to_leave));
            if self.counters.len() > MAX_COUNTERS {
                self.counters.retain(|_, counter| *counter >= level);
            }
            self.counters
                .insert(class.into(), self.counter(class).max(level));
        }
        let backlog = self.backlogs.entry(class.into()).or_default();
        backlog.insert((request.arrival(), request.id()));
    }

    fn on_tokens(&mut self, tokens: NewTokens) {
        for (request, count) in tokens {
            self.charge(request.class(), self.output_cost * f64::from(count));
        }
    }

    fn on_finish(&mut self, record: &RequestRecord) {
        let class = record.class.as_deref().unwrap_or_default();
        self.leave_backlog(class, record.arrival, record.id);
    }

    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if !step.preempted().is_empty() {
            return;
        }
        while let Some(request) = self.next_to_admit(step) {
            let id = request.id();
            let arrival = request.arrival();
            let class = request.class().to_owned();
            let prompt_cost = self.input_cost * f64::from(request.prompt_len());
            // One that runs already was admitted while `fcfs` had taken over.
            if request.is_waiting() && step.admit(id, u32::MAX).is_err() {
                return;
            }
            if self.leave_backlog(&class, arrival, id) {
                self.charge(&class, prompt_cost);
            }
        }
    }
}

impl Vtc {
    /// A preempted request has been paid for, and goes first.
    fn next_to_admit<'a>(&self, step: &'a Step) -> Option<&'a Request> {
        let head = step.head()?;
        if head.preemptions() > 0 {
            return Some(head);
        }
        let &(_, oldest) = self.backlogs[self.least_served()?].first()?;
        Some(step.request(oldest).unwrap_or(head))
    }

    fn least_served(&self) -> Option<&String> {
        let classes = self.backlogs.keys();
        classes.min_by(|a, b| self.counter(a).total_cmp(&self.counter(b)))
    }

    fn counter(&self, class: &str) -> f64 {
        self.counters.get(class).copied().unwrap_or(0.0)
    }

    fn charge(&mut self, class: &str, cost: f64) {
        if let Some(counter) = self.counters.get_mut(class) {
            *counter += cost / self.weights.get(class).unwrap_or(&1.0);
        }
    }

    /// Returns whether the request was in its class's backlog.
    fn leave_backlog(&mut self, class: &str, arrival: Nanos, id: RequestId) -> bool {
        let Some(backlog) = self.backlogs.get_mut(class) else {
            return false;
        };
        let was_there = backlog.remove(&(arrival, id));
        if backlog.is_empty() {
            self.backlogs.remove(class);
            self.last_to_leave = class.into();
        }
        was_there
    }
}

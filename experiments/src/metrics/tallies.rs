//! Sorts a run's requests into their classes, and leaves the warm-up out.

use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use twinfer_scheduler::{
    Arrival, Emitted, Membership, Nanos, Observer, RequestId, RequestRecord, SteadyTokens,
};

use super::fairness::{Service, fair_shares, jain_index};
use super::summary::Summary;
use super::tally::Tally;
use crate::scenario::{MAX_CLASSES, Scenario, Slo};

/// As an observer it follows requests and the warm-up's tokens alone, which is the least that will do.
pub(crate) struct Tallies {
    all: Tally,
    classes: IndexMap<Arc<str>, ClassTally>,
    /// The scenario's own come first among them.
    num_listed: usize,
    /// Those of requests whose class the scenario does not list.
    common_slo: Slo,
    common_warmup: Nanos,
    /// The open requests that do not simply count towards `all`.
    accounts: FxHashMap<RequestId, Account>,
    /// What each open request of the warm-up has been sent.
    warm_up_outputs: FxHashMap<RequestId, Vec<Emitted>>,
    /// For each worker, the classes of the requests that its last step skipped over.
    steady_classes: Vec<SteadyClasses>,
    stream_interval: u32,
    num_gpus: u32,
    price_per_hour: Option<f64>,
}

#[derive(Clone, Default)]
struct SteadyClasses {
    /// That of the step which has been counted.
    membership: Membership,
    /// Each class that has any, by its place, and how many it has.
    counts: Vec<(usize, u32)>,
}

struct ClassTally {
    tally: Tally,
    slo: Slo,
    services: Vec<Service>,
}

#[derive(Clone, Copy, PartialEq)]
enum Account {
    /// With its class, if it has one.
    WarmUp(Option<usize>),
    /// By its place among the classes.
    Class(usize),
}

impl Tallies {
    pub(crate) fn new(scenario: &Scenario, stream_interval: u32) -> Self {
        let listed = scenario.classes.iter();
        let warmups = listed.map(|class| scenario.warmup_of(Some(&class.name)));
        let start = warmups.min().unwrap_or(scenario.warmup_of(None));
        let mut tallies = Self {
            all: Tally::new(stream_interval, scenario.has_slo(), start),
            classes: IndexMap::new(),
            num_listed: scenario.classes.len(),
            common_slo: *scenario.slo(),
            common_warmup: scenario.warmup_of(None),
            accounts: FxHashMap::default(),
            warm_up_outputs: FxHashMap::default(),
            steady_classes: Vec::new(),
            stream_interval,
            num_gpus: scenario.num_gpus(),
            price_per_hour: scenario.price_per_hour(),
        };
        for class in &scenario.classes {
            tallies.add_class(
                &class.name,
                class.slo,
                scenario.warmup_of(Some(&class.name)),
            );
        }
        tallies
    }

    fn add_class(&mut self, name: &Arc<str>, slo: Slo, warmup: Nanos) -> usize {
        let class = ClassTally {
            tally: Tally::new(self.stream_interval, slo.has_bounds(), warmup),
            slo,
            services: Vec::new(),
        };
        self.classes.insert_full(name.clone(), class).0
    }

    /// When the first class's warm-up ends.
    pub(super) fn start(&self) -> Nanos {
        self.all.start
    }

    /// The time from then until the last request ended.
    pub(super) fn elapsed(&self) -> Nanos {
        self.all.last_end - self.all.start
    }

    pub(super) fn mean_tokens_per_decode_step(&self) -> Option<f64> {
        self.all.gaps.mean_per_decode_step()
    }

    #[inline]
    pub(super) fn add_tokens(&mut self, emitted: &[Emitted]) {
        if self.accounts.is_empty() {
            self.all.gaps.add(emitted);
        } else {
            self.add_tokens_by_account(emitted);
        }
    }

    #[inline]
    pub(super) fn add_steady_tokens(&mut self, worker: usize, tokens: SteadyTokens) {
        if self.stream_interval > 1 || !self.warm_up_outputs.is_empty() {
            return self.add_tokens(&tokens.to_vec());
        }
        self.all
            .gaps
            .add_step(tokens.gap(), tokens.count(), tokens.total());
        if !self.classes.is_empty() {
            self.add_steady_tokens_by_class(worker, tokens);
        }
    }

    fn add_steady_tokens_by_class(&mut self, worker: usize, tokens: SteadyTokens) {
        if self.steady_classes.len() <= worker {
            self.steady_classes
                .resize(worker + 1, SteadyClasses::default());
        }
        let steady = &mut self.steady_classes[worker];
        if steady.membership != tokens.membership() {
            steady.membership = tokens.membership();
            steady.counts.clear();
            for emitted in tokens.to_vec() {
                if let Some(&Account::Class(class)) = self.accounts.get(&emitted.id) {
                    steady.count_one_of(class);
                }
            }
        }
        for &(class, count) in &steady.counts {
            let gaps = &mut self.classes[class].tally.gaps;
            gaps.add_gap(tokens.gap(), count);
        }
    }

    fn add_tokens_by_account(&mut self, emitted: &[Emitted]) {
        let mut rest = emitted;
        while let Some(first) = rest.first() {
            let account_of = |each: &Emitted| self.accounts.get(&each.id).copied();
            let account = account_of(first);
            let others = rest[1..]
                .iter()
                .take_while(|each| account_of(each) == account);
            let alike;
            (alike, rest) = rest.split_at(1 + others.count());
            if let Some(Account::Class(class)) = account {
                self.classes[class].tally.gaps.add(alike);
            }
            match account {
                Some(Account::WarmUp(_)) => self.keep_warm_up_outputs(alike),
                _ => self.all.gaps.add(alike),
            }
        }
    }

    fn keep_warm_up_outputs(&mut self, emitted: &[Emitted]) {
        for output in emitted {
            if let Some(outputs) = self.warm_up_outputs.get_mut(&output.id) {
                outputs.push(*output);
            }
        }
    }

    /// It has nothing on the workers.
    pub(crate) fn into_summary(self) -> Summary {
        let end = self.all.last_end;
        let mut summary = self.all.into_summary(end, self.num_gpus);
        if let Some(price) = self.price_per_hour {
            summary.set_cost(price);
        }

        let services: Vec<&[Service]> = self
            .classes
            .values()
            .map(|class| &class.services[..])
            .collect();
        let shares = fair_shares(&services);
        summary.jain_fairness = jain_index(&Vec::from_iter(shares.iter().flatten().copied()));
        for (place, (name, class)) in self.classes.into_iter().enumerate() {
            let mut of_class = class.tally.into_summary(end, self.num_gpus);
            of_class.fair_share = shares[place];
            summary.max_tokens_reveals_length |= of_class.max_tokens_reveals_length;
            if place < self.num_listed {
                let shares = [summary.worst_class_slo_attainment, of_class.slo_attainment];
                summary.worst_class_slo_attainment = shares.into_iter().flatten().reduce(f64::min);
            }
            summary.classes.insert(name.to_string(), of_class);
        }
        summary
    }
}

impl SteadyClasses {
    fn count_one_of(&mut self, class: usize) {
        match self.counts.iter_mut().find(|(other, _)| *other == class) {
            Some((_, count)) => *count += 1,
            None => self.counts.push((class, 1)),
        }
    }
}

impl Observer for Tallies {
    fn sent(&mut self, arrival: &Arrival) {
        let request = &arrival.request;
        let mut class = None;
        if let Some(name) = &request.class {
            class = self.classes.get_index_of(name);
            if class.is_none() && self.classes.len() < MAX_CLASSES {
                class = Some(self.add_class(name, self.common_slo, self.common_warmup));
            }
        }
        let warmup = class.map_or(self.common_warmup, |class| self.classes[class].tally.start);
        if request.arrival < warmup {
            self.accounts.insert(request.id, Account::WarmUp(class));
            self.warm_up_outputs.insert(request.id, Vec::new());
            return;
        }
        self.all.add_sent(arrival);
        if let Some(class) = class {
            self.classes[class].tally.add_sent(arrival);
            self.accounts.insert(request.id, Account::Class(class));
        }
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        if !self.warm_up_outputs.is_empty() {
            self.keep_warm_up_outputs(emitted);
        }
    }

    fn can_skip(&self) -> bool {
        true
    }

    fn steady_tokens(&mut self, _worker: usize, tokens: SteadyTokens) {
        if !self.warm_up_outputs.is_empty() {
            self.keep_warm_up_outputs(&tokens.to_vec());
        }
    }

    fn ended(&mut self, record: &RequestRecord) {
        match self.accounts.remove(&record.id) {
            None => self.all.add(record, &self.common_slo),
            Some(Account::Class(class)) => {
                let class = &mut self.classes[class];
                self.all.add(record, &class.slo);
                class.tally.add(record, &class.slo);
                class.services.push(Service::of(record));
            }
            Some(Account::WarmUp(class)) => {
                let outputs = self.warm_up_outputs.remove(&record.id).unwrap_or_default();
                self.all.add_warm_up(record, &outputs);
                if let Some(class) = class {
                    self.classes[class].tally.add_warm_up(record, &outputs);
                }
            }
        }
    }
}

//! One engine on a virtual clock. Its host plans and launches steps, and its device runs them in order.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use twinfer_scheduler::{
    Arrival, Arrivals, Nanos, Observer, Outcome, Plan, RequestId, Sampled, Scheduler, StepRecord, StepShape,
};

use crate::Pricer;

/// Runs `arrivals` through `scheduler` until every request has ended.
pub fn simulate(
    scheduler: &mut Scheduler,
    pricer: &mut Pricer,
    arrivals: &mut dyn Arrivals,
    observer: &mut dyn Observer,
) {
    let depth = 1 + usize::from(scheduler.config().async_scheduling);
    let mut sim = Simulation {
        scheduler,
        pricer,
        arrivals,
        observer,
        depth,
        frontend: None,
        tokenizer_free: Nanos::ZERO,
        host_free: Nanos::ZERO,
        device_free: Nanos::ZERO,
        plan_at: None,
        in_flight: VecDeque::new(),
        spare: Outcome::default(),
        until_stop: FxHashMap::default(),
        shape: StepShape::default(),
    };
    while let Some(now) = sim.next_event() {
        sim.complete(now);
        sim.receive(now);
        sim.plan(now);
    }
}

struct Simulation<'a> {
    scheduler: &'a mut Scheduler,
    pricer: &'a mut Pricer,
    arrivals: &'a mut dyn Arrivals,
    observer: &'a mut dyn Observer,
    /// The most steps in flight.
    depth: usize,
    /// The next request, and when it reaches the scheduler. Those behind it stay with their clients meanwhile.
    frontend: Option<(Nanos, Arrival)>,
    tokenizer_free: Nanos,
    host_free: Nanos,
    device_free: Nanos,
    /// When planning is next worth a try.
    plan_at: Option<Nanos>,
    in_flight: VecDeque<(Nanos, Outcome)>,
    spare: Outcome,
    /// Tokens left for each request that stops before its `max_tokens`.
    until_stop: FxHashMap<RequestId, u32>,
    shape: StepShape,
}

impl Simulation<'_> {
    fn next_event(&self) -> Option<Nanos> {
        let plan_at = self.plan_at.filter(|_| self.in_flight.len() < self.depth);
        let entering = self.frontend.as_ref().map(|sent| sent.0).or_else(|| self.arrivals.next_time());
        [plan_at, self.in_flight.front().map(|step| step.0), entering].into_iter().flatten().min()
    }

    fn complete(&mut self, now: Nanos) {
        if let Some((_, outcome)) = self.in_flight.pop_front_if(|(end, _)| *end <= now) {
            self.observer.tokens(self.scheduler.complete(now, &outcome));
            self.spare = outcome;
            self.plan_at = Some(self.host_free.max(now));
            self.report_ended(now);
        }
    }

    /// The next request that has reached the scheduler by `now`.
    fn enter(&mut self, now: Nanos) -> Option<Arrival> {
        if self.frontend.is_none() {
            let (arrival, host) = (self.arrivals.take(now)?, self.pricer.host());
            let tokenizing = Nanos::from_micros(host.prompt_token_micros * f64::from(arrival.request.prompt_len));
            self.tokenizer_free = self.tokenizer_free.max(arrival.request.arrival) + tokenizing;
            self.frontend = Some((self.tokenizer_free + Nanos::from_micros(host.request_micros), arrival));
        }
        self.frontend.take_if(|sent| sent.0 <= now).map(|sent| sent.1)
    }

    fn receive(&mut self, now: Nanos) {
        while let Some(Arrival { mut request, output_len, prefix, .. }) = self.enter(now) {
            let config = self.scheduler.config();
            let prefix = prefix.filter(|_| config.enable_prefix_caching);
            request.hashes = prefix.map(|prefix| Arc::new(prefix.block_hashes(config.block_size)));
            if output_len < request.max_tokens {
                self.until_stop.insert(request.id, output_len);
            }
            self.scheduler.add(request);
            self.plan_at = Some(self.host_free.max(now));
            self.report_ended(now);
        }
    }

    fn plan(&mut self, now: Nanos) {
        if self.in_flight.len() >= self.depth || self.plan_at.is_none_or(|time| time > now) {
            return;
        }
        match self.scheduler.plan(now, self.pricer) {
            Plan::Idle(until) => self.plan_at = until,
            Plan::Run(batch) => {
                let mut outcome = std::mem::take(&mut self.spare);
                outcome.sampled.clear();
                let plain = |samples: u32| Sampled { tokens: u8::from(samples > 0), stop: false };
                outcome.sampled.extend(batch.sequences().map(|sequence| plain(sequence.samples())));
                if !self.until_stop.is_empty() {
                    for (sequence, sampled) in batch.sequences().zip(&mut outcome.sampled) {
                        if let Some(left) = self.until_stop.get_mut(&sequence.id()).filter(|_| sampled.tokens > 0) {
                            *left = left.saturating_sub(1);
                            sampled.stop = *left == 0;
                        }
                    }
                }
                batch.shape_into(&mut self.shape);
                let price = self.pricer.price(&self.shape);
                let start = self.device_free.max(now + price.host);
                self.host_free = now + price.host + price.launch;
                self.device_free = self.host_free.max(start + price.device);
                self.plan_at = Some(self.host_free);
                self.in_flight.push_back((self.device_free, outcome));
                self.observer.step(&StepRecord::new(start, self.device_free, &self.shape, batch.load()));
            }
        }
        self.report_ended(now);
    }

    fn report_ended(&mut self, now: Nanos) {
        for record in self.scheduler.take_ended() {
            self.until_stop.remove(&record.id);
            self.arrivals.one_ended(now);
            self.observer.ended(&record);
        }
    }
}

//! A driver for tests: every step takes a millisecond.

use std::collections::VecDeque;

use twinfer_scheduler::{
    Config, Ending, Nanos, NewRequest, Outcome, Plan, Policy, RequestId, RequestRecord, Scheduler,
    SharedPrefix, StepShape,
};

pub(crate) const STEP: Nanos = Nanos(1_000_000);

pub(crate) struct Driver {
    pub(crate) scheduler: Scheduler,
    pub(crate) now: Nanos,
    pub(crate) ended: Vec<RequestRecord>,
    /// `(id, tokens)` of each step so far.
    pub(crate) steps: Vec<Vec<(u64, u32)>>,
    pub(crate) in_flight: VecDeque<Outcome>,
    added: u64,
}

impl Driver {
    pub(crate) fn new(config: Config, policy: impl Policy + 'static) -> Self {
        let scheduler = Scheduler::new(config, Box::new(policy)).unwrap();
        Self {
            scheduler,
            now: Nanos::ZERO,
            ended: vec![],
            steps: vec![],
            in_flight: VecDeque::new(),
            added: 0,
        }
    }

    pub(crate) fn add_with(
        &mut self,
        prompt_len: u32,
        max_tokens: u32,
        edit: impl FnOnce(&mut NewRequest),
    ) {
        let mut request = NewRequest::new(RequestId(self.added), self.now, prompt_len, max_tokens);
        edit(&mut request);
        self.added += 1;
        self.scheduler.add(request);
        self.ended.extend(self.scheduler.take_ended());
    }

    pub(crate) fn add(&mut self, prompt_len: u32, max_tokens: u32) {
        self.add_with(prompt_len, max_tokens, |_| {});
    }

    /// Adds a request whose first `shared` tokens are the same as in every other added this way.
    pub(crate) fn add_sharing(&mut self, shared: u32, prompt_len: u32, max_tokens: u32) {
        let hashes = SharedPrefix::new([1].into(), shared, shared)
            .block_hashes(self.scheduler.config().block_size);
        self.add_with(prompt_len, max_tokens, |request| {
            request.hashes = Some(hashes.into())
        });
    }

    /// Plans a step, and completes the oldest once no more may be in flight. Returns `(id, tokens)`
    /// of what was planned.
    pub(crate) fn step(&mut self) -> Vec<(u64, u32)> {
        let max_in_flight = if self.scheduler.config().async_scheduling {
            2
        } else {
            1
        };
        let mut scheduled = vec![];
        match self.scheduler.plan(self.now, &mut |_: &StepShape| STEP) {
            Plan::Run(batch) => {
                scheduled = batch
                    .sequences()
                    .map(|sequence| (sequence.id().0, sequence.chunk().tokens))
                    .collect();
                self.in_flight.push_back(Outcome::plain(&batch));
            }
            Plan::Idle(until) => self.now = until.unwrap_or(self.now),
        }
        if (scheduled.is_empty() || self.in_flight.len() == max_in_flight)
            && let Some(outcome) = self.in_flight.pop_front()
        {
            self.now += STEP;
            self.scheduler.complete(self.now, &outcome);
        }
        self.ended.extend(self.scheduler.take_ended());
        self.scheduler.audit().unwrap();
        self.steps.push(scheduled.clone());
        scheduled
    }

    pub(crate) fn finish(&mut self) {
        while self.scheduler.has_work() {
            self.step();
            assert!(self.steps.len() < 200_000, "the run does not end");
        }
    }

    pub(crate) fn assert_all_reached_max_tokens(&self) {
        assert_eq!(self.ended.len() as u64, self.added);
        for record in &self.ended {
            assert_eq!(record.ending, Ending::Length, "{record:?}");
        }
    }

    pub(crate) fn record(&self, id: u64) -> &RequestRecord {
        self.ended
            .iter()
            .find(|record| record.id == RequestId(id))
            .unwrap()
    }
}

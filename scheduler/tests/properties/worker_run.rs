//! A random run of one scheduler, whose batches run on the model of the device.

use std::collections::{BTreeMap, VecDeque};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer_scheduler::*;

use crate::device::{Device, FinishedStep, PromptPrefix, copy_batch};
use crate::random::{
    NUM_REQUESTS, PIECE_LEN, random_config, random_id, random_request, random_scheduler,
};

const MAX_TURNS: u32 = 200_000;

/// Runs until every request has ended, and returns their records.
pub(crate) fn run_worker(seed: u64) -> BTreeMap<RequestId, RequestRecord> {
    let mut run = WorkerRun::new(seed);
    let mut turns = 0;
    while run.ended.len() < NUM_REQUESTS {
        assert!(turns < MAX_TURNS, "the run does not end");
        turns += 1;
        run.turn();
    }
    assert!(!run.scheduler.has_work());
    assert_eq!(run.scheduler.load().used_blocks, 0);
    run.ended
}

struct WorkerRun {
    rng: Pcg64,
    config: Config,
    scheduler: Scheduler,
    device: Device,
    now: Nanos,
    in_flight: VecDeque<FinishedStep>,
    max_in_flight: usize,
    /// Of each request added so far.
    max_tokens: Vec<u32>,
    ended: BTreeMap<RequestId, RequestRecord>,
}

impl WorkerRun {
    fn new(seed: u64) -> Self {
        let mut rng = Pcg64::seed_from_u64(seed);
        let config = random_config(&mut rng);
        Self {
            scheduler: random_scheduler(&config, rng.random()),
            device: Device::new(config.clone()),
            now: Nanos::ZERO,
            in_flight: VecDeque::new(),
            max_in_flight: rng.random_range(1..4),
            max_tokens: Vec::new(),
            ended: BTreeMap::new(),
            config,
            rng,
        }
    }

    fn turn(&mut self) {
        self.now += Nanos(1);
        while self.max_tokens.len() < NUM_REQUESTS && self.rng.random_bool(0.2) {
            self.add_request();
        }
        if self.rng.random_bool(0.01) {
            self.scheduler.cancel(self.now, random_id(&mut self.rng));
        }
        let has_planned = self.plan();
        if (!has_planned || self.in_flight.len() == self.max_in_flight)
            && let Some(step) = self.in_flight.pop_front()
        {
            self.scheduler.complete(self.now, &step.outcome);
            self.device.forget(step);
        }
        self.scheduler.audit().unwrap();
        self.check_ended();
    }

    fn add_request(&mut self) {
        let mut request = random_request(&mut self.rng, self.max_tokens.len(), self.now);
        let prefix = PromptPrefix {
            group: self.rng.random_range(0..2),
            len: self.rng.random_range(0..150).min(request.prompt_len),
        };
        let shared = SharedPrefix::new([prefix.group].into(), PIECE_LEN, prefix.len);
        request.hashes = Some(shared.block_hashes_for(&self.config).into());
        request.priority = self.rng.random_range(0..3);
        self.device.prefixes.insert(request.id, prefix);
        self.max_tokens.push(request.max_tokens);
        self.scheduler.add(request);
    }

    /// Returns whether there was a batch to run.
    fn plan(&mut self) -> bool {
        match self.scheduler.plan(self.now, &mut |_: &StepShape| Nanos(1)) {
            Plan::Run(batch) => {
                let tokens: u32 = batch
                    .sequences()
                    .map(|sequence| sequence.chunk().tokens)
                    .sum();
                assert!(tokens <= self.config.max_num_batched_tokens);
                assert!(batch.load().running <= self.config.max_num_seqs);
                self.in_flight
                    .push_back(self.device.run(&copy_batch(&batch), &mut self.rng));
                true
            }
            Plan::Idle(until) => {
                self.now = until.unwrap_or(self.now);
                false
            }
        }
    }

    fn check_ended(&mut self) {
        for record in self.scheduler.take_ended() {
            let max_tokens = self.max_tokens[record.id.0 as usize];
            assert!(record.output_len <= max_tokens);
            if record.ending == Ending::Length {
                assert_eq!(record.output_len, max_tokens);
            }
            if record.output_len > 0 {
                assert!(record.prompt_len + record.output_len <= self.config.max_model_len);
            }
            let earlier = self.ended.insert(record.id, record);
            assert!(earlier.is_none(), "a request ended twice");
        }
    }
}

//! Workers that step together. Their hosts plan and launch steps, and each stage's devices run them in order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use twinfer_scheduler::{
    Batch, Cluster, Load, Nanos, Observer, Outcome, RequestId, Sampled, StepRecord, StepShape,
};

use crate::WorkerGroup;
use crate::acceptance::Acceptance;
use crate::cost::TimeCategory;

/// Tokens left for each request that stops before its `max_tokens`.
pub(crate) type Stops = FxHashMap<RequestId, u32>;

pub(crate) struct Lockstep {
    pub(crate) side: usize,
    first_worker: usize,
    depth: usize,
    host_free: Nanos,
    /// When each stage's devices are free.
    stages_free: Vec<Nanos>,
    /// When planning is next worth a try.
    plan_at: Option<Nanos>,
    /// When each step ends, and its outcome on each rank; an idle rank's is empty.
    in_flight: VecDeque<(Nanos, Vec<Outcome>)>,
    spare: Vec<Outcome>,
    shapes: Vec<StepShape>,
    loads: Vec<Load>,
}

/// Decides what a batch will give.
#[inline]
fn answer(batch: &Batch, acceptance: &mut Acceptance, stops: &mut Stops, outcome: &mut Outcome) {
    let plain = |samples: u32| Sampled {
        tokens: u8::from(samples > 0),
        stop: false,
    };
    outcome
        .sampled
        .extend(batch.sequences().map(|sequence| plain(sequence.samples())));
    if !acceptance.is_needed() && stops.is_empty() {
        return;
    }
    for (sequence, sampled) in batch
        .sequences()
        .zip(&mut outcome.sampled)
        .filter(|(_, sampled)| sampled.tokens > 0)
    {
        sampled.tokens += acceptance.draw(sequence.drafts());
        if let Some(left) = stops.get_mut(&sequence.id()) {
            sampled.tokens = u32::from(sampled.tokens).min(*left).max(1) as u8;
            *left = left.saturating_sub(sampled.tokens.into());
            sampled.stop = *left == 0;
        }
    }
}

impl Lockstep {
    pub(crate) fn new(index: usize, side: &WorkerGroup, first_worker: usize) -> Self {
        Self {
            side: index,
            first_worker,
            depth: side.depth,
            host_free: Nanos::ZERO,
            stages_free: vec![Nanos::ZERO; side.stages],
            plan_at: None,
            in_flight: VecDeque::new(),
            spare: Vec::new(),
            shapes: vec![StepShape::default(); side.ranks],
            loads: vec![Load::default(); side.ranks],
        }
    }

    pub(crate) fn next_event(&self) -> Option<Nanos> {
        let plan_at = self.plan_at.filter(|_| self.in_flight.len() < self.depth);
        plan_at
            .into_iter()
            .chain(self.in_flight.front().map(|step| step.0))
            .min()
    }

    /// Something has changed for one of its schedulers.
    pub(crate) fn wake(&mut self, now: Nanos) {
        self.plan_at = Some(self.host_free.max(now));
    }

    pub(crate) fn complete(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        observer: &mut dyn Observer,
    ) {
        let Some((_, outcomes)) = self.in_flight.pop_front_if(|(end, _)| *end <= now) else {
            return;
        };
        for (worker, outcome) in (self.first_worker..)
            .zip(&outcomes)
            .filter(|(_, outcome)| !outcome.sampled.is_empty())
        {
            cluster.complete(now, worker, outcome, |emitted| observer.tokens(emitted));
        }
        self.spare = outcomes;
        self.wake(now);
    }

    pub(crate) fn plan(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        side: &mut WorkerGroup,
        stops: &mut Stops,
        observer: &mut dyn Observer,
    ) {
        if self.in_flight.len() >= self.depth || self.plan_at.is_none_or(|time| time > now) {
            return;
        }
        let mut outcomes = std::mem::take(&mut self.spare);
        outcomes.resize_with(side.ranks, Outcome::default);
        self.plan_at = None;
        for (rank, (outcome, shape)) in outcomes.iter_mut().zip(&mut self.shapes).enumerate() {
            outcome.sampled.clear();
            let planned = cluster.plan(
                now,
                self.first_worker + rank,
                &mut side.cost_model,
                |batch| {
                    // A prefill worker's token is dropped, so it does not count towards a stop.
                    let mut none = Stops::default();
                    answer(
                        &batch,
                        &mut side.acceptance,
                        if side.emits { stops } else { &mut none },
                        outcome,
                    );
                    batch.shape_into(shape);
                    self.loads[rank] = batch.load();
                },
            );
            if let Err(until) = planned {
                *shape = StepShape::default();
                self.plan_at = self.plan_at.into_iter().chain(until).min();
            }
        }
        if outcomes.iter().all(|outcome| outcome.sampled.is_empty()) {
            self.spare = outcomes;
            return;
        }
        let (start, end) = self.run(now, side);
        self.plan_at = Some(self.host_free);
        self.in_flight.push_back((end, outcomes));
        for (rank, shape) in self
            .shapes
            .iter()
            .enumerate()
            .filter(|(_, shape)| shape.sequences() > 0)
        {
            observer.step(&StepRecord::new(
                self.first_worker + rank,
                start,
                end,
                shape,
                self.loads[rank],
            ));
        }
    }

    /// Takes the planned step through the stages, and returns when it starts and ends.
    fn run(&mut self, now: Nanos, side: &mut WorkerGroup) -> (Nanos, Nanos) {
        let (mut start, mut end) = (now, now);
        for (stage, free) in self.stages_free.iter_mut().enumerate() {
            let (price, mut time) = side.cost_model.price_stage(stage, &self.shapes);
            let busy_from = end.max(*free);
            if stage == 0 {
                (start, self.host_free) = (
                    busy_from.max(now + price.host),
                    now + price.host + price.launch,
                );
                end = self.host_free.max(start + price.device);
                if let Some((before, _)) = self.in_flight.back_mut().filter(|_| side.stages == 1) {
                    *before = (busy_from + price.holding).min(end).max(*before);
                }
            } else {
                end = busy_from + price.device.max(price.launch);
            }
            *free = end;
            time.charge(
                TimeCategory::Host,
                (end - busy_from - price.device).micros(),
            );
            side.time = side.time + time;
        }
        (start, end)
    }
}

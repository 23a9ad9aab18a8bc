//! The step loop of workers that step together: plan a step, keep it in flight, and complete it when its time is up.

use twinfer_scheduler::{Batch, Cluster, CopyPlan, Load, Nanos, Observer, StepRecord, StepShape};

use crate::agenda::earliest;
use crate::copies::Copies;
use crate::sampling::{EarlyStops, sample};
use crate::steps_in_flight::StepsInFlight;
use crate::timeline::{StepTimes, Timeline};
use crate::worker_group::WorkerGroup;

/// Workers that run every step together: the data-parallel ranks that share an MoE's experts, or else one worker.
pub(crate) struct Lockstep {
    /// The index of the [`WorkerGroup`] that these workers belong to.
    pub(crate) group: usize,
    /// The workers have consecutive numbers in the cluster.
    first_worker: usize,
    timeline: Timeline,
    /// When planning is next worth a try.
    plan_at: Option<Nanos>,
    in_flight: StepsInFlight,
    /// Each worker's part of the step that was planned last.
    shapes: Vec<StepShape>,
    /// Each worker's load just after that step was planned.
    loads: Vec<Load>,
    /// The copies of the step that is being planned, for each worker that has any.
    copy_plans: Vec<(usize, CopyPlan)>,
    /// When the copies that the next step must wait for end. `None` if none has been flushed since the last step.
    flush_end: Option<Nanos>,
}

impl Lockstep {
    pub(crate) fn new(group_index: usize, group: &WorkerGroup, first_worker: usize) -> Self {
        Self {
            group: group_index,
            first_worker,
            timeline: Timeline::new(group.stages),
            plan_at: None,
            in_flight: StepsInFlight::new(group.max_steps_in_flight, group.workers_per_lockstep),
            shapes: vec![StepShape::default(); group.workers_per_lockstep],
            loads: vec![Load::default(); group.workers_per_lockstep],
            copy_plans: Vec::new(),
            flush_end: None,
        }
    }

    /// When a step next ends, or can be planned.
    pub(crate) fn next_event(&self) -> Option<Nanos> {
        earliest(self.next_plan(), self.in_flight.next_end())
    }

    fn next_plan(&self) -> Option<Nanos> {
        if self.in_flight.has_room() {
            self.plan_at
        } else {
            None
        }
    }

    /// Something has changed for one of the workers, so planning is worth a try as soon as the host is free.
    pub(crate) fn wake(&mut self, now: Nanos) {
        self.plan_at = Some(self.timeline.host_free().max(now));
    }

    /// Gives the schedulers the outcome of the oldest step, if that step has ended by `now`.
    pub(crate) fn complete(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        observer: &mut dyn Observer,
    ) {
        let Some(outcomes) = self.in_flight.take_ended(now) else {
            return;
        };
        for (worker, own) in (self.first_worker..).zip(outcomes) {
            if own.has_batch {
                cluster.complete_observed(now, worker, &own.outcome, observer);
            }
        }
        self.wake(now);
    }

    /// Plans a step and puts it in flight, if the time to plan has come and any worker has work.
    pub(crate) fn plan(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        group: &mut WorkerGroup,
        early_stops: &mut EarlyStops,
        copies: &mut Copies,
        observer: &mut dyn Observer,
    ) {
        if self.next_plan().is_none_or(|time| time > now) {
            return;
        }
        if self.plan_steady_worker(cluster, group) {
            self.launch(now, group, observer);
        } else {
            self.plan_any_step(now, cluster, group, early_stops, copies, observer);
        }
    }

    /// Plans the commonest step, if this is one: that of a single worker, with nothing to sample and nothing to copy.
    #[inline]
    fn plan_steady_worker(&mut self, cluster: &mut Cluster, group: &WorkerGroup) -> bool {
        if let ([shape], [load]) = (&mut self.shapes[..], &mut self.loads[..])
            && !group.acceptance.has_drafts()
            && let Some(batch) = cluster.plan_if_all_steady(self.first_worker)
        {
            batch.shape_into(shape);
            *load = batch.load();
            let own = &mut self.in_flight.next_outcomes()[0];
            own.has_batch = true;
            own.outcome.sampled.clear();
            return true;
        }
        false
    }

    #[inline(never)]
    fn plan_any_step(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        group: &mut WorkerGroup,
        early_stops: &mut EarlyStops,
        copies: &mut Copies,
        observer: &mut dyn Observer,
    ) {
        let has_batch = self.plan_each_worker(now, cluster, group, early_stops);
        let has_copies = !self.copy_plans.is_empty();
        if has_copies {
            self.open_copies_before_batch(now, cluster, group, copies);
        }
        if has_batch {
            self.launch(now, group, observer);
        }
        if has_copies {
            self.open_copies_after_batch(now, cluster, group, copies);
        }
    }

    /// Puts the step that has just been planned in flight.
    #[inline(always)]
    fn launch(&mut self, now: Nanos, group: &mut WorkerGroup, observer: &mut dyn Observer) {
        let stall = match self.flush_end.take() {
            Some(end) => self.wait_for_flush(now, end, group, observer),
            None => Nanos::ZERO,
        };
        let times = group.add_step(now, &self.shapes, &mut self.timeline);
        // It is the devices that stall, so the host hands out the earlier step's tokens no later for it.
        self.in_flight
            .delay_newest(times.holds_tokens_until - stall);
        self.in_flight.launch(times.tokens_out);
        self.plan_at = Some(self.timeline.host_free());
        self.record_step(&times, observer);
    }

    #[inline(never)]
    fn open_copies_before_batch(
        &mut self,
        now: Nanos,
        cluster: &Cluster,
        group: &mut WorkerGroup,
        copies: &mut Copies,
    ) {
        let ready = self.timeline.steps_done(now);
        for (worker, plan) in &self.copy_plans {
            copies.open_before_batch(ready, *worker, plan, cluster, group);
            if !plan.flushed.is_empty() {
                self.flush_end = self.flush_end.max(Some(copies.writable_at(*worker)));
            }
        }
    }

    #[inline(never)]
    fn open_copies_after_batch(
        &mut self,
        now: Nanos,
        cluster: &Cluster,
        group: &mut WorkerGroup,
        copies: &mut Copies,
    ) {
        let ready = self.timeline.steps_done(now);
        for (worker, plan) in self.copy_plans.drain(..) {
            copies.open_all(ready, worker, &plan.after_batch, cluster, group);
        }
    }

    /// Holds the step that has just been planned until the `end` of a flush, and returns how long that stalls it. Every
    /// worker with a part in the step waits, whoever's copies they are.
    #[cold]
    fn wait_for_flush(
        &mut self,
        now: Nanos,
        end: Nanos,
        group: &mut WorkerGroup,
        observer: &mut dyn Observer,
    ) -> Nanos {
        let stall = self.timeline.hold_until(now, end);
        if stall == Nanos::ZERO {
            return stall;
        }
        group.charge_copy_stall(stall);
        for (worker, shape) in (self.first_worker..).zip(&self.shapes) {
            if shape.sequences() > 0 {
                observer.copy_stall(worker, stall);
            }
        }
        stall
    }

    /// Asks each worker's scheduler for a batch, notes its shape, load and copies, and what it will give. Returns whether any has one.
    #[inline]
    fn plan_each_worker(
        &mut self,
        now: Nanos,
        cluster: &mut Cluster,
        group: &mut WorkerGroup,
        early_stops: &mut EarlyStops,
    ) -> bool {
        // A prefill worker's token is dropped, so that token does not count towards a stop.
        let early_stops = if group.is_prefill {
            &mut EarlyStops::default()
        } else {
            early_stops
        };
        let mut has_batch = false;
        self.plan_at = None;
        let parts = self.shapes.iter_mut().zip(&mut self.loads);
        let parts = parts.zip(self.in_flight.next_outcomes());
        for (worker, ((shape, load), own)) in (self.first_worker..).zip(parts) {
            let take_batch = |batch: Batch| {
                sample(&batch, &mut group.acceptance, early_stops, &mut own.outcome);
                batch.shape_into(shape);
                *load = batch.load();
            };
            let step_cost = group.cost.as_step_cost();
            let planned = cluster.plan(now, worker, step_cost, take_batch);
            own.has_batch = planned.is_ok();
            has_batch |= own.has_batch;
            if let Err(idle_until) = planned {
                *shape = StepShape::default();
                self.plan_at = earliest(self.plan_at, idle_until);
            }
            if let Some(plan) = cluster.take_copies(worker) {
                self.copy_plans.push((worker, plan));
            }
        }
        has_batch
    }

    #[inline]
    fn record_step(&self, times: &StepTimes, observer: &mut dyn Observer) {
        for (rank, shape) in self.shapes.iter().enumerate() {
            if shape.sequences() > 0 {
                let worker = self.first_worker + rank;
                let load = self.loads[rank];
                observer.step(&StepRecord::new(
                    worker,
                    times.start,
                    times.end,
                    shape,
                    load,
                ));
            }
        }
    }
}

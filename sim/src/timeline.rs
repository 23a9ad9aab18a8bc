//! When a step starts and ends, given what its host and each pipeline stage are already busy with.

use twinfer_scheduler::{Nanos, StepShape};

use crate::cost::{CostModel, TimeBreakdown, TimeCategory};

/// A front end that is this far behind holds the engine up. Until then its backlog delays nothing.
const MAX_STREAM_BACKLOG: Nanos = Nanos(500_000_000);

/// Where a step lies on the virtual clock.
pub(crate) struct StepTimes {
    /// When the first stage's devices begin the step.
    pub(crate) start: Nanos,
    /// When the last stage's devices finish the step.
    pub(crate) end: Nanos,
    /// When the step's tokens come out, which is later only if the front end cannot keep up.
    pub(crate) tokens_out: Nanos,
    /// Until then the host is too busy launching this step to hand out the tokens of the step before.
    pub(crate) holds_tokens_until: Nanos,
}

/// The host and the pipeline stages of workers that step together. Each takes its steps in order.
pub(crate) struct Timeline {
    host_free: Nanos,
    stages_free: Vec<Nanos>,
    /// When the front end has sent the tokens of every step so far.
    front_end_free: Nanos,
}

impl Timeline {
    pub(crate) fn new(stages: usize) -> Self {
        Self {
            host_free: Nanos::ZERO,
            stages_free: vec![Nanos::ZERO; stages],
            front_end_free: Nanos::ZERO,
        }
    }

    /// When the host has launched every step so far, and can plan another.
    pub(crate) fn host_free(&self) -> Nanos {
        self.host_free
    }

    /// When the devices have run every step so far, or `now` if they have.
    pub(crate) fn steps_done(&self, now: Nanos) -> Nanos {
        self.stages_free.iter().copied().fold(now, Nanos::max)
    }

    /// Keeps the step that is planned at `now` from starting before `until`. Returns how long the devices wait for that.
    pub(crate) fn hold_until(&mut self, now: Nanos, until: Nanos) -> Nanos {
        let first_stage = &mut self.stages_free[0];
        let wait = until - now.max(*first_stage);
        *first_stage = until.max(*first_stage);
        wait
    }

    /// Adds the step that the host begins to plan at `now`, as `cost_model` prices it. `shapes` has an entry for each
    /// data-parallel rank. The devices' time is added to `breakdown`.
    #[inline(always)]
    pub(crate) fn add_modelled_step(
        &mut self,
        now: Nanos,
        shapes: &[StepShape],
        cost_model: &mut CostModel,
        breakdown: &mut TimeBreakdown,
    ) -> StepTimes {
        let is_pipeline = self.stages_free.len() > 1;
        let mut start = now;
        let mut end = now;
        let mut holds_tokens_until = Nanos::ZERO;
        let mut streaming = Nanos::ZERO;
        for (stage, stage_free) in self.stages_free.iter_mut().enumerate() {
            let price = cost_model.price_stage(stage, shapes, breakdown);
            let ready = end.max(*stage_free);
            // No stage can finish before its launches have.
            if stage == 0 {
                let first_launch = now + price.host;
                self.host_free = first_launch + price.launch;
                start = ready.max(first_launch);
                end = self.host_free.max(start + price.device);
            } else {
                end = ready + price.device.max(price.launch);
            }
            if !is_pipeline {
                holds_tokens_until = end.min(ready + price.holding);
            }
            *stage_free = end;
            streaming = price.streaming;

            let waiting_for_host = end - ready - price.device;
            if waiting_for_host > Nanos::ZERO {
                breakdown.charge(TimeCategory::Host, waiting_for_host.micros());
            }
        }
        self.front_end_free = self.front_end_free.max(end) + streaming;
        let backlog = self.front_end_free - end;
        StepTimes {
            start,
            end,
            tokens_out: end + (backlog.max(MAX_STREAM_BACKLOG) - MAX_STREAM_BACKLOG),
            holds_tokens_until,
        }
    }

    /// Adds a step that is planned at `now`, takes the host no time, and takes the stages `duration` between them.
    pub(crate) fn add_step_of_duration(&mut self, now: Nanos, duration: Nanos) -> StepTimes {
        self.host_free = now;
        let start = now.max(self.stages_free[0]);
        let mut end = start;
        let mut time_left = duration;
        let mut stages_left = self.stages_free.len() as u64;
        for stage_free in &mut self.stages_free {
            // Dividing what is left loses no nanosecond to rounding.
            let share = Nanos(time_left.0 / stages_left);
            time_left = time_left - share;
            stages_left -= 1;
            end = end.max(*stage_free) + share;
            *stage_free = end;
        }
        StepTimes {
            start,
            end,
            tokens_out: end,
            holds_tokens_until: Nanos::ZERO,
        }
    }
}

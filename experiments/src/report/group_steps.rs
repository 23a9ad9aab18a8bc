//! The steps of one worker group, as its plots over time take them.

use std::ops::Range;

use crate::metrics::{Run, StepRow};

/// The points on a curve over time.
const TIME_BINS: usize = 240;

pub(super) struct GroupSteps<'a> {
    /// What tells its plots from the other group's. `None` where there is one group.
    role: Option<&'a str>,
    steps: Vec<&'a StepRow>,
}

impl<'a> GroupSteps<'a> {
    pub(super) fn new(run: &'a Run, workers: Range<usize>, role: Option<&'a str>) -> Self {
        let steps = run.steps.iter();
        let steps = steps
            .filter(|step| workers.contains(&step.worker))
            .collect();
        Self { role, steps }
    }

    pub(super) fn file_name(&self, name: &str) -> String {
        match self.role {
            Some(role) => format!("{role}-{name}"),
            None => name.into(),
        }
    }

    pub(super) fn title(&self, title: &str) -> String {
        match self.role {
            Some(role) => format!("{title}, {role}"),
            None => title.into(),
        }
    }

    /// The mean of `value` over the steps in each stretch of time, a long step counting for more.
    pub(super) fn over_time(&self, value: impl Fn(&StepRow) -> f64) -> Vec<(f64, f64)> {
        let ends = self.steps.iter().map(|step| step.end.secs());
        let bin_s = ends.fold(1e-9, f64::max) / TIME_BINS as f64;
        let mut weighted_sums = [0.0; TIME_BINS + 1];
        let mut durations = [0.0; TIME_BINS + 1];
        for step in &self.steps {
            let bin = (step.start.secs() / bin_s) as usize;
            let duration = (step.end - step.start).secs();
            weighted_sums[bin] += duration * value(step);
            durations[bin] += duration;
        }
        // A stretch with no step has no mean, and the chart leaves it out.
        let point = |bin: usize| (bin as f64 * bin_s, weighted_sums[bin] / durations[bin]);
        (0..=TIME_BINS).map(point).collect()
    }
}

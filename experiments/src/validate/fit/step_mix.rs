//! A simulated run, boiled down to a few typical steps and the time that requests spent in each.
//!
//! Under other constants a run has much the same steps, and each just takes another time. So pricing the typical steps
//! again tells how its figures move, at a tiny part of the cost of a simulation.

use rustc_hash::FxHashMap;
use twinfer_scheduler::{Nanos, Observer, RequestRecord, StepRecord, StepShape};

use crate::scenario::Deployment;

/// Steps are alike if their sizes agree to within this many parts of a doubling.
const CLASSES_PER_DOUBLING: f64 = 2.0;

/// One step that stands for all like it.
pub(super) struct TypicalStep {
    /// The index of its worker group.
    pub(super) group: usize,
    pub(super) shape: StepShape,
    /// The steps that it stands for.
    count: u64,
}

/// The worker group, and the rounded logarithms of the decodes, the prefill tokens and the longest context.
type StepClass = (usize, [u32; 3]);

struct TimedStep {
    start: Nanos,
    end: Nanos,
    /// Its index among the typical steps.
    typical: usize,
}

/// A stretch of one request's life, and what a second of it adds to a figure.
pub(super) struct Span {
    pub(super) start: Nanos,
    pub(super) end: Nanos,
    pub(super) weight: f64,
}

/// Follows a simulation.
pub(super) struct StepMix {
    /// The workers from this one on are those of the last group.
    first_output_worker: usize,
    pub(super) output_group: usize,
    pub(super) typical_steps: Vec<TypicalStep>,
    by_class: FxHashMap<StepClass, usize>,
    steps: Vec<TimedStep>,
    /// Those that completed.
    pub(super) requests: Vec<RequestRecord>,
    /// The tokens of the largest part of the step that was seen last.
    last_step_tokens: u32,
}

impl StepMix {
    pub(super) fn new(deployment: &Deployment) -> Self {
        let output_group = deployment.groups.len() - 1;
        let earlier_groups = deployment.groups[..output_group].iter();
        Self {
            first_output_worker: earlier_groups
                .map(|group| group.settings.num_workers())
                .sum(),
            output_group,
            typical_steps: Vec::new(),
            by_class: FxHashMap::default(),
            steps: Vec::new(),
            requests: Vec::new(),
            last_step_tokens: 0,
        }
    }

    /// For each typical step, the weighted time for which steps like it ran in `group` during the `spans`. A group's
    /// workers all count, so only the proportions have a meaning.
    pub(super) fn time_in(&self, group: usize, spans: &[Span]) -> Vec<f64> {
        let elapsed = WeightedTime::of(spans);
        let mut times = vec![0.0; self.typical_steps.len()];
        for step in &self.steps {
            if self.typical_steps[step.typical].group == group {
                times[step.typical] += elapsed.until(step.end) - elapsed.until(step.start);
            }
        }
        times
    }

    /// For how long the first token of each of `requests` was held back after the step that made it, on average.
    pub(super) fn mean_hold(&self, requests: &[&RequestRecord]) -> Nanos {
        let mut ends: Vec<Nanos> = self.steps.iter().map(|step| step.end).collect();
        ends.sort_unstable();
        let mut total = Nanos::ZERO;
        for first_token in requests.iter().filter_map(|request| request.first_token) {
            let ended = ends.partition_point(|&end| end <= first_token);
            total += first_token - ends[ended.saturating_sub(1)].min(first_token);
        }
        Nanos(total.0 / requests.len().max(1) as u64)
    }

    fn typical_step_like(&mut self, group: usize, shape: &StepShape) -> usize {
        let prefill_tokens = shape.tokens() - shape.decode_tokens;
        let sizes = [shape.decodes, prefill_tokens, shape.longest_context];
        let class = (group, sizes.map(size_class));
        let index = *self
            .by_class
            .entry(class)
            .or_insert(self.typical_steps.len());
        if index == self.typical_steps.len() {
            self.typical_steps.push(TypicalStep {
                group,
                shape: StepShape::default(),
                count: 0,
            });
        }
        // The one that is kept comes from the later half of its class, when the run has settled.
        let typical = &mut self.typical_steps[index];
        typical.count += 1;
        if typical.count.is_power_of_two() {
            typical.shape = shape.clone();
        }
        index
    }
}

fn size_class(size: u32) -> u32 {
    (f64::from(size + 1).log2() * CLASSES_PER_DOUBLING).ceil() as u32
}

impl Observer for StepMix {
    fn can_skip(&self) -> bool {
        true
    }

    fn step(&mut self, step: &StepRecord) {
        // Data-parallel ranks report one step each, and the largest sets the time of all.
        let is_same_step = |last: &TimedStep| (last.start, last.end) == (step.start, step.end);
        if self.steps.last().is_some_and(is_same_step) {
            if step.shape.tokens() <= self.last_step_tokens {
                return;
            }
            self.steps.pop();
        }
        self.last_step_tokens = step.shape.tokens();
        let group = if step.worker < self.first_output_worker {
            0
        } else {
            self.output_group
        };
        let typical = self.typical_step_like(group, step.shape);
        self.steps.push(TimedStep {
            start: step.start,
            end: step.end,
            typical,
        });
    }

    fn ended(&mut self, record: &RequestRecord) {
        if record.ending.is_success() {
            self.requests.push(record.clone());
        }
    }
}

/// The integral over time of the weights of the spans that are open.
struct WeightedTime(Vec<Breakpoint>);

/// A moment at which a span opens or closes.
struct Breakpoint {
    time: Nanos,
    integral: f64,
    /// The weight that is open from then on.
    weight: f64,
}

impl WeightedTime {
    fn of(spans: &[Span]) -> Self {
        let ends = |span: &Span| [(span.start, span.weight), (span.end, -span.weight)];
        let mut changes: Vec<(Nanos, f64)> = spans.iter().flat_map(ends).collect();
        changes.sort_by_key(|&(time, _)| time);
        let mut elapsed = Self(Vec::new());
        let mut weight = 0.0;
        for (time, change) in changes {
            weight += change;
            let integral = elapsed.0.last().map_or(0.0, |last| last.integral_at(time));
            elapsed.0.push(Breakpoint {
                time,
                integral,
                weight,
            });
        }
        elapsed
    }

    fn until(&self, time: Nanos) -> f64 {
        let passed = self.0.partition_point(|point| point.time <= time);
        let last = self.0[..passed].last();
        last.map_or(0.0, |last| last.integral_at(time))
    }
}

impl Breakpoint {
    fn integral_at(&self, later: Nanos) -> f64 {
        self.integral + self.weight * (later - self.time).secs()
    }
}

//! More of the same traffic, for a search that needs a longer run than the scenario states.

use std::sync::Arc;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;

use super::loaded::Workload;
use super::source::Source;
use super::times::RateSchedule;
use crate::scenario::WorkloadSettings;

/// The share of a lap in which a schedule goes from its last rate back to its first.
const LAP_END_SHARE: f64 = 1e-6;

/// The draws from which the mean of a think time is estimated.
const THINK_TIME_DRAWS: u32 = 100;

impl Workload {
    /// So many `times` as long, at the same load. Counts and durations are multiplied. A trace plays further rows and
    /// then starts again, and so does a schedule of rates. Any later change of the workload undoes this.
    pub(crate) fn lengthened(&self, times: u32) -> Self {
        let mut workload = self.clone();
        if times > 1 {
            for source in &mut workload.sources {
                source.lengthen(times);
            }
        }
        workload
    }

    /// [`Workload::num_requests`] before it is rounded, since a low rate may send a fraction of one in a duration.
    pub(crate) fn expected_requests(&self) -> f64 {
        self.sources.iter().map(Source::num_requests).sum()
    }

    /// Whether chance has no part in how many requests it sends.
    pub(crate) fn has_exact_count(&self) -> bool {
        self.sources
            .iter()
            .all(|source| source.trace().is_some() || source.settings().stated_requests().is_some())
    }

    /// The mean turns of a drawn conversation, in the class that has the most.
    pub(crate) fn mean_turns(&self) -> f64 {
        self.sources
            .iter()
            .map(Source::mean_turns)
            .fold(1.0, f64::max)
    }

    /// The mean time for which a drawn conversation thinks between all its turns, in the class where that is longest.
    pub(crate) fn mean_thinking_s(&self) -> f64 {
        let of_source =
            |source: &Source| (source.mean_turns() - 1.0) * mean_think_time_s(source.settings());
        self.sources.iter().map(of_source).fold(0.0, f64::max)
    }
}

impl Source {
    fn lengthen(&mut self, times: u32) {
        let Some(trace) = self.trace.clone() else {
            repeat_schedule(&mut self.recipe.settings, times);
            multiply_length(&mut self.recipe.settings, times);
            return;
        };
        let rate = self.opening_rate();
        let wanted_rows = self.num_requests() * f64::from(times);
        let laps = (wanted_rows / trace.num_rows() as f64).ceil() as usize;
        if laps > 1 {
            self.trace = Some(Arc::new(trace.repeated(laps)));
        }
        multiply_length(&mut self.recipe.settings, times);
        // The further rows may have been recorded at another rate.
        if self.settings().max_concurrency.is_none()
            && let Some((rate, recorded_rate)) = rate.zip(self.rate_before_multiplier())
        {
            self.recipe.settings.rate_multiplier = Some(rate / recorded_rate);
        }
    }
}

fn multiply_length(settings: &mut WorkloadSettings, times: u32) {
    let more = |count: u64| count.saturating_mul(times.into());
    settings.num_conversations = settings.stated_conversations().map(more);
    settings.num_prompts = settings.num_prompts.map(more);
    settings.duration_s = settings.duration_s.map(|s| s * f64::from(times));
}

/// A schedule whose last rate holds until a count is reached has no period, and stays as it is.
fn repeat_schedule(settings: &mut WorkloadSettings, times: u32) {
    let Some(schedule) = RateSchedule::of(settings) else {
        return;
    };
    if schedule.rate_at(f64::MAX) == 0.0 {
        settings.duration_s.get_or_insert(schedule.last_change_s());
    }
    let Some(period_s) = settings.duration_s else {
        return;
    };
    // A lap ends with a pair of its own, so that a ramp does not lead on to the next lap's first rate.
    let last_moment_s = period_s * (1.0 - LAP_END_SHARE);
    let changes = settings.rate_schedule.iter().flatten();
    let mut moments = vec![0.0];
    moments.extend(
        changes
            .map(|&[time_s, _]| time_s)
            .filter(|&time_s| 0.0 < time_s && time_s < last_moment_s),
    );
    moments.push(last_moment_s);

    let mut pairs = Vec::new();
    for lap in 0..times {
        for &time_s in &moments {
            pairs.push([f64::from(lap) * period_s + time_s, schedule.rate_at(time_s)]);
        }
    }
    settings.rate_schedule = Some(pairs);
}

fn mean_think_time_s(settings: &WorkloadSettings) -> f64 {
    let Some(think_time_s) = &settings.think_time_s else {
        return 0.0;
    };
    let mut rng = Pcg64Mcg::seed_from_u64(0);
    let draws = (0..THINK_TIME_DRAWS).map(|_| think_time_s.draw(&mut rng));
    draws.sum::<f64>() / f64::from(THINK_TIME_DRAWS)
}

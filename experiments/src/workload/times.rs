//! When a synthetic workload's conversations begin. A seed gives the same times in every release.

use rand_distr::{Distribution, Gamma};
use rand_pcg::Pcg64Mcg;

use crate::scenario::WorkloadSettings;

/// Keeps the sum of the gaps above zero, however bursty they are.
const MIN_GAP: f64 = 1e-300;

pub(super) type Times = Box<dyn Iterator<Item = f64> + Send>;

/// In seconds. Gaps are gamma-distributed. Those of a `count` are scaled to sum to `count / rate`, as in
/// `vllm bench serve`; without one they go on for as long as the rate does.
pub(super) fn due_times(settings: &WorkloadSettings, count: Option<u64>, rng: Pcg64Mcg) -> Times {
    let shape = settings.burstiness.unwrap_or(1.0);
    // An infinite shape means even gaps.
    let gamma = if shape.is_finite() {
        Gamma::new(shape, 1.0 / shape).ok()
    } else {
        None
    };
    let elapsed = move |mut rng: Pcg64Mcg| {
        let draw = move || gamma.map_or(1.0, |gamma| gamma.sample(&mut rng).max(MIN_GAP));
        let gaps =
            std::iter::repeat_with(draw).take(count.map_or(usize::MAX, |count| count as usize));
        gaps.scan(0.0, |sum, gap| {
            *sum += gap;
            Some(*sum)
        })
    };
    // The gaps are drawn twice, so that millions of them need not be kept.
    let (total, expected_total) = match count {
        Some(count) => (elapsed(rng.clone()).last().unwrap_or(1.0), count as f64),
        None => (1.0, 1.0),
    };
    let shares = elapsed(rng).map(move |sum| sum / total);
    let multiplier = settings.rate_multiplier.unwrap_or(1.0);
    if let Some(schedule) = RateSchedule::of(settings) {
        return Box::new(
            shares.map_while(move |share| schedule.time_of(share * expected_total / multiplier)),
        );
    }
    let span_s = expected_total / settings.request_rate.unwrap_or(f64::INFINITY);
    Box::new(shares.map(move |share| share * span_s / multiplier))
}

/// A rate that changes over time.
pub(super) struct RateSchedule(Vec<Stretch>);

/// A part of a schedule in which the rate changes evenly, or not at all. The last goes on for ever.
struct Stretch {
    start_s: f64,
    /// The arrivals that are expected before it.
    earlier_arrivals: f64,
    rate: f64,
    /// What the rate gains in a second.
    slope: f64,
}

impl Stretch {
    fn arrivals_by(&self, time_s: f64) -> f64 {
        let elapsed = time_s - self.start_s;
        self.earlier_arrivals + elapsed * (self.rate + self.slope * elapsed / 2.0)
    }
}

impl RateSchedule {
    /// The first rate also holds before its time.
    pub(super) fn of(settings: &WorkloadSettings) -> Option<Self> {
        let points = settings.rate_schedule.as_ref()?;
        let mut stretches = vec![Stretch {
            start_s: 0.0,
            earlier_arrivals: 0.0,
            rate: points.first()?[1],
            slope: 0.0,
        }];
        for (index, &[start_s, rate]) in points.iter().enumerate() {
            let slope = match points.get(index + 1) {
                Some(&[end_s, end_rate]) if settings.rate_ramp == Some(true) => {
                    (end_rate - rate) / (end_s - start_s)
                }
                _ => 0.0,
            };
            stretches.push(Stretch {
                start_s,
                earlier_arrivals: stretches[index].arrivals_by(start_s),
                rate,
                slope,
            });
        }
        Some(Self(stretches))
    }

    /// When the last change of rate comes.
    pub(super) fn last_change_s(&self) -> f64 {
        self.0[self.0.len() - 1].start_s
    }

    /// The arrivals that are expected until a time.
    pub(super) fn arrivals_by(&self, time_s: f64) -> f64 {
        let started = self.0.partition_point(|stretch| stretch.start_s <= time_s);
        self.0[started - 1].arrivals_by(time_s)
    }

    pub(super) fn rate_at(&self, time_s: f64) -> f64 {
        let started = self.0.partition_point(|stretch| stretch.start_s <= time_s);
        let stretch = &self.0[started - 1];
        stretch.rate + stretch.slope * (time_s - stretch.start_s)
    }

    /// When so many arrivals are expected. `None` if the rate has fallen to 0 for good before that.
    pub(super) fn time_of(&self, arrivals: f64) -> Option<f64> {
        let started = self
            .0
            .partition_point(|stretch| stretch.earlier_arrivals < arrivals);
        let stretch = &self.0[started.saturating_sub(1)];
        let left = arrivals - stretch.earlier_arrivals;
        let rate_then = (stretch.rate.powi(2) + 2.0 * stretch.slope * left)
            .max(0.0)
            .sqrt();
        let time_s = stretch.start_s + left / f64::midpoint(stretch.rate, rate_then);
        time_s.is_finite().then_some(time_s)
    }
}

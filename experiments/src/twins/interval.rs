//! From the cost model's known errors to the ranges of a run's figures.

use twinfer_sim::ErrorRanges;

use super::binding::what_binds;
use super::evidence::Assessment;
use super::playing::simulate_requests;
use crate::error::Result;
use crate::metrics::{Interval, Summary};
use crate::scenario::Deployment;
use crate::workload::Workload;

/// Gives the summary of a simulation what binds, its evidence and, if the scenario wants one, its interval. A step
/// cost of the user's has no overheads and no track record, and gets none of them.
pub(crate) fn annotate(
    summary: &mut Summary,
    deployment: &Deployment,
    workload: &Workload,
) -> Result<()> {
    let scenario = &deployment.scenario;
    if scenario.has_own_step_cost() {
        return Ok(());
    }
    summary.bound_by = what_binds(deployment, workload, summary);
    let assessment = Assessment::of(deployment, workload);
    let evidence = assessment.evidence(summary);
    if scenario.wants_interval()
        && let Some(errors) = assessment.errors(evidence.grade)
    {
        let ends = if workload.follows_a_clock() {
            let at_slowdown = |factor: f64| {
                Ok(Figures::of(&simulate_requests(
                    &deployment.slowed_by(factor),
                    workload,
                )?))
            };
            through_the_queue(errors, at_slowdown)?
        } else {
            in_proportion(errors, summary)
        };
        summary.interval = Some(interval(Figures::of(summary), ends));
    }
    summary.evidence = Some(evidence);
    Ok(())
}

/// The figures that get a range.
#[derive(Clone, Copy)]
struct Figures {
    ttft_ms: f64,
    tpot_ms: f64,
    throughput: f64,
}

impl Figures {
    fn of(summary: &Summary) -> Self {
        Self {
            ttft_ms: summary.mean_ttft_ms,
            tpot_ms: summary.mean_tpot_ms,
            throughput: summary.output_throughput,
        }
    }
}

/// Where requests wait for each other and not for a clock, the throughput goes inversely with their whole latency.
fn in_proportion(errors: ErrorRanges, predicted: &Summary) -> [Figures; 2] {
    let waiting_share = predicted.mean_ttft_ms / predicted.mean_e2el_ms.max(f64::MIN_POSITIVE);
    [0, 1].map(|end| {
        let slowdown = waiting_share * errors.ttft[end] + (1.0 - waiting_share) * errors.tpot[end];
        Figures {
            ttft_ms: predicted.mean_ttft_ms * errors.ttft[end],
            tpot_ms: predicted.mean_tpot_ms * errors.tpot[end],
            throughput: predicted.output_throughput / slowdown,
        }
    })
}

/// The error in TPOT is one in speed, so the run is played again at each end of its range. TTFT then gets what its own
/// error has beyond that.
fn through_the_queue(
    errors: ErrorRanges,
    at_slowdown: impl Fn(f64) -> Result<Figures>,
) -> Result<[Figures; 2]> {
    let at_end = |end: usize| -> Result<Figures> {
        let mut figures = at_slowdown(errors.tpot[end])?;
        figures.ttft_ms *= errors.ttft[end] / errors.tpot[end];
        Ok(figures)
    };
    Ok([at_end(0)?, at_end(1)?])
}

/// Each range holds the prediction itself.
fn interval(predicted: Figures, [one_end, other_end]: [Figures; 2]) -> Interval {
    let range = |figure: fn(Figures) -> f64| {
        let [a, b, c] = [one_end, predicted, other_end].map(figure);
        [a.min(b).min(c), a.max(b).max(c)]
    };
    Interval {
        mean_ttft_ms: range(|figures| figures.ttft_ms),
        mean_tpot_ms: range(|figures| figures.tpot_ms),
        output_throughput: range(|figures| figures.throughput),
    }
}

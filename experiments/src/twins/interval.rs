//! From the cost model's known errors to the ranges of a run's figures.

use twinfer_sim::ErrorRanges;

use super::evidence::{Assessment, as_group};
use crate::error::Result;
use crate::metrics::{Interval, Run, Summary};
use crate::scenario::Deployment;
use crate::workload::Workload;

impl<'a> Assessment<'a> {
    pub(crate) fn of(deployment: &'a Deployment, workload: &Workload) -> Self {
        let scenario = &deployment.scenario;
        Self {
            profile: scenario.profile(),
            wanted: as_group(scenario, workload.mean_lengths(), workload.has_images()),
        }
    }
}

/// Gives the summary of a simulation its evidence and, if the scenario wants one, its interval. A step cost of the
/// user's has no track record, and gets neither. `simulate` plays the same workload on another deployment.
pub(crate) fn add_uncertainty(
    summary: &mut Summary,
    deployment: &Deployment,
    workload: &Workload,
    simulate: impl Fn(&Deployment) -> Result<Run>,
) -> Result<()> {
    let scenario = &deployment.scenario;
    if scenario.has_own_step_cost() {
        return Ok(());
    }
    let assessment = Assessment::of(deployment, workload);
    let evidence = assessment.evidence(summary);
    if scenario.wants_interval()
        && let Some(errors) = assessment.errors(evidence.grade)
    {
        let at_slowdown = |factor: f64| {
            Ok(if workload.follows_a_clock() {
                Figures::of(&simulate(&deployment.slowed_by(factor))?.summary)
            } else {
                Figures::of(summary).stretched_by(factor)
            })
        };
        summary.interval = Some(interval(Figures::of(summary), errors, at_slowdown)?);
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

    fn stretched_by(self, factor: f64) -> Self {
        Self {
            ttft_ms: self.ttft_ms * factor,
            tpot_ms: self.tpot_ms * factor,
            throughput: self.throughput / factor,
        }
    }
}

/// The error in TPOT is one in speed, and goes through the queue. TTFT then gets what its own error has beyond that.
fn interval(
    predicted: Figures,
    errors: ErrorRanges,
    at_slowdown: impl Fn(f64) -> Result<Figures>,
) -> Result<Interval> {
    let at_end = |end: usize| -> Result<Figures> {
        let mut figures = at_slowdown(errors.tpot[end])?;
        figures.ttft_ms *= errors.ttft[end] / errors.tpot[end];
        Ok(figures)
    };
    let all = [at_end(0)?, predicted, at_end(1)?];
    let range = |figure: fn(Figures) -> f64| {
        let [fast, predicted, slow] = all.map(figure);
        [fast.min(predicted).min(slow), fast.max(predicted).max(slow)]
    };
    Ok(Interval {
        mean_ttft_ms: range(|figures| figures.ttft_ms),
        mean_tpot_ms: range(|figures| figures.tpot_ms),
        output_throughput: range(|figures| figures.throughput),
    })
}

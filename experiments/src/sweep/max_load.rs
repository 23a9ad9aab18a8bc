//! The most load that one deployment keeps up within the SLO, and how sure that figure is.

use std::collections::HashMap;

use super::capacity::Capacity;
use super::case::Purpose;
use super::evaluation::ends_the_sweep;
use super::ladder::{Reach, highest_rung_taken};
use super::load_axis::{LoadAxis, rung_of};
use super::point::PointResult;
use super::run_length::Effort;
use super::trial::Trial;
use crate::error::{Error, Result};
use crate::twins::{Assessment, from_track_record};

/// Where the search starts if the cost model gives no hint.
const FIRST_LOAD: f64 = 8.0;
/// Deployments usually take about this share of the cost model's ceiling.
const USUAL_SHARE_OF_CEILING: f64 = 0.4;
// The first strides, in rungs: from a guess, and from the load of a like search.
pub(super) const STRIDE_FROM_GUESS: i32 = 16;
pub(super) const STRIDE_FROM_NEARBY: i32 = 4;
const REQUESTS_FOR_A_MEDIAN: f64 = 20.0;
/// A candidate ties with the winner only if it takes this share of its load.
const MIN_TYING_SHARE: f64 = 0.75;

impl Trial<'_> {
    /// The runs at the most load. Short runs find the neighbourhood, and long ones the rung. The way there depends on
    /// nothing but this deployment, so a search and a plain sweep give it the same load.
    pub(super) fn at_max_load(&self) -> Result<PointResult> {
        let rough_rung = match self.rough_reach(self.first_guess(), STRIDE_FROM_GUESS)? {
            Reach::Rung(rung) => rung,
            reach => return Err(self.has_no_max_load(reach)?),
        };
        let mut taken_at = HashMap::new();
        let reach = highest_rung_taken(self.axis, rough_rung, 1, |rung| {
            let taken = self.take(rung, Effort::FULL, None)?;
            taken_at.extend(taken.map(|taken| (rung, taken)));
            Ok(taken.is_some())
        })?;
        let Reach::Rung(rung) = reach else {
            return Err(self.has_no_max_load(reach)?);
        };
        let capacity = Capacity {
            rung,
            rough_rung,
            taken: taken_at[&rung],
        };
        self.runs_at(capacity)
    }

    /// The `result` at `capacity` with its runs' intervals, and that load's own range.
    pub(super) fn with_ranges(
        &self,
        mut result: PointResult,
        capacity: Capacity,
    ) -> Result<PointResult> {
        let max_load = self.axis.load_at(capacity.rung);
        let workload = self.workload_at(capacity.rung)?;
        self.evaluator
            .annotate_seeds(&self.deployment, &workload, &mut result)?;
        let summary = &result.runs[0].summary;
        let assessment = Assessment::of(&self.deployment, &workload);
        if let Some(evidence) = &summary.evidence
            && summary.interval.is_some()
            && let Some(errors) = assessment.errors(evidence.grade)
        {
            let [fast, slow] = errors
                .tpot
                .map(|factor| self.max_load_if_slowed(factor, capacity));
            let ends = slow?.zip(fast?);
            result.max_load_interval =
                ends.map(|(slow, fast)| [slow.min(max_load), fast.max(max_load)]);
        }
        Ok(result)
    }

    /// The load from which another layout cannot be told from this one. Layouts of one model share most of their
    /// error, so that is nearer than the end of its range.
    pub(super) fn tying_load(&self, capacity: Capacity) -> Result<f64> {
        let max_load = self.axis.load_at(capacity.rung);
        let scenario = &self.deployment.scenario;
        match from_track_record(scenario.profile(), |record| record.between_layouts) {
            Some(factor) if scenario.wants_interval() && !scenario.has_own_step_cost() => {
                let slowed = self
                    .max_load_if_slowed(factor, capacity)?
                    .unwrap_or(max_load);
                // Layouts that are all at the edge of the SLO still differ if one takes far less.
                Ok(slowed.clamp(MIN_TYING_SHARE * max_load, max_load))
            }
            _ => Ok(max_load),
        }
    }

    pub(super) fn rough_reach(&self, start: i32, first_stride: i32) -> Result<Reach> {
        highest_rung_taken(self.axis, start, first_stride, |rung| {
            Ok(self.take(rung, Effort::ROUGH, None)?.is_some())
        })
    }

    pub(super) fn first_guess(&self) -> i32 {
        match self.max_request_rate() {
            Some(rate) => rung_of(USUAL_SHARE_OF_CEILING * rate / self.workload.mean_turns()),
            None => rung_of(FIRST_LOAD),
        }
    }

    /// How many such deployments the cost model suggests for the workload as it is.
    pub(super) fn replicas_suggested(&self) -> u32 {
        let rates = self.workload.offered_rate().zip(self.max_request_rate());
        let share = rates.map_or(0.0, |(offered, ceiling)| {
            offered / (USUAL_SHARE_OF_CEILING * ceiling)
        });
        (share.ceil() as u32).max(1)
    }

    /// 0 if the SLO is then missed at any load, and `None` if there is then no most load.
    fn max_load_if_slowed(&self, factor: f64, capacity: Capacity) -> Result<Option<f64>> {
        let deployment = self.deployment.slowed_by(factor);
        let slowed = Trial::new(self.evaluator, self.axis, deployment, self.workload.clone());
        let start = capacity.rough_rung - rung_of(factor);
        match slowed.rough_reach(start, STRIDE_FROM_NEARBY) {
            Ok(Reach::Rung(rung)) => {
                let load = |rung| self.axis.load_at(rung);
                let ratio = load(rung) / load(capacity.rough_rung);
                Ok(Some(load(rung_of(ratio * load(capacity.rung)))))
            }
            Ok(Reach::Nothing) => Ok(Some(0.0)),
            Err(error) if ends_the_sweep(&error) => Err(error),
            Ok(Reach::Everything) | Err(_) => Ok(None),
        }
    }

    fn runs_at(&self, capacity: Capacity) -> Result<PointResult> {
        let max_load = self.axis.load_at(capacity.rung);
        let workload = self.workload_at(capacity.rung)?;
        let times = capacity.taken.lengthened_by;
        let mut result =
            self.evaluator
                .simulate_seeds(&self.deployment, &workload, times, Purpose::Ranking)?;
        result.max_load = Some(max_load);
        result.capacity = Some(capacity);
        Ok(result)
    }

    /// The reason, for a search that has ended at either end of the ladder.
    fn has_no_max_load(&self, reach: Reach) -> Result<Error> {
        if reach == Reach::Everything {
            let highest = self.axis.load_at(self.axis.highest_rung());
            return Ok(Error::no_result(format!(
                "it has no most load: it still meets the SLO at a load of {highest:.0}, where the search ends; tighten [slo]"
            )));
        }
        let workload = self.workload_at(self.axis.lowest_rung())?;
        // A duration at the lowest rate may have no request at all.
        let times = match workload.expected_requests() {
            0.0 => 1,
            requests => (REQUESTS_FOR_A_MEDIAN / requests).ceil() as u32,
        };
        let alone =
            self.evaluator
                .simulate_seeds(&self.deployment, &workload, times, Purpose::Ranking)?;
        let ttft = alone.mean(|summary| summary.median_ttft_ms);
        let tpot = alone.mean(|summary| summary.median_tpot_ms);
        let percent_met = 100.0 * alone.lowest_slo_attainment().unwrap_or(0.0);
        let mut reason = format!(
            "it misses the SLO at any load: at the lowest, {percent_met:.0}% of the requests meet it, with a median TTFT of \
             {ttft:.0} ms and TPOT of {tpot:.1} ms"
        );
        let has_trace = self.deployment.scenario.workload().trace.is_some();
        if has_trace && self.axis == LoadAxis::Rate {
            reason += "; a trace's rows that share a time arrive together at any pace";
        }
        Ok(Error::no_result(reason))
    }
}

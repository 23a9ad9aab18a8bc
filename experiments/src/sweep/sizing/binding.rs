//! What keeps a deployment from doing with fewer replicas, in words.

use super::family::Family;
use crate::error::Result;
use crate::metrics::{Summary, name_of_limit};
use crate::scenario::Scenario;
use crate::sweep::case::Purpose;
use crate::sweep::evaluator::Evaluator;

/// With a pool this full at some time, requests have waited for memory.
const FULL_POOL: f64 = 0.98;

impl Evaluator {
    /// For each role, what fails with one replica fewer than `counts`.
    pub(super) fn what_binds(
        &self,
        family: &Family,
        counts: &[u32],
        slowdown: f64,
        times: u32,
    ) -> Result<String> {
        let mut causes = Vec::new();
        for role in 0..counts.len() {
            let mut fewer = counts.to_vec();
            fewer[role] -= 1;
            causes.push(match fewer[role] {
                0 => "one replica is the least".into(),
                _ => self.what_fails(family, &fewer, slowdown, times)?,
            });
        }
        Ok(match &causes[..] {
            [prefill, decode] => format!("prefill: {prefill}; decode: {decode}"),
            _ => causes.concat(),
        })
    }

    /// In a run of the workload lengthened so many `times`.
    pub(super) fn what_fails(
        &self,
        family: &Family,
        counts: &[u32],
        slowdown: f64,
        times: u32,
    ) -> Result<String> {
        let trial = self.trial_at_own_load(&family.settings(counts), slowdown)?;
        let result =
            self.simulate_seeds(&trial.deployment, &trial.workload, times, Purpose::Ranking)?;
        let summary = &result.runs[0].summary;
        let allowed_share = 1.0 - self.grid.attainment;
        if summary.failed as f64 > allowed_share * (summary.completed + summary.failed) as f64 {
            let commonest = summary
                .failure_reasons
                .iter()
                .max_by_key(|&(_, count)| count);
            return Ok(commonest.map_or(String::new(), |(reason, _)| {
                format!("failed requests ({reason})")
            }));
        }
        let cause = match result.lowest_slo_attainment() {
            Some(share) if share < self.grid.attainment => {
                most_missed_bound(&trial.deployment.scenario, summary)
            }
            _ => "a growing queue",
        };
        let is_full = summary.peak_pool_use >= FULL_POOL
            || summary.requests_that_fit <= Some(summary.peak_running);
        Ok(match summary.limit {
            Some(limit) if is_full && cause != "TPOT" => {
                format!("{cause} and {}", name_of_limit(limit))
            }
            _ => cause.into(),
        })
    }
}

/// The one that the slowest tenth of the requests, or of a class's, exceed by the largest factor.
fn most_missed_bound(scenario: &Scenario, summary: &Summary) -> &'static str {
    let mut parts = Vec::from_iter(
        summary
            .classes()
            .map(|(name, class)| (scenario.slo_of(Some(name)), class)),
    );
    if parts.is_empty() {
        parts.push((*scenario.slo(), summary));
    }
    let mut factors = Vec::new();
    for (slo, part) in parts {
        for (name, bound, slow) in [
            ("TTFT", slo.ttft_ms, part.p90_ttft_ms),
            ("TPOT", slo.tpot_ms, part.p90_tpot_ms),
            ("end-to-end latency", slo.e2el_ms, part.p90_e2el_ms),
        ] {
            factors.extend(bound.map(|bound| (name, slow / bound)));
        }
    }
    let worst = factors.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    worst.map_or("the SLO", |(name, _)| name)
}

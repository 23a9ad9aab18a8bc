//! What keeps a deployment from doing with fewer replicas, in words.

use std::fmt::{self, Display};

use super::family::Family;
use crate::error::{Error, Result};
use crate::metrics::{Summary, name_of_limit};
use crate::scenario::Scenario;
use crate::sweep::case::Purpose;
use crate::sweep::evaluator::Evaluator;

/// With a pool this full at some time, requests have waited for memory.
const FULL_POOL: f64 = 0.98;

/// Why a run does not keep up its load.
enum Shortfall {
    /// For this commonest reason.
    FailedRequests(String),
    Latency(Bound),
    Queue,
}

/// One of the SLO's.
#[derive(Clone, Copy, PartialEq)]
enum Bound {
    Ttft,
    Tpot,
    EndToEnd,
}

impl Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FailedRequests(reason) => write!(formatter, "failed requests ({reason})"),
            Self::Latency(Bound::Ttft) => write!(formatter, "TTFT"),
            Self::Latency(Bound::Tpot) => write!(formatter, "TPOT"),
            Self::Latency(Bound::EndToEnd) => write!(formatter, "end-to-end latency"),
            Self::Queue => write!(formatter, "a growing queue"),
        }
    }
}

/// The first run of a deployment that is too small.
struct Failure {
    shortfall: Shortfall,
    /// The limit on running requests, if they waited for it and more room would have done no harm.
    limit: Option<&'static str>,
}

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
            if fewer[role] == 0 {
                causes.push("one replica is the least".into());
                continue;
            }
            let Failure { shortfall, limit } = self.what_fails(family, &fewer, slowdown, times)?;
            causes.push(match limit {
                Some(limit) => format!("{shortfall} and {limit}"),
                None => shortfall.to_string(),
            });
        }
        Ok(match &causes[..] {
            [prefill, decode] => format!("prefill: {prefill}; decode: {decode}"),
            _ => causes.concat(),
        })
    }

    /// For a combined family.
    pub(super) fn why_no_count_does(&self, family: &Family) -> Result<Error> {
        let count = family.roles[0].max_count;
        Ok(Error::no_result(
            match self.what_fails(family, &[count], 1.0, 1)?.shortfall {
                Shortfall::FailedRequests(reason) => {
                    format!("its requests fail with any number of replicas: {reason}")
                }
                Shortfall::Queue => format!("its queue never settles: {count} replicas were tried"),
                latency @ Shortfall::Latency(_) => {
                    format!(
                        "its {latency} is over the SLO even when it is all but idle: {count} replicas were tried"
                    )
                }
            },
        ))
    }

    /// In a run of the workload lengthened so many `times`.
    fn what_fails(
        &self,
        family: &Family,
        counts: &[u32],
        slowdown: f64,
        times: u32,
    ) -> Result<Failure> {
        let trial = self.trial_at_own_load(&family.settings(counts), slowdown)?;
        let result =
            self.simulate_seeds(&trial.deployment, &trial.workload, times, Purpose::Ranking)?;
        let summary = &result.runs[0].summary;
        let allowed_failures =
            (1.0 - self.grid.attainment) * (summary.completed + summary.failed) as f64;
        let commonest_failure = summary
            .failure_reasons
            .iter()
            .max_by_key(|&(_, count)| count);
        if summary.failed as f64 > allowed_failures
            && let Some((reason, _)) = commonest_failure
        {
            let shortfall = Shortfall::FailedRequests(reason.to_string());
            return Ok(Failure {
                shortfall,
                limit: None,
            });
        }
        let excesses = excesses(&trial.deployment.scenario, summary);
        let misses_slo =
            (result.lowest_slo_attainment()).is_some_and(|share| share < self.grid.attainment);
        let shortfall = match excesses.iter().max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some(&(bound, _)) if misses_slo => Shortfall::Latency(bound),
            _ => Shortfall::Queue,
        };
        let is_full = summary.peak_pool_use >= FULL_POOL
            || summary.requests_that_fit <= Some(summary.peak_running);
        let misses_tpot = excesses
            .iter()
            .any(|&(bound, factor)| bound == Bound::Tpot && factor > 1.0);
        let limit = summary.limit.filter(|_| is_full && !misses_tpot);
        Ok(Failure {
            shortfall,
            limit: limit.map(name_of_limit),
        })
    }
}

/// The factor by which the slowest tenth of the requests, or of each class's, exceed each bound.
fn excesses(scenario: &Scenario, summary: &Summary) -> Vec<(Bound, f64)> {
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
        for (bound, allowed_ms, slow_ms) in [
            (Bound::Ttft, slo.ttft_ms, part.p90_ttft_ms),
            (Bound::Tpot, slo.tpot_ms, part.p90_tpot_ms),
            (Bound::EndToEnd, slo.e2el_ms, part.p90_e2el_ms),
        ] {
            factors.extend(allowed_ms.map(|allowed_ms| (bound, slow_ms / allowed_ms)));
        }
    }
    factors
}

//! The few lines that a simulation's report begins with.

use super::output::percent;
use super::summary::name_of;
use crate::metrics::{Interval, Summary};
use crate::scenario::{Scenario, Slo};

/// A server that completes less than this share of the requests per second that it is sent is falling behind.
const KEEPING_UP: f64 = 0.9;
/// A busy worker that computes for less than this share of the time is waiting for its front end.
const FULL_UTILIZATION: f64 = 0.9;

pub(super) fn headline(scenario: &Scenario, summary: &Summary) -> String {
    let figure = |name: &str, value: f64, unit: &str, range: fn(Interval) -> [f64; 2]| {
        let range = summary
            .interval
            .map(range)
            .map(|[low, high]| format!(" (80% range: {} to {})", readable(low), readable(high)));
        format!(
            "{name:<11} {} {unit}{}",
            readable(value),
            range.unwrap_or_default()
        )
    };
    let mut lines = vec![
        figure(
            "Throughput",
            summary.output_throughput,
            "output tokens/s",
            |each| each.output_throughput,
        ),
        figure("Mean TTFT", summary.mean_ttft_ms, "ms", |each| {
            each.mean_ttft_ms
        }),
        figure("Mean TPOT", summary.mean_tpot_ms, "ms", |each| {
            each.mean_tpot_ms
        }),
        format!("SLO         {}", describe_slo(scenario.slo(), summary)),
        format!("Bound by    {}", what_binds(scenario, summary)),
    ];
    lines.extend(describe_evidence(summary));
    lines.join("\n")
}

pub(super) fn describe_evidence(summary: &Summary) -> Option<String> {
    let evidence = summary.evidence.as_ref()?;
    Some(format!(
        "Evidence    {}. {}",
        evidence.grade,
        evidence.reasons.join(" ")
    ))
}

/// To at least three digits.
fn readable(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

fn describe_slo(slo: &Slo, summary: &Summary) -> String {
    let Some(share) = summary.slo_attainment else {
        return "none is set".into();
    };
    let named = [
        ("TTFT", slo.ttft_ms),
        ("TPOT", slo.tpot_ms),
        ("E2EL", slo.e2el_ms),
    ];
    let bounds = named
        .into_iter()
        .filter_map(|(name, ms)| Some(format!("{name} {} ms", ms?)));
    let verdict = if share >= Slo::USUAL_ATTAINMENT {
        "met"
    } else {
        "missed"
    };
    // Rounded down, so that a miss never shows as enough.
    let within = percent((100.0 * share).floor() / 100.0);
    format!(
        "{verdict}: {within} of requests are within {}",
        Vec::from_iter(bounds).join(", ")
    )
}

/// What keeps the throughput from being higher.
fn what_binds(scenario: &Scenario, summary: &Summary) -> String {
    if summary.completed == 0 {
        return "nothing: no request completed".into();
    }
    let workload = scenario.workload();
    let is_full = summary.preemptions > 0
        || summary
            .requests_that_fit
            .is_some_and(|fit| summary.peak_running >= fit);
    let limit = summary.limit.filter(|_| is_full);
    let steps = describe_steps(summary);
    if let Some(rate) = offered_rate(scenario, summary)
        && limit.is_none()
    {
        return format!("the {} requests/s that are sent{steps}", readable(rate));
    }
    match (&summary.bottleneck, limit, workload.max_concurrency) {
        (_, Some(limit), _) => format!(
            "{}, which lets {} requests run at once{steps}",
            name_of(limit),
            summary.peak_running
        ),
        (Some(part), None, _) => {
            format!("{part}, which has the most of its capacity in use{steps}")
        }
        _ if is_waiting_for_front_end(scenario, summary) => {
            "the front end, which cannot tokenize or stream any faster".into()
        }
        (None, None, Some(clients)) => format!("the time of a step with {clients} clients{steps}"),
        (None, None, None) => format!("the time of a step{steps}"),
    }
}

/// The requests per second that are sent, if the server keeps up with them: by the time that the last one has had
/// an unhurried answer, all have.
fn offered_rate(scenario: &Scenario, summary: &Summary) -> Option<f64> {
    let workload = scenario.workload();
    let requests = (summary.completed + summary.failed) as f64;
    let decoding_s = (summary.median_e2el_ms - summary.median_ttft_ms) / 1e3;
    if workload.trace.is_some() {
        let is_queueing = summary.median_ttft_ms / 1e3 > (1.0 - KEEPING_UP) * summary.duration;
        return (!is_queueing && workload.max_concurrency.is_none())
            .then_some(requests / summary.duration);
    }
    let rate = workload.request_rate? * workload.rate_multiplier.unwrap_or(1.0);
    let sending_s = requests / rate;
    (sending_s > 0.0 && sending_s + decoding_s >= KEEPING_UP * summary.duration).then_some(rate)
}

fn is_waiting_for_front_end(scenario: &Scenario, summary: &Summary) -> bool {
    let workers = scenario
        .groups()
        .iter()
        .map(|group| group.num_workers())
        .sum::<usize>();
    let clients = scenario.workload().max_concurrency.unwrap_or(u32::MAX);
    let has_work_for_all = clients.min(summary.completed as u32) as usize > workers;
    has_work_for_all
        && summary
            .roles()
            .all(|(_, role)| role.utilization < FULL_UTILIZATION)
}

/// The end of a sentence, on what takes most of the time of the workers that decode.
fn describe_steps(summary: &Summary) -> String {
    let shares = summary
        .roles()
        .last()
        .into_iter()
        .flat_map(|(_, role)| role.step_time_shares());
    match shares.max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((name, share)) => format!(
            "; {} of step time is {}",
            percent(share),
            name.replace('_', " ")
        ),
        None => String::new(),
    }
}

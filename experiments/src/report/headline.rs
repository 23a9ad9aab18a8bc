//! The few facts that a run's report begins with.

use super::blocks::Block;
use super::copies::describe_loss;
use super::output::{money, percent, readable};
use crate::metrics::{Interval, Summary};
use crate::scenario::{Scenario, Slo};

pub(super) fn headline(scenario: &Scenario, summary: &Summary) -> Block {
    let figure = |value: f64, unit: &str, range: fn(Interval) -> [f64; 2]| {
        if value == 0.0 {
            return "none".into();
        }
        let range = summary
            .interval
            .map(range)
            .map(|[low, high]| format!(" (80% range: {} to {})", readable(low), readable(high)));
        format!("{} {unit}{}", readable(value), range.unwrap_or_default())
    };
    let mut facts = vec![
        (
            "Throughput",
            figure(summary.output_throughput, "output tokens/s", |each| {
                each.output_throughput
            }),
        ),
        (
            "Mean TTFT",
            figure(summary.mean_ttft_ms, "ms", |each| each.mean_ttft_ms),
        ),
        (
            "Mean TPOT",
            figure(summary.mean_tpot_ms, "ms", |each| each.mean_tpot_ms),
        ),
        ("SLO", describe_slo(scenario, summary)),
    ];
    if let Some((cost, price)) = summary
        .cost_per_million_output_tokens
        .zip(scenario.price_per_hour())
    {
        facts.push((
            "Cost",
            format!(
                "{} for a million output tokens, at {} an hour",
                money(cost),
                money(price)
            ),
        ));
    }
    if let Some(index) = summary.jain_fairness {
        facts.push((
            "Fairness",
            format!("{index:.3} by Jain's index, over the classes' fair shares"),
        ));
    }
    if summary.failed > 0 {
        let all = summary.completed + summary.failed;
        facts.push((
            "Failed",
            format!(
                "{} of {all} requests; the reasons are below",
                summary.failed
            ),
        ));
    }
    if summary.fcfs_takeovers > 0 {
        let count = summary.fcfs_takeovers;
        facts.push((
            "Takeovers",
            format!("{count}: fcfs had to step in, so the figures are partly its own"),
        ));
    }
    facts.extend(describe_loss(summary).map(|loss| ("The link", loss)));
    facts.extend(summary.bound_by.clone().map(|cause| ("Bound by", cause)));
    facts.extend(describe_evidence(summary));
    Block::Facts(facts)
}

pub(super) fn describe_evidence(summary: &Summary) -> Option<(&'static str, String)> {
    let evidence = summary.evidence.as_ref()?;
    Some((
        "Evidence",
        format!("{}. {}", evidence.grade, evidence.reasons.join(" ")),
    ))
}

fn describe_slo(scenario: &Scenario, summary: &Summary) -> String {
    let Some(share) = summary.slo_attainment else {
        return "none is set".into();
    };
    let lowest = share.min(summary.worst_class_slo_attainment.unwrap_or(1.0));
    let verdict = if lowest >= Slo::USUAL_ATTAINMENT {
        "met"
    } else {
        "missed"
    };
    // Rounded down, so that a miss never shows as enough.
    let rounded = |share: f64| percent((100.0 * share).floor() / 100.0);
    let within = match scenario.only_slo() {
        Some(slo) => format!("of requests are within {}", describe_bounds(slo)),
        None => "of the requests that have one are within it".into(),
    };
    let mut classes = summary.classes();
    let worst = match classes.find(|(_, class)| class.slo_attainment == Some(lowest)) {
        Some((name, _)) if lowest < share => {
            format!(", and {} of those of {name}", rounded(lowest))
        }
        _ => String::new(),
    };
    format!("{verdict}: {} {within}{worst}", rounded(share))
}

pub(super) fn describe_bounds(slo: Slo) -> String {
    let named = [
        ("TTFT", slo.ttft_ms),
        ("TPOT", slo.tpot_ms),
        ("E2EL", slo.e2el_ms),
    ];
    let bounds = named
        .into_iter()
        .filter_map(|(name, ms)| Some(format!("{name} {} ms", ms?)));
    Vec::from_iter(bounds).join(", ")
}

//! The few lines that a simulation's report begins with.

use super::output::percent;
use crate::metrics::{Interval, Summary};
use crate::scenario::Slo;

pub(super) fn headline(slo: &Slo, summary: &Summary) -> String {
    let figure = |name: &str, value: f64, unit: &str, range: fn(Interval) -> [f64; 2]| {
        if value == 0.0 {
            return format!("{name:<11} none");
        }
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
        format!("SLO         {}", describe_slo(slo, summary)),
    ];
    if summary.failed > 0 {
        let all = summary.completed + summary.failed;
        lines.push(format!(
            "Failed      {} of {all} requests; the reasons are below",
            summary.failed
        ));
    }
    lines.extend(
        summary
            .bound_by
            .iter()
            .map(|cause| format!("Bound by    {cause}")),
    );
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

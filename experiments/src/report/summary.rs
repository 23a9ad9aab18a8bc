//! A run's summary as text.

use twinfer_model::Limit;

use super::output::{percent, table};
use crate::metrics::{RoleSummary, Run, Summary, name_of_limit};
use crate::scenario::RequestFit;

/// A report says so when at least this share of a role's time is priced beyond the profile's measurements.
const NOTABLE_EXTRAPOLATION: f64 = 0.05;

pub(super) fn describe_run(run: &Run) -> String {
    let summary = &run.summary;
    let mut lines = vec![throughput_table(summary), latency_table(summary)];
    if summary.steps > 0 {
        lines.push(describe_scheduling(summary));
    }
    if let Some(length) = summary.spec_decode_acceptance_length {
        lines.push(format!(
            "With drafts, a decode step gave {length:.2} tokens."
        ));
    }
    if summary.roles().len() > 0 {
        lines.push(role_table(summary));
    }
    lines.extend(describe_transfers(summary));
    lines.extend(run.request_fit.map(describe_fit));
    lines.extend(summary.roles().filter_map(describe_extrapolation));
    for (reason, count) in &summary.failure_reasons {
        lines.push(format!("Failed: {count} ({reason})."));
    }
    if summary.truncated > 0 {
        lines.push(format!(
            "Cut short by max_model_len: {}.",
            summary.truncated
        ));
    }
    lines.join("\n")
}

/// A sentence on how many requests run at once, and why no more.
pub(super) fn describe_fit(RequestFit { fit, tokens }: RequestFit) -> String {
    let mut limit = name_of_limit(fit.limit).to_owned();
    if matches!(fit.limit, Limit::MaxNumSeqs | Limit::MaxNumBatchedTokens) {
        limit += &format!(" (memory would hold {})", fit.by_memory);
    }
    format!(
        "{} requests of {tokens} tokens fit at once; the limit is {limit}.",
        fit.requests
    )
}

fn throughput_table(summary: &Summary) -> String {
    let row = |name: &str, count: u64| {
        let rate = summary.per_second(count);
        let rate_per_gpu = rate / f64::from(summary.num_gpus);
        vec![
            name.into(),
            count.to_string(),
            format!("{rate:.2}"),
            format!("{rate_per_gpu:.2}"),
        ]
    };
    let mut rows = vec![row("Requests", summary.completed)];
    if let Some(share) = summary.slo_attainment {
        let requests = (summary.completed + summary.failed) as f64;
        rows.push(row("  within the SLO", (share * requests).round() as u64));
    }
    rows.push(row("Output tokens", summary.total_output_tokens));
    rows.push(row(
        "All tokens",
        summary.total_input_tokens + summary.total_output_tokens,
    ));
    let period = format!("In {:.2} s", summary.duration);
    table(&[&period, "count", "per s", "per s and GPU"], 1, rows)
}

fn latency_table(summary: &Summary) -> String {
    const HEADER: [&str; 6] = ["Latency, ms", "mean", "median", "std", "p90", "p99"];
    let figures = summary.to_json();
    let row = |metric: &str| {
        let mut cells = vec![metric.to_uppercase()];
        for statistic in &HEADER[1..] {
            let ms = figures[format!("{statistic}_{metric}_ms")].as_f64();
            cells.push(format!("{:.2}", ms.unwrap_or(f64::NAN)));
        }
        cells
    };
    table(&HEADER, 1, ["ttft", "tpot", "itl", "e2el"].map(row))
}

fn describe_scheduling(summary: &Summary) -> String {
    format!(
        "Most requests running: {}. Most of the pool held: {}. Preemptions: {}. Prefix hits: {:.1}% of prompt tokens.",
        summary.peak_running,
        percent(summary.peak_pool_use),
        summary.preemptions,
        100.0 * summary.prefix_hit_rate
    )
}

fn role_table(summary: &Summary) -> String {
    let row = |(name, role): (&str, &RoleSummary)| {
        vec![
            name.into(),
            role.topology.clone(),
            role.num_gpus.to_string(),
            percent(role.utilization),
            percent(role.occupancy),
        ]
    };
    let header = ["Role", "topology", "GPUs", "utilisation", "capacity in use"];
    table(&header, 2, summary.roles().map(row))
}

fn describe_transfers(summary: &Summary) -> Option<String> {
    let transfer = summary.transfer.as_ref()?;
    Some(format!(
        "A transfer of {:.1} MiB takes {:.1} ms (p99 {:.1}), and the links are {} busy. The bottleneck is {}.",
        transfer.mean_mib,
        transfer.mean_ms,
        transfer.p99_ms,
        percent(transfer.utilization),
        summary.bottleneck.as_ref()?
    ))
}

fn describe_extrapolation((name, role): (&str, &RoleSummary)) -> Option<String> {
    let share = role
        .extrapolated_share
        .filter(|&share| share >= NOTABLE_EXTRAPOLATION)?;
    Some(format!(
        "Extrapolated: {} of the {name} role's time is priced beyond the profile's measurements.",
        percent(share)
    ))
}

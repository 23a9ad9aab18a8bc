//! A run's summary as tables and sentences.

use twinfer_model::Limit;

use super::blocks::Block;
use super::copies::describe_copies;
use super::explanation::explain;
use super::headline::describe_bounds;
use super::output::{percent, readable};
use super::table::Table;
use crate::metrics::{RoleSummary, Run, Summary, name_of_limit};
use crate::scenario::{RequestFit, Scenario};

/// A report says so when at least this share of a role's time is priced beyond the profile's measurements.
const NOTABLE_EXTRAPOLATION: f64 = 0.05;

const ROLE_TERMS: &str = "Utilisation is the share of the time spent computing. Capacity in use is the mean of the \
    running requests over the number that fit; for prefill workers, it is their utilisation.";
const FAIR_SHARE_TERM: &str = "A fair share of 1 means that while requests were waiting a class was served what an even \
    division gives it, or all that it asked.";

pub(super) fn describe_run(scenario: &Scenario, run: &Run) -> Vec<Block> {
    let summary = &run.summary;
    let mut blocks = vec![
        Block::Heading("Throughput and latency"),
        throughput_table(summary).into(),
        latency_table(summary).into(),
    ];
    if let Some(seconds) = scenario.workload().warmup_s {
        blocks.push(format!("What was sent in the first {seconds} s is left out.").into());
    }
    for (reason, count) in &summary.failure_reasons {
        blocks.push(format!("Failed: {count} ({reason}).").into());
    }
    if summary.truncated > 0 {
        blocks.push(format!("Cut short by max_model_len: {}.", summary.truncated).into());
    }
    if summary.classes().len() > 0 {
        blocks.push(Block::Heading("Classes"));
        blocks.push(class_table(scenario, summary).into());
        blocks.push(Block::Sentence(FAIR_SHARE_TERM.into()));
    }
    blocks.extend(explain(summary));
    blocks.extend(describe_copies(summary));
    if summary.roles().len() > 0 {
        blocks.extend(describe_workers(run));
    }
    blocks
}

fn describe_workers(run: &Run) -> Vec<Block> {
    let summary = &run.summary;
    let mut sentences = vec![ROLE_TERMS.into(), describe_scheduling(summary)];
    if let Some(length) = summary.spec_decode_acceptance_length {
        sentences.push(format!(
            "With drafts, a decode step gave {length:.2} tokens."
        ));
    }
    sentences.extend(describe_transfers(summary));
    sentences.extend(run.request_fit.map(describe_fit));
    sentences.extend(summary.roles().filter_map(describe_extrapolation));

    let mut blocks = vec![Block::Heading("Workers"), role_table(summary).into()];
    blocks.extend(sentences.into_iter().map(Block::Sentence));
    blocks
}

fn class_table(scenario: &Scenario, summary: &Summary) -> Table {
    let row = |(name, class): (&str, &Summary)| {
        vec![
            name.into(),
            describe_bounds(scenario.slo_of(Some(name))),
            class.completed.to_string(),
            class.failed.to_string(),
            readable(class.output_throughput),
            readable(class.mean_ttft_ms),
            readable(class.p99_ttft_ms),
            readable(class.mean_tpot_ms),
            class.slo_attainment.map(percent).unwrap_or_default(),
            class.fair_share.map(readable).unwrap_or_default(),
        ]
    };
    let header = [
        "Class",
        "SLO",
        "done",
        "failed",
        "tok/s",
        "TTFT ms",
        "p99 TTFT",
        "TPOT ms",
        "in SLO",
        "fair share",
    ];
    Table::new(&header, 2, summary.classes().map(row)).without_empty_columns()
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

fn throughput_table(summary: &Summary) -> Table {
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
    if let Some(goodput) = summary.request_goodput {
        let requests = (goodput * summary.duration).round();
        rows.push(row("  within the SLO", requests as u64));
    }
    rows.push(row("Output tokens", summary.total_output_tokens));
    rows.push(row(
        "All tokens",
        summary.total_input_tokens + summary.total_output_tokens,
    ));
    let period = format!("In {:.2} s", summary.duration);
    Table::new(
        &[period.as_str(), "count", "per s", "per s and GPU"],
        1,
        rows,
    )
}

fn latency_table(summary: &Summary) -> Table {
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
    Table::new(&HEADER, 1, ["ttft", "tpot", "itl", "e2el"].map(row))
}

fn describe_scheduling(summary: &Summary) -> String {
    format!(
        "Most requests running: {}. Most of the pool held: {}. Preemptions: {}. Prefix hits: {:.1}% of prompt tokens.",
        summary.peak_running,
        percent(summary.peak_pool_use),
        summary.preemptions,
        100.0 * summary.total_hit_rate()
    )
}

fn role_table(summary: &Summary) -> Table {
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
    Table::new(&header, 2, summary.roles().map(row))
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

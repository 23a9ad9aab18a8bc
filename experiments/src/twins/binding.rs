//! What keeps a simulated run's throughput from being higher, in words.

use crate::metrics::{RoleSummary, Summary, name_of_limit};
use crate::scenario::{Deployment, GroupPlan};
use crate::workload::Workload;

/// A server keeps up if it completes this share of the requests per second that it is sent.
const KEEPING_UP: f64 = 0.9;
/// A part that has this share of its capacity in use, over a run that also starts and drains, is full.
const FULL: f64 = 0.75;
const MICROS_PER_S: f64 = 1e6;

pub(super) fn what_binds(
    deployment: &Deployment,
    workload: &Workload,
    summary: &Summary,
) -> Option<String> {
    let (_, first_role) = summary.roles().next()?;
    let (_, decoding) = summary.roles().last()?;
    if summary.completed == 0 {
        return None;
    }
    let ended_per_s = summary.per_second(summary.completed + summary.failed);
    if let Some(rate) = workload.offered_rate() {
        let keeps_up = ended_per_s >= KEEPING_UP * rate;
        // Conversations go on long after the last has begun, so their rate over the whole run says little.
        let is_served_at_once = workload.num_clients().is_none()
            && summary.mean_queue_ms <= Some((1.0 - KEEPING_UP) * summary.mean_e2el_ms);
        if workload.has_conversations() && (keeps_up || is_served_at_once) {
            let cause = format!("the {ended_per_s:.2} requests/s that the conversations send");
            return Some(with_steps(cause, decoding));
        }
        if keeps_up {
            let cause = format!("the {rate:.2} requests/s that are sent");
            return Some(with_steps(cause, decoding));
        }
    }
    if let Some(task) = full_front_end_task(deployment, summary) {
        return Some(format!("the front end, which cannot {task} any faster"));
    }
    let is_split = deployment.groups.len() > 1;
    if summary
        .transfer
        .as_ref()
        .is_some_and(|links| links.utilization >= FULL)
    {
        return Some("the links from prefill to decode workers".into());
    }
    if is_split && first_role.occupancy >= FULL.max(decoding.occupancy) {
        return Some(with_steps("the prefill workers".into(), first_role));
    }
    let cause = match (
        summary.limit.zip(summary.requests_that_fit),
        workload.num_clients(),
    ) {
        (Some((limit, fit)), _) if decoding.occupancy >= FULL || summary.preemptions > 0 => {
            format!(
                "{}, which lets {fit} requests of the mean length run at once",
                name_of_limit(limit)
            )
        }
        (_, Some(clients)) => format!("the time of a step, at a concurrency of {clients}"),
        (_, None) => "the time of a step".into(),
    };
    Some(with_steps(cause, decoding))
}

/// `tokenize` or `stream`, if the front ends spend most of the run on that.
fn full_front_end_task(deployment: &Deployment, summary: &Summary) -> Option<&'static str> {
    let taking_prompts = &deployment.groups[0];
    let decoding = deployment.output_group();
    let is_full = |group: &GroupPlan, micros: f64| {
        micros >= FULL * MICROS_PER_S * summary.duration * group.settings.num_workers() as f64
    };
    let tokens_per_step = summary.spec_decode_acceptance_length.unwrap_or(1.0);
    let tokens_per_chunk =
        tokens_per_step * f64::from(decoding.settings.engine.stream_interval.max(1));
    let chunks = summary.total_output_tokens as f64 / tokens_per_chunk;
    if is_full(decoding, chunks * decoding.settings.host().stream_micros) {
        return Some("stream");
    }
    let tokenizing =
        summary.total_input_tokens as f64 * taking_prompts.settings.host().prompt_token_micros;
    is_full(taking_prompts, tokenizing).then_some("tokenize")
}

/// Adds what takes most of a role's time.
fn with_steps(cause: String, role: &RoleSummary) -> String {
    match role.step_time_shares().max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((name, share)) => format!(
            "{cause}; {:.0}% of step time is {}",
            100.0 * share,
            name.replace('_', " ")
        ),
        None => cause,
    }
}

//! A request rate that a deployment cannot exceed, from the cost model alone. A search prunes by it.

use twinfer_scheduler::{Chunk, Role, StepCost, StepShape};
use twinfer_sim::{CostModel, acceptance_rates};

use crate::scenario::{Deployment, GroupPlan, Length, MeanLengths, Scenario};

/// A run of limited length can take a little more than its steady rate, and the bound uses mean lengths.
const SLACK: f64 = 1.25;

/// There is no bound where prefixes may be cached or lengths skewed.
pub(super) fn has_bound(scenario: &Scenario) -> bool {
    let workload = scenario.workload();
    let may_hit_prefixes =
        workload.trace.is_some() || workload.prefix_len.is_some() || workload.turns.is_some();
    // The requests that miss the SLO may be the few that take most of the time.
    let lengths = [&workload.input_len, &workload.output_len];
    let is_drawn = |length: &Option<Length>| matches!(length, Some(Length::Drawn(_)));
    let may_be_skewed = lengths.into_iter().any(is_drawn)
        || workload.dataset.is_some()
        || !workload.classes.is_empty();
    !may_hit_prefixes && !may_be_skewed
}

/// The most requests per second at which the share `attainment` of them could meet the SLO.
pub(super) fn max_request_rate(
    deployment: &Deployment,
    lengths: MeanLengths,
    attainment: f64,
) -> f64 {
    let groups = deployment.groups.iter();
    let rates = groups.map(|group| max_group_rate(deployment, group, lengths, attainment));
    rates.fold(f64::MAX, f64::min)
}

/// As if every step of the group were as efficient as a step can be.
fn max_group_rate(
    deployment: &Deployment,
    group: &GroupPlan,
    lengths: MeanLengths,
    attainment: f64,
) -> f64 {
    let mut cost = deployment.cost_model(group);
    let role = group.settings.role;
    // Decodes can ride along with prefills, so the two do not add up.
    let mut seconds_per_request: f64 = 0.0;
    if role != Role::Decode {
        seconds_per_request = prefill_seconds(&mut cost, group, lengths.input);
    }
    if role != Role::Prefill {
        let tpot_ms = deployment.scenario.slo().tpot_ms;
        seconds_per_request =
            seconds_per_request.max(decode_seconds(&mut cost, group, lengths, tpot_ms));
    }
    let workers = group.settings.num_workers() as f64;
    let stages = f64::from(group.settings.engine.pipeline_parallel_size);
    SLACK / attainment * workers * stages / seconds_per_request
}

/// One prompt's share of a step whose token budget is filled with prompts.
fn prefill_seconds(cost: &mut CostModel, group: &GroupPlan, input_len: u32) -> f64 {
    let budget = group.settings.engine.max_num_batched_tokens;
    let mut step = StepShape::default();
    let mut room = budget;
    while room > 0 {
        let tokens = input_len.clamp(1, room);
        step.push(Chunk { start: 0, tokens }, 1);
        room -= tokens;
    }
    cost.price(&step).device.secs() * f64::from(input_len) / f64::from(budget)
}

/// One answer's share of the decode steps, at the best batch size that fits in memory and keeps within the TPOT.
fn decode_seconds(
    cost: &mut CostModel,
    group: &GroupPlan,
    lengths: MeanLengths,
    tpot_ms: Option<f64>,
) -> f64 {
    let engine = &group.settings.engine;
    let tokens_per_step = 1.0 + acceptance_rates(engine).iter().sum::<f64>();
    let max_step_ms = tpot_ms.map_or(f64::INFINITY, |tpot| SLACK * tpot * tokens_per_step);
    let decoded_tokens = f64::from(lengths.output.saturating_sub(1));
    let decode = Chunk {
        start: lengths.input,
        tokens: 1 + engine.num_speculative_tokens,
    };

    let mut best = f64::INFINITY;
    for batch_size in batch_sizes(group.request_fit(lengths).fit.requests.max(1)) {
        let mut step = StepShape::default();
        for _ in 0..batch_size {
            step.push(decode, decode.tokens);
        }
        let time = cost.step_time(&step);
        if batch_size == 1 || time.millis() <= max_step_ms {
            best = best.min(time.secs() * decoded_tokens / tokens_per_step / f64::from(batch_size));
        }
    }
    best
}

/// From `largest` down to one, each an eighth smaller than the last.
fn batch_sizes(largest: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(largest), |&size| (size > 1).then_some(size * 7 / 8))
}

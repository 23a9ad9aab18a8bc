use anyhow::Result;
use serde_json::{Value, json};
use twinfer_model::{Bytes, MemoryPlan, Weights};
use twinfer_scheduler::StateLayout;

use super::ScenarioArgs;
use crate::registry::Plugins;
use crate::report::{FORMAT, Report, describe_fit, memory_parts, table, warn};
use crate::scenario::Placed;

pub(super) fn run(args: &ScenarioArgs, plugins: &Plugins) -> Result<Report> {
    let scenario = args.load(plugins)?;
    let (deployment, lengths) = (scenario.deploy()?, scenario.load_workload()?.mean_lengths());
    warn(deployment.warnings());
    let (mut json, mut text) = (to_json(deployment.last(), lengths), vec![scenario.title()]);
    for placed @ Placed { side, plan, .. } in &deployment.sides {
        let (fit, tokens) = placed.fit(lengths);
        if deployment.sides.len() > 1 {
            json[side.section()] = to_json(placed, lengths);
            text.push(format!("\n[{}]", side.section()));
        }
        text.extend([
            budget_table(plan),
            describe_pool(plan),
            describe_fit(fit, tokens),
        ]);
    }
    if let Some(out) = args.out_dir()? {
        out.scenario(&scenario)?;
        out.json("plan.json", &json)?;
    }
    Ok(Report::new(json, text.join("\n")))
}

fn to_json(placed @ Placed { side, shard, plan }: &Placed, lengths: [u32; 2]) -> Value {
    let (budget, config, (fit, _)) = (&plan.budget, &plan.scheduler, placed.fit(lengths));
    let of_rank = |rank| Weights::of_rank(shard, &side.engine, rank).total();
    json!({
        "format": FORMAT,
        "total_gib": budget.total.gib(),
        "weights_gib": budget.weights.total().gib(),
        "weights_bytes": budget.weights.total(),
        "weights_bytes_by_rank": (side.engine.pipeline_parallel_size == 1).then(|| Vec::from_iter((0..shard.ranks).map(of_rank))),
        "offloaded_gib": budget.weights.offloaded.gib(),
        "context_gib": budget.context.gib(),
        "non_torch_gib": budget.non_torch.gib(),
        "activations_gib": budget.activations.gib(),
        "graphs": plan.graphs.count(),
        "graphs_reserved_gib": budget.graphs_reserved.gib(),
        "graphs_used_gib": budget.graphs_used.gib(),
        "kv_cache_gib": budget.cache.gib(),
        "state_pool_gib": plan.state_pool.gib(),
        "state_bytes": plan.state_bytes,
        "state_padding_percent": 100.0 * plan.state_padding,
        "block_size": config.block_size,
        "block_bytes": plan.block_bytes,
        "num_blocks": config.num_blocks,
        "kv_cache_tokens": plan.kv_cache_tokens(),
        "max_concurrency": plan.max_concurrency(),
        "requests_that_fit": fit.requests,
        "limit": fit.limit,
    })
}

fn budget_table(plan: &MemoryPlan) -> String {
    let budget = &plan.budget;
    let row = |(name, bytes): (&str, Bytes)| {
        vec![
            name.into(),
            format!("{:.2}", bytes.gib()),
            format!("{:.1}%", 100.0 * bytes.gib() / budget.total.gib()),
        ]
    };
    let parts = table(
        &["One GPU", "GiB", "share"],
        1,
        memory_parts(plan).chain([("Total", budget.total)]).map(row),
    );
    format!(
        "{parts}\n{} CUDA graphs take {}, and {} is reserved for them.",
        plan.graphs.count(),
        budget.graphs_used,
        budget.graphs_reserved
    )
}

fn describe_pool(plan: &MemoryPlan) -> String {
    let (config, state) = (&plan.scheduler, plan.state_bytes);
    let states = match config.state {
        StateLayout::Shared { groups } => {
            format!(
                " A request's GDN state is {state}, in {groups} blocks with {:.2}% padding.",
                100.0 * plan.state_padding
            )
        }
        StateLayout::Separate { slots } => {
            format!(" There are {} slots of {state} for GDN state.", slots - 1)
        }
        _ => String::new(),
    };
    format!(
        "The pool has {} blocks of {} tokens ({} each).{states}\n\
         As vLLM logs it: {} tokens, and a concurrency of {:.2} at max_model_len {}.",
        config.num_blocks,
        config.block_size,
        plan.block_bytes,
        plan.kv_cache_tokens(),
        plan.max_concurrency(),
        config.max_model_len
    )
}

use anyhow::Result;
use serde_json::{Value, json};
use twinfer_model::{Bytes, MemoryPlan};
use twinfer_scheduler::StateLayout;

use super::ScenarioArgs;
use crate::registry::Plugins;
use crate::report::{Report, describe_fit, table, warn};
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
        text.extend([budget_table(plan), describe_pool(plan), describe_fit(fit, tokens)]);
    }
    if let Some(out) = args.out_dir()? {
        out.scenario(&scenario)?;
        out.json("plan.json", &json)?;
    }
    Ok(Report::new(json, text.join("\n")))
}

fn to_json(placed @ Placed { plan, .. }: &Placed, lengths: [u32; 2]) -> Value {
    let (budget, config, (fit, _)) = (&plan.budget, &plan.scheduler, placed.fit(lengths));
    json!({
        "total_gib": budget.total.gib(),
        "weights_gib": budget.weights.total().gib(),
        "weights_bytes": budget.weights.total(),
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
    let (budget, weights) = (&plan.budget, &plan.budget.weights);
    let graphs = format!("{} CUDA graphs ({} reserved)", plan.graphs.count(), budget.graphs_reserved);
    let shared = matches!(plan.scheduler.state, StateLayout::Shared { .. });
    let parts = [
        ("Weights", weights.total()),
        ("  routed experts", weights.experts),
        ("  MLPs, routers, shared experts", weights.mlp),
        ("  GDN", weights.gdn),
        ("  attention", weights.attention),
        ("  embedding and head", weights.embeddings),
        ("  MTP head", weights.mtp),
        ("  vision tower", weights.vision),
        ("  of which in host memory, and not counted", weights.offloaded),
        ("CUDA context", budget.context),
        ("Workspaces", budget.non_torch),
        ("Peak activations", budget.activations),
        (&graphs, budget.graphs_used),
        (if shared { "Pool for KV and GDN state" } else { "Pool for KV" }, budget.cache - plan.state_pool),
        ("Pool for GDN state", plan.state_pool),
        ("Unused", budget.unclaimed()),
        ("Total", budget.total),
    ];
    let row = |(name, bytes): (&str, Bytes)| {
        vec![name.into(), format!("{:.2}", bytes.gib()), format!("{:.1}%", 100.0 * bytes.gib() / budget.total.gib())]
    };
    table(&["One GPU", "GiB", "share"], 1, parts.into_iter().filter(|&(_, bytes)| bytes > Bytes(0)).map(row))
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
        StateLayout::Separate { slots } => format!(" There are {} slots of {state} for GDN state.", slots - 1),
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

//! The memory budget of one GPU, and the limit that binds.

use serde_json::{Value, json};
use twinfer_model::{Bytes, MemoryPlan, Parameters, WeightBytes};
use twinfer_scheduler::{Role, StateLayout};

use super::blocks::{Block, to_text};
use super::commands::describe_commands;
use super::memory::{memory_parts, memory_plot};
use super::output::Report;
use super::page::Page;
use super::run::write_scenario;
use super::summary::describe_fit;
use super::table::Table;
use crate::error::Result;
use crate::metrics::FORMAT;
use crate::out_dir::{OutDir, ResultKind, StagedResult};
use crate::scenario::{Deployment, GroupPlan, MeanLengths};
use crate::workload::Workload;

/// A deployment's memory, how many of its workload's requests fit, and its commands. Its files are `plan.json` and the resolved
/// scenario.
pub fn plan(deployment: &Deployment, out: Option<&OutDir>) -> Result<Report> {
    let scenario = &deployment.scenario;
    scenario.warn_of_unused_keys();
    let lengths = Workload::new(scenario)?.mean_lengths();
    deployment.log_warnings();

    let mut json = group_json(deployment.output_group(), lengths);
    let parameters = scenario.model().parameters();
    json["parameters"] = parameters.total.into();
    json["active_parameters"] = parameters.active.into();
    if deployment.groups.len() > 1 {
        for group in &deployment.groups {
            json[group.settings.section()] = group_json(group, lengths);
        }
    }
    json["commands"] = deployment.launch_commands().into();
    json["refused"] = deployment.refused_because().into();
    if let Some(out) = out {
        let mut files = StagedResult::new(out, ResultKind::Plan);
        write_scenario(scenario, &mut files)?;
        files.commit(&json)?;
    }
    let text = to_text(&describe(deployment, lengths));
    Ok(Report::new(json, format!("{}\n{text}", scenario.title())))
}

pub(crate) fn plan_page(deployment: &Deployment) -> Result<Page> {
    let scenario = &deployment.scenario;
    let mut plots = Vec::new();
    for group in &deployment.groups {
        let title = match group.settings.role {
            Role::Combined => "Memory of one GPU".into(),
            _ => format!("Memory of one {} GPU", group.settings.section()),
        };
        plots.push(memory_plot(&group.memory, "memory", &title)?);
    }
    Ok(Page {
        title: scenario.title(),
        blocks: describe(deployment, Workload::new(scenario)?.mean_lengths()),
        plots,
        scenario: Some(scenario.to_toml()?),
    })
}

fn describe(deployment: &Deployment, lengths: MeanLengths) -> Vec<Block> {
    let mut blocks = vec![describe_parameters(deployment.scenario.model().parameters()).into()];
    for group in &deployment.groups {
        if deployment.groups.len() > 1 {
            blocks.push(String::new().into());
            blocks.push(format!("[{}]", group.settings.section()).into());
        }
        blocks.push(budget_table(&group.memory).into());
        blocks.push(describe_graphs(&group.memory).into());
        blocks.push(describe_pool(&group.memory).into());
        blocks.push(describe_vllms_log(&group.memory).into());
        blocks.extend(describe_lower_tiers(&group.memory).map(Block::Sentence));
        blocks.push(describe_fit(group.request_fit(lengths)).into());
    }
    blocks.extend(describe_commands(deployment));
    blocks
}

fn group_json(group: &GroupPlan, lengths: MeanLengths) -> Value {
    let plan = &group.memory;
    let budget = &plan.budget;
    let fit = group.request_fit(lengths).fit;
    let mut json = json!({
        "format": FORMAT,
        "total_gib": budget.total.gib(),
        "weights_gib": budget.weights.total().gib(),
        "weights_bytes": budget.weights.total(),
        "weights_bytes_by_rank": weights_by_rank(group),
        "offloaded_gib": budget.weights.offloaded.gib(),
        "offloaded_bytes": budget.weights.offloaded,
        "host_expert_layers": group.shard.host_expert_layers,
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
        "block_size": plan.scheduler.block_size,
        "block_bytes": plan.block_bytes,
        "num_blocks": plan.scheduler.num_blocks,
        "kv_cache_tokens": plan.kv_cache_tokens(),
        "legacy_kv_cache_tokens": plan.legacy_kv_cache_tokens(),
        "kv_cache_dtype": group.shard.precision.kv,
        "window_groups": plan.scheduler.window_groups,
        "max_model_len": plan.scheduler.max_model_len,
        "max_concurrency": plan.max_concurrency(),
        "requests_that_fit": fit.requests,
        "limit": fit.limit,
    });
    for tier in lower_tiers(plan) {
        let name = tier.name;
        json[format!("{name}_kv_cache_gib")] = tier.bytes.gib().into();
        json[format!("{name}_block_bytes")] = plan.host_block_bytes.0.into();
        json[format!("{name}_blocks")] = tier.blocks.into();
        json[format!("{name}_kv_cache_tokens")] = tier.tokens.into();
    }
    json
}

/// A tier of the cache below the GPU's pool.
struct LowerTier {
    name: &'static str,
    /// Whether all workers of the role have it between them.
    is_shared: bool,
    blocks: u32,
    bytes: Bytes,
    /// If every block held full attention's KV. States and windows take blocks too.
    tokens: u64,
}

/// Those that the plan has.
fn lower_tiers(plan: &MemoryPlan) -> impl Iterator<Item = LowerTier> {
    let config = &plan.scheduler;
    let tiers = [
        ("host", config.offload_blocks, false),
        ("storage", config.storage_blocks, config.storage_is_shared),
    ];
    let tiers = tiers.map(|(name, blocks, is_shared)| LowerTier {
        name,
        is_shared,
        blocks,
        bytes: plan.host_block_bytes * blocks as usize,
        tokens: u64::from(blocks) * u64::from(config.block_size),
    });
    tiers.into_iter().filter(|tier| tier.blocks > 0)
}

fn describe_lower_tiers(plan: &MemoryPlan) -> impl Iterator<Item = String> {
    lower_tiers(plan).map(|tier| {
        let owner = if tier.is_shared {
            "The workers' shared"
        } else {
            "Each worker's"
        };
        format!(
            "{owner} {} tier has {} blocks in {}, for up to {} tokens.",
            tier.name, tier.blocks, tier.bytes, tier.tokens
        )
    })
}

/// `None` in a pipeline, whose stages differ too.
fn weights_by_rank(group: &GroupPlan) -> Option<Vec<Bytes>> {
    let engine = &group.settings.engine;
    if engine.pipeline_parallel_size > 1 {
        return None;
    }
    let of_rank = |rank| WeightBytes::of_rank(&group.shard, engine, rank).total();
    Some((0..group.shard.ranks).map(of_rank).collect())
}

fn describe_parameters(Parameters { total, active, .. }: Parameters) -> String {
    let billions = |count: u64| count as f64 / 1e9;
    let all = format!("The language model has {:.2}B parameters", billions(total));
    if active == total {
        return format!("{all}.");
    }
    format!("{all}, of which {:.2}B are active.", billions(active))
}

fn budget_table(plan: &MemoryPlan) -> Table {
    let total = plan.budget.total;
    let row = |name: String, bytes: Bytes| {
        let percent = 100.0 * bytes.gib() / total.gib();
        vec![
            name,
            format!("{:.2}", bytes.gib()),
            format!("{percent:.1}%"),
        ]
    };
    let mut rows = Vec::new();
    for part in memory_parts(plan) {
        let indent = if part.is_within_weights { "  " } else { "" };
        rows.push(row(format!("{indent}{}", part.name), part.bytes));
    }
    rows.push(row("Total".into(), total));
    Table::new(&["One GPU", "GiB", "share"], 1, rows)
}

fn describe_graphs(plan: &MemoryPlan) -> String {
    format!(
        "{} CUDA graphs take {}, and {} is reserved for them.",
        plan.graphs.count(),
        plan.budget.graphs_used,
        plan.budget.graphs_reserved
    )
}

fn describe_pool(plan: &MemoryPlan) -> String {
    let config = &plan.scheduler;
    let state = plan.state_bytes;
    let states = match config.state {
        StateLayout::Shared { groups } => format!(
            " A request's GDN state is {state}, in {groups} blocks with {:.2}% padding.",
            100.0 * plan.state_padding
        ),
        // One slot is the placeholder.
        StateLayout::Separate { slots } => {
            format!(" There are {} slots of {state} for GDN state.", slots - 1)
        }
        _ if config.window_groups > 0 => format!(
            " The layers with a window of {} tokens hold at most {} of them for a request.",
            config.sliding_window,
            u64::from(config.window_groups) * u64::from(config.max_window_blocks())
        ),
        _ => String::new(),
    };
    format!(
        "The pool has {} blocks of {} tokens ({} each).{states}",
        config.num_blocks, config.block_size, plan.block_bytes
    )
}

fn describe_vllms_log(plan: &MemoryPlan) -> String {
    format!(
        "As vLLM logs it: {} tokens, and a concurrency of {:.2} at max_model_len {}.",
        plan.kv_cache_tokens(),
        plan.max_concurrency(),
        plan.scheduler.max_model_len
    )
}

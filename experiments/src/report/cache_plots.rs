//! The plots of a run's cache: where prompts' tokens came from, what the pools held, and how busy the links were.

use twinfer_model::MemoryPlan;
use twinfer_scheduler::{Load, StateLayout};

use super::charts::{Chart, Layer, Plot, SeriesStyle, parts_of_whole};
use super::explanation::{TokenSource, token_sources};
use super::group_steps::GroupSteps;
use super::output::readable;
use crate::error::Result;
use crate::metrics::{LinkCurves, Summary};

/// A part of what a pool holds: its name, its place among the colours, and its blocks.
type Content = (&'static str, usize, fn(Load) -> u32);

// The same kind of content has the same colour in every tier.
const OF_REQUESTS: usize = 0;
const CACHED: usize = 1;
const CACHED_STATES: usize = 2;

/// `None` unless the run has a lower tier and a prefix cache.
pub(super) fn prompt_tokens(summary: &Summary) -> Result<Option<Plot>> {
    let Some(ceiling) = summary.ceiling_hit_rate else {
        return Ok(None);
    };
    if !summary.has_stored_prompts() {
        return Ok(None);
    }
    let part = |(name, share): TokenSource| (name.into(), 100.0 * share(summary));
    let parts: Vec<_> = token_sources(summary).into_iter().map(part).collect();
    let title = format!(
        "Prompt tokens; hits have a ceiling of {:.1}%",
        100.0 * ceiling
    );
    parts_of_whole("prompt-tokens", &title, "%", &parts).map(Some)
}

/// A chart for each tier. `None` if the only contents are the blocks that requests hold, which have their own plot.
pub(super) fn pools(group: &GroupSteps, plan: &MemoryPlan) -> Result<Option<Plot>> {
    let config = &plan.scheduler;
    if !config.enable_prefix_caching && config.offload_blocks == 0 {
        return Ok(None);
    }
    let mut charts = vec![gpu_pool(group, plan)];
    if config.offload_blocks > 0 {
        let contents: [Content; 2] = [
            ("swapped", OF_REQUESTS, |load| load.swapped_blocks),
            ("cached", CACHED, |load| {
                load.host_blocks - load.swapped_blocks
            }),
        ];
        let blocks = config.offload_blocks;
        charts.push(lower_tier("Host tier", group, plan, blocks, &contents));
    }
    if config.storage_blocks > 0 {
        let name = match config.storage_is_shared {
            true => "Shared storage tier",
            false => "Storage tier",
        };
        let contents: [Content; 1] = [("cached", CACHED, |load| load.storage_blocks)];
        let blocks = config.storage_blocks;
        charts.push(lower_tier(name, group, plan, blocks, &contents));
    }
    Chart::plot(&group.file_name("pools"), &charts).map(Some)
}

fn gpu_pool(group: &GroupSteps, plan: &MemoryPlan) -> Chart {
    let config = &plan.scheduler;
    let mut contents: Vec<Content> = vec![
        ("held", OF_REQUESTS, |load| load.used_blocks),
        ("cached KV", CACHED, |load| {
            load.cached_blocks - load.cached_state_blocks
        }),
    ];
    if matches!(config.state, StateLayout::Shared { .. }) {
        contents.push(("cached GDN states", CACHED_STATES, |load| {
            load.cached_state_blocks
        }));
    }
    let pool_blocks = |load: Load| load.used_blocks + load.free_blocks;
    stacked(&group.title("GPU pool"), group, pool_blocks, &contents)
}

fn lower_tier(
    name: &str,
    group: &GroupSteps,
    plan: &MemoryPlan,
    blocks: u32,
    contents: &[Content],
) -> Chart {
    let size_gib = plan.host_block_bytes.gib() * f64::from(blocks);
    let title = group.title(&format!("{name} of {} GiB", readable(size_gib)));
    stacked(&title, group, |_| blocks, contents)
}

/// The contents lie on each other, and the rest of the pool is empty.
fn stacked(
    title: &str,
    group: &GroupSteps,
    pool_blocks: impl Fn(Load) -> u32,
    contents: &[Content],
) -> Chart {
    let layer = |&(name, colour, blocks): &Content| {
        let percent = |load| 100.0 * f64::from(blocks(load)) / f64::from(pool_blocks(load));
        let heights = group.over_time(|step| percent(step.load));
        Layer {
            name,
            colour,
            heights,
        }
    };
    let mut chart = Chart::new(title, "time, s", "blocks, %");
    chart.add_stack(contents.iter().map(layer), ("empty", 100.0));
    chart
}

/// `None` if the group used no link.
pub(super) fn links(group: &GroupSteps, curves: &LinkCurves) -> Result<Option<Plot>> {
    let title = match &curves[..] {
        [] => return Ok(None),
        // A single series gets no legend.
        [(link, _)] => format!("Link use, {}", link.name()),
        _ => "Link use".into(),
    };
    let mut chart = Chart::new(&group.title(&title), "time, s", "busy, % of the time");
    for (link, shares) in curves {
        let percents = shares.iter().map(|&(time, share)| (time, 100.0 * share));
        chart.add(link.name(), SeriesStyle::Line, percents);
    }
    Chart::plot(&group.file_name("links"), &[chart]).map(Some)
}

//! The plots of one run.

use anyhow::Result;
use twinfer_model::{Bytes, MemoryPlan};
use twinfer_scheduler::{RequestRecord, StateLayout};

use super::chart::parts_svg;
use super::timeline::Slice;
use super::{Chart, Collector, Style, Summary, tpot, ttft};
use crate::scenario::Deployment;

/// The points on a curve over time.
const BINS: usize = 240;

/// Where one GPU's memory goes. The parts of the weights follow their sum, and are indented.
pub(crate) fn memory_parts(plan: &MemoryPlan) -> impl Iterator<Item = (&'static str, Bytes)> {
    let (budget, weights) = (&plan.budget, &plan.budget.weights);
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
        ("  less what is in host memory", weights.offloaded),
        ("CUDA context", budget.context),
        ("Workspaces", budget.non_torch),
        ("Peak activations", budget.activations),
        ("CUDA graphs", budget.graphs_used),
        (
            if shared {
                "Pool for KV and GDN state"
            } else {
                "Pool for KV"
            },
            budget.cache - plan.state_pool,
        ),
        ("Pool for GDN state", plan.state_pool),
        ("Unused", budget.unclaimed()),
    ];
    parts.into_iter().filter(|&(_, bytes)| bytes > Bytes(0))
}

/// The mean of `value` over the steps in each stretch of time, a long step counting for more.
fn over_time(steps: &[&Slice], value: fn(&Slice) -> f64) -> Vec<(f64, f64)> {
    let width = steps
        .iter()
        .map(|step| step.end.secs())
        .fold(1e-9, f64::max)
        / BINS as f64;
    let mut bins = [(0.0, 0.0); BINS + 1];
    for step in steps {
        let (bin, time) = (
            &mut bins[(step.start.secs() / width) as usize],
            (step.end - step.start).secs(),
        );
        *bin = (bin.0 + time * value(step), bin.1 + time);
    }
    (0..)
        .zip(bins)
        .map(|(bin, (sum, time))| (f64::from(bin) * width, sum / time))
        .collect()
}

pub(super) fn of_run(
    deployment: &Deployment,
    run: &Collector,
    summary: &Summary,
) -> Result<Vec<(String, String)>> {
    let latency = |name: &str, metric: fn(&RequestRecord) -> Option<f64>| {
        let (mut chart, done) = (
            Chart::of_latency(name),
            run.requests
                .iter()
                .filter(|request| request.ending.is_success()),
        );
        chart.add(
            name,
            Style::Line,
            Chart::cumulative(done.filter_map(metric)),
        );
        chart
    };
    let mut plots = vec![(
        "latency".into(),
        Chart::svg(&[latency("TTFT", ttft), latency("TPOT", tpot)])?,
    )];
    let mut first_worker = 0;
    for (placed, role) in deployment.sides.iter().zip(&summary.roles) {
        let workers = first_worker..first_worker + placed.workers();
        first_worker = workers.end;
        let (prefix, suffix) = if summary.roles.len() > 1 {
            (format!("{}-", role.name), format!(", {}", role.name))
        } else {
            Default::default()
        };
        let steps = run.timeline.iter().flat_map(|timeline| &timeline.slices);
        let steps: Vec<&Slice> = steps
            .filter(|step| workers.contains(&step.worker))
            .collect();
        let mut pool = Chart::new(&format!("Pool use{suffix}"), "time, s", "blocks held, %");
        let held = |Slice { load, .. }: &Slice| {
            100.0 * f64::from(load.used_blocks) / f64::from(load.used_blocks + load.free_blocks)
        };
        pool.add("held", Style::Line, over_time(&steps, held));
        let mut queue = Chart::new(
            &format!("Batch and queue{suffix}"),
            "time, s",
            "requests per worker",
        );
        queue.add(
            "in the batch",
            Style::Line,
            over_time(&steps, |step| (step.decodes + step.prefills).into()),
        );
        queue.add(
            "waiting",
            Style::Line,
            over_time(&steps, |step| step.load.waiting.into()),
        );
        plots.push((format!("{prefix}load"), Chart::svg(&[pool, queue])?));

        let memory = memory_parts(&placed.plan).filter(|(name, _)| !name.starts_with(' '));
        let memory: Vec<_> = memory
            .map(|(name, bytes)| (name.into(), bytes.gib()))
            .collect();
        plots.push((
            format!("{prefix}memory"),
            parts_svg(&format!("Memory of one GPU{suffix}"), "GiB", &memory)?,
        ));
        if let Some(spent) = role.spent {
            let shares = spent.shares().filter(|&(_, share)| share > 0.0);
            let shares: Vec<_> = shares
                .map(|(name, share)| (name.replace('_', " "), 100.0 * share))
                .collect();
            plots.push((
                format!("{prefix}step-time"),
                parts_svg(&format!("Where step time goes{suffix}"), "%", &shares)?,
            ));
        }
    }
    Ok(plots)
}

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args};
use serde_json::json;

use super::ScenarioArgs;
use crate::registry::Plugins;
use crate::report::Report;
use crate::sweep::shards::{MOST_PARTS, Part};
use crate::sweep::{Dial, Sweep};

#[derive(Args)]
#[command(group = ArgGroup::new("parts").args(["shard", "merge", "slurm"]).requires("out"))]
pub(crate) struct SweepArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Search for the deployment of this many GPUs that takes the most load within the SLO
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// At each point, find the most load that meets the SLO
    #[arg(long, value_name = "WHAT", num_args = 0..=1, default_missing_value = "rate")]
    max_load: Option<Dial>,
    /// Repeat each simulation with this many seeds, for confidence intervals
    #[arg(long, value_name = "N")]
    seeds: Option<u32>,
    /// Run only the K-th of N parts
    #[arg(long, value_name = "K/N")]
    shard: Option<Part>,
    /// Report on the parts that have run, or name those that are missing
    #[arg(long)]
    merge: bool,
    /// Run as a Slurm job array of this many tasks, wait, and merge
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_PARTS as u64))]
    slurm: Option<usize>,
    /// An option for sbatch, as in --sbatch=--cpus-per-task=16
    #[arg(
        long,
        value_name = "OPTION",
        requires = "slurm",
        allow_hyphen_values = true
    )]
    sbatch: Vec<String>,
}

pub(super) fn run(args: &SweepArgs, plugins: &Plugins) -> Result<Report> {
    let mut given = args.scenario.clone();
    let flags = [
        ("gpus", json!(args.gpus)),
        ("max_load", json!(args.max_load)),
        ("seeds", json!(args.seeds)),
    ];
    given.set.extend(
        flags
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| format!("sweep.{key}={value}")),
    );
    let (source, out) = (given.source("qwen35-h100")?, given.out_dir()?);
    let sweep = Sweep::new(source, plugins, out.as_ref())?;
    let folder = || out.as_ref().context("this needs --out DIR");
    if let Some(part) = args.shard {
        return sweep.run_part(part, folder()?);
    } else if let Some(count) = args.slurm {
        let options = given
            .set
            .iter()
            .map(|setting| format!("--set={setting}"))
            .chain([format!("--out={}", folder()?.0.display())]);
        let arguments: Vec<String> = ["sweep".into()]
            .into_iter()
            .chain(given.scenario.clone())
            .chain(options)
            .collect();
        sweep.run_on_slurm(count, &arguments, &args.sbatch, folder()?)?;
    } else if args.merge {
        sweep.check_parts(folder()?)?;
    }
    sweep.report(&sweep.run(|_| true)?, out.as_ref())
}

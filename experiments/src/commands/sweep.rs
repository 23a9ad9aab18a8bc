//! `twinfer sweep`.

use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args, ValueEnum};

use super::scenario_args::{SIMULATED_SCENARIO, ScenarioArgs};
use crate::error::Result;
use crate::metrics::Keep;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::sweep::{Sweep, SweepShard};

#[derive(Args)]
#[command(group = ArgGroup::new("shards").args(["shard", "merge", "slurm"]).requires("out"))]
pub(super) struct SweepArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Search for the deployment of this many GPUs that takes the most load within the SLO
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Search for the fewest GPUs, or with prices the cheapest, that keep up the workload within the SLO
    #[arg(long, conflicts_with_all = ["gpus", "max_load", "shards"])]
    fewest_gpus: bool,
    /// The types of GPU to try, each perhaps with its price for an hour, as in h100=2.5,h200=3.5
    #[arg(long, value_name = "GPU[=PRICE]", value_delimiter = ',')]
    gpu_types: Vec<String>,
    /// Rank the kinds of operation by what making each twice as fast would gain in load within the SLO
    #[arg(long, conflicts_with_all = ["gpus", "fewest_gpus", "gpu_types", "shards"])]
    speedups: bool,
    /// At each point, find the most load that is kept up within the SLO
    #[arg(long, value_name = "WHAT", num_args = 0..=1, default_missing_value = "rate")]
    max_load: Option<MaxLoad>,
    /// Repeat each simulation with this many seeds, for confidence intervals
    #[arg(long, value_name = "N")]
    seeds: Option<u32>,
    /// Run only the K-th of N shards
    #[arg(long, value_name = "K/N")]
    shard: Option<SweepShard>,
    /// Report on the shards that have run, or name those that are missing
    #[arg(long)]
    merge: bool,
    /// Run as a Slurm job array of this many tasks, wait, and merge
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=SweepShard::MAX_COUNT as u64))]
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

#[derive(Clone, Copy, ValueEnum)]
enum MaxLoad {
    /// Requests per second
    Rate,
    /// Clients in a closed loop
    Users,
}

impl SweepArgs {
    /// The scenario's arguments, with each flag that stands for a key of `[sweep]` as a `--set`.
    fn scenario_with_options(&self) -> ScenarioArgs {
        let mut args = self.scenario.clone();
        if let Some(gpus) = self.gpus {
            args.set.push(format!("sweep.gpus={gpus}"));
        }
        for (key, is_asked) in [
            ("fewest_gpus", self.fewest_gpus),
            ("speedups", self.speedups),
        ] {
            if is_asked {
                args.set.push(format!("sweep.{key}=true"));
            }
        }
        args.set.extend(self.gpu_settings());
        match self.max_load {
            Some(MaxLoad::Rate) => args.set.push("sweep.max_load=rate".into()),
            Some(MaxLoad::Users) => args.set.push("sweep.max_load=users".into()),
            None => {}
        }
        if let Some(seeds) = self.seeds {
            args.set.push(format!("sweep.seeds={seeds}"));
        }
        args
    }

    /// What `--gpu-types` stands for: an axis, and a table of prices.
    fn gpu_settings(&self) -> Vec<String> {
        let mut settings = Vec::new();
        let mut names = Vec::new();
        for entry in self.gpu_types.iter().map(|entry| entry.trim()) {
            let name = entry.split_once('=').map_or(entry, |(name, _)| name);
            if name != entry {
                settings.push(format!("hardware.price_per_gpu_hour.{entry}"));
            }
            names.push(name);
        }
        if !names.is_empty() {
            settings.push(format!("sweep.hardware.gpu={}", toml::Value::from(names)));
        }
        settings
    }
}

pub(super) fn run(args: &SweepArgs, registry: &Registry) -> Result<Report> {
    let scenario = args.scenario_with_options();
    let builder = scenario.builder(SIMULATED_SCENARIO, registry)?;
    let out = scenario.sweep_out_dir(&builder)?;
    let mut sweep = Sweep::new(builder).keep(Keep::Summary);
    if let Some(out) = &out {
        sweep = sweep.resume_in(out);
    }
    if let Some(shard) = args.shard {
        return report::shard(&sweep.run_shard(shard)?);
    }
    let result = match args.slurm {
        Some(count) => sweep.run_on_slurm(count, &scenario.command_line("sweep"), &args.sbatch)?,
        None if args.merge => sweep.merge()?,
        None => sweep.run()?,
    };
    report::sweep(&result, out.as_ref())
}

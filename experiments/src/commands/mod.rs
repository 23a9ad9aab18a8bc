//! The command line. Each command has a file.

mod bench;
mod calibrate;
mod compare;
mod generate;
mod kernels;
mod plan;
mod replay;
mod run;
mod serve;
mod simulate;
mod sweep;
mod validate;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::real::Real;
use crate::registry::Plugins;
use crate::report::{OutDir, Report, warn};
use crate::scenario::{Scenario, Source};

const EXAMPLES: &str = "Examples:
  twinfer simulate                                    Qwen3.5-397B on 8 x H100
  twinfer simulate --set workload.trace=trace.csv     the same, from recorded traffic
  twinfer simulate my.toml --out results              with a row per request and a timeline
  twinfer plan --set engine.preset=sglang             where each GiB goes
  twinfer compare                                     the simulator beside the real engine, on this CPU
  twinfer generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt Hello";

/// Simulate LLM serving on a scheduler that also drives a real engine.
#[derive(Parser)]
#[command(name = "twinfer", version, after_help = EXAMPLES)]
pub(crate) struct Cli {
    /// Print one JSON object
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show the memory budget of one GPU, and the limit that binds
    Plan(ScenarioArgs),
    /// Simulate a scenario
    Simulate(ScenarioArgs),
    /// Simulate a grid of settings, find the most load within the SLO, or search for the best deployment
    Sweep(sweep::SweepArgs),
    /// Predict measured runs, and report the error
    Validate(validate::ValidateArgs),
    /// Run a scenario on the real engine
    Run(ScenarioArgs),
    /// Run a scenario on both twins, side by side
    Compare(compare::CompareArgs),
    /// Generate from one prompt on the real engine
    Generate(generate::GenerateArgs),
    /// Serve OpenAI's API from the real engine, or from the simulator in real time
    Serve(serve::ServeArgs),
    /// Send a scenario's workload to any OpenAI-compatible server
    Bench(bench::BenchArgs),
    /// Check and time the backends' kernels
    #[command(subcommand)]
    Kernels(kernels::KernelsCommand),
    /// Feed a recording to the scheduler, and show the first step that differs
    Replay(replay::ReplayArgs),
    /// Write a hardware profile, from a backend's kernel times, from published tables or from measured serving
    Calibrate(calibrate::CalibrateArgs),
}

impl Command {
    pub(crate) fn run(&self, plugins: &Plugins) -> Result<Report> {
        match self {
            Self::Plan(args) => plan::run(args, plugins),
            Self::Simulate(args) => simulate::run(args, plugins),
            Self::Sweep(args) => sweep::run(args, plugins),
            Self::Validate(args) => validate::run(args, plugins),
            Self::Run(args) => run::run(args, plugins),
            Self::Compare(args) => compare::run(args, plugins),
            Self::Generate(args) => generate::run(args, plugins),
            Self::Serve(args) => serve::run(args, plugins),
            Self::Bench(args) => bench::run(args, plugins),
            Self::Kernels(command) => command.run(),
            Self::Replay(args) => replay::run(args, plugins),
            Self::Calibrate(args) => calibrate::run(args, plugins),
        }
    }
}

#[derive(Args, Clone)]
pub(crate) struct ScenarioArgs {
    /// A TOML file, or the name of a built-in scenario [default: qwen35-h100, or smollm2-cpu on the real engine]
    scenario: Option<String>,
    /// Override a key, as in engine.max_num_seqs=64
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Write the results into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl ScenarioArgs {
    fn source(&self, default: &str) -> Result<Source> {
        let mut source = Source::load(self.scenario.as_deref().unwrap_or(default))?;
        source.apply(&self.set)?;
        Ok(source)
    }

    fn load(&self, plugins: &Plugins) -> Result<Scenario> {
        Scenario::new(&self.source("qwen35-h100")?, plugins).inspect(|scenario| warn(&scenario.warnings))
    }

    fn load_real(&self, plugins: &Plugins) -> Result<Real> {
        Real::new(self.source("smollm2-cpu")?, plugins)
    }

    fn out_dir(&self) -> Result<Option<OutDir>> {
        self.out.as_deref().map(OutDir::create).transpose()
    }
}

#[derive(Args)]
struct EngineArgs {
    /// reference, cpu, cuda, cuda-emulated or cubecl [default: cpu]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// bfloat16 or float32
    #[arg(long)]
    dtype: Option<String>,
    /// Override a key, as in engine.kv_cache_dtype=fp8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl EngineArgs {
    fn apply(&self, mut source: Source) -> Result<Source> {
        for (key, value) in [("backend", &self.backend), ("dtype", &self.dtype)] {
            value.iter().for_each(|value| _ = source.insert("engine", key, value.clone().into()));
        }
        source.apply(&self.set).map(|()| source)
    }
}

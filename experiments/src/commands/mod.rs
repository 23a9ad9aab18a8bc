//! The command line. Each command has a file.

mod bench;
mod calibrate;
mod compare;
mod generate;
mod init;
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
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::real::Real;
use crate::registry::Plugins;
use crate::report::{OutDir, Report, warn};
use crate::scenario::{Scenario, Source};

macro_rules! examples {
    ($($line:literal),*) => { concat!("Examples:" $(, "\n  twinfer ", $line)*) };
}

const EXAMPLES: &str = examples!(
    "simulate                  Qwen3.5-397B on 8 x H100",
    "init my.toml              a scenario of your own, to edit",
    "plan my.toml              where each GiB goes",
    "sweep my.toml --out out   throughput against latency, with plots",
    "compare                   the simulator beside the real engine, on this CPU",
    "sweep --help              each command has examples of its own"
);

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
    /// Write a commented scenario to start from
    Init {
        /// It must not exist yet
        #[arg(default_value = "scenario.toml")]
        file: PathBuf,
    },
    /// Show the memory budget of one GPU, and the limit that binds
    #[command(after_help = examples!("plan --set engine.preset=sglang", "plan qwen38-gb300 --json"))]
    Plan(ScenarioArgs),
    /// Simulate a scenario
    #[command(after_help = examples!("simulate --set workload.trace=trace.csv", "simulate my.toml --set engine.policy=priority --out results"))]
    Simulate(ScenarioArgs),
    /// Simulate a grid of settings, find the most load within the SLO, or search for the best deployment
    #[command(after_help = examples!("sweep qwen38-gb300 --out front", "sweep my.toml --max-load users", "sweep my.toml --gpus 16 --slurm 8 --out search"))]
    Sweep(sweep::SweepArgs),
    /// Predict measured runs, and report the error
    #[command(after_help = examples!("validate", "validate measured.csv --cross-validate --out errors"))]
    Validate(validate::ValidateArgs),
    /// Run a scenario on the real engine
    #[command(after_help = examples!("run --set model.name=qwen3.5-0.8b --set workload.num_prompts=8"))]
    Run(ScenarioArgs),
    /// Run a scenario on both twins, side by side
    #[command(after_help = examples!("compare --set engine.policy=shortest-prompt --out both"))]
    Compare(compare::CompareArgs),
    /// Generate from one prompt on the real engine
    #[command(after_help = examples!("generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt Hello"))]
    Generate(generate::GenerateArgs),
    /// Serve OpenAI's API from the real engine, or from the simulator in real time
    #[command(after_help = examples!("serve --model HuggingFaceTB/SmolLM2-135M-Instruct", "serve qwen35-h100 --simulated --record trace.csv"))]
    Serve(serve::ServeArgs),
    /// Send a scenario's workload to any OpenAI-compatible server
    #[command(after_help = examples!("bench my.toml --url http://127.0.0.1:8000 --out measured"))]
    Bench(bench::BenchArgs),
    /// Check and time the backends' kernels
    #[command(subcommand, after_help = examples!("kernels check --backend cuda-emulated --op wgmma", "kernels bench --op gdn"))]
    Kernels(kernels::KernelsCommand),
    /// Feed a recording to the scheduler, and show the first step that differs
    #[command(after_help = examples!("replay results/recording.json --policy priority"))]
    Replay(replay::ReplayArgs),
    /// Write a hardware profile, from a backend's kernel times, from published tables or from measured serving
    #[command(after_help = examples!("calibrate my.toml --set engine.backend=cuda --out mine", "calibrate --measured measured.csv --out fitted"))]
    Calibrate(calibrate::CalibrateArgs),
    /// Print a shell's completion script
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/twinfer"))]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub(crate) fn run(&self, plugins: &Plugins) -> Result<Report> {
        match self {
            Self::Init { file } => init::run(file),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Cli::command(), "twinfer", &mut script);
                String::from_utf8(script)
                    .map(|text| Report::new(serde_json::json!({"script": text}), text))
                    .map_err(Into::into)
            }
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
        Scenario::new(&self.source("qwen35-h100")?, plugins)
            .inspect(|scenario| warn(&scenario.warnings))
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
            value
                .iter()
                .for_each(|value| _ = source.insert("engine", key, value.clone().into()));
        }
        source.apply(&self.set).map(|()| source)
    }
}

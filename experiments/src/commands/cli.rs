//! The list of commands.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use serde_json::json;

use super::scenario_args::ScenarioArgs;
#[cfg(feature = "engine")]
use super::{bench, compare, generate, kernels, route, run, serve};
use super::{calibrate, import, init, plan, replay, simulate, sweep, validate};
use crate::error::Result;
use crate::report::Report;
use crate::scenario::Registry;

macro_rules! examples {
    ($($line:literal),*) => { concat!("Examples:" $(, "\n  twinfer ", $line)*) };
}

const EXAMPLES: &str = examples!(
    "simulate                  Qwen3.5-397B on 8 x H100",
    "init my.toml              a scenario of your own, to edit",
    "import serve.sh           or that of the server that you run today",
    "plan my.toml              where each GiB goes",
    "sweep my.toml --out out   throughput against latency, with plots",
    "compare                   the simulator beside the real engine, on this CPU",
    "sweep --help              each command has examples of its own"
);

/// Simulate LLM serving on a scheduler that also drives a real engine.
#[derive(Parser)]
#[command(name = "twinfer", version, after_help = EXAMPLES)]
pub(super) struct Cli {
    /// Print one JSON object
    #[arg(long, global = true)]
    pub(super) json: bool,
    /// Log what is going on to stderr; twice for more. RUST_LOG is read too
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(super) verbose: u8,
    #[command(subcommand)]
    pub(super) command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a commented scenario to start from
    Init {
        /// It must not exist yet
        #[arg(default_value = "scenario.toml")]
        file: PathBuf,
    },
    /// Print the scenario of a vllm serve or SGLang command, of a --config file or of a start-up log
    #[command(after_help = examples!("import serve.sh > my.toml", "import server.log --json"))]
    Import {
        /// It is read and never run; - is standard input
        file: PathBuf,
    },
    /// Show the memory budget of one GPU, the limit that binds, and the commands that start it
    #[command(after_help = examples!("plan --set engine.preset=sglang", "plan qwen38-gb300 --json"))]
    Plan(ScenarioArgs),
    /// Simulate a scenario
    #[command(after_help = examples!("simulate --set workload.trace=trace.csv", "simulate my.toml --set engine.policy=priority --out results"))]
    Simulate(ScenarioArgs),
    /// Simulate a grid of settings, find the most load within the SLO, or search for the best or the cheapest deployment
    #[command(after_help = examples!("sweep qwen38-gb300 --out front", "sweep my.toml --max-load users", "sweep my.toml --fewest-gpus --gpu-types h100=2.5,l40s=0.9", "sweep my.toml --gpus 16 --slurm 8 --out search"))]
    Sweep(sweep::SweepArgs),
    /// Predict measured runs, and report the error
    #[command(after_help = examples!("validate", "validate measured.csv --cross-validate --out errors"))]
    Validate(validate::ValidateArgs),
    /// Run a scenario on the real engine
    #[command(after_help = examples!("run --set model.name=qwen3.5-0.8b --set workload.num_prompts=8", "run split.toml --slurm --srun=--partition=gpu"))]
    #[cfg(feature = "engine")]
    Run(run::RunArgs),
    /// Run a scenario on both twins, side by side
    #[command(after_help = examples!("compare --set engine.policy=shortest-prompt --out both"))]
    #[cfg(feature = "engine")]
    Compare(compare::CompareArgs),
    /// Generate from one prompt on the real engine
    #[command(after_help = examples!("generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt Hello"))]
    #[cfg(feature = "engine")]
    Generate(generate::GenerateArgs),
    /// Serve OpenAI's API from the real engine, or from the simulator in real time
    #[command(after_help = examples!("serve --model HuggingFaceTB/SmolLM2-135M-Instruct", "serve qwen35-h100 --simulated --record trace.csv", "serve --model HuggingFaceTB/SmolLM2-135M-Instruct --role prefill --port 8100"))]
    #[cfg(feature = "engine")]
    Serve(serve::ServeArgs),
    /// Serve OpenAI's API from replicas, or from prefill and decode workers, with the simulator's routers
    #[command(after_help = examples!("route --worker http://node1:8000 --worker http://node2:8000 --router prefix-aware", "route --prefill http://node1:8000 --decode http://node2:8000"))]
    #[cfg(feature = "engine")]
    Route(route::RouteArgs),
    /// One worker of `run`, `compare` or `calibrate`, which start it
    #[command(hide = true)]
    #[cfg(feature = "engine")]
    Worker(super::kernels_flag::KernelsFlag),
    /// Send a scenario's workload to any OpenAI-compatible server
    #[command(after_help = examples!("bench my.toml --url http://127.0.0.1:8000 --out measured", "bench my.toml --url http://127.0.0.1:8000 --chat"))]
    #[cfg(feature = "engine")]
    Bench(bench::BenchArgs),
    /// Check and time the backends' kernels
    #[command(subcommand, after_help = examples!("kernels check --backend cuda-emulated --op wgmma", "kernels bench --op gdn", "kernels sources mine", "kernels check --kernels mine"))]
    #[cfg(feature = "engine")]
    Kernels(kernels::KernelsCommand),
    /// Feed a recording to the scheduler, and show the first step that differs
    #[command(after_help = examples!("replay results/recording.json --policy priority"))]
    Replay(replay::ReplayArgs),
    /// Write a hardware profile, from a backend's kernel times, from tables of timings or from measured serving
    #[command(after_help = examples!("calibrate my.toml --set engine.backend=cuda --out mine", "calibrate my.toml --timings moe.csv --op moe --out mine", "calibrate --measured results --measured more-results --out fitted"))]
    Calibrate(calibrate::CalibrateArgs),
    /// Print a shell's completion script
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/twinfer"))]
    Completions { shell: Shell },
    /// The commands that this build lacks
    #[cfg(not(feature = "engine"))]
    #[command(name = "run", aliases = ["compare", "generate", "serve", "route", "bench", "kernels"], hide = true, disable_help_flag = true)]
    NeedsEngine {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

impl Command {
    /// `own_arguments` are the process's, if starting it again with them runs this same command.
    pub(super) fn run(
        &self,
        registry: &Registry,
        own_arguments: Option<&[OsString]>,
    ) -> Result<Report> {
        match self {
            Self::Init { file } => init::run(file),
            Self::Import { file } => import::run(file),
            Self::Completions { shell } => Ok(completions(*shell)),
            Self::Plan(args) => plan::run(args, registry),
            Self::Simulate(args) => simulate::run(args, registry),
            Self::Sweep(args) => sweep::run(args, registry),
            Self::Validate(args) => validate::run(args, registry),
            Self::Replay(args) => replay::run(args, registry),
            Self::Calibrate(args) => calibrate::run(args, registry, own_arguments),
            #[cfg(feature = "engine")]
            Self::Run(args) => run::run(args, registry, own_arguments),
            #[cfg(feature = "engine")]
            Self::Compare(args) => compare::run(args, registry, own_arguments),
            #[cfg(feature = "engine")]
            Self::Generate(args) => generate::run(args, registry),
            #[cfg(feature = "engine")]
            Self::Serve(args) => serve::run(args, registry),
            #[cfg(feature = "engine")]
            Self::Route(args) => route::run(args, registry),
            #[cfg(feature = "engine")]
            Self::Worker(kernels) => {
                crate::twins::do_job(&kernels.apply(registry)?)?;
                Ok(Report::new(json!({}), String::new()))
            }
            #[cfg(feature = "engine")]
            Self::Bench(args) => bench::run(args, registry),
            #[cfg(feature = "engine")]
            Self::Kernels(command) => kernels::run(command, registry, own_arguments),
            #[cfg(not(feature = "engine"))]
            Self::NeedsEngine { .. } => Err(crate::error::Error::needs_engine("this command")),
        }
    }
}

fn completions(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "twinfer", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Report::new(json!({"script": script}), script)
}

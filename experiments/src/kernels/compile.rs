//! Compiles for an H100, with no GPU, every CUDA module that some commands would use there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use twinfer_kernels_cuda::{KernelSources, Module};
use twinfer_model::backend::{Backend, BackendError};
use twinfer_model::{Checkpoint, Dtype};

use super::benchmarks::Benchmark;
use super::checks::Check;
use super::dry_run::{AsGpu, DryRuns};
use crate::backend::Placement;
use crate::error::{Error, Locate, Result};
use crate::input::list_folder;
use crate::scenario::{Registry, Scenario, ScenarioBuilder, gguf_in_place_of_config};
use crate::twins::{self, GenerateRequest, Prompt};
use crate::{parallel, progress};

const ARCHITECTURE: &str = "sm_90a";
const DRY_RUN: &str = "dry-run";
// The request that scripts/check_checkpoints.py sends.
const CHECKPOINT_PROMPT_LEN: usize = 200;
const CHECKPOINT_OUTPUT_LEN: u32 = 24;

/// The runs whose modules are compiled, besides those of [`check`](super::check()) and [`bench`](super::bench()).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompileTargets {
    /// A folder of checkpoints, each of which generates in float32, on one GPU and on two.
    pub checkpoints: Option<PathBuf>,
    /// A scenario whose backend is timed.
    pub calibrate: Option<ScenarioBuilder>,
    /// A scenario whose backend is timed, and which then runs.
    pub compare: Option<ScenarioBuilder>,
    /// If it has [CUDA files](Registry::cuda_kernels), they are compiled in place of the built-in ones.
    pub registry: Registry,
}

/// What NVRTC made of some modules.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compilation {
    /// What they were compiled for.
    pub architecture: &'static str,
    /// The slowest comes first.
    pub modules: Vec<CompiledModule>,
    /// The processor time of all threads while they were compiled.
    pub cpu_seconds: f64,
    /// How long that took by the clock.
    pub wall_seconds: f64,
}

/// A source file, specialised by macros.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CompiledModule {
    /// The file and the macros.
    pub module: String,
    /// By the clock, while others were compiled too.
    pub seconds: f64,
    /// Whether any of its kernels spills registers.
    pub spills: bool,
    /// The compiler's messages, if it failed.
    pub error: Option<String>,
}

/// Finds the modules by dry runs, and compiles them on all cores and past the cache. It needs NVRTC.
pub fn compile(targets: &CompileTargets) -> Result<Compilation> {
    let modules = Vec::from_iter(gather(targets)?);
    progress::notice(format_args!("Compiling {} modules.", modules.len()));
    let bar = progress::bar(modules.len() as u64, "modules");
    let sources = match &targets.registry.backends.kernels {
        Some(kernels) => kernels.sources().clone(),
        None => KernelSources::default(),
    };
    let cpu_before = cpu_seconds()?;
    let start = Instant::now();
    let compiled = parallel::map(&modules, |module| {
        let compiled = compile_one(module, &sources);
        bar.inc(1);
        compiled
    });
    let mut modules = compiled.into_iter().collect::<Result<Vec<_>, _>>()?;
    modules.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(Compilation {
        architecture: ARCHITECTURE,
        modules,
        wall_seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: cpu_seconds()? - cpu_before,
    })
}

/// Fails only if there is no compiler.
fn compile_one(module: &Module, sources: &KernelSources) -> Result<CompiledModule, BackendError> {
    let start = Instant::now();
    let (spills, error) = match module.compile_from(sources, ARCHITECTURE) {
        Ok(compiled) => (compiled.spills(), None),
        Err(error @ BackendError::Unavailable(_)) => return Err(error),
        Err(error) => (false, Some(error.to_string())),
    };
    Ok(CompiledModule {
        module: module.to_string(),
        seconds: start.elapsed().as_secs_f64(),
        spills,
        error,
    })
}

fn cpu_seconds() -> Result<f64> {
    let id = sysinfo::get_current_pid().map_err(Error::unsupported)?;
    let mut system = System::new();
    let only_cpu = ProcessRefreshKind::nothing().with_cpu();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, only_cpu);
    let process = system.process(id);
    let process = process.ok_or_else(|| Error::unsupported("the system tells no CPU times"))?;
    Ok(process.accumulated_cpu_time() as f64 / 1e3)
}

fn gather(targets: &CompileTargets) -> Result<BTreeSet<Module>> {
    let runs = DryRuns::default();
    rehearse_checks(&runs)?;
    rehearse_benchmarks(&runs)?;
    if let Some(folder) = &targets.checkpoints {
        for checkpoint in checkpoints_in(folder)? {
            let model = gguf_in_place_of_config(&checkpoint)?.unwrap_or(checkpoint);
            rehearse_checkpoint(&model, &runs).at(model.display())?;
        }
    }
    for builder in [&targets.calibrate, &targets.compare].into_iter().flatten() {
        twins::rehearse_timing(&on_dry_runs(builder.clone(), &runs)?)?;
    }
    if let Some(builder) = &targets.compare {
        twins::rehearse_run(&on_dry_runs(builder.clone(), &runs)?)?;
    }
    Ok(runs.modules())
}

fn rehearse_checks(runs: &DryRuns) -> Result<()> {
    for check in Check::all() {
        match check {
            Check::Calls(case) | Check::Tower(case) => {
                _ = case.run(&mut runs.open(case.mode)?.for_case(&case)?)?
            }
            Check::BestLogit => _ = super::best_logit::check(&mut runs.open(Dtype::Bf16)?)?,
            Check::Model(case) => case.rehearse(Box::new(AsGpu(runs.open(Dtype::Bf16)?)))?,
            Check::AllReduce => {}
        }
    }
    Ok(())
}

fn rehearse_benchmarks(runs: &DryRuns) -> Result<()> {
    for Benchmark { case, .. } in Benchmark::all(true) {
        let mut cuda = runs.open(case.mode)?;
        let calls = case.calls(&mut cuda)?;
        cuda.warm_up(std::slice::from_ref(&calls))?;
        cuda.run(&calls)?;
    }
    Ok(())
}

fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut checkpoints = list_folder(folder)?;
    checkpoints.retain(|path| path.is_dir() && Checkpoint::exists(path));
    if checkpoints.is_empty() {
        let message = format!(
            "--checkpoints: {} holds no checkpoint; name the folder above their folders",
            folder.display()
        );
        return Err(Error::setting("checkpoints", message));
    }
    Ok(checkpoints)
}

fn rehearse_checkpoint(checkpoint: &Path, runs: &DryRuns) -> Result<()> {
    let prompt = Prompt::TokenIds(vec![0; CHECKPOINT_PROMPT_LEN]);
    let mut request = GenerateRequest::new(prompt, CHECKPOINT_OUTPUT_LEN);
    request.ignore_eos = true;
    request.wants_logits = true;
    for ranks in [1, 2] {
        let builder = ScenarioBuilder::new(&checkpoint.to_string_lossy())
            .set("engine.dtype", "float32")?
            .set("engine.tensor_parallel_size", ranks)?;
        twins::generate(&on_dry_runs(builder, runs)?, &request)?;
    }
    Ok(())
}

fn on_dry_runs(builder: ScenarioBuilder, runs: &DryRuns) -> Result<Scenario> {
    let mut scenario = builder.set("engine.backend", DRY_RUN)?.build()?;
    let runs = runs.clone();
    let open = move |place: &Placement| runs.open(place.dtype).map(AsGpu);
    scenario.registry = scenario.registry.backend(DRY_RUN, open);
    Ok(scenario)
}

//! `twinfer kernels`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::json;

use super::kernels_flag::KernelsFlag;
use super::out_args;
use super::scenario_args::apply_settings;
use crate::backend::write_built_in_sources;
use crate::error::Result;
use crate::kernels::{self, BenchSizes, ChildCommand, CompileTargets, Selection};
use crate::out_dir::ResultKind;
use crate::report::{self, OutDir, Report};
use crate::scenario::{Registry, ScenarioBuilder, load_profile};
use crate::terminal::shell_path;

#[derive(Subcommand)]
pub(super) enum KernelsCommand {
    /// Hold backends to the reference and to each other
    Check(CheckArgs),
    /// Time operations, beside the roofline, cuBLASLt and published times
    Bench(KernelBenchArgs),
    /// Show the CUDA kernels' work, roofline and occupancy on an H100, and a decode step's launches; it needs NVRTC, and no GPU
    Resources {
        /// Only the operations whose names contain this
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        op: String,
        #[command(flatten)]
        kernels: KernelsFlag,
    },
    /// Compile for an H100 the CUDA kernels of `check`, of `bench` and of some models; it needs NVRTC, and no GPU
    Compile(CompileArgs),
    /// Write the built-in CUDA files into a folder, to edit for --kernels. Files that are there already stay as they are
    Sources {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Args)]
pub(super) struct SelectionArgs {
    /// A backend; repeat it for more [default: all that this machine can run]
    #[arg(long, value_name = "NAME")]
    backend: Vec<String>,
    /// Only the operations whose names contain this
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    op: String,
    /// Write the results into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    kernels: KernelsFlag,
}

#[derive(Args)]
pub(super) struct CheckArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    /// A case that takes longer than this on one backend has hung, and fails
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..))]
    time_limit: u64,
    /// Run the kernels in this process, as for a debugger. A crash or a hang then ends the check
    #[arg(long, conflicts_with = "time_limit")]
    in_process: bool,
    /// Be the process in which another's check runs its kernels
    #[arg(long, hide = true)]
    as_child: bool,
}

#[derive(Args)]
pub(super) struct KernelBenchArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    /// One GPU's folder of published kernel tables, to show beside the times [default: a few times of an H100]
    #[arg(long, value_name = "DIR")]
    tables: Option<PathBuf>,
    /// The GPU or profile whose roofline is shown
    #[arg(long, default_value = "h100")]
    gpu: String,
    /// Use the 397B's full sizes even off a GPU, where they take minutes
    #[arg(long)]
    full: bool,
}

#[derive(Args)]
pub(super) struct CompileArgs {
    /// Also those with which each checkpoint in this folder generates in float32, on one GPU and on two
    #[arg(long, value_name = "DIR")]
    checkpoints: Option<PathBuf>,
    /// Also those that `calibrate` uses for this scenario
    #[arg(long, value_name = "SCENARIO")]
    calibrate: Option<String>,
    /// Also those that `compare` uses for this scenario
    #[arg(long, value_name = "SCENARIO")]
    compare: Option<String>,
    /// Override a key of the scenario of --compare, as in engine.max_num_seqs=64
    #[arg(long, value_name = "KEY=VALUE", requires = "compare")]
    set: Vec<String>,
    #[command(flatten)]
    kernels: KernelsFlag,
}

impl SelectionArgs {
    fn selection(&self, registry: &Registry) -> Result<Selection> {
        Ok(Selection {
            backends: self.backend.clone(),
            op: self.op.clone(),
            registry: self.kernels.apply(registry)?,
        })
    }
}

/// With `is_command_line`, starting this program again with its arguments leads here again.
pub(super) fn run(
    command: &KernelsCommand,
    registry: &Registry,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    match command {
        KernelsCommand::Check(args) => check(args, registry, own_arguments),
        KernelsCommand::Bench(args) => bench(args, registry),
        KernelsCommand::Resources { op, kernels } => resources(op, &kernels.apply(registry)?),
        KernelsCommand::Compile(args) => compile(args, registry),
        KernelsCommand::Sources { folder } => sources(folder),
    }
}

fn check(
    args: &CheckArgs,
    registry: &Registry,
    own_arguments: Option<&[OsString]>,
) -> Result<Report> {
    let selection = args.selection.selection(registry)?;
    if args.as_child && own_arguments.is_some() {
        kernels::serve_checks(&selection.registry);
    }
    let folder = args.selection.out.as_ref();
    let out = folder.map(OutDir::create).transpose()?;
    let child = match own_arguments {
        Some(arguments) if !args.in_process => Some(ChildCommand {
            arguments: [arguments, &["--as-child".into()]].concat(),
            time_limit: Duration::from_secs(args.time_limit),
        }),
        _ => None,
    };
    let outcomes = kernels::check_with(&selection, child.as_ref(), out.as_ref())?;
    report::kernel_check(&outcomes, out.as_ref())
}

fn bench(args: &KernelBenchArgs, registry: &Registry) -> Result<Report> {
    let selection = args.selection.selection(registry)?;
    let folder = args.selection.out.as_ref();
    let inputs = vec![args.gpu.clone().into()];
    let out = out_args::open(folder, ResultKind::KernelBench, inputs)?;
    let device = load_profile(&args.gpu)?.device;
    let sizes = if args.full {
        BenchSizes::Full
    } else {
        BenchSizes::Automatic
    };
    let times = kernels::bench(&selection, sizes, &device, args.tables.as_deref())?;
    report::kernel_bench(&times, out.as_ref())
}

fn resources(op: &str, registry: &Registry) -> Result<Report> {
    let ops = kernels::resources_with(op, registry)?;
    let mut report = report::kernel_resources_and_launches(&ops, &kernels::decode_launches()?);
    if let Some(kernels) = &registry.backends.kernels {
        report.json["kernels"] = kernels.note().into();
        report.text += &format!("\nAll is {}.", kernels.note());
    }
    Ok(report)
}

fn compile(args: &CompileArgs, registry: &Registry) -> Result<Report> {
    let load = |scenario: &String, settings: &[String]| {
        apply_settings(
            ScenarioBuilder::load(scenario)?.registry(registry),
            settings,
        )
    };
    let calibrate = args.calibrate.as_ref().map(|name| load(name, &[]));
    let compare = args.compare.as_ref().map(|name| load(name, &args.set));
    let targets = CompileTargets {
        checkpoints: args.checkpoints.clone(),
        calibrate: calibrate.transpose()?,
        compare: compare.transpose()?,
        registry: args.kernels.apply(registry)?,
    };
    Ok(report::kernel_compilation(&kernels::compile(&targets)?))
}

fn sources(folder: &Path) -> Result<Report> {
    let files = write_built_in_sources(&OutDir::create(folder)?)?;
    let folder = shell_path(folder);
    let mut text = format!(
        "Wrote {} files. Edit them, and try: twinfer kernels check --kernels {folder}",
        files.written.len()
    );
    if !files.differing.is_empty() {
        text += &format!(
            "\nThese differ from the built-in ones, and stay as they are: {}",
            files.differing.join(", ")
        );
    }
    let json = json!({"written": files.written, "differing": files.differing});
    Ok(Report::new(json, text))
}

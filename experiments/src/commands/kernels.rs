//! `twinfer kernels`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::scenario_args::create_out_dir;
use crate::error::Result;
use crate::kernels::{self, BenchSizes, Selection};
use crate::report::{self, Report};
use crate::scenario::load_profile;

#[derive(Subcommand)]
pub(super) enum KernelsCommand {
    /// Hold backends to the reference and to each other
    Check(SelectionArgs),
    /// Time operations, beside the roofline and published times
    Bench(KernelBenchArgs),
    /// Show the CUDA kernels' work, roofline and occupancy on an H100; it needs NVRTC and g++, and no GPU
    Resources {
        /// Only the operations whose names contain this
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        op: String,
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
}

#[derive(Args)]
pub(super) struct KernelBenchArgs {
    #[command(flatten)]
    selection: SelectionArgs,
    /// One GPU's folder of published kernel tables, to show beside the times
    #[arg(long, value_name = "DIR")]
    tables: Option<PathBuf>,
    /// The GPU or profile whose roofline is shown
    #[arg(long, default_value = "h100")]
    gpu: String,
    /// Use the 397B's full sizes even off a GPU, where they take minutes
    #[arg(long)]
    full: bool,
}

impl SelectionArgs {
    fn selection(&self) -> Selection {
        Selection {
            backends: self.backend.clone(),
            op: self.op.clone(),
        }
    }
}

pub(super) fn run(command: &KernelsCommand) -> Result<Report> {
    match command {
        KernelsCommand::Check(args) => check(args),
        KernelsCommand::Bench(args) => bench(args),
        KernelsCommand::Resources { op } => Ok(report::kernel_resources(&kernels::resources(op)?)),
    }
}

fn check(args: &SelectionArgs) -> Result<Report> {
    let out = create_out_dir(args.out.as_ref())?;
    report::kernel_check(&kernels::check(&args.selection())?, out.as_ref())
}

fn bench(args: &KernelBenchArgs) -> Result<Report> {
    let out = create_out_dir(args.selection.out.as_ref())?;
    let device = load_profile(&args.gpu)?.device;
    let sizes = if args.full {
        BenchSizes::Full
    } else {
        BenchSizes::Automatic
    };
    let times = kernels::bench(
        &args.selection.selection(),
        sizes,
        &device,
        args.tables.as_deref(),
    )?;
    report::kernel_bench(&times, out.as_ref())
}

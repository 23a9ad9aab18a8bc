//! Tools for kernel developers.

mod all_reduce;
mod bench;
mod check;
mod resources;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use twinfer_model::Dtype;

use crate::real::{BACKENDS, open_backend};
use crate::report::{OutDir, Report, tell};

#[derive(Subcommand)]
pub(crate) enum KernelsCommand {
    /// Hold backends to the reference and to each other
    Check(Selection),
    /// Time operations, beside the roofline and published times
    Bench(bench::BenchArgs),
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
pub(crate) struct Selection {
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

impl KernelsCommand {
    pub(crate) fn run(&self) -> Result<Report> {
        match self {
            Self::Check(selection) => check::run(selection),
            Self::Resources { op } => resources::run(op),
            Self::Bench(args) => bench::run(args),
        }
    }
}

impl Selection {
    /// A backend that is asked for must be there. Of the default ones, each that is left out is named.
    fn backends(&self) -> Result<Vec<String>> {
        if !self.backend.is_empty() {
            return self
                .backend
                .iter()
                .map(|name| name.to_lowercase())
                .map(|name| open_backend(&name, Dtype::Bf16).map(|_| name))
                .collect();
        }
        let opens = |name: &&str| {
            open_backend(name, Dtype::Bf16)
                .inspect_err(|error| tell(format_args!("Leaving out {name}: {error}")))
                .is_ok()
        };
        Ok(BACKENDS
            .into_iter()
            .filter(|&name| name != "reference")
            .filter(opens)
            .map(String::from)
            .collect())
    }

    fn out_dir(&self) -> Result<Option<OutDir>> {
        self.out.as_deref().map(OutDir::create).transpose()
    }

    fn nothing_selected(&self) -> String {
        format!(
            "--op {} matches no operation; try gemm, moe, attention, gdn or norm",
            self.op
        )
    }
}

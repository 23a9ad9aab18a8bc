//! `twinfer replay`.

use std::path::PathBuf;

use clap::Args;

use crate::error::Result;
use crate::report::{self, Report};
use crate::scenario::Registry;
use crate::twins;

#[derive(Args)]
pub(super) struct ReplayArgs {
    /// Steps recorded from vLLM, or the recording.json of a real run
    file: PathBuf,
    /// Replay under this policy instead of the recorded one
    #[arg(long)]
    policy: Option<String>,
}

pub(super) fn run(args: &ReplayArgs, registry: &Registry) -> Result<Report> {
    let replay = twins::replay(&args.file, args.policy.as_deref(), registry)?;
    Ok(report::replay(&replay))
}

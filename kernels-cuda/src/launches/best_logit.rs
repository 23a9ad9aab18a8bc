//! The launch that finds a rank's best logits.

use twinfer_model::backend::{BestLogit, Result};

use super::launcher::Launcher;
use crate::arguments::arguments;
use crate::device::KernelLaunch;
use crate::format::WORD_BYTES;
use crate::hardware::WARP_SIZE;
use crate::sources::Module;

const THREADS: usize = 1024;
/// A value and an index for each warp.
const SHARED_BYTES: usize = 2 * WORD_BYTES * (THREADS / WARP_SIZE);

/// It follows a step's graph, which it could not overlap, so it takes no fast path.
pub(super) fn best_logit(launcher: &Launcher, call: &BestLogit) -> Result<KernelLaunch> {
    let logits = launcher.float_view(call.logits)?;
    let out = launcher.float_view(call.out)?;
    Ok(KernelLaunch::new(
        Module::new("best_logit.cu", &[], SHARED_BYTES),
        "best_logit",
        [call.rows, 1, 1],
        THREADS,
        &arguments![logits, out],
    ))
}

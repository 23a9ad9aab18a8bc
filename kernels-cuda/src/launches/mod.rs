//! From calls to kernel launches: which kernel, how it is specialised, its grid and its arguments.
//!
//! Thread counts and tile sizes here repeat those of the `.cu` files, whose headers say how the work is split. The
//! emulator refuses a launch with too many threads, and a kernel does not compile with too little shared memory.

mod attention;
mod gdn;
mod gemm;
mod launcher;
mod moe;
mod pointwise;

pub(crate) use gemm::wgmma_waves;
pub(crate) use launcher::Launcher;
use twinfer_model::backend::{Call, Result};

/// Adds the launches of one call to the launcher's work.
pub(crate) fn add_call(launcher: &mut Launcher, call: &Call) -> Result<()> {
    match call {
        Call::Embed(call) => pointwise::embed(launcher, call),
        Call::Norm(call) => pointwise::norm(launcher, call),
        Call::Rotary(call) => pointwise::rotary(launcher, call),
        Call::GatedNorm(call) => pointwise::gated_norm(launcher, call),
        Call::Gate(call) => pointwise::gate(launcher, call),
        Call::Select(call) => pointwise::select(launcher, call),
        Call::Argmax(call) => pointwise::argmax(launcher, call),
        Call::Gemm(call) => gemm::gemm(launcher, call),
        Call::Experts(call) => moe::experts(launcher, call),
        Call::Attend(call) => attention::attend(launcher, call),
        Call::Conv(call) => gdn::conv(launcher, call),
        Call::Delta(call) => gdn::delta(launcher, call),
        Call::AllReduce(call) => launcher.all_reduce(call),
    }
}

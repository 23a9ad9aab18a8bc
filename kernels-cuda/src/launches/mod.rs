//! From calls to kernel launches: which kernel, how it is specialised, its grid and its arguments.
//!
//! Thread counts and tile sizes here repeat those of the `.cu` files, whose headers say how the work is split. The
//! emulator refuses a launch with too many threads, and a kernel does not compile with too little shared memory.

mod attention;
mod best_logit;
mod fusion;
mod gdn;
mod gdn_prefill;
mod gemm;
mod gemm_plan;
mod launcher;
mod linear;
mod moe;
mod pointwise;
mod tower;

pub(crate) use gemm_plan::{GemmPlan, GemmShape, TunedPlans};
pub(crate) use launcher::Launcher;
use twinfer_model::backend::{Call, ExtendedCall, Result};

use crate::device::StreamWork;

/// Adds the launches of some calls to the launcher's work.
pub(crate) fn add_calls(launcher: &mut Launcher, mut calls: &[Call]) -> Result<()> {
    while let [call, after @ ..] = calls {
        if call.rows() == 0 {
            calls = after;
        } else if let Some(after_fused) = fusion::add_first(launcher, calls)? {
            calls = after_fused;
        } else {
            add_call(launcher, call)?;
            calls = after;
        }
    }
    Ok(())
}

/// Adds the launch of `call`, if there is a kernel for it.
pub(crate) fn add_extended(launcher: &mut Launcher, call: &ExtendedCall) -> Result<()> {
    let launch = match call {
        ExtendedCall::BestLogit(call) => best_logit::best_logit(launcher, call)?,
        ExtendedCall::AddBias(call) => tower::add_bias(launcher, call)?,
        ExtendedCall::LayerNorm(call) => tower::layer_norm(launcher, call)?,
        ExtendedCall::Rotate(call) => tower::rotate(launcher, call)?,
        ExtendedCall::FullAttention(call) => tower::full_attention(launcher, call)?,
        _ => return Ok(()),
    };
    launcher.work.push(StreamWork::Kernel(launch));
    Ok(())
}

fn add_call(launcher: &mut Launcher, call: &Call) -> Result<()> {
    match call {
        Call::Embed(call) => pointwise::embed(launcher, call),
        Call::Norm(call) => pointwise::norm(launcher, call),
        Call::Rotary(call) => pointwise::rotary(launcher, call),
        Call::GatedNorm(call) => pointwise::gated_norm(launcher, call),
        Call::Gate(call) => pointwise::gate(launcher, call),
        Call::Select(call) => pointwise::select(launcher, call),
        Call::Argmax(call) => pointwise::argmax(launcher, call),
        Call::Gemm(call) => linear::gemm(launcher, call),
        Call::Experts(call) => moe::experts(launcher, call, None),
        Call::Attend(call) => attention::attend(launcher, call),
        Call::Conv(call) => gdn::conv(launcher, call),
        Call::Delta(call) => gdn::delta(launcher, call),
        Call::AllReduce(call) => launcher.all_reduce(call),
    }
}

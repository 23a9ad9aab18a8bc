//! From calls to kernel launches: which kernel, its grid and its arguments.

mod attention;
mod gdn;
mod gemm;
mod launch;
mod moe;
mod pointwise;

use cubecl::prelude::Runtime;
pub(crate) use pointwise::{clear, copy};
use twinfer_model::backend::{BackendError, Call, Result};

use crate::device::CubeDevice;

pub(crate) fn launch_calls<R: Runtime>(device: &CubeDevice<R>, calls: &[Call]) -> Result<()> {
    for call in calls {
        launch_call(device, call)?;
    }
    Ok(())
}

fn launch_call<R: Runtime>(device: &CubeDevice<R>, call: &Call) -> Result<()> {
    match call {
        Call::Embed(call) => pointwise::embed(device, call),
        Call::Select(call) => pointwise::select(device, call),
        Call::Norm(call) => pointwise::norm(device, call),
        Call::GatedNorm(call) => pointwise::gated_norm(device, call),
        Call::Gate(call) => pointwise::gate(device, call),
        Call::Argmax(call) => pointwise::argmax(device, call),
        Call::Gemm(call) => gemm::gemm(device, call),
        Call::Experts(call) => moe::experts(device, call),
        Call::Rotary(call) => attention::rotary(device, call),
        Call::Attend(call) => attention::attend(device, call),
        Call::Conv(call) => gdn::conv(device, call),
        Call::Delta(call) => gdn::delta(device, call),
        Call::AllReduce(_) => Err(BackendError::alone()),
    }
}

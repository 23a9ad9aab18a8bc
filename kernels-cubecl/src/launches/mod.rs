//! From calls to kernel launches: which kernel, its grid and its arguments.

mod arguments;
mod attention;
mod gdn;
mod gemm;
mod moe;
mod pointwise;
mod product;
pub(crate) mod tower;

use arguments::Cores;
use cubecl::prelude::Runtime;
pub(crate) use pointwise::{clear, copy};
use twinfer_model::Op;
use twinfer_model::backend::{BackendError, Call, Result};

use crate::device::{CubeDevice, TensorCores};
use crate::trials;

pub(crate) fn launch_calls<R: Runtime>(device: &CubeDevice<R>, calls: &[Call]) -> Result<()> {
    for call in calls.iter().filter(|call| call.rows() > 0) {
        launch_call(device, call)?;
    }
    Ok(())
}

/// Chooses the tiles of the calls' matrix products, and may overwrite the outputs of the dense ones.
pub(crate) fn tune_products<R: Runtime>(device: &CubeDevice<R>, calls: &[Call]) -> Result<()> {
    for call in calls.iter().filter(|call| call.rows() > 0) {
        match call {
            Call::Gemm(gemm) => gemm::best_tile(device, gemm, cores_for(device, call)?)?,
            Call::Experts(experts) => moe::best_tile(device, experts, cores_for(device, call)?)?,
            _ => continue,
        };
    }
    Ok(())
}

fn launch_call<R: Runtime>(device: &CubeDevice<R>, call: &Call) -> Result<()> {
    let cores = cores_for(device, call)?;
    match call {
        Call::Embed(call) => pointwise::embed(device, call),
        Call::Select(call) => pointwise::select(device, call),
        Call::Norm(call) => pointwise::norm(device, call),
        Call::GatedNorm(call) => pointwise::gated_norm(device, call),
        Call::Gate(call) => pointwise::gate(device, call),
        Call::Argmax(call) => pointwise::argmax(device, call),
        Call::Gemm(call) => gemm::gemm(device, call, cores),
        Call::Experts(call) => moe::experts(device, call, cores),
        Call::Rotary(call) => attention::rotary(device, call),
        Call::Attend(call) => attention::attend(device, call, cores),
        Call::Conv(call) => gdn::conv(device, call),
        Call::Delta(call) => gdn::delta(device, call, cores),
        Call::AllReduce(_) => Err(BackendError::alone()),
    }
}

fn cores_for<R: Runtime>(device: &CubeDevice<R>, call: &Call) -> Result<Cores> {
    let may_use_tensor_cores = match (device.tensor_cores, trial_for(device, call)) {
        (TensorCores::Never, _) | (_, None) => false,
        (TensorCores::Untried, Some(_)) => true,
        (TensorCores::Tried, Some(trial)) => trials::passes(device, trial)?,
    };
    Ok(if may_use_tensor_cores {
        Cores::Tensor
    } else {
        Cores::Scalar
    })
}

/// A small operation that takes the same tensor-core kernels as `call`. `None` if none suits the call.
fn trial_for<R: Runtime>(device: &CubeDevice<R>, call: &Call) -> Option<Op> {
    match call {
        Call::Gemm(call) if device.is_quantized(call.weights) => None,
        Call::Experts(call)
            if device.is_quantized(call.gate_up) || device.is_quantized(call.down) =>
        {
            None
        }
        Call::Gemm(call) => gemm::trial_for(call),
        Call::Experts(call) => moe::trial_for(call),
        Call::Attend(call) => attention::trial_for(device, call),
        Call::Delta(call) => gdn::trial_for(call),
        _ => None,
    }
}

//! Finds the runs of calls that fewer kernels can do. A run is fused only if all that passes between its calls lies in
//! [temporary](twinfer_model::backend::Backend::alloc_temporary) buffers, since those results are never stored.

use twinfer_model::backend::{
    Attend, Buffer, Call, Conv, Delta, Experts, Gate, GatedNorm, Gating, Gemm, Matrix, MatrixShape,
    Phase, Result, View,
};

use super::attention;
use super::gdn::{self, GdnDecode};
use super::launcher::Launcher;
use super::linear::{self, GatedMlp};
use super::moe::{self, SharedExpert};
use crate::fast_paths::FastPath;

/// Adds the launches of the run that `calls` begin with, if there is one, and returns the calls after it.
pub(super) fn add_first<'a>(
    launcher: &mut Launcher,
    calls: &'a [Call],
) -> Result<Option<&'a [Call]>> {
    use Call::{Attend, Conv, Delta, Experts, Gate, GatedNorm, Gemm};
    if let [
        Experts(routed),
        Gemm(gate_up),
        Gate(activation),
        Gemm(down),
        Gemm(gate),
        Gate(sum),
        after @ ..,
    ] = calls
        && let Some(mlp) = gated_mlp(launcher, gate_up, activation, down)
        && let Some(shared) = shared_expert(launcher, routed, &mlp, gate, sum)
        && launcher.allows(FastPath::SharedExpert)
    {
        moe::experts(launcher, routed, Some(shared))?;
        return Ok(Some(after));
    }
    if let [Gemm(gate_up), Gate(activation), Gemm(down), after @ ..] = calls
        && let Some(mlp) = gated_mlp(launcher, gate_up, activation, down)
        && launcher.allows(FastPath::FusedMlp)
    {
        linear::gated_mlp(launcher, &mlp)?;
        return Ok(Some(after));
    }
    if let [
        Gemm(gates),
        Conv(conv),
        Delta(delta),
        GatedNorm(norm),
        after @ ..,
    ] = calls
        && let Some(layer) = gdn_decode(launcher, gates, conv, delta, norm)
        && launcher.allows(FastPath::FusedGdn)
    {
        gdn::fused_decode(launcher, &layer)?;
        return Ok(Some(after));
    }
    if let [Attend(attend), Gate(gate), after @ ..] = calls
        && is_gated_decode(launcher, attend, gate)?
        && launcher.allows(FastPath::GatedAttention)
    {
        attention::gated_decode(launcher, attend, gate)?;
        return Ok(Some(after));
    }
    Ok(None)
}

/// Whether one call's result `out` is the next one's input `x`, and nothing else needs it.
fn is_handed_on(launcher: &Launcher, out: View, x: View) -> bool {
    out == x && launcher.allocations.is_temporary(out.buffer)
}

/// A fused kernel reads its inputs while it writes, so none of them may be overwritten on the way.
fn are_apart(read: &[Buffer], written: &[View]) -> bool {
    written.iter().all(|view| !read.contains(&view.buffer))
}

/// Whether a kernel can take a product with a few rows of weights along, as `dot_term` in `common.cuh` does.
fn is_gate_projection(launcher: &Launcher, call: &Gemm) -> bool {
    let is_bf16 = call.weights.shape.block.is_none() && !launcher.is_quantized(call.weights);
    is_bf16 && launcher.is_aligned(call.x)
}

fn gated_mlp(
    launcher: &Launcher,
    gate_up: &Gemm,
    activation: &Gate,
    down: &Gemm,
) -> Option<GatedMlp> {
    let width = activation.out.width;
    let projected = gate_up.out;
    let is_mlp = activation.gating == Gating::Silu
        && [activation.rows, down.rows] == [gate_up.rows; 2]
        && projected.width == 2 * width
        && is_handed_on(launcher, projected.columns(0, width), activation.gate)
        && is_handed_on(launcher, projected.columns(width, width), activation.x)
        && is_handed_on(launcher, activation.out, down.x)
        && are_apart(&[gate_up.x.buffer], &[activation.out]);
    is_mlp.then_some(GatedMlp {
        x: gate_up.x,
        gate_up: gate_up.weights,
        down: down.weights,
        out: down.out,
        rows: gate_up.rows,
    })
}

fn shared_expert(
    launcher: &Launcher,
    routed: &Experts,
    mlp: &GatedMlp,
    gate: &Gemm,
    sum: &Gate,
) -> Option<SharedExpert> {
    let is_like = |single: Matrix, stack: Matrix| {
        let one_of_stack = MatrixShape {
            stack: 1,
            ..stack.shape
        };
        single.shape == one_of_stack
            && !launcher.is_quantized(single)
            && !launcher.is_quantized(stack)
    };
    let is_one_more_expert = is_like(mlp.gate_up, routed.gate_up)
        && is_like(mlp.down, routed.down)
        && [mlp.rows, gate.rows, sum.rows] == [routed.rows; 3]
        && [mlp.x, gate.x] == [routed.x; 2]
        && is_gate_projection(launcher, gate)
        && sum.gating == Gating::AddScaled
        && sum.out == routed.out
        && is_handed_on(launcher, mlp.out, sum.x)
        && is_handed_on(launcher, gate.out, sum.gate)
        && are_apart(&[routed.x.buffer, gate.out.buffer], &[mlp.out]);
    is_one_more_expert.then_some(SharedExpert {
        gate_up: mlp.gate_up,
        down: mlp.down,
        gate: gate.weights,
    })
}

fn gdn_decode<'a>(
    launcher: &Launcher,
    gates: &'a Gemm,
    conv: &'a Conv,
    delta: &'a Delta,
    norm: &'a GatedNorm,
) -> Option<GdnDecode<'a>> {
    let inputs = [gates.x.buffer, conv.x.buffer, norm.gate.buffer];
    let is_layer = delta.phase == Phase::Decode
        && gdn::suits_fused_decode(delta.states.gdn)
        && conv.part == delta.part
        && conv.states == delta.states
        && delta.part.rows() == (0..norm.rows)
        && gates.rows == norm.rows
        && norm.dim == delta.states.gdn.value_dim
        && is_gate_projection(launcher, gates)
        && is_handed_on(launcher, gates.out, delta.gates)
        && is_handed_on(launcher, conv.out, delta.x)
        && is_handed_on(launcher, delta.out, norm.x)
        && are_apart(&inputs, &[gates.out, conv.out, delta.out, norm.out]);
    is_layer.then_some(GdnDecode {
        gates,
        conv,
        delta,
        norm,
    })
}

fn is_gated_decode(launcher: &Launcher, attend: &Attend, gate: &Gate) -> Result<bool> {
    let may_write_out =
        gate.out == attend.queries || are_apart(&[attend.queries.buffer], &[gate.out]);
    let is_gated = attend.phase == Phase::Decode
        && gate.gating == Gating::Sigmoid
        && attend.part.rows() == (0..gate.rows)
        && is_handed_on(launcher, attend.out, gate.x)
        && are_apart(&[gate.gate.buffer], &[attend.out])
        && may_write_out
        && launcher.is_aligned(gate.gate)
        && launcher.is_aligned(gate.out);
    Ok(is_gated && attention::suits_tensor_cores(launcher, attend)?)
}

//! The shapes and formats that each [`ExtendedCall`] must have.

use super::allocations::AllocatedSizes;
use super::fault::{Checked, ensure, product};
use super::operands::apart;
use super::shapes::nonzero_width;
use crate::backend::{AddBias, BestLogit, ExtendedCall, FullAttention, LayerNorm, Rotate};

/// What the size of a head of [`FullAttention`] is a multiple of.
const HEAD_STEP: usize = 4;

pub(super) fn check(memory: &AllocatedSizes, call: &ExtendedCall) -> Checked {
    match call {
        ExtendedCall::BestLogit(call) => best_logit(memory, call),
        ExtendedCall::AddBias(call) => add_bias(memory, call),
        ExtendedCall::LayerNorm(call) => layer_norm(memory, call),
        ExtendedCall::Rotate(call) => rotate(memory, call),
        ExtendedCall::FullAttention(call) => full_attention(memory, call),
    }
}

fn best_logit(memory: &AllocatedSizes, call: &BestLogit) -> Checked {
    memory.floats("logits", call.logits, call.rows, call.logits.width)?;
    memory.floats("out", call.out, call.rows, BestLogit::WIDTH)
}

fn add_bias(memory: &AllocatedSizes, call: &AddBias) -> Checked {
    apart(
        &[("out", call.out.buffer)],
        &[("x", call.x.buffer), ("bias", call.bias)],
    )?;
    let width = nonzero_width("x", call.x)?;
    memory.floats("x", call.x, call.rows, width)?;
    memory.holds_words("bias", call.bias, width)?;
    memory.activations_or_floats("out", call.out, call.rows, width)
}

fn layer_norm(memory: &AllocatedSizes, call: &LayerNorm) -> Checked {
    let inputs = [
        ("x", call.x.buffer),
        ("weight_and_bias", call.weight_and_bias),
    ];
    apart(&[("out", call.out.buffer)], &inputs)?;
    let width = nonzero_width("x", call.x)?;
    memory.floats("x", call.x, call.rows, width)?;
    memory.holds_words("weight_and_bias", call.weight_and_bias, product([2, width]))?;
    memory.activations("out", call.out, call.rows, width)
}

fn rotate(memory: &AllocatedSizes, call: &Rotate) -> Checked {
    apart(&[("x", call.x.buffer)], &[("angles", call.angles.buffer)])?;
    let width = nonzero_width("x", call.x)?;
    let dim = call.angles.width;
    ensure!(
        dim.is_multiple_of(2) && width.is_multiple_of(dim),
        "`angles` is {dim} wide, but must be even and divide the width of {width}"
    );
    memory.floats("x", call.x, call.rows, width)?;
    memory.floats("angles", call.angles, call.rows, dim)
}

fn full_attention(memory: &AllocatedSizes, call: &FullAttention) -> Checked {
    apart(&[("out", call.out.buffer)], &[("qkv", call.qkv.buffer)])?;
    let width = nonzero_width("out", call.out)?;
    ensure!(
        call.dim.is_multiple_of(HEAD_STEP) && width.is_multiple_of(call.dim),
        "`dim` is {}, but must be a multiple of {HEAD_STEP} and divide the width of {width}",
        call.dim
    );
    memory.floats("qkv", call.qkv, call.rows, product([3, width]))?;
    memory.activations("out", call.out, call.rows, width)
}

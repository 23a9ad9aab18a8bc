//! The buffers that each call writes and reads, and the rule that keeps them apart.

use super::fault::{Checked, ensure};
use crate::backend::call::Call;
use crate::backend::tables::SequenceRange;
use crate::backend::tensor::Buffer;

/// A buffer, with the field that names it.
pub(super) type Operand = (&'static str, Buffer);

/// Visits the buffers that a call writes, whether or not it reads them first.
pub(super) fn with_outputs<T>(call: &Call, visit: impl FnOnce(&[Operand]) -> T) -> T {
    match call {
        Call::Embed(call) => visit(&[("out", call.out.buffer)]),
        Call::Norm(call) => visit(&[("out", call.out.buffer), ("residual", call.residual.buffer)]),
        Call::Gemm(call) => visit(&[("out", call.out.buffer)]),
        Call::Rotary(call) => visit(&[("out", call.out.buffer), ("cache", call.cache.buffer)]),
        Call::Attend(call) => visit(&[("out", call.out.buffer)]),
        Call::Conv(call) => visit(&[("out", call.out.buffer), ("states", call.states.buffer)]),
        Call::Delta(call) => visit(&[("out", call.out.buffer), ("states", call.states.buffer)]),
        Call::GatedNorm(call) => visit(&[("out", call.out.buffer)]),
        Call::Gate(call) => visit(&[("out", call.out.buffer)]),
        Call::Experts(call) => visit(&[("out", call.out.buffer)]),
        Call::Select(call) => visit(&[("out", call.out.buffer)]),
        Call::Argmax(call) => visit(&[("out", call.out)]),
        Call::AllReduce(call) => visit(&[("out", call.out.buffer)]),
    }
}

pub(super) fn tables(part: &SequenceRange) -> [Operand; 3] {
    [
        ("tables.rows", part.tables.rows),
        ("tables.sequences", part.tables.sequences),
        ("tables.blocks", part.tables.blocks),
    ]
}

/// Each output has a buffer to itself. Kernels may then hold `&mut` to their outputs and `&` to all else.
pub(super) fn check_apart(call: &Call) -> Checked {
    with_outputs(call, |outputs| {
        for index in 1..outputs.len() {
            apart(&outputs[..index], &outputs[index..])?;
        }
        apart_from_inputs(call, outputs)
    })
}

fn apart_from_inputs(call: &Call, outputs: &[Operand]) -> Checked {
    let reads = |inputs: &[Operand]| apart(outputs, inputs);
    match call {
        Call::Embed(call) => reads(&[("tokens", call.tokens.buffer)]),
        Call::Norm(call) => reads(&[("x", call.x.buffer), ("weight", call.weight)]),
        Call::Gemm(call) => reads(&[("x", call.x.buffer)]),
        Call::Rotary(call) => {
            if let Some(norms) = call.norms {
                reads(&[("norms", norms)])?;
            }
            reads(&[("x", call.x.buffer), ("angles", call.angles.buffer)])?;
            reads(&tables(&call.part))
        }
        Call::Attend(call) => {
            reads(&[
                ("queries", call.queries.buffer),
                ("cache", call.cache.buffer),
            ])?;
            reads(&tables(&call.part))
        }
        Call::Conv(call) => {
            reads(&[("x", call.x.buffer), ("weight", call.weight)])?;
            reads(&tables(&call.part))
        }
        Call::Delta(call) => {
            reads(&[("x", call.x.buffer), ("gates", call.gates.buffer)])?;
            reads(&[("decay", call.decay)])?;
            reads(&tables(&call.part))
        }
        Call::GatedNorm(call) => {
            reads(&[("x", call.x.buffer), ("gate", call.gate.buffer)])?;
            reads(&[("weight", call.weight)])
        }
        Call::Gate(call) => reads(&[("x", call.x.buffer), ("gate", call.gate.buffer)]),
        Call::Experts(call) => reads(&[("x", call.x.buffer), ("logits", call.logits.buffer)]),
        Call::Select(call) => reads(&[("x", call.x.buffer), ("indices", call.indices.buffer)]),
        Call::Argmax(call) => reads(&[("logits", call.logits.buffer)]),
        // NCCL sums in place, and a sum through the host copies its input first.
        Call::AllReduce(call) if call.x == call.out => Ok(()),
        Call::AllReduce(call) => reads(&[("x", call.x.buffer)]),
    }
}

pub(super) fn apart(outputs: &[Operand], others: &[Operand]) -> Checked {
    for (output, written) in outputs {
        for (other, buffer) in others {
            ensure!(
                written != buffer,
                "`{output}` is written, and shares buffer {} with `{other}`",
                buffer.0
            );
        }
    }
    Ok(())
}

//! The operations that pass over each row once.

use ndarray::Array2;
use twinfer_model::backend::{Argmax, Embed, Gate, GatedNorm, Gating, Norm, Select};

use super::math::{rms_normalized, sigmoid, silu};
use super::memory::ReferenceMemory;

pub(super) fn embed(memory: &mut ReferenceMemory, call: &Embed) {
    for row in 0..call.rows {
        let token = memory.arena.index(call.tokens, row);
        let embedding = if token < call.table.shape.rows {
            memory.weights(call.table, token, 1)
        } else {
            Array2::zeros((1, call.out.width))
        };
        memory.set_row(call.out, row, &embedding);
    }
}

pub(super) fn norm(memory: &mut ReferenceMemory, call: &Norm) {
    let weight = memory.vector(call.weight, call.x.width);
    for row in 0..call.rows {
        let mut sum = memory.row(call.x, row);
        if !call.first {
            sum += &memory.row(call.residual, row);
        }
        memory.set_row(call.residual, row, &sum);
        let normalized = rms_normalized(sum.view(), call.eps) * &weight;
        memory.set_row(call.out, row, &normalized);
    }
}

pub(super) fn gated_norm(memory: &mut ReferenceMemory, call: &GatedNorm) {
    let dim = call.dim;
    let weight = memory.vector(call.weight, dim);
    for row in 0..call.rows {
        for first in (0..call.x.width).step_by(dim) {
            let x = memory.row(call.x.columns(first, dim), row);
            let gate = memory.row(call.gate.columns(first, dim), row);
            let gated = rms_normalized(x.view(), call.eps) * &weight * gate.mapv(silu);
            memory.set_row(call.out.columns(first, dim), row, &gated);
        }
    }
}

pub(super) fn gate(memory: &mut ReferenceMemory, call: &Gate) {
    let x = memory.rows(call.x, 0..call.rows);
    let gate = memory.rows(call.gate, 0..call.rows);
    let result = match call.gating {
        Gating::Sigmoid => x * gate.mapv(sigmoid),
        Gating::Silu => x * gate.mapv(silu),
        Gating::AddScaled => x * gate.mapv(sigmoid) + memory.rows(call.out, 0..call.rows),
    };
    memory.set_rows(call.out, result.view());
}

pub(super) fn select(memory: &mut ReferenceMemory, call: &Select) {
    let indices = (0..call.rows).map(|row| memory.arena.index(call.indices, row));
    let selected = memory.rows(call.x, indices);
    memory.set_rows(call.out, selected.view());
}

pub(super) fn argmax(memory: &mut ReferenceMemory, call: &Argmax) {
    for row in 0..call.rows {
        let mut best_column = 0;
        let mut best_logit = f32::NEG_INFINITY;
        for (column, logit) in (0..).zip(memory.row(call.logits, row)) {
            if logit > best_logit {
                best_column = column;
                best_logit = logit;
            }
        }
        memory.arena.get_mut::<u32>(call.out)[row] = best_column;
    }
}

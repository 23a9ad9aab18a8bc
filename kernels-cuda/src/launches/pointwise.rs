use twinfer_model::Dtype;
use twinfer_model::backend::{
    Argmax, Column, Embed, Gate, GatedNorm, Gating, Norm, Rotary, Select,
};

use super::{Launcher, module};
use crate::Module;
use crate::arguments::{Address, Rows, arguments, pages};

/// The module for these rows, and how many numbers its threads move at once.
fn pointwise(rows: &[Rows]) -> (Module, usize) {
    let vector = if rows.iter().all(Rows::is_aligned) {
        8
    } else {
        1
    };
    (module("pointwise.cu", &[("VECTOR", vector)], 256), vector)
}

/// Whole warps for the vectors of a row, up to `most` threads.
fn threads_for(width: usize, vector: usize, most: usize) -> usize {
    width.div_ceil(vector).next_multiple_of(32).min(most)
}

impl Launcher<'_> {
    fn gather(&mut self, x: Rows, count: usize, indices: Column, out: Rows, rows: usize) {
        let ((module, vector), first) = (
            pointwise(&[x, out]),
            self.address(indices.buffer).plus(4 * indices.offset),
        );
        self.launch(
            module,
            "gather",
            [rows, out.width.div_ceil(128 * vector), 1],
            128,
            &arguments![x, count, first, indices.stride, out],
        );
    }

    pub(super) fn embed(
        &mut self,
        Embed {
            table,
            tokens,
            out,
            rows,
        }: Embed,
    ) {
        self.gather(
            Rows::dense(self.cuda.matrices[table.id][0], Dtype::Bf16, out.width),
            table.shape.rows,
            tokens,
            self.rows(out),
            rows,
        );
    }

    pub(super) fn select(
        &mut self,
        Select {
            x,
            indices,
            out,
            rows,
        }: Select,
    ) {
        self.gather(
            self.rows(x),
            i32::MAX as usize,
            indices,
            self.rows(out),
            rows,
        );
    }

    pub(super) fn gate(
        &mut self,
        Gate {
            gating,
            x,
            gate,
            out,
            rows,
        }: Gate,
    ) {
        let [x, gate, out] = [x, gate, out].map(|view| self.rows(view));
        let (code, (module, vector)): (usize, _) = match gating {
            Gating::Sigmoid => (0, pointwise(&[x, gate, out])),
            Gating::Silu => (1, pointwise(&[x, gate, out])),
            Gating::AddScaled => (2, pointwise(&[x, out])),
        };
        self.launch(
            module,
            "gate",
            [rows, out.width.div_ceil(128 * vector), 1],
            128,
            &arguments![code, x, gate, out],
        );
    }

    pub(super) fn combine(
        &mut self,
        x: Rows,
        weights: Address,
        parts: usize,
        out: Rows,
        rows: usize,
    ) {
        let (module, vector) = pointwise(&[x, out]);
        self.launch(
            module,
            "combine",
            [rows, out.width.div_ceil(128 * vector), 1],
            128,
            &arguments![x, weights, parts, out],
        );
    }

    pub(super) fn norm(
        &mut self,
        Norm {
            x,
            residual,
            first,
            weight,
            eps,
            out,
            rows,
        }: Norm,
    ) {
        let ([x, residual, out], weight) = (
            [x, residual, out].map(|view| self.rows(view)),
            Rows::dense(self.address(weight), Dtype::F32, x.width),
        );
        let (module, vector) = pointwise(&[x, residual, out]);
        self.launch(
            module,
            "add_norm",
            [rows, 1, 1],
            threads_for(x.width, vector, 512),
            &arguments![x, residual, first, weight, eps, out],
        );
    }

    pub(super) fn gated_norm(
        &mut self,
        GatedNorm {
            x,
            gate,
            weight,
            dim,
            eps,
            out,
            rows,
        }: GatedNorm,
    ) {
        let ([x, gate, out], weight) = (
            [x, gate, out].map(|view| self.rows(view)),
            Rows::dense(self.address(weight), Dtype::F32, dim),
        );
        let grid = [rows, x.width.div_ceil(8 * dim), 1];
        self.launch(
            pointwise(&[x, gate, weight, out]).0,
            "gated_norm",
            grid,
            128,
            &arguments![x, gate, weight, eps, out],
        );
    }

    pub(super) fn argmax(&mut self, Argmax { logits, out, rows }: Argmax) {
        let logits = self.rows(logits);
        let (module, vector) = pointwise(&[logits]);
        self.launch(
            module,
            "argmax",
            [rows, 1, 1],
            threads_for(logits.width, vector, 1024),
            &arguments![logits, self.address(out)],
        );
    }

    pub(super) fn rotary(
        &mut self,
        Rotary {
            x,
            norms,
            eps,
            angles,
            out,
            cache,
            part,
        }: Rotary,
    ) {
        let ([x, angles, out], heads) = ([x, angles, out].map(|view| self.rows(view)), cache.heads);
        let (norms, tables) = (
            norms.map_or(Address(0), |norms| self.address(norms)),
            self.tables(part, 0),
        );
        let pages = pages(
            self.address(cache.buffer),
            cache.page_bytes,
            cache.dtype,
            cache.block_size,
        );
        let grid = [
            part.rows().len(),
            (heads.query + 2 * heads.kv).div_ceil(4),
            1,
        ];
        self.launch(
            pointwise(&[]).0,
            "rotary",
            grid,
            128,
            &arguments![
                x, norms, eps, angles, out, pages, heads.kv, heads.dim, tables
            ],
        );
    }
}

//! The operations that treat each row by itself.

use ndarray::{Array1, Array2, s};
use twinfer_model::backend::{Argmax, Embed, Experts, Gate, GatedNorm, Gating, Gemm, Norm, Select};

use super::{Reference, rms_normalized, sigmoid, silu, softmax};

impl Reference {
    pub(super) fn embed(
        &mut self,
        Embed {
            table,
            tokens,
            out,
            rows,
        }: Embed,
    ) {
        for row in 0..rows {
            let token =
                Some(self.arena.index(tokens, row)).filter(|&token| token < table.shape.rows);
            self.set_row(
                out,
                row,
                &token.map_or(Array2::zeros((1, out.width)), |token| {
                    self.weights(table, token, 1)
                }),
            );
        }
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
        for row in 0..rows {
            let sum = if first {
                self.row(x, row)
            } else {
                self.row(x, row) + self.row(residual, row)
            };
            self.set_row(residual, row, &sum);
            self.set_row(
                out,
                row,
                &(rms_normalized(sum.view(), eps) * self.vector(weight, x.width)),
            );
        }
    }

    pub(super) fn gemm(
        &mut self,
        Gemm {
            x,
            weights,
            out,
            rows,
        }: Gemm,
    ) {
        let product = self
            .factor(self.rows(x, 0..rows))
            .dot(&self.weights(weights, 0, weights.shape.rows).t());
        self.set_rows(out, product.view());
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
        for (row, first) in
            (0..rows).flat_map(|row| (0..x.width).step_by(dim).map(move |first| (row, first)))
        {
            let [x, gate, out] = [x, gate, out].map(|view| view.columns(first, dim));
            let normalized =
                rms_normalized(self.row(x, row).view(), eps) * self.vector(weight, dim);
            self.set_row(out, row, &(normalized * self.row(gate, row).mapv(silu)));
        }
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
        let (x, gate) = (self.rows(x, 0..rows), self.rows(gate, 0..rows));
        let result = match gating {
            Gating::Sigmoid => x * gate.mapv(sigmoid),
            Gating::Silu => x * gate.mapv(silu),
            Gating::AddScaled => x * gate.mapv(sigmoid) + self.rows(out, 0..rows),
        };
        self.set_rows(out, result.view());
    }

    pub(super) fn experts(&mut self, call: Experts) {
        let Experts {
            x,
            logits,
            top_k,
            renormalize,
            first_expert,
            gate_up,
            down,
            out,
            rows,
        } = call;
        let (hidden, width, experts) = (down.shape.rows, down.shape.columns, logits.width);
        let mut routed = vec![Vec::new(); experts];
        for row in 0..rows {
            let logits = self.row(logits, row);
            let (probability, mut chosen) = (softmax(logits.view()), Vec::from_iter(0..experts));
            chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            chosen.truncate(top_k);
            let total = if renormalize {
                chosen.iter().map(|&expert| probability[expert]).sum()
            } else {
                1.0
            };
            chosen
                .iter()
                .for_each(|&expert| routed[expert].push((row, probability[expert] / total)));
        }
        let mut sum = Array2::zeros((rows, hidden));
        for (expert, routed) in routed[first_expert..][..down.shape.stack]
            .iter()
            .enumerate()
            .filter(|(_, routed)| !routed.is_empty())
        {
            let inputs = self.factor(self.rows(x, routed.iter().map(|&(row, _)| row)));
            let both = inputs.dot(&self.weights(gate_up, expert * 2 * width, 2 * width).t());
            let activated = both.slice(s![.., ..width]).mapv(silu) * both.slice(s![.., width..]);
            let outputs = self
                .factor(activated)
                .dot(&self.weights(down, expert * hidden, hidden).t());
            for (&(row, weight), output) in routed.iter().zip(outputs.rows()) {
                sum.row_mut(row).scaled_add(weight, &output);
            }
        }
        self.set_rows(out, sum.view());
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
        let selected = self.rows(x, (0..rows).map(|row| self.arena.index(indices, row)));
        self.set_rows(out, selected.view());
    }

    pub(super) fn argmax(&mut self, Argmax { logits, out, rows }: Argmax) {
        let best = |row: Array1<f32>| {
            (0..).zip(row).fold((0, f32::NEG_INFINITY), |best, next| {
                if next.1 > best.1 { next } else { best }
            })
        };
        for row in 0..rows {
            self.arena.get_mut::<u32>(out)[row] = best(self.row(logits, row)).0;
        }
    }
}

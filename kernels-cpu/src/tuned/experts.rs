//! Routed experts. Rows are sorted by expert, so each expert's weights are read once for all its tokens.

use rayon::prelude::*;
use twinfer_model::backend::Experts;

use super::Kernels;
use super::gemm::Group;
use super::math::{exp, silu};
use super::simd::vectorized;
use twinfer_kernels_reference::arena::Arena;

/// A row's experts, with their weights.
fn route(logits: &[f32], top_k: usize, renormalize: bool) -> Vec<(usize, f32)> {
    let mut chosen: Vec<(usize, f32)> = logits.iter().copied().enumerate().collect();
    chosen.select_nth_unstable_by(top_k - 1, |a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let largest = chosen[..top_k]
        .iter()
        .fold(f32::NEG_INFINITY, |largest, choice| largest.max(choice.1));
    let counted = if renormalize {
        &chosen[..top_k]
    } else {
        &chosen
    };
    let total: f32 = counted.iter().map(|choice| exp(choice.1 - largest)).sum();
    chosen[..top_k]
        .iter()
        .map(|&(expert, logit)| (expert, exp(logit - largest) / total))
        .collect()
}

impl Kernels {
    pub(super) fn experts(&self, arena: &mut Arena, call: &Experts) {
        let &Experts {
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
        let (hidden, width) = (down.shape.rows, down.shape.columns);
        let routes = |row| {
            route(
                &arena.get(logits.buffer)[logits.row(row)],
                top_k,
                renormalize,
            )
        };
        let choices: Vec<(usize, f32)> = (0..rows)
            .into_par_iter()
            .with_min_len(16)
            .flat_map_iter(routes)
            .collect();
        let is_held =
            |choice: &usize| choices[*choice].0.wrapping_sub(first_expert) < down.shape.stack;
        let mut order = Vec::from_iter((0..choices.len()).filter(is_held));
        order.sort_by_key(|&choice| choices[choice].0);
        let (mut groups, mut place) = (Vec::<Group>::new(), vec![0; choices.len()]);
        for run in order.chunk_by(|&a, &b| choices[a].0 == choices[b].0) {
            let first = groups.last().map_or(0, |(rows, _)| rows.end);
            groups.push((first..first + run.len(), choices[run[0]].0 - first_expert));
        }
        order
            .iter()
            .enumerate()
            .for_each(|(at, &choice)| place[choice] = at);

        let (mut both, mut outputs) = (
            vec![0.0; order.len() * 2 * width],
            vec![0.0; order.len() * hidden],
        );
        let inputs = self.operand(order.len(), hidden, |at| {
            &arena.get(x.buffer)[x.row(order[at] / top_k)]
        });
        self.multiply(&inputs, gate_up, &groups, &mut both, 2 * width);
        both.par_chunks_mut(2 * width)
            .with_min_len(32)
            .for_each(|row| {
                let (gate, up) = row.split_at_mut(width);
                vectorized!(
                    self.isa,
                    for (gate, up) in gate.iter_mut().zip(up) {
                        *gate = silu(*gate) * *up;
                    }
                )
            });
        let activated = self.operand(order.len(), width, |at| &both[at * 2 * width..][..width]);
        self.multiply(&activated, down, &groups, &mut outputs, hidden);

        self.each_row(arena, out, rows, |_, row, out| {
            out.fill(0.0);
            for choice in (row * top_k..(row + 1) * top_k).filter(is_held) {
                vectorized!(
                    self.isa,
                    for (out, value) in out.iter_mut().zip(&outputs[place[choice] * hidden..]) {
                        *out += choices[choice].1 * value;
                    }
                )
            }
        });
    }
}

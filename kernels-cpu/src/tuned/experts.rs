//! Routed experts. Rows are sorted by expert, so each expert's weights are read once for all its tokens.

use rayon::prelude::*;
use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::Experts;

use super::kernels::CpuKernels;
use super::math::{exp, silu};
use super::product::{Product, RowGroup};
use super::simd::vectorized;
use super::tasks::{each_row, row_of};

/// The fewest rows that a thread routes, and the fewest that it activates.
const MIN_ROUTED_ROWS: usize = 16;
const MIN_ACTIVATED_ROWS: usize = 32;

/// One of a row's `top_k` experts.
struct ExpertChoice {
    expert: usize,
    weight: f32,
}

fn route(logits: &[f32], top_k: usize, renormalize: bool) -> Vec<ExpertChoice> {
    if top_k == 0 {
        return Vec::new();
    }
    let mut ranked: Vec<(usize, f32)> = logits.iter().copied().enumerate().collect();
    ranked.select_nth_unstable_by(top_k - 1, |(a, a_logit), (b, b_logit)| {
        b_logit.total_cmp(a_logit).then(a.cmp(b))
    });
    let chosen = &ranked[..top_k];
    let largest = chosen
        .iter()
        .fold(f32::NEG_INFINITY, |largest, &(_, logit)| largest.max(logit));
    let counted = if renormalize { chosen } else { &ranked };
    let total: f32 = counted.iter().map(|(_, logit)| exp(logit - largest)).sum();
    let choice = |&(expert, logit): &(usize, f32)| ExpertChoice {
        expert,
        weight: exp(logit - largest) / total,
    };
    chosen.iter().map(choice).collect()
}

/// The choices of the experts that this rank holds, sorted by expert. Each gets one row of the experts' inputs.
struct SortedChoices {
    /// The choice of each sorted row.
    order: Vec<usize>,
    /// The sorted row of each choice, if this rank holds its expert.
    sorted_row: Vec<Option<usize>>,
    /// The sorted rows of each expert that has any.
    groups: Vec<RowGroup>,
}

impl SortedChoices {
    fn of(choices: &[ExpertChoice], call: &Experts) -> Self {
        let held = call.first_expert..call.first_expert + call.down.shape.stack;
        let expert_of = |choice: usize| choices[choice].expert;
        let mut order =
            Vec::from_iter((0..choices.len()).filter(|&choice| held.contains(&expert_of(choice))));
        order.sort_by_key(|&choice| expert_of(choice));

        let mut groups = Vec::new();
        let mut first = 0;
        for run in order.chunk_by(|&a, &b| expert_of(a) == expert_of(b)) {
            groups.push(RowGroup {
                rows: first..first + run.len(),
                matrix: expert_of(run[0]) - call.first_expert,
            });
            first += run.len();
        }
        let mut sorted_row = vec![None; choices.len()];
        for (row, &choice) in order.iter().enumerate() {
            sorted_row[choice] = Some(row);
        }
        Self {
            order,
            sorted_row,
            groups,
        }
    }
}

impl CpuKernels {
    pub(super) fn experts(&self, arena: &mut Arena, call: &Experts) {
        let top_k = call.top_k;
        let hidden = call.down.shape.rows;
        let choices: Vec<ExpertChoice> = (0..call.rows)
            .into_par_iter()
            .with_min_len(MIN_ROUTED_ROWS)
            .flat_map_iter(|row| route(row_of(arena, call.logits, row), top_k, call.renormalize))
            .collect();
        let sorted = SortedChoices::of(&choices, call);
        let outputs = self.run_experts(arena, call, &sorted);

        each_row(arena, call.out, call.rows, |_, row, out| {
            out.fill(0.0);
            let own = row * top_k..(row + 1) * top_k;
            for (choice, sorted_row) in choices[own.clone()].iter().zip(&sorted.sorted_row[own]) {
                let Some(sorted_row) = sorted_row else {
                    continue;
                };
                let weight = choice.weight;
                vectorized!(
                    self.isa,
                    for (out, value) in out.iter_mut().zip(&outputs[sorted_row * hidden..]) {
                        *out += weight * value;
                    }
                )
            }
        });
    }

    /// The output of each sorted row's expert.
    fn run_experts(&self, arena: &Arena, call: &Experts, sorted: &SortedChoices) -> Vec<f32> {
        let rows = sorted.order.len();
        let hidden = call.down.shape.rows;
        let width = call.down.shape.columns;
        let mut gate_up = vec![0.0; rows * 2 * width];
        let mut outputs = vec![0.0; rows * hidden];

        let first = Product {
            x: &|row| row_of(arena, call.x, sorted.order[row] / call.top_k),
            groups: &sorted.groups,
            out: &mut gate_up,
            stride: 2 * width,
        };
        self.multiply(first, call.gate_up);
        let projected_rows = gate_up.par_chunks_mut(2 * width);
        projected_rows
            .with_min_len(MIN_ACTIVATED_ROWS)
            .for_each(|row| {
                let (gate, up) = row.split_at_mut(width);
                vectorized!(
                    self.isa,
                    for (gate, up) in gate.iter_mut().zip(up) {
                        *gate = silu(*gate) * *up;
                    }
                )
            });
        let second = Product {
            x: &|row| &gate_up[row * 2 * width..][..width],
            groups: &sorted.groups,
            out: &mut outputs,
            stride: hidden,
        };
        self.multiply(second, call.down);
        outputs
    }
}

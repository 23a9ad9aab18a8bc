//! Launches of dense products: one alone, or the two of a gated MLP.

use twinfer_model::backend::{Gemm, Matrix, Result, View};

use super::gemm::{Operand, Product, TokenTiles, suits_tensor_cores};
use super::gemm_plan::{GemmKernel, GemmPlan, GemmShape, hopper};
use super::launcher::Launcher;
use crate::arguments::{Address, DeviceView};
use crate::fast_paths::FastPath;
use crate::format::NumberFormat;

/// `out = down(silu(gate x) * up x)`.
pub(super) struct GatedMlp {
    pub(super) x: View,
    pub(super) gate_up: Matrix,
    pub(super) down: Matrix,
    pub(super) out: View,
    pub(super) rows: usize,
}

pub(super) fn gemm(launcher: &mut Launcher, call: &Gemm) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let out = launcher.view(call.out)?;
    let plan = plan_dense(launcher, x, call.weights, out, call.rows);
    dense(x.into(), call.weights, out.into(), call.rows, plan).launch(launcher, plan)
}

/// The first product activates its output. If both run on FP8 tensor cores, it also rounds that to FP8.
pub(super) fn gated_mlp(launcher: &mut Launcher, mlp: &GatedMlp) -> Result<()> {
    let GatedMlp {
        gate_up,
        down,
        rows,
        ..
    } = *mlp;
    let x = launcher.activations(mlp.x)?;
    let out = launcher.view(mlp.out)?;
    let width = down.shape.columns;
    let unplaced = DeviceView::contiguous(Address::NULL, x.format, width);
    let mut first_plan = plan_dense(launcher, x, gate_up, unplaced, rows);
    if first_plan.kernel.is_wgmma() {
        let up_rows_begin_a_panel =
            gate_up.shape.block.is_none() || width.is_multiple_of(hopper::PANEL_ROWS);
        if up_rows_begin_a_panel && launcher.allows(FastPath::FusedMlpOnWgmma) {
            first_plan.kernel = GemmKernel::Wgmma { panels: 2 };
        } else {
            first_plan = GemmShape::dense(rows, gate_up.shape).mma_plan(launcher.properties);
        }
    }
    let second_plan = plan_dense(launcher, unplaced, down, out, rows);

    let format = if first_plan.kernel.is_wgmma() && second_plan.kernel.is_wgmma() {
        NumberFormat::of_weights(down.shape.dtype())?
    } else {
        x.format
    };
    let [numbers, scales] = launcher.scratch(Operand::bytes(format, rows * width))?;
    let view = DeviceView::contiguous(numbers, format, width);
    let activated = Operand { view, scales };
    dense(x.into(), gate_up, activated, rows, first_plan).launch(launcher, first_plan)?;
    dense(activated, down, out.into(), rows, second_plan).launch(launcher, second_plan)
}

fn dense(x: Operand, weights: Matrix, out: Operand, rows: usize, plan: GemmPlan) -> Product {
    Product {
        x,
        tokens: TokenTiles::dense(rows, plan.kernel),
        weights: weights.into(),
        out,
    }
}

fn plan_dense(
    launcher: &mut Launcher,
    x: DeviceView,
    weights: Matrix,
    out: DeviceView,
    rows: usize,
) -> GemmPlan {
    if !suits_tensor_cores(x, weights) {
        return GemmPlan::whole(GemmKernel::Plain);
    }
    launcher.plan(GemmShape::dense(rows, weights.shape), |launcher, panels| {
        let suits = out.is_aligned() && !launcher.is_quantized(weights);
        let weights = weights.shape.format();
        suits && launcher.allows(FastPath::WgmmaGemm { weights, panels })
    })
}

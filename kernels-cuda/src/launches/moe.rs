//! Launches of a mixture of experts: routing, two grouped products, and the weighted sum of their outputs.
//!
//! A choice is one of a token's experts: its `top_k`, and then the shared expert if that is fused with them.

use twinfer_model::backend::{Experts, Matrix, Result};

use super::gemm::{Operand, Product, TokenTiles, Weights, suits_tensor_cores};
use super::gemm_plan::{GemmKernel, GemmPlan, GemmShape, MmaTiling, suits_wgmma};
use super::launcher::Launcher;
use super::pointwise;
use crate::arguments::{Address, Argument, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::fast_paths::FastPath;
use crate::format::{BF16_BYTES, NumberFormat, WORD_BYTES};
use crate::hardware::{MAX_THREADS_PER_BLOCK, WARP_SIZE};
use crate::sources::Module;

/// The sizes of `routing.cu`, which gives a warp to each token.
mod routing {
    /// Up to this many tokens, blocks are small so that they spread. More choices need a large block to sort them.
    pub(super) const MAX_TOKENS_FOR_SMALL_BLOCKS: usize = 512;
    pub(super) const SMALL_BLOCK_THREADS: usize = 256;
    /// There is a counter for each expert. Their count is rounded up to this, so that most models share one module.
    pub(super) const EXPERT_COUNTER_STEP: usize = 1024;
}

/// The sizes of `experts_down.cu`.
mod summing {
    pub(super) const THREADS: usize = 512;
    /// Outputs in each of a block's one or two tiles.
    pub(super) const TILE_ROWS: usize = 16;
    /// The depth is a multiple of this.
    pub(super) const DEPTH_STEP: usize = 128;
}

/// A `Tile` in `gemm.cuh`.
const TILE_BYTES: usize = 3 * WORD_BYTES;

/// An expert of the routed ones' shape, which every token goes through with the weight `sigmoid(x gateᵀ)`.
#[derive(Clone, Copy)]
pub(super) struct SharedExpert {
    pub(super) gate_up: Matrix,
    pub(super) down: Matrix,
    pub(super) gate: Matrix,
}

pub(super) fn experts(
    launcher: &mut Launcher,
    call: &Experts,
    shared: Option<SharedExpert>,
) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let out = launcher.activations(call.out)?;
    let plan = plan_experts(launcher, call, x, shared.is_some());
    let kernel = plan.kernel;
    let choices_per_token = call.top_k + shared.iter().len();
    let summing_tiles = summing_row_tiles(launcher, call, out, kernel, choices_per_token);
    let scratch = MoeScratch::new(
        launcher,
        call,
        kernel,
        choices_per_token,
        summing_tiles.is_none(),
    )?;

    route(launcher, call, shared, &scratch, kernel)?;
    let gate_up = Product {
        x: x.into(),
        tokens: TokenTiles {
            gather: scratch.order,
            ..scratch.tokens
        },
        weights: Weights {
            stack: call.gate_up,
            shared: shared.map(|shared| shared.gate_up),
        },
        out: scratch.activated,
    };
    gate_up.launch(launcher, plan)?;
    let down = Product {
        x: scratch.activated,
        tokens: TokenTiles {
            scatter: scratch.order,
            ..scratch.tokens
        },
        weights: Weights {
            stack: call.down,
            shared: shared.map(|shared| shared.down),
        },
        out: scratch.outputs.into(),
    };
    if let Some(row_tiles) = summing_tiles {
        return down_and_sum(launcher, &down, scratch.weights, out, row_tiles);
    }
    down.launch(launcher, GemmPlan::whole(kernel))?;
    pointwise::combine(
        launcher,
        scratch.outputs,
        scratch.weights,
        choices_per_token,
        out,
        call.rows,
    );
    Ok(())
}

/// One kernel serves both products, since they share their tiles. The splits are those of the first.
fn plan_experts(
    launcher: &mut Launcher,
    call: &Experts,
    x: DeviceView,
    has_shared: bool,
) -> GemmPlan {
    let activated = DeviceView::contiguous(Address::NULL, x.format, call.down.shape.columns);
    if !suits_tensor_cores(x, call.gate_up) || !suits_tensor_cores(activated, call.down) {
        return GemmPlan::whole(GemmKernel::Plain);
    }
    let weights = call.down.shape.format();
    let is_quantized = launcher.is_quantized(call.gate_up) || launcher.is_quantized(call.down);
    let suits_both =
        !is_quantized && suits_wgmma(call.down.shape) && call.gate_up.shape.format() == weights;
    launcher.plan(GemmShape::of_experts(call), |launcher, panels| {
        suits_both
            && panels == 2
            && launcher.allows(FastPath::WgmmaExperts { weights })
            && (!has_shared || launcher.allows(FastPath::SharedExpertOnWgmma))
    })
}

/// The tiles in a block of `experts_down.cu`, if that kernel takes the call: its experts have few tokens each, and the
/// results of all choices fit in shared memory.
fn summing_row_tiles(
    launcher: &mut Launcher,
    call: &Experts,
    out: DeviceView,
    kernel: GemmKernel,
    choices_per_token: usize,
) -> Option<usize> {
    let suits = kernel == GemmKernel::Mma(MmaTiling::SMALL)
        && !launcher.is_quantized(call.down)
        && call.down.shape.columns.is_multiple_of(summing::DEPTH_STEP)
        && out.is_aligned()
        && out.width.is_multiple_of(2 * summing::TILE_ROWS);
    let device = launcher.properties;
    // Half as many blocks are better only while they still fill most of the device.
    let fills_device = 2 * out.width / (2 * summing::TILE_ROWS) > device.multiprocessors;
    let widest = if fills_device { 2 } else { 1 };
    let most_choices = call.rows.next_power_of_two() * choices_per_token;
    let fits =
        |&row_tiles: &usize| result_bytes(most_choices, row_tiles) <= device.max_shared_bytes;
    let row_tiles = (1..=widest).rev().find(fits)?;
    let weights = call.down.shape.format();
    (suits && launcher.allows(FastPath::ExpertsDown { weights })).then_some(row_tiles)
}

/// The shared memory of `experts_down.cu`.
fn result_bytes(choices: usize, row_tiles: usize) -> usize {
    choices * row_tiles * summing::TILE_ROWS * BF16_BYTES
}

fn down_and_sum(
    launcher: &mut Launcher,
    down: &Product,
    choice_weights: Address,
    out: DeviceView,
    row_tiles: usize,
) -> Result<()> {
    let macros = [
        ("WEIGHT", down.weights.format()?.code()),
        ("ROW_TILES", row_tiles),
    ];
    let weights = down.weights.argument(launcher);
    let launch = KernelLaunch::new(
        Module::new(
            "experts_down.cu",
            &macros,
            launcher.properties.max_shared_bytes,
        ),
        "experts_down",
        [out.width / (row_tiles * summing::TILE_ROWS), 1, 1],
        summing::THREADS,
        &arguments![down.x.view, down.tokens, weights, choice_weights, out],
    );
    launcher.push(launch.with_shared_bytes(result_bytes(down.tokens.places, row_tiles)));
    Ok(())
}

/// What the kernels of one call hand each other.
struct MoeScratch {
    /// The expert of each choice.
    expert_ids: Address,
    /// The weight of each choice.
    weights: Address,
    /// The choices, sorted by expert.
    order: Address,
    /// The places of that order, in tiles that share an expert.
    tokens: TokenTiles,
    /// `silu(gate) * up` at each place.
    activated: Operand,
    /// The down projection of each choice, if it is stored.
    outputs: DeviceView,
}

impl MoeScratch {
    fn new(
        launcher: &mut Launcher,
        call: &Experts,
        kernel: GemmKernel,
        choices_per_token: usize,
        stores_outputs: bool,
    ) -> Result<Self> {
        let down = call.down.shape;
        let choices = call.rows * choices_per_token;
        let matrices = down.stack + choices_per_token - call.top_k;
        // Each expert that is chosen has at most one tile that is not full.
        let max_tiles = choices.min(choices / kernel.tile_tokens() + matrices);
        let mode = launcher.mode;
        let format = if kernel.is_wgmma() {
            NumberFormat::of_weights(down.dtype())?
        } else {
            mode
        };
        let [activated_bytes, scale_bytes] = Operand::bytes(format, choices * down.columns);
        let stored_outputs = if stores_outputs {
            choices * down.rows
        } else {
            0
        };
        let [
            expert_ids,
            weights,
            order,
            tiles,
            activated,
            scales,
            outputs,
        ] = launcher.scratch([
            choices * WORD_BYTES,
            choices * WORD_BYTES,
            choices * WORD_BYTES,
            max_tiles * TILE_BYTES,
            activated_bytes,
            scale_bytes,
            stored_outputs * mode.width(),
        ])?;
        Ok(Self {
            expert_ids,
            weights,
            order,
            tokens: TokenTiles {
                tiles,
                count: max_tiles,
                choices_per_token,
                ..TokenTiles::dense(choices, kernel)
            },
            activated: Operand {
                view: DeviceView::contiguous(activated, format, down.columns),
                scales,
            },
            outputs: DeviceView::contiguous(outputs, mode, down.rows),
        })
    }
}

/// Picks each token's experts, and sorts the choices into tiles.
fn route(
    launcher: &mut Launcher,
    call: &Experts,
    shared: Option<SharedExpert>,
    scratch: &MoeScratch,
    kernel: GemmKernel,
) -> Result<()> {
    let held = call.down.shape.stack;
    let router = Argument::from_fields(&arguments![
        launcher.float_view(call.logits)?,
        call.rows,
        call.top_k,
        call.renormalize,
        call.first_expert,
        held
    ]);
    let gate = shared.map_or(Address::NULL, |shared| launcher.matrix(shared.gate).numbers);
    let shared_expert = Argument::from_fields(&arguments![launcher.activations(call.x)?, gate]);
    let choices = Argument::from_fields(&arguments![
        scratch.expert_ids,
        scratch.weights,
        scratch.order,
        scratch.tokens.tiles,
        scratch.tokens.choices_per_token,
        kernel.tile_tokens(),
        scratch.tokens.count
    ]);
    let arrivals = launcher.counters(1)?;

    let threads = if call.rows <= routing::MAX_TOKENS_FOR_SMALL_BLOCKS {
        routing::SMALL_BLOCK_THREADS
    } else {
        MAX_THREADS_PER_BLOCK
    };
    let counter_bytes = (held + 1).next_multiple_of(routing::EXPERT_COUNTER_STEP) * WORD_BYTES;
    launcher.push(KernelLaunch::new(
        Module::new(
            "routing.cu",
            &[("ACTIVATIONS", launcher.mode.code())],
            counter_bytes,
        ),
        "route",
        [call.rows.div_ceil(threads / WARP_SIZE), 1, 1],
        threads,
        &arguments![router, shared_expert, choices, arrivals],
    ));
    Ok(())
}

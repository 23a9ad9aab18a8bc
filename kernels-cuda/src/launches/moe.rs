//! Launches of a mixture of experts: routing, two grouped products, and the weighted sum of their outputs.
//!
//! A choice is one of a token's `top_k` experts.

use twinfer_model::backend::{Experts, Result};

use super::gemm::{
    GemmKernel, GemmOperands, MmaTiling, QuantizedInput, TokenTiles, suits_tensor_cores,
    wgmma_waves,
};
use super::launcher::Launcher;
use super::pointwise;
use crate::arguments::{Address, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::WORD_BYTES;
use crate::hardware::{MAX_THREADS_PER_BLOCK, WARP_SIZE};
use crate::sources::Module;

/// `route` gives a warp to each token.
const ROUTE_TOKENS_PER_BLOCK: usize = 4;
/// The threads of `group` are a multiple of this.
const GROUP_THREAD_STEP: usize = 128;
/// `group` has a counter for each expert. Their count is rounded up to this, so that most models share one module.
const EXPERT_COUNTER_STEP: usize = 1024;
/// A `Tile` in `gemm.cuh`.
const TILE_BYTES: usize = 3 * WORD_BYTES;

pub(super) fn experts(launcher: &mut Launcher, call: &Experts) -> Result<()> {
    let x = launcher.view(call.x)?;
    let out = launcher.view(call.out)?;
    let kernel = choose_kernel(launcher, call, x);
    let scratch = MoeScratch::new(launcher, call, x, kernel)?;

    route(launcher, call, &scratch, kernel)?;
    let gate_up = GemmOperands {
        x,
        quantized: scratch.quantized,
        tokens: TokenTiles {
            fan_out: call.top_k,
            ..scratch.tokens
        },
        weights: call.gate_up,
        out: scratch.activated,
    };
    gate_up.launch(launcher, kernel)?;
    let down = GemmOperands {
        x: scratch.activated,
        quantized: scratch.quantized,
        tokens: scratch.tokens,
        weights: call.down,
        out: scratch.outputs,
    };
    down.launch(launcher, kernel)?;
    let weights = scratch.router_weights;
    pointwise::combine(
        launcher,
        scratch.outputs,
        weights,
        call.top_k,
        out,
        call.rows,
    );
    Ok(())
}

/// One kernel serves both products, since they share their tiles.
fn choose_kernel(launcher: &Launcher, call: &Experts, x: DeviceView) -> GemmKernel {
    let activated = DeviceView::contiguous(Address::NULL, x.format, call.down.shape.columns);
    if !suits_tensor_cores(x, call.gate_up) || !suits_tensor_cores(activated, call.down) {
        return GemmKernel::Plain;
    }
    let tokens_per_expert = call.rows * call.top_k / call.logits.width;
    match wgmma_waves(tokens_per_expert, &[call.gate_up, call.down]) {
        Some(waves) if launcher.allows_wgmma => GemmKernel::Wgmma { waves },
        _ => GemmKernel::Mma(MmaTiling::for_tokens(tokens_per_expert)),
    }
}

/// What the kernels of one call hand each other.
struct MoeScratch {
    /// The expert of each choice.
    expert_ids: Address,
    /// The weight of each choice.
    router_weights: Address,
    /// The choices, in tiles that share an expert.
    tokens: TokenTiles,
    /// `silu(gate) * up` of each choice.
    activated: DeviceView,
    /// The down projection of each choice.
    outputs: DeviceView,
    /// For the input of either product.
    quantized: QuantizedInput,
}

impl MoeScratch {
    fn new(
        launcher: &mut Launcher,
        call: &Experts,
        x: DeviceView,
        kernel: GemmKernel,
    ) -> Result<Self> {
        let choices = call.rows * call.top_k;
        let intermediate = call.down.shape.columns;
        // Each expert that is chosen has at most one tile that is not full.
        let max_tiles = choices.min(choices / kernel.tile_tokens() + call.down.shape.stack);
        let larger_input = (call.rows * x.width).max(choices * intermediate);
        let [quantized_bytes, scale_bytes] = kernel.quantized_bytes(larger_input);
        let [
            expert_ids,
            router_weights,
            order,
            tiles,
            activated,
            outputs,
            numbers,
            scales,
        ] = launcher.scratch([
            choices * WORD_BYTES,
            choices * WORD_BYTES,
            choices * WORD_BYTES,
            max_tiles * TILE_BYTES,
            choices * intermediate * x.format.width(),
            choices * call.out.width * x.format.width(),
            quantized_bytes,
            scale_bytes,
        ])?;
        Ok(Self {
            expert_ids,
            router_weights,
            tokens: TokenTiles {
                tiles,
                order,
                output_rows: choices,
                fan_out: 1,
                count: max_tiles,
            },
            activated: DeviceView::contiguous(activated, x.format, intermediate),
            outputs: DeviceView::contiguous(outputs, x.format, call.out.width),
            quantized: QuantizedInput { numbers, scales },
        })
    }
}

/// Picks each token's experts, and sorts the choices into tiles.
fn route(
    launcher: &mut Launcher,
    call: &Experts,
    scratch: &MoeScratch,
    kernel: GemmKernel,
) -> Result<()> {
    let logits = launcher.view(call.logits)?;
    let local_experts = call.down.shape.stack;
    let counters = local_experts.next_multiple_of(EXPERT_COUNTER_STEP);
    let module = Module::new("routing.cu", &[], counters * WORD_BYTES);
    launcher.push(KernelLaunch::new(
        module.clone(),
        "route",
        [call.rows.div_ceil(ROUTE_TOKENS_PER_BLOCK), 1, 1],
        ROUTE_TOKENS_PER_BLOCK * WARP_SIZE,
        &arguments![
            logits,
            call.rows,
            call.top_k,
            call.renormalize,
            call.first_expert,
            local_experts,
            scratch.expert_ids,
            scratch.router_weights
        ],
    ));

    let tokens = scratch.tokens;
    let choices = tokens.output_rows;
    let threads = choices.next_multiple_of(GROUP_THREAD_STEP);
    launcher.push(KernelLaunch::new(
        module,
        "group",
        [1, 1, 1],
        threads.min(MAX_THREADS_PER_BLOCK),
        &arguments![
            scratch.expert_ids,
            choices,
            local_experts,
            kernel.tile_tokens(),
            tokens.order,
            tokens.tiles,
            tokens.count
        ],
    ));
    Ok(())
}

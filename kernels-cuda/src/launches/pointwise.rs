//! Launches of the operations that pass over each row once.

use twinfer_model::backend::{
    Argmax, Column, Embed, Gate, GatedNorm, Gating, Norm, Result, Rotary, Select,
};

use super::launcher::Launcher;
use crate::arguments::{Address, Argument, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::fast_paths::FastPath;
use crate::format::{NumberFormat, WORD_BYTES};
use crate::hardware::{MAX_THREADS_PER_BLOCK, VECTOR_LEN, WARP_SIZE};
use crate::sources::Module;

/// Threads in a block, for every kernel but `add_norm` and `argmax`.
const THREADS: usize = 128;
const MAX_NORM_THREADS: usize = 512;
const QUANTIZE_THREADS: usize = 256;
/// `argmax` needs the most shared memory: a value and an index for each warp.
const SHARED_BYTES: usize = 2 * WORD_BYTES * (MAX_THREADS_PER_BLOCK / WARP_SIZE);
/// `gated_norm` gives half a warp to each head.
const GATED_NORM_HEADS_PER_BLOCK: usize = THREADS / (WARP_SIZE / 2);
/// `rotary` gives a warp to each head.
const ROTARY_HEADS_PER_BLOCK: usize = THREADS / WARP_SIZE;
/// Stands for the count of rows where an index is never past the end.
const UNBOUNDED_ROWS: usize = i32::MAX as usize;

/// `pointwise.cu`, specialised for the format of activations, and for how many numbers a thread moves at once.
#[derive(Clone, Copy)]
struct Vectorized {
    mode: NumberFormat,
    vector_len: usize,
}

impl Vectorized {
    /// Whole vectors if all these views allow, and else single numbers.
    fn over(launcher: &Launcher, views: &[DeviceView]) -> Self {
        let is_aligned = views.iter().all(DeviceView::is_aligned);
        Self {
            mode: launcher.mode,
            vector_len: if is_aligned { VECTOR_LEN } else { 1 },
        }
    }

    fn module(self) -> Module {
        let macros = [
            ("ACTIVATIONS", self.mode.code()),
            ("VECTOR", self.vector_len),
        ];
        Module::new("pointwise.cu", &macros, SHARED_BYTES)
    }

    /// A launch with a thread for each vector of `rows` rows of `width` numbers.
    fn thread_per_vector(
        self,
        kernel: &'static str,
        rows: usize,
        width: usize,
        arguments: &[Argument],
    ) -> KernelLaunch {
        let grid = [rows, width.div_ceil(THREADS * self.vector_len), 1];
        KernelLaunch::new(self.module(), kernel, grid, THREADS, arguments)
    }

    /// Whole warps that cover a row of `width` numbers.
    fn threads_for_row(self, width: usize) -> usize {
        width.div_ceil(self.vector_len).next_multiple_of(WARP_SIZE)
    }
}

pub(super) fn embed(launcher: &mut Launcher, call: &Embed) -> Result<()> {
    if launcher.is_quantized(call.table) {
        return embed_blocks(launcher, call);
    }
    let format = NumberFormat::of_embedding(call.table.shape.dtype())?;
    let numbers = launcher.matrix(call.table).numbers;
    let table = DeviceView::contiguous(numbers, format, call.out.width);
    let out = launcher.activations(call.out)?;
    let vocabulary = call.table.shape.rows;
    gather(
        launcher,
        "embed",
        table,
        vocabulary,
        call.tokens,
        out,
        call.rows,
    );
    Ok(())
}

fn embed_blocks(launcher: &mut Launcher, call: &Embed) -> Result<()> {
    let table = launcher.matrix(call.table);
    let tokens = call.tokens;
    let first_token = launcher
        .address(tokens.buffer)
        .plus(tokens.offset * WORD_BYTES);
    let out = launcher.activations(call.out)?;
    launcher.push(KernelLaunch::new(
        Module::new(
            "embed_blocks.cu",
            &[("ACTIVATIONS", launcher.mode.code())],
            0,
        ),
        "embed_blocks",
        [call.rows, out.width.div_ceil(THREADS), 1],
        THREADS,
        &arguments![
            table.numbers,
            table.scales,
            call.table.shape.rows,
            first_token,
            tokens.stride,
            out
        ],
    ));
    Ok(())
}

pub(super) fn select(launcher: &mut Launcher, call: &Select) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let out = launcher.activations(call.out)?;
    gather(
        launcher,
        "select_rows",
        x,
        UNBOUNDED_ROWS,
        call.indices,
        out,
        call.rows,
    );
    Ok(())
}

/// `out[r] = x[indices[r]]`, or zeros for an index past `x_rows`.
fn gather(
    launcher: &mut Launcher,
    kernel: &'static str,
    x: DeviceView,
    x_rows: usize,
    indices: Column,
    out: DeviceView,
    rows: usize,
) {
    let first_index = launcher
        .address(indices.buffer)
        .plus(WORD_BYTES * indices.offset);
    let arguments = arguments![x, x_rows, first_index, indices.stride, out];
    let kernels = Vectorized::over(launcher, &[x, out]);
    launcher.push(kernels.thread_per_vector(kernel, rows, out.width, &arguments));
}

pub(super) fn gate(launcher: &mut Launcher, call: &Gate) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let gate = launcher.activations(call.gate)?;
    let out = launcher.activations(call.out)?;
    // As the `enum` in `pointwise.cu` numbers them.
    let code: usize = match call.gating {
        Gating::Sigmoid => 0,
        Gating::Silu => 1,
        Gating::AddScaled => 2,
    };
    let kernels = match call.gating {
        Gating::Sigmoid | Gating::Silu => Vectorized::over(launcher, &[x, gate, out]),
        // A row has a single gate, which is never read as a vector.
        Gating::AddScaled => Vectorized::over(launcher, &[x, out]),
    };
    let arguments = arguments![code, x, gate, out];
    launcher.push(kernels.thread_per_vector("gate", call.rows, out.width, &arguments));
    Ok(())
}

/// Adds up the `parts` rows of `x` that belong to each row of `out`, under `weights`.
pub(super) fn combine(
    launcher: &mut Launcher,
    x: DeviceView,
    weights: Address,
    parts: usize,
    out: DeviceView,
    rows: usize,
) {
    let arguments = arguments![x, weights, parts, out];
    let kernels = Vectorized::over(launcher, &[x, out]);
    launcher.push(kernels.thread_per_vector("combine", rows, out.width, &arguments));
}

pub(super) fn norm(launcher: &mut Launcher, call: &Norm) -> Result<()> {
    let launch = norm_launch(launcher, call, None)?;
    launcher.push(launch);
    launcher.last_norm = Some(*call);
    Ok(())
}

/// With `quantized`, a kernel's `Quantized`, the norm also rounds its output to FP8.
fn norm_launch(
    launcher: &Launcher,
    call: &Norm,
    quantized: Option<Argument>,
) -> Result<KernelLaunch> {
    let x = launcher.activations(call.x)?;
    let residual = launcher.float_view(call.residual)?;
    let out = launcher.activations(call.out)?;
    let weight = launcher.floats(call.weight, x.width);
    let inputs = Argument::from_fields(&arguments![x, residual, weight, call.first, call.eps]);
    let kernels = Vectorized::over(launcher, &[x, residual, out]);
    let (module, kernel, arguments) = match quantized {
        None => (
            kernels.module(),
            "add_norm",
            arguments![inputs, out].to_vec(),
        ),
        Some(quantized) => (
            quantize_module(),
            "add_norm_quantize",
            arguments![inputs, out, quantized].to_vec(),
        ),
    };
    let threads = kernels.threads_for_row(x.width).min(MAX_NORM_THREADS);
    Ok(KernelLaunch::new(
        module,
        kernel,
        [call.rows, 1, 1],
        threads,
        &arguments,
    ))
}

fn quantize_module() -> Module {
    Module::new("quantize.cu", &[], SHARED_BYTES)
}

/// Rounds `x` to FP8, as `quantize.cuh` lays it out. If the last launch is the norm that writes `x`, that one does it.
pub(super) fn quantize(
    launcher: &mut Launcher,
    x: DeviceView,
    rows: usize,
    numbers: Address,
    scales: Address,
) -> Result<()> {
    let quantized = Argument::from_fields(&arguments![numbers, scales]);
    if let Some(norm) = launcher.last_norm
        && launcher.view(norm.out)? == x
        && norm.rows == rows
        && launcher.is_aligned(norm.x)
        && launcher.is_aligned(norm.residual)
        && x.width.is_multiple_of(WARP_SIZE * VECTOR_LEN)
        && launcher.allows(FastPath::QuantizingNorm)
    {
        let launch = norm_launch(launcher, &norm, Some(quantized))?;
        launcher.work.pop();
        launcher.push(launch);
        return Ok(());
    }
    launcher.push(KernelLaunch::new(
        quantize_module(),
        "quantize",
        [
            (rows * x.width).div_ceil(QUANTIZE_THREADS * VECTOR_LEN),
            1,
            1,
        ],
        QUANTIZE_THREADS,
        &arguments![x, rows, quantized],
    ));
    Ok(())
}

pub(super) fn gated_norm(launcher: &mut Launcher, call: &GatedNorm) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let gate = launcher.activations(call.gate)?;
    let out = launcher.activations(call.out)?;
    let weight = launcher.floats(call.weight, call.dim);
    let blocks_per_row = x.width.div_ceil(GATED_NORM_HEADS_PER_BLOCK * call.dim);
    launcher.push(KernelLaunch::new(
        Vectorized::over(launcher, &[x, gate, weight, out]).module(),
        "gated_norm",
        [call.rows, blocks_per_row, 1],
        THREADS,
        &arguments![x, gate, weight, call.eps, out],
    ));
    Ok(())
}

pub(super) fn argmax(launcher: &mut Launcher, call: &Argmax) -> Result<()> {
    let logits = launcher.float_view(call.logits)?;
    let out = launcher.address(call.out);
    let kernels = Vectorized::over(launcher, &[logits]);
    let threads = kernels.threads_for_row(logits.width);
    launcher.push(KernelLaunch::new(
        kernels.module(),
        "argmax",
        [call.rows, 1, 1],
        threads.min(MAX_THREADS_PER_BLOCK),
        &arguments![logits, out],
    ));
    Ok(())
}

pub(super) fn rotary(launcher: &mut Launcher, call: &Rotary) -> Result<()> {
    let x = launcher.activations(call.x)?;
    let angles = launcher.float_view(call.angles)?;
    let out = launcher.activations(call.out)?;
    let norms = match call.norms {
        Some(norms) => launcher.address(norms),
        None => Address::NULL,
    };
    let pages = launcher.kv_pages(call.cache)?;
    let tables = launcher.attention_tables(call.part);
    let heads = call.cache.heads;
    let macros = [
        ("ACTIVATIONS", x.format.code()),
        ("CACHE", pages.format.code()),
    ];
    let blocks_per_row = (heads.query + 2 * heads.kv).div_ceil(ROTARY_HEADS_PER_BLOCK);
    launcher.push(KernelLaunch::new(
        Module::new("rotary.cu", &macros, 0),
        "rotary",
        [call.part.rows().len(), blocks_per_row, 1],
        THREADS,
        &arguments![
            x, norms, call.eps, angles, out, pages, heads.kv, heads.dim, tables
        ],
    ));
    Ok(())
}

//! Launches of Gated DeltaNet: its convolution, and the delta rule token by token or over chunks.

use twinfer_model::Gdn;
use twinfer_model::backend::{BackendError, Conv, Delta, GDN_CHUNK, Phase, Result, SequenceRange};

use super::launcher::Launcher;
use crate::arguments::{Argument, DevicePages, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::{NumberFormat, WORD_BYTES};
use crate::hardware::{VECTOR_BYTES, VECTOR_LEN, WARP_SIZE};
use crate::sources::Module;

/// The sizes of `conv.cu`.
mod convolution {
    pub(super) const THREADS: usize = 64;
    /// Rows that one thread slides its window along.
    pub(super) const RUN: usize = 16;
}

/// The sizes of `gdn_decode.cu`.
mod recurrent {
    pub(super) const THREADS: usize = 128;
    /// Rows of the state that one thread has a share of.
    pub(super) const ROWS_PER_THREAD: usize = 4;
    pub(super) const KEYS_PER_LANE: usize = 8;
    /// A row of the state is shared by at most one warp.
    pub(super) const MAX_KEY_DIM: usize = KEYS_PER_LANE * crate::hardware::WARP_SIZE;
}

/// The sizes of `gdn_prefill.cu`.
mod chunked {
    pub(super) const THREADS: usize = 256;
    /// Heads must be whole mma tiles of this many rows.
    pub(super) const DIM_STEP: usize = 16;
    /// Numbers added to each row in shared memory, so that the lanes of a load fall in different banks.
    pub(super) const ROW_PADDING: usize = 8;
    /// The arrays of `PrepareShared` that have a float for each token.
    pub(super) const FLOATS_PER_TOKEN: usize = 5;
    /// Rows of the state in a block of `gdn_summarize` or `gdn_scan`.
    pub(super) const SCAN_ROWS: usize = 128;
    /// Rows of the state in a block of `gdn_join`.
    pub(super) const JOIN_ROWS: usize = 8;
    pub(super) const MIN_CHUNKS_PER_SEGMENT: usize = 2;
}

pub(super) fn conv(launcher: &mut Launcher, call: &Conv) -> Result<()> {
    let states = call.states;
    let x = launcher.view(call.x)?;
    let out = launcher.view(call.out)?;
    let weights = launcher.floats(call.weight, x.width);
    let windows = DevicePages {
        start: launcher.address(states.buffer).plus(states.window_offset()),
        page_bytes: states.page_bytes,
        format: NumberFormat::of_states(states.window_dtype)?,
        block_size: 0,
    };
    let tables = launcher.gdn_tables(call.part, states.group);

    let is_aligned = x.is_aligned()
        && out.is_aligned()
        && states.window_offset().is_multiple_of(VECTOR_BYTES)
        && states.page_bytes.is_multiple_of(VECTOR_BYTES);
    let vector_len = if is_aligned { VECTOR_LEN } else { 1 };
    let macros = [("TAPS", states.gdn.conv_kernel), ("VECTOR", vector_len)];
    let grid = [
        call.part.sequences().len(),
        x.width.div_ceil(convolution::THREADS * vector_len),
        (call.part.batch.longest_chunk as usize).div_ceil(convolution::RUN),
    ];
    launcher.push(KernelLaunch::new(
        Module::new("conv.cu", &macros, 0),
        "conv",
        grid,
        convolution::THREADS,
        &arguments![x, weights, windows, tables, out],
    ));
    Ok(())
}

pub(super) fn delta(launcher: &mut Launcher, call: &Delta) -> Result<()> {
    let gdn = call.states.gdn;
    if !gdn.key_dim.is_multiple_of(recurrent::KEYS_PER_LANE) || gdn.key_dim > recurrent::MAX_KEY_DIM
    {
        return Err(BackendError::Unsupported(format!(
            "GDN key heads of {} are not a multiple of {} up to {}",
            gdn.key_dim,
            recurrent::KEYS_PER_LANE,
            recurrent::MAX_KEY_DIM
        )));
    }
    let operands = DeltaOperands::of(launcher, call)?;
    let kernels = ChunkedKernels::new(gdn, launcher.mode);
    let suits_chunks = gdn.key_dim.is_multiple_of(chunked::DIM_STEP)
        && gdn.value_dim.is_multiple_of(chunked::DIM_STEP)
        && launcher.fits(&kernels.module);
    if call.phase == Phase::Prefill && suits_chunks {
        operands.over_chunks(launcher, &kernels)?;
    } else {
        launcher.push(operands.token_by_token());
    }
    Ok(())
}

/// The module of `gdn_prefill.cu`, and the sizes of its structs.
struct ChunkedKernels {
    module: Module,
    /// `Prepared`: the scratch memory of one chunk of one head.
    prepared_bytes: usize,
    /// `PrepareShared`: the shared memory of `gdn_prepare`.
    prepare_shared_bytes: usize,
}

impl ChunkedKernels {
    fn new(gdn: Gdn, mode: NumberFormat) -> Self {
        let is_narrow = mode == NumberFormat::Bf16;
        let key_row_bytes = mode.width() * (gdn.key_dim + chunked::ROW_PADDING);
        let chunk_row_bytes = mode.width() * (GDN_CHUNK + chunked::ROW_PADDING);
        let factors_bytes =
            2 * GDN_CHUNK * key_row_bytes + (gdn.key_dim + GDN_CHUNK) * chunk_row_bytes;

        let prepare_floats = GDN_CHUNK * (GDN_CHUNK + chunked::FLOATS_PER_TOKEN);
        let prepare_shared_bytes =
            factors_bytes + gdn.value_dim * chunk_row_bytes + prepare_floats * WORD_BYTES;
        let scan_stages = if is_narrow { 2 } else { 1 };
        let shared_bytes = prepare_shared_bytes.max(scan_stages * factors_bytes);
        // The struct ends with one float, which its alignment pads to a vector.
        let prepared_bytes = factors_bytes + gdn.value_dim * GDN_CHUNK * WORD_BYTES + VECTOR_BYTES;

        let macros = [
            ("KEY_DIM", gdn.key_dim),
            ("VALUE_DIM", gdn.value_dim),
            ("NARROW", is_narrow.into()),
            ("PREPARED_BYTES", prepared_bytes),
        ];
        Self {
            module: Module::new("gdn_prefill.cu", &macros, shared_bytes),
            prepared_bytes,
            prepare_shared_bytes,
        }
    }
}

/// How a prefill's sequences are cut, so that a few long ones still fill the GPU.
struct Segmentation {
    /// At least the chunks of all sequences together.
    total_chunks: usize,
    /// The chunks of the longest sequence.
    max_chunks: usize,
    /// Chunks in a segment.
    span: usize,
}

impl Segmentation {
    /// About one segment's block to each multiprocessor.
    fn new(range: SequenceRange, gdn: Gdn, multiprocessors: usize) -> Self {
        let rows = range.rows().len();
        let blocks_per_chunk = gdn.value_heads * gdn.value_dim.div_ceil(chunked::SCAN_ROWS);
        let span = (rows.div_ceil(GDN_CHUNK) * blocks_per_chunk).div_ceil(multiprocessors);
        Self {
            total_chunks: rows / GDN_CHUNK + range.sequences().len(),
            max_chunks: (range.batch.longest_chunk as usize).div_ceil(GDN_CHUNK),
            span: span.max(chunked::MIN_CHUNKS_PER_SEGMENT),
        }
    }

    /// The segments of the longest sequence.
    fn max_segments(&self) -> usize {
        self.max_chunks.div_ceil(self.span)
    }

    /// The scratch memory for the segments' summaries, as `summary_of` in `gdn_prefill.cu` places them.
    fn summary_bytes(&self, gdn: Gdn) -> usize {
        let summaries = (2 * self.total_chunks / self.span + 1) * gdn.value_heads;
        summaries * (gdn.value_dim + gdn.key_dim) * gdn.key_dim * WORD_BYTES
    }
}

/// A [`Delta`] with its buffers found on the device.
struct DeltaOperands {
    /// A kernel's `DeltaInputs`.
    inputs: Argument,
    states: DevicePages,
    tables: Argument,
    out: DeviceView,
    gdn: Gdn,
    range: SequenceRange,
}

impl DeltaOperands {
    fn of(launcher: &Launcher, call: &Delta) -> Result<Self> {
        let states = call.states;
        Ok(Self {
            inputs: Argument::from_fields(&arguments![
                launcher.view(call.x)?,
                launcher.view(call.gates)?,
                launcher.address(call.decay),
                states.gdn.key_heads,
                states.gdn.value_heads
            ]),
            states: DevicePages {
                start: launcher.address(states.buffer),
                page_bytes: states.page_bytes,
                format: NumberFormat::of_states(states.dtype)?,
                block_size: 0,
            },
            tables: launcher.gdn_tables(call.part, states.group),
            out: launcher.view(call.out)?,
            gdn: states.gdn,
            range: call.part,
        })
    }

    fn token_by_token(&self) -> KernelLaunch {
        let gdn = self.gdn;
        let lanes_per_row = (gdn.key_dim / recurrent::KEYS_PER_LANE).next_power_of_two();
        let rows_per_block = recurrent::ROWS_PER_THREAD * recurrent::THREADS / lanes_per_row;
        let macros = [
            ("KEY_DIM", gdn.key_dim),
            ("VALUE_DIM", gdn.value_dim),
            ("LANES", lanes_per_row),
        ];
        let grid = [
            self.range.sequences().len(),
            gdn.value_heads,
            gdn.value_dim.div_ceil(rows_per_block),
        ];
        KernelLaunch::new(
            Module::new("gdn_decode.cu", &macros, 0),
            "gdn_decode",
            grid,
            recurrent::THREADS,
            &arguments![self.inputs, self.states, self.tables, self.out],
        )
    }

    /// Prepares every chunk, finds each segment's first state if there are several, and scans the segments.
    fn over_chunks(&self, launcher: &mut Launcher, kernels: &ChunkedKernels) -> Result<()> {
        let Self {
            inputs,
            states,
            tables,
            out,
            gdn,
            range,
        } = *self;
        let cut = Segmentation::new(range, gdn, launcher.properties.multiprocessors);
        let span = cut.span;
        let segments = cut.max_segments();
        let prepared_bytes = cut.total_chunks * gdn.value_heads * kernels.prepared_bytes;
        let [prepared, summaries] = launcher.scratch([prepared_bytes, cut.summary_bytes(gdn)])?;

        // Each kernel has `blocks` blocks for each head of each sequence.
        let launch = |kernel, blocks, threads, arguments: &[Argument]| {
            let grid = [blocks, gdn.value_heads, range.sequences().len()];
            KernelLaunch::new(kernels.module.clone(), kernel, grid, threads, arguments)
        };

        let arguments = arguments![inputs, tables, prepared];
        let prepare = launch("gdn_prepare", cut.max_chunks, chunked::THREADS, &arguments);
        launcher.push(prepare.with_shared_bytes(kernels.prepare_shared_bytes));

        if segments > 1 {
            let summary_rows = gdn.value_dim + gdn.key_dim;
            let blocks = (segments - 1) * summary_rows.div_ceil(chunked::SCAN_ROWS);
            let arguments = arguments![prepared, summaries, span, tables];
            launcher.push(launch(
                "gdn_summarize",
                blocks,
                chunked::THREADS,
                &arguments,
            ));

            let blocks = gdn.value_dim / chunked::JOIN_ROWS;
            let threads = gdn.key_dim.next_multiple_of(WARP_SIZE);
            let arguments = arguments![summaries, span, states, tables];
            let join = launch("gdn_join", blocks, threads, &arguments);
            launcher.push(join.with_shared_bytes(chunked::JOIN_ROWS * gdn.key_dim * WORD_BYTES));
        }

        let blocks = segments * gdn.value_dim.div_ceil(chunked::SCAN_ROWS);
        let arguments = arguments![prepared, summaries, span, states, tables, out];
        launcher.push(launch("gdn_scan", blocks, chunked::THREADS, &arguments));
        Ok(())
    }
}

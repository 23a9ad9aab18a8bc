use twinfer_model::backend::{BackendError, Conv, Delta, GDN_CHUNK, Phase, Result};
use twinfer_model::{Dtype, Gdn};

use super::{Launcher, module};
use crate::Module;
use crate::arguments::{Argument, Rows, arguments, pages};

/// The module of the chunked kernels, the scratch bytes of one chunk and head, and the shared memory of
/// `gdn_prepare`. The sizes are those of its structs.
fn chunked(
    Gdn {
        key_dim, value_dim, ..
    }: Gdn,
    mode: Dtype,
) -> (Module, usize, usize) {
    let (narrow, factor) = (mode == Dtype::Bf16, mode.width());
    let (key_row, chunk_row) = (factor * (key_dim + 8), factor * (GDN_CHUNK + 8));
    let factors = 2 * GDN_CHUNK * key_row + (key_dim + GDN_CHUNK) * chunk_row;
    let prepare = factors + value_dim * chunk_row + 4 * GDN_CHUNK * (GDN_CHUNK + 5);
    let scan = factors * if narrow { 2 } else { 1 };
    let prepared = factors + 4 * value_dim * GDN_CHUNK + 16;
    let macros = [
        ("KEY_DIM", key_dim),
        ("VALUE_DIM", value_dim),
        ("NARROW", narrow.into()),
        ("PREPARED_BYTES", prepared),
    ];
    (
        module("gdn_prefill.cu", &macros, prepare.max(scan)),
        prepared,
        prepare,
    )
}

impl Launcher<'_> {
    pub(super) fn conv(
        &mut self,
        Conv {
            x,
            weight,
            states,
            out,
            part,
        }: Conv,
    ) {
        let (x, out, weights) = (
            self.rows(x),
            self.rows(out),
            Rows::dense(self.address(weight), Dtype::F32, x.width),
        );
        let aligned = x.is_aligned()
            && out.is_aligned()
            && (states.window_offset() | states.page_bytes).is_multiple_of(16);
        let vector = if aligned { 8 } else { 1 };
        let windows = pages(
            self.address(states.buffer).plus(states.window_offset()),
            states.page_bytes,
            states.window_dtype,
            0,
        );
        let module = module(
            "conv.cu",
            &[("TAPS", states.gdn.conv_kernel), ("VECTOR", vector)],
            0,
        );
        let grid = [
            part.sequences().len(),
            x.width.div_ceil(64 * vector),
            (part.batch.longest_chunk as usize).div_ceil(16),
        ];
        self.launch(
            module,
            "conv",
            grid,
            64,
            &arguments![x, weights, windows, self.tables(part, states.group), out],
        );
    }

    pub(super) fn delta(
        &mut self,
        Delta {
            phase,
            x,
            gates,
            decay,
            states,
            out,
            part,
        }: Delta,
    ) -> Result<()> {
        let (
            Gdn {
                key_heads,
                value_heads,
                key_dim,
                value_dim,
                ..
            },
            sequences,
        ) = (states.gdn, part.sequences().len());
        if !key_dim.is_multiple_of(8) || key_dim > 256 {
            return Err(BackendError::Unsupported(format!(
                "GDN key heads of {key_dim} are not a multiple of 8 up to 256"
            )));
        }
        let inputs = Argument::join(&arguments![
            self.rows(x),
            self.rows(gates),
            self.address(decay),
            key_heads,
            value_heads
        ]);
        let (tables, out) = (self.tables(part, states.group), self.rows(out));
        let pages = pages(
            self.address(states.buffer),
            states.page_bytes,
            states.dtype,
            0,
        );
        let (prefill, prepared, preparing) = chunked(states.gdn, self.cuda.mode);
        if phase == Phase::Prefill
            && (key_dim | value_dim).is_multiple_of(16)
            && self.fits(&prefill)
        {
            let (all_chunks, chunks) = (
                part.rows().len() / GDN_CHUNK + sequences,
                (part.batch.longest_chunk as usize).div_ceil(GDN_CHUNK),
            );
            // About one segment to each multiprocessor.
            let blocks =
                part.rows().len().div_ceil(GDN_CHUNK) * value_heads * value_dim.div_ceil(128);
            let span = blocks.div_ceil(self.cuda.properties.multiprocessors).max(2);
            let (segments, summary) = (chunks.div_ceil(span), 4 * (value_dim + key_dim) * key_dim);
            let [scratch, summaries] = self.scratch(
                [all_chunks * prepared, (2 * all_chunks / span + 1) * summary]
                    .map(|size| size * value_heads),
            )?;
            let mut launch =
                |kernel, [blocks, threads, shared]: [usize; 3], arguments: &[Argument]| {
                    self.launch(
                        prefill.clone(),
                        kernel,
                        [blocks, value_heads, sequences],
                        threads,
                        arguments,
                    );
                    self.sharing_only(shared);
                };
            let scan = |segments: usize, rows: usize| {
                [segments * rows.div_ceil(128), 256, prefill.shared_bytes]
            };
            launch(
                "gdn_prepare",
                [chunks, 256, preparing],
                &arguments![inputs, tables, scratch],
            );
            if segments > 1 {
                launch(
                    "gdn_summarize",
                    scan(segments - 1, value_dim + key_dim),
                    &arguments![scratch, summaries, span, tables],
                );
                launch(
                    "gdn_join",
                    [value_dim / 8, key_dim.next_multiple_of(32), 32 * key_dim],
                    &arguments![summaries, span, pages, tables],
                );
            }
            launch(
                "gdn_scan",
                scan(segments, value_dim),
                &arguments![scratch, summaries, span, pages, tables, out],
            );
        } else {
            let lanes = (key_dim / 8).next_power_of_two();
            let module = module(
                "gdn_decode.cu",
                &[
                    ("KEY_DIM", key_dim),
                    ("VALUE_DIM", value_dim),
                    ("LANES", lanes),
                ],
                0,
            );
            let grid = [sequences, value_heads, value_dim.div_ceil(4 * 128 / lanes)];
            self.launch(
                module,
                "gdn_decode",
                grid,
                128,
                &arguments![inputs, pages, tables, out],
            );
        }
        Ok(())
    }
}

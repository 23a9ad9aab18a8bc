use twinfer_model::backend::{Attend, BackendError, Phase, Result};
use twinfer_model::{Dtype, Heads};

use super::{Launcher, module};
use crate::arguments::{Address, Rows, arguments, code, pages};

/// The largest head of `attention_plain`.
const MOST_DIM: usize = 512;
const MOST_SPLITS: usize = 32;

impl Launcher<'_> {
    pub(super) fn attend(
        &mut self,
        Attend {
            phase,
            queries,
            cache,
            out,
            part,
        }: Attend,
        wgmma: bool,
    ) -> Result<()> {
        let (Heads { query, kv, dim }, decode, rows) =
            (cache.heads, phase == Phase::Decode, part.rows().len());
        let (queries, out, tables, group) = (
            self.rows(queries),
            self.rows(out),
            self.tables(part, 0),
            query / kv,
        );
        let pages = pages(
            self.address(cache.buffer),
            cache.page_bytes,
            cache.dtype,
            cache.block_size,
        );
        // Heads of 256 leave registers for the scores of only 32 keys.
        let (keys, block_queries) = if decode {
            (64, 16)
        } else {
            (if dim > 128 { 32 } else { 64 }, 64)
        };
        let macros = [
            ("DIM", dim),
            ("CACHE", code(cache.dtype)),
            ("DECODE", decode.into()),
            ("KEYS", keys),
        ];
        let flash = module(
            "attention.cu",
            &macros,
            block_queries * (2 * dim + 16) + 4 * keys * (dim * cache.dtype.width() + 16),
        );
        let narrow = queries.dtype == Dtype::Bf16
            && cache.dtype != Dtype::F32
            && queries.is_aligned()
            && out.is_aligned();
        if !(narrow && dim.is_multiple_of(64) && dim <= 256 && self.fits(&flash)) {
            if dim > MOST_DIM {
                return Err(BackendError::Unsupported(format!(
                    "attention heads of {dim} are larger than {MOST_DIM}"
                )));
            }
            let plain = module("attention_plain.cu", &[], 8 * MOST_DIM + 12 * 32);
            self.launch(
                plain,
                "attention_plain",
                [rows, query, 1],
                32,
                &arguments![queries, pages, tables, group, dim, out],
            );
        } else if decode {
            // The splits depend on the batch alone, so that a captured step serves any contexts.
            let blocks = rows * group.div_ceil(block_queries);
            let splits = (2 * self.cuda.properties.multiprocessors)
                .div_ceil(blocks * kv)
                .min(MOST_SPLITS);
            let parts = 4 * splits;
            let [partials, softmax] =
                self.scratch([4 * rows * query * parts * dim, 8 * rows * query * parts])?;
            let partials = Rows::dense(partials, Dtype::F32, dim);
            self.launch(
                flash.clone(),
                "attention",
                [blocks, kv, splits],
                128,
                &arguments![queries, pages, tables, group, partials, softmax],
            );
            self.launch(
                flash,
                "merge",
                [rows, query, 1],
                dim,
                &arguments![partials, softmax, parts, part.first_row, out],
            );
            self.sharing_only(0);
        } else if wgmma {
            let widen = cache.dtype != Dtype::Bf16;
            let macros = [
                ("DIM", dim),
                ("CACHE", code(cache.dtype)),
                ("WIDEN", widen.into()),
            ];
            let module = module(
                "attention_wgmma.cu",
                &macros,
                128 * dim * (6 + usize::from(widen)),
            );
            let grid = [
                (part.batch.longest_chunk as usize * group).div_ceil(128),
                kv,
                part.sequences().len(),
            ];
            self.launch(
                module,
                "attention_wgmma",
                grid,
                256,
                &arguments![queries, pages, tables, group, out],
            );
        } else {
            let grid = [
                (part.batch.longest_chunk as usize * group).div_ceil(block_queries),
                kv,
                part.sequences().len(),
            ];
            self.launch(
                flash,
                "attention",
                grid,
                128,
                &arguments![queries, pages, tables, group, out, Address(0)],
            );
        }
        Ok(())
    }
}

//! Launches of attention: on `wgmma`, on `mma.sync`, or in plain float32 where tensor cores do not suit.

use twinfer_model::Heads;
use twinfer_model::backend::{Attend, BackendError, Phase, Result, SequenceRange};

use super::launcher::Launcher;
use crate::arguments::{Address, Argument, DevicePages, DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::{BF16_BYTES, NumberFormat, WORD_BYTES};
use crate::hardware::WARP_SIZE;
use crate::sources::Module;

/// The largest head of `attention_plain.cu`.
const MAX_PLAIN_DIM: usize = 512;
/// Tensor cores take heads that are a multiple of this, up to [`MAX_FLASH_DIM`].
const FLASH_DIM_STEP: usize = 64;
const MAX_FLASH_DIM: usize = 256;

/// The sizes of `attention.cu`.
mod flash {
    pub(super) const WARPS: usize = 4;
    /// Queries in a block.
    pub(super) const DECODE_QUERIES: usize = 16;
    pub(super) const PREFILL_QUERIES: usize = 64;
    /// Keys in a tile.
    pub(super) const KEYS: usize = 64;
    /// A prefill with heads larger than this has registers for the scores of only half a tile.
    pub(super) const MAX_DIM_FOR_WHOLE_TILE: usize = 128;
    /// Tiles of keys and values in shared memory.
    pub(super) const STAGES: usize = 2;
    /// Added to each row in shared memory, so that the lanes of a load fall in different banks.
    pub(super) const ROW_PADDING_BYTES: usize = 16;
    /// A decode's context is split until each multiprocessor has about this many blocks.
    pub(super) const BLOCKS_PER_SM: usize = 2;
    pub(super) const MAX_SPLITS: usize = 32;
}

/// The sizes of `attention_wgmma.cu`.
mod hopper {
    pub(super) const THREADS: usize = 256;
    /// Queries in a block.
    pub(super) const QUERIES: usize = 128;
    /// Keys in a tile.
    pub(super) const KEYS: usize = 64;
    /// Tiles of keys and values in shared memory.
    pub(super) const STAGES: usize = 2;
}

pub(super) fn attend(launcher: &mut Launcher, call: &Attend) -> Result<()> {
    let operands = AttentionOperands {
        queries: launcher.view(call.queries)?,
        cache: launcher.kv_pages(call.cache)?,
        tables: launcher.attention_tables(call.part),
        out: launcher.view(call.out)?,
        heads: call.cache.heads,
        range: call.part,
    };
    let flash_module = operands.flash_module(call.phase);
    if !operands.suit_tensor_cores() || !launcher.fits(&flash_module) {
        launcher.push(operands.plain()?);
    } else if call.phase == Phase::Decode {
        operands.decode(launcher, flash_module)?;
    } else if launcher.allows_wgmma && operands.out.format == NumberFormat::Bf16 {
        launcher.push(operands.wgmma_prefill());
    } else {
        launcher.push(operands.prefill(flash_module));
    }
    Ok(())
}

/// An [`Attend`] with its buffers found on the device.
struct AttentionOperands {
    queries: DeviceView,
    cache: DevicePages,
    tables: Argument,
    out: DeviceView,
    heads: Heads,
    range: SequenceRange,
}

impl AttentionOperands {
    /// Query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads.query / self.heads.kv
    }

    fn suit_tensor_cores(&self) -> bool {
        let is_cache_narrow = match self.cache.format {
            NumberFormat::Bf16 | NumberFormat::E4m3 | NumberFormat::E5m2 => true,
            NumberFormat::F32 => false,
        };
        is_cache_narrow
            && self.queries.format == NumberFormat::Bf16
            && self.queries.is_aligned()
            && self.out.is_aligned()
            && self.heads.dim.is_multiple_of(FLASH_DIM_STEP)
            && self.heads.dim <= MAX_FLASH_DIM
    }

    fn flash_module(&self, phase: Phase) -> Module {
        let dim = self.heads.dim;
        let queries = match phase {
            Phase::Decode => flash::DECODE_QUERIES,
            Phase::Prefill => flash::PREFILL_QUERIES,
        };
        let keys = if phase == Phase::Prefill && dim > flash::MAX_DIM_FOR_WHOLE_TILE {
            flash::KEYS / 2
        } else {
            flash::KEYS
        };
        let query_bytes = queries * (dim * BF16_BYTES + flash::ROW_PADDING_BYTES);
        let key_bytes = keys * (dim * self.cache.format.width() + flash::ROW_PADDING_BYTES);
        let value_bytes = key_bytes;
        let macros = [
            ("DIM", dim),
            ("CACHE", self.cache.format.code()),
            ("DECODE", (phase == Phase::Decode).into()),
            ("KEYS", keys),
        ];
        let shared_bytes = query_bytes + flash::STAGES * (key_bytes + value_bytes);
        Module::new("attention.cu", &macros, shared_bytes)
    }

    fn plain(&self) -> Result<KernelLaunch> {
        let dim = self.heads.dim;
        if dim > MAX_PLAIN_DIM {
            return Err(BackendError::Unsupported(format!(
                "attention heads of {dim} are larger than {MAX_PLAIN_DIM}"
            )));
        }
        // A query and its output, and for each lane a weight and the address of a value.
        let shared_bytes =
            2 * MAX_PLAIN_DIM * WORD_BYTES + WARP_SIZE * (WORD_BYTES + size_of::<Address>());
        let group = self.group();
        Ok(KernelLaunch::new(
            Module::new("attention_plain.cu", &[], shared_bytes),
            "attention_plain",
            [self.range.rows().len(), self.heads.query, 1],
            WARP_SIZE,
            &arguments![self.queries, self.cache, self.tables, group, dim, self.out],
        ))
    }

    /// Split-KV decoding: each warp of each split writes a partial result, and `merge` joins them.
    fn decode(&self, launcher: &mut Launcher, module: Module) -> Result<()> {
        let Heads { query, kv, dim } = self.heads;
        let rows = self.range.rows().len();
        let group = self.group();
        // The splits depend on the batch alone, so that a captured step serves any contexts.
        let query_blocks = rows * group.div_ceil(flash::DECODE_QUERIES);
        let wanted_blocks = flash::BLOCKS_PER_SM * launcher.properties.multiprocessors;
        let splits = wanted_blocks
            .div_ceil(query_blocks * kv)
            .min(flash::MAX_SPLITS);

        let parts_per_head = flash::WARPS * splits;
        let parts = rows * query * parts_per_head;
        // `softmax` has the largest score and the total weight of each part.
        let [partials, softmax] =
            launcher.scratch([parts * dim * WORD_BYTES, parts * 2 * WORD_BYTES])?;
        let partials = DeviceView::contiguous(partials, NumberFormat::F32, dim);

        launcher.push(KernelLaunch::new(
            module.clone(),
            "attention",
            [query_blocks, kv, splits],
            flash::WARPS * WARP_SIZE,
            &arguments![
                self.queries,
                self.cache,
                self.tables,
                group,
                partials,
                softmax
            ],
        ));
        let first_row = self.range.first_row;
        let arguments = arguments![partials, softmax, parts_per_head, first_row, self.out];
        let merge = KernelLaunch::new(module, "merge", [rows, query, 1], dim, &arguments);
        launcher.push(merge.with_shared_bytes(0));
        Ok(())
    }

    fn prefill(&self, module: Module) -> KernelLaunch {
        let group = self.group();
        let softmax = Address::NULL;
        KernelLaunch::new(
            module,
            "attention",
            self.prefill_grid(flash::PREFILL_QUERIES),
            flash::WARPS * WARP_SIZE,
            &arguments![
                self.queries,
                self.cache,
                self.tables,
                group,
                self.out,
                softmax
            ],
        )
    }

    fn wgmma_prefill(&self) -> KernelLaunch {
        let dim = self.heads.dim;
        let group = self.group();
        let widens = self.cache.format != NumberFormat::Bf16;
        let tile_numbers = 2 * hopper::KEYS * dim;
        let mut shared_bytes = (hopper::QUERIES * dim + hopper::STAGES * tile_numbers) * BF16_BYTES;
        if widens {
            // One more tile, as it comes from the cache.
            shared_bytes += tile_numbers * self.cache.format.width();
        }
        let macros = [
            ("DIM", dim),
            ("CACHE", self.cache.format.code()),
            ("WIDEN", widens.into()),
        ];
        KernelLaunch::new(
            Module::new("attention_wgmma.cu", &macros, shared_bytes),
            "attention_wgmma",
            self.prefill_grid(hopper::QUERIES),
            hopper::THREADS,
            &arguments![self.queries, self.cache, self.tables, group, self.out],
        )
    }

    /// Enough blocks for the longest sequence, for each KV head of each sequence.
    fn prefill_grid(&self, queries_per_block: usize) -> [usize; 3] {
        let max_queries = self.range.batch.longest_chunk as usize * self.group();
        [
            max_queries.div_ceil(queries_per_block),
            self.heads.kv,
            self.range.sequences().len(),
        ]
    }
}

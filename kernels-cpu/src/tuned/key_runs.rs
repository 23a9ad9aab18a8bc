//! Walking over a sequence's keys in the paged cache.

use std::ops::Range;

use twinfer_model::backend::KvCache;

/// The most keys that are widened to float32 at once.
pub(super) const MAX_RUN_KEYS: usize = 32;

/// Cuts the positions `keys` into runs whose keys lie side by side in one page.
#[inline(always)]
pub(super) fn key_runs(cache: &KvCache, keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let block_size = cache.block_size;
    let mut first = keys.start;
    std::iter::from_fn(move || {
        let left_in_block = block_size - first % block_size;
        let count = MAX_RUN_KEYS.min(keys.end - first).min(left_in_block);
        let run = first..first + count;
        first = run.end;
        (count > 0).then_some(run)
    })
}

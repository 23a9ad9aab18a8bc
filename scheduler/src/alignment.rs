//! Where a hybrid model's prefill chunks may end. A GDN state exists only at the end of a chunk, so
//! with prefix caching a chunk stops wherever a state is worth caching.

use crate::config::{CacheRules, Config};
use crate::cost::Chunk;
use crate::request::Request;

/// The last block boundary before `position`.
pub(crate) fn boundary_before(config: &Config, position: u32) -> u32 {
    (position - 1) / config.block_size * config.block_size
}

/// Whether `chunk` finishes the prefill, and can save the state at `boundary` on its way.
pub(crate) fn can_snapshot(
    config: &Config,
    request: &Request,
    chunk: Chunk,
    boundary: u32,
) -> bool {
    config.state_checkpoint_in_pass
        && chunk.end() >= request.prefill_end()
        && chunk.start.is_multiple_of(config.block_size)
        && chunk.start < boundary
}

/// The tokens of `chunk` up to the first place where it should stop; 0 if it is better to wait for
/// a larger budget. This is vLLM's `_mamba_block_aligned_split`.
///
/// `largest_chunk` is the most tokens that any step would give the request.
pub(crate) fn block_aligned_tokens(
    config: &Config,
    request: &Request,
    chunk: Chunk,
    largest_chunk: u32,
    shared_prefix_end: Option<u32>,
) -> u32 {
    let block_size = config.block_size;
    let prefill_end = request.prefill_end();
    if chunk.start >= prefill_end {
        return chunk.tokens;
    }

    let last_stop = last_state_boundary(config, request);
    let aligned_until = match config.cache_rules {
        CacheRules::Vllm026 => last_stop,
        _ => prefill_end,
    };
    let mut end = chunk.end();
    let rounded_down = end / block_size * block_size;
    // If no step has room for a whole block, rounding down to nothing would starve the request.
    let can_round = rounded_down > chunk.start || block_size <= largest_chunk;
    if end < aligned_until && can_round {
        end = rounded_down;
    }

    let mut stop_at = |position: u32| {
        if position > chunk.start {
            end = end.min(position);
        }
    };
    if let Some(position) = shared_prefix_end {
        stop_at(position);
    }
    if !can_snapshot(config, request, chunk, boundary_before(config, prefill_end)) {
        let next_boundary = chunk.start.next_multiple_of(block_size);
        if config.cache_rules != CacheRules::Vllm026 || next_boundary <= last_stop {
            stop_at(next_boundary);
        }
        stop_at(last_stop);
    }
    end.saturating_sub(chunk.start)
}

/// Where a prefill leaves a state for a later request with the same tokens.
fn last_state_boundary(config: &Config, request: &Request) -> u32 {
    if config.cache_rules != CacheRules::Vllm026 {
        return boundary_before(config, request.num_tokens());
    }
    let full_blocks = request.num_tokens() / config.block_size;
    full_blocks.saturating_sub(config.drops_last_hit_block().into()) * config.block_size
}

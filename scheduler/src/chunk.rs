//! Where a hybrid's prefill chunks may end. A GDN state exists only at the end of a chunk, so with prefix caching
//! chunks stop where a state is worth saving.

use crate::{Config, Request};

/// The last block boundary before `position`.
pub(crate) fn boundary_before(config: &Config, position: u32) -> u32 {
    (position - 1) / config.block_size * config.block_size
}

/// Whether a pass from `start` to `end` finishes the prefill and can save the state at `boundary` on its way.
pub(crate) fn saves_in_pass(
    config: &Config,
    request: &Request,
    start: u32,
    end: u32,
    boundary: u32,
) -> bool {
    config.state_checkpoint_in_pass
        && end >= request.prefill_end()
        && start.is_multiple_of(config.block_size)
        && start < boundary
}

/// Cuts a chunk of `tokens` from `start` to end where it should; 0 if it is better to wait for a larger budget.
///
/// `most` is the largest chunk that any step would give. `junction` is where attention blocks matched but no state
/// had been saved.
pub(crate) fn align(
    config: &Config,
    request: &Request,
    start: u32,
    tokens: u32,
    most: u32,
    junction: u32,
) -> u32 {
    let (size, prefill_end) = (config.block_size, request.prefill_end());
    if start >= prefill_end {
        return tokens;
    }
    let mut end = start + tokens;
    let in_pass = saves_in_pass(
        config,
        request,
        start,
        end,
        boundary_before(config, prefill_end),
    );
    let rounded = end / size * size;
    if end < prefill_end && (rounded > start || size <= most) {
        end = rounded;
    }
    let next_boundary = start.next_multiple_of(size);
    let last_boundary = boundary_before(config, request.known());
    let stops = if in_pass {
        [junction, 0, 0]
    } else {
        [junction, next_boundary, last_boundary]
    };
    stops
        .into_iter()
        .filter(|&stop| stop > start)
        .fold(end, u32::min)
        .saturating_sub(start)
}

//! Why a request missed the prefix cache. Nothing here has a part in any decision.

use crate::computed_blocks::FirstAdmission;
use crate::record::CacheMisses;
use crate::request::{Request, RequestIndex};
use crate::request_table::RequestTable;
use crate::units::BlockHash;

/// Explains an admission on `worker`. `holders` are the workers that last computed the blocks after
/// its hit, as far as any has.
pub(crate) fn explain_misses<'a>(
    worker: usize,
    admission: &FirstAdmission,
    holders: &[u32],
    table_of: impl Fn(usize) -> &'a RequestTable,
) -> CacheMisses {
    let table = table_of(worker);
    let block_size = table.config.block_size;
    let request = &table.requests[admission.request];
    let known_here = admission.matched.max(admission.hit_before_eviction);
    let mut misses = CacheMisses {
        evicted: (admission.hit_before_eviction - admission.hit) * block_size,
        no_state: (known_here - admission.hit_before_eviction) * block_size,
        other_worker: 0,
    };

    let num_seen = admission.hit + holders.len() as u32;
    let reach = num_seen
        .min(table.kv_cache.max_hit_blocks(request.prompt_len()))
        .saturating_sub(table.config.drops_last_hit_block().into());
    let mut has_found_a_gap = false;
    for block in known_here..reach {
        let holder = holders[(block - admission.hit) as usize];
        let holders_table = table_of(holder as usize);
        let hash = request.block_hash(block);
        let is_elsewhere = holder as usize != worker;
        if is_elsewhere && holders_table.has_attention_block(hash) {
            misses.other_worker += block_size;
            continue;
        }
        // Blocks are computed in order, so only the first that is missing need be asked about.
        let newcomer = (!is_elsewhere).then_some(admission.request);
        if !has_found_a_gap && is_yet_to_compute(holders_table, block, hash, newcomer) {
            break;
        }
        has_found_a_gap = true;
        if table.config.only_window_groups {
            misses.no_state += block_size;
        } else {
            misses.evicted += block_size;
        }
    }
    misses
}

/// Whether a request that was admitted before `newcomer` has this block in its prompt, and has not
/// come to it yet.
fn is_yet_to_compute(
    table: &RequestTable,
    block: u32,
    hash: BlockHash,
    newcomer: Option<RequestIndex>,
) -> bool {
    let block_end = (block + 1) * table.config.block_size;
    let is_earlier = |request: &Request| match newcomer.map(|index| &table.requests[index]) {
        Some(newcomer) if newcomer.has_running_slot() => {
            request.admission_order < newcomer.admission_order
        }
        _ => true,
    };
    table.running_with_lags().any(|(request, lag)| {
        request.computed() + lag.planned < block_end
            && request.shared_block_hash(block) == Some(hash)
            && is_earlier(request)
    })
}

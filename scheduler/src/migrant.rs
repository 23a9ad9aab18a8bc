//! A request between two workers, and what each of them keeps about such requests.

use serde::{Deserialize, Serialize};

use crate::new_request::NewRequest;
use crate::record::CacheMisses;
use crate::request::{Request, RequestIndex};
use crate::saved_cache::SavedCache;
use crate::time_split::PhaseClock;
use crate::units::{Nanos, RequestId};

/// All that a request takes with it. It has no tokens in flight. The names of the fields are the
/// format of recordings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Migrant {
    /// The worker that it leaves, as the cluster counts.
    pub(crate) from: usize,
    pub(crate) request: NewRequest,
    /// Its blocks on that worker's GPU.
    pub(crate) cache: SavedCache,
    computed: u32,
    accepted_drafts: u32,
    output_len: u32,
    first_token: Nanos,
    last_token: Nanos,
    cached_tokens: u32,
    loaded_tokens: u32,
    storage_tokens: u32,
    cache_misses: CacheMisses,
    preemptions: u32,
    swaps: u32,
    migrations: u32,
    clock: PhaseClock,
}

impl Migrant {
    pub(crate) fn new(from: usize, request: &Request, cache: SavedCache) -> Self {
        Self {
            from,
            request: request.new.clone(),
            cache,
            computed: request.num_computed_tokens,
            accepted_drafts: request.num_accepted_drafts,
            output_len: request.output_len,
            first_token: request.first_token,
            last_token: request.last_token,
            cached_tokens: request.num_cached_tokens,
            loaded_tokens: request.num_loaded_tokens,
            storage_tokens: request.num_storage_tokens,
            cache_misses: request.cache_misses,
            preemptions: request.num_preemptions,
            swaps: request.num_swaps,
            migrations: request.num_migrations,
            clock: request.clock,
        }
    }

    /// The request as its new worker has it. `None` if its counts contradict each other, which takes
    /// a damaged recording.
    pub(crate) fn to_request(&self, arrival_order: u64, max_model_len: u32) -> Option<Request> {
        let num_tokens = self.request.prompt_len.checked_add(self.output_len)?;
        let can_go_on = self.output_len < self.request.max_tokens && num_tokens < max_model_len;
        if !can_go_on || self.computed >= num_tokens {
            return None;
        }
        Some(Request {
            num_computed_tokens: self.computed,
            num_accepted_drafts: self.accepted_drafts,
            output_len: self.output_len,
            first_token: self.first_token,
            last_token: self.last_token,
            num_cached_tokens: self.cached_tokens,
            num_loaded_tokens: self.loaded_tokens,
            num_storage_tokens: self.storage_tokens,
            cache_misses: self.cache_misses,
            num_preemptions: self.preemptions,
            num_swaps: self.swaps,
            num_migrations: self.migrations.saturating_add(1),
            migrated_at: Some(self.output_len),
            clock: self.clock,
            ..Request::new(self.request.clone(), arrival_order)
        })
    }
}

/// What a worker tells its cluster of a migration.
#[derive(Clone, Copy)]
pub(crate) enum MigrationUpdate {
    /// The request has no tokens in flight any more, so the other worker can be offered it.
    Paused,
    /// This worker has no room for the request that it was offered.
    Declined,
    /// The request is now this worker's.
    Arrived,
}

#[derive(Default)]
pub(crate) struct Migrations {
    /// Requests that are leaving, and still have tokens in flight.
    pub(crate) pausing: Vec<RequestIndex>,
    /// Requests that the next plan takes or declines.
    pub(crate) offered: Vec<Migrant>,
    /// Requests whose copy from another worker is open.
    pub(crate) arriving: Vec<RequestIndex>,
    /// Until the cluster takes them.
    pub(crate) updates: Vec<(RequestId, MigrationUpdate)>,
}

impl Migrations {
    pub(crate) fn forget(&mut self, index: RequestIndex) {
        self.pausing.retain(|&other| other != index);
        self.arriving.retain(|&other| other != index);
    }
}

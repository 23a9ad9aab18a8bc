//! A scheduler's part in moving a request to another worker of its role.
//!
//! The request is paused where it is. Once its steps in flight have completed, the other worker is
//! offered it, and with its next plan either declines or takes blocks and begins the copy. Only when
//! that has ended does the request change hands, so until then it can always go on where it was.

use crate::allocation::NewStates;
use crate::config::Role;
use crate::copy::{CopyKind, Tier};
use crate::cost::Chunk;
use crate::migrant::{Migrant, MigrationUpdate};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::saved_cache::SavedCache;
use crate::time_split::Phase;
use crate::units::{Nanos, RequestId};

/// The worker that a request leaves.
impl RequestTable {
    /// A request moves at most once between two tokens, so no router can keep it from ending.
    pub(crate) fn can_leave(&self, request: &Request) -> bool {
        let is_movable = match request.status {
            RequestStatus::Running => true,
            RequestStatus::Waiting => !request.is_swapped && !self.needs_remote_kvs(request),
            _ => false,
        };
        is_movable
            && self.config.role != Role::Prefill
            && request.migrated_at != Some(request.output_len)
    }

    /// Takes a request that [can leave](Self::can_leave) out of the policy's sight.
    pub(crate) fn pause(&mut self, id: RequestId, now: Nanos) {
        let Some(index) = self.index_of(id) else {
            return;
        };
        if !self.can_leave(&self.requests[index]) {
            return;
        }
        self.remove_from_its_list(index);
        self.requests[index].status = RequestStatus::Leaving;
        self.num_in_transfer += 1;
        self.migrations.pausing.push(index);
        self.send_off_paused_requests(now);
    }

    #[cold]
    pub(crate) fn send_off_paused_requests(&mut self, now: Nanos) {
        self.migrations.pausing.retain(|&index| {
            let request = &mut self.requests[index];
            if request.num_in_flight_tokens > 0 {
                return true;
            }
            request.migrated_at = Some(request.output_len);
            if request.allocation.is_some() {
                request.clock.enter(Phase::Transfer, now);
            }
            let update = (request.id(), MigrationUpdate::Paused);
            self.migrations.updates.push(update);
            false
        });
    }

    /// A paused request as another worker is offered it. `worker` is the number of this one.
    pub(crate) fn migrant(&self, id: RequestId, worker: usize) -> Option<Migrant> {
        let request = &self.requests[self.index_of(id)?];
        let blocks = self.kv_cache.blocks_to_save(request, NewStates::None);
        Some(Migrant::new(worker, request, SavedCache::new(blocks)))
    }

    /// The other worker has declined a paused request, which goes on here.
    pub(crate) fn resume(&mut self, id: RequestId) {
        let Some(index) = self.index_of(id) else {
            return;
        };
        let request = &mut self.requests[index];
        if request.status != RequestStatus::Leaving {
            return;
        }
        self.migrations.forget(index);
        if request.allocation.is_some() {
            request.status = RequestStatus::InTransfer;
            self.finished_receiving.push_back(index);
        } else {
            request.status = RequestStatus::Waiting;
            self.waiting.insert(request.queue_key, index);
            self.num_in_transfer -= 1;
        }
    }
}

/// The worker that it goes to.
impl RequestTable {
    pub(crate) fn offer(&mut self, migrant: Migrant) {
        self.num_in_transfer += 1;
        self.migrations.offered.push(migrant);
    }

    /// Whether a request that runs on another worker would get a running slot here, beside those
    /// that are ahead of it.
    pub(crate) fn has_slot_for_migrant(&self) -> bool {
        let ahead = self.num_running() + self.loading.len() + self.migrations.arriving.len();
        ahead < self.config.max_num_seqs as usize
    }

    /// Whether it would get its blocks, if the prefix cache has none of them.
    pub(crate) fn has_room_for_migrant(&self, request: &Request) -> bool {
        self.kv_cache
            .has_room_for_cache_of(request, self.headroom(&[]))
    }

    #[cold]
    pub(crate) fn answer_offers(&mut self) {
        for migrant in std::mem::take(&mut self.migrations.offered) {
            if self.accept(&migrant).is_none() {
                self.num_in_transfer -= 1;
                let update = (migrant.request.id, MigrationUpdate::Declined);
                self.migrations.updates.push(update);
            }
        }
    }

    fn accept(&mut self, migrant: &Migrant) -> Option<()> {
        self.num_added += 1;
        let mut request = migrant.to_request(self.num_added, self.config.max_model_len)?;
        let has_cache = request.computed() > 0;
        if self.index_of(request.id()).is_some() || has_cache && !self.has_slot_for_migrant() {
            return None;
        }
        request.status = RequestStatus::Arriving;
        let headroom = self.headroom(&[]);
        let index = self.insert(request);

        let mut copy = Some((
            Vec::new(),
            Chunk {
                start: 0,
                tokens: 0,
            },
        ));
        if has_cache {
            copy = self.allocate_for_saved_cache(index, &migrant.cache, Tier::Gpu, headroom);
        }
        let Some((blocks, spares)) = copy else {
            self.finish(index);
            return None;
        };
        self.migrations.arriving.push(index);
        let from = migrant.from;
        self.open_load(index, CopyKind::Migration { from }, blocks, spares);
        Some(())
    }

    /// A request that was offered has ended on the worker that it was to leave.
    pub(crate) fn withdraw_offer(&mut self, id: RequestId) {
        let offered = &mut self.migrations.offered;
        if let Some(position) = offered.iter().position(|each| each.request.id == id) {
            offered.remove(position);
            self.num_in_transfer -= 1;
        }
        let mut arriving = self.migrations.arriving.iter().copied();
        if let Some(index) = arriving.find(|&index| self.requests[index].id() == id) {
            self.remove_from_its_list(index);
            self.finish(index);
        }
    }

    /// The copy has ended. The request is this worker's, and is in no list yet.
    pub(crate) fn take_over(&mut self, index: RequestIndex) {
        self.remove_from_its_list(index);
        self.register(index);
        let update = (self.requests[index].id(), MigrationUpdate::Arrived);
        self.migrations.updates.push(update);
    }
}

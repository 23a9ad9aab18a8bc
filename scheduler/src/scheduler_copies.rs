//! A scheduler's calls for copies between tiers and workers.

use crate::copy::{CopyId, CopyPlan};
use crate::record::Ending;
use crate::recording::{MigrationCall, RecordedCall};
use crate::request::{RequestIndex, RequestStatus};
use crate::scheduler::Scheduler;
use crate::time_split::Phase;
use crate::units::Nanos;

/// Copies.
impl Scheduler {
    /// The copies of the latest plan. There are none without a host tier or a router that migrates;
    /// with either, a driver must take them after every plan, before any other call.
    #[inline]
    pub fn take_copies(&mut self) -> Option<CopyPlan> {
        self.table.copies.plan.take().map(|plan| *plan)
    }

    /// A copy has ended, and the driver should plan again. An unknown id is ignored.
    pub fn copied(&mut self, now: Nanos, id: CopyId) {
        self.record(|| RecordedCall::Copied { now, id });
        let Some(copy) = self.table.copies.finish(id) else {
            return;
        };
        self.table.kv_cache.set_time(now);
        if let Some(offloading) = &mut self.table.offloading {
            offloading.tiers.finish_copy(&copy.blocks);
            if !copy.spill.is_empty() {
                offloading.due_spills.push((copy.request, copy.spill));
            }
        }
        if let Some(index) = copy.receiver {
            self.finish_load(now, index);
        }
    }

    fn finish_load(&mut self, now: Nanos, index: RequestIndex) {
        let request = &mut self.table.requests[index];
        request.has_open_load = false;
        match request.status {
            RequestStatus::Finished => self.table.retire(index),
            RequestStatus::Arriving => self.welcome(index),
            _ if request.clock.phase == Phase::Transfer => request.clock.enter(Phase::Queue, now),
            _ => {}
        }
    }

    /// Queues a request that has come from another worker.
    fn welcome(&mut self, index: RequestIndex) {
        self.table.take_over(index);
        self.policy.on_arrival(&self.table.requests[index]);
        self.enqueue(index);
        if self.table.requests[index].allocation.is_some() {
            self.table.remove_from_waiting(index);
            self.table.enqueue_loading(index);
        }
    }

    pub(crate) fn migrate(&mut self, now: Nanos, call: MigrationCall) {
        self.record(|| RecordedCall::Migration {
            now,
            call: call.clone(),
        });
        self.reporting_finishes(now, |Self { table, .. }| match call {
            MigrationCall::Pause(id) => table.pause(id, now),
            MigrationCall::Resume(id) => table.resume(id),
            MigrationCall::Release(id) => {
                if let Some(index) = table.index_of(id) {
                    table.end(index, now, Ending::Migrated);
                }
            }
            MigrationCall::Offer(migrant) => table.offer(*migrant),
            MigrationCall::Withdraw(id) => table.withdraw_offer(id),
        });
    }
}

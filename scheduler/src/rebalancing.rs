//! A cluster's part in a migration: it carries each worker's news to the other.

use crate::cluster::{Cluster, Event, Migration};
use crate::disaggregated::WorkerKind;
use crate::migrant::MigrationUpdate;
use crate::recording::MigrationCall;
use crate::router::Move;
use crate::units::{Nanos, RequestId};

impl Cluster {
    #[cold]
    pub(crate) fn rebalance(&mut self, now: Nanos) {
        let moves = self.decode.rebalance(now);
        for &Move { id, from, to } in &moves {
            let is_offered = false;
            let migration = Migration {
                from,
                to,
                is_offered,
            };
            self.migrating.insert(id, migration);
        }
        for Move { from, .. } in moves {
            self.wake_and_update(now, from);
        }
    }

    pub(crate) fn on_migration_update(
        &mut self,
        now: Nanos,
        id: RequestId,
        update: MigrationUpdate,
    ) {
        let Some(migration) = self.migrating.remove(&id) else {
            return;
        };
        let Migration { from, to, .. } = migration;
        match update {
            MigrationUpdate::Paused => self.offer(now, id, migration),
            MigrationUpdate::Declined => {
                self.events.push_back(Event::Left(to, id));
                self.tell(now, from, MigrationCall::Resume(id));
            }
            MigrationUpdate::Arrived => {
                if let Some(request) = self.disaggregated.get_mut(&id) {
                    request.part_on(WorkerKind::Decode).assignment.worker = to;
                }
                self.tell(now, from, MigrationCall::Release(id));
            }
        }
    }

    /// A request has ended on `worker`. If it was about to leave that, the other worker forgets it.
    pub(crate) fn call_off_migration(&mut self, now: Nanos, worker: usize, id: RequestId) {
        if self
            .migrating
            .get(&id)
            .is_some_and(|each| each.from == worker)
            && let Some(migration) = self.migrating.remove(&id)
            && migration.is_offered
        {
            self.events.push_back(Event::Left(migration.to, id));
            self.tell(now, migration.to, MigrationCall::Withdraw(id));
        }
    }

    fn offer(&mut self, now: Nanos, id: RequestId, mut migration: Migration) {
        let source = &self.scheduler(migration.from).table;
        if let Some(migrant) = source.migrant(id, migration.from) {
            migration.is_offered = true;
            self.migrating.insert(id, migration);
            self.events.push_back(Event::Added(migration.to, id));
            self.tell(now, migration.to, MigrationCall::Offer(Box::new(migrant)));
        }
    }

    fn tell(&mut self, now: Nanos, worker: usize, call: MigrationCall) {
        self.scheduler_mut(worker).migrate(now, call);
        self.wake_and_update(now, worker);
    }

    fn wake_and_update(&mut self, now: Nanos, worker: usize) {
        self.events.push_back(Event::Freed(worker));
        self.process_updates(now, worker);
    }
}

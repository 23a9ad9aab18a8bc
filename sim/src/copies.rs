//! Carries out the copies that schedulers plan: each waits for the steps that it must follow, and then for its links.

use std::collections::BTreeMap;

use twinfer_model::Bytes;
use twinfer_scheduler::{
    BlockCopy, CacheCopy, Cluster, CopyId, CopyKind, CopyPlan, CopyRecord, Nanos, Observer, Tier,
};

use crate::copy_links::{Duplex, StorageLink};
use crate::link::{Endpoint, Links};
use crate::worker_group::WorkerGroup;

/// What one worker's copies queue for.
struct WorkerLinks {
    /// Its GPUs each carry an equal part of a copy, so their links count as one.
    pcie: Duplex,
    /// The index of its link in [`Copies::storage_links`].
    storage: usize,
    /// When each of its open copies from the GPU ends.
    saves: BTreeMap<CopyId, Nanos>,
    /// When the copies that have been flushed so far end.
    writable_at: Nanos,
}

/// A copy between its plan and its end.
struct OpenCopy {
    id: CopyId,
    record: CopyRecord,
    gpus: usize,
    /// Until then the record lacks its `end`.
    is_on_links: bool,
}

/// Every open copy of a cluster.
///
/// A copy from the GPU takes its place on the link as soon as it is planned, since a flush must know when it ends. That
/// link is one worker's, whose copies become ready in order. The others may share a link with other workers, so they
/// take their places only when they can begin.
pub(crate) struct Copies {
    workers: Vec<WorkerLinks>,
    pub(crate) storage: StorageLink,
    storage_links: Vec<Duplex>,
    /// By when they next need attention, and then by the order in which they were put here.
    open: BTreeMap<(Nanos, u64), OpenCopy>,
    num_inserted: u64,
}

impl Copies {
    pub(crate) fn new(cluster: &Cluster, groups: &[WorkerGroup]) -> Self {
        let mut workers = Vec::new();
        for group in groups {
            let first = workers.len();
            for worker in first..first + group.workers() {
                let is_shared = cluster.scheduler(worker).config().storage_is_shared;
                workers.push(WorkerLinks {
                    pcie: Duplex::default(),
                    storage: if is_shared { first } else { worker },
                    saves: BTreeMap::new(),
                    writable_at: Nanos::ZERO,
                });
            }
        }
        Self {
            storage: StorageLink::INSTANT,
            storage_links: vec![Duplex::default(); workers.len()],
            workers,
            open: BTreeMap::new(),
            num_inserted: 0,
        }
    }

    /// When a copy next begins or ends.
    #[inline]
    pub(crate) fn next_time(&self) -> Option<Nanos> {
        self.open.first_key_value().map(|(&(time, _), _)| time)
    }

    /// The time before which nothing may write to a worker's GPUs.
    pub(crate) fn writable_at(&self, worker: usize) -> Nanos {
        self.workers[worker].writable_at
    }

    /// Opens all of a plan but what follows its batch. The steps of earlier plans have run by `ready`.
    pub(crate) fn open_before_batch(
        &mut self,
        ready: Nanos,
        worker: usize,
        plan: &CopyPlan,
        cluster: &Cluster,
        group: &mut WorkerGroup,
    ) {
        self.open_all(ready, worker, &plan.before_batch, cluster, group);
        let links = &mut self.workers[worker];
        for id in &plan.flushed {
            if let Some(&end) = links.saves.get(id) {
                links.writable_at = links.writable_at.max(end);
            }
        }
        self.open_all(ready, worker, &plan.loads, cluster, group);
    }

    /// Opens copies that may begin at `ready`.
    pub(crate) fn open_all(
        &mut self,
        ready: Nanos,
        worker: usize,
        copies: &[CacheCopy],
        cluster: &Cluster,
        group: &mut WorkerGroup,
    ) {
        let config = cluster.scheduler(worker).config();
        for copy in copies {
            let size = |block: &BlockCopy| group.block_bytes(block.kind, config);
            let bytes: Bytes = copy.blocks.iter().map(size).sum();
            let in_storage = copy.blocks.iter().filter(|block| touches_storage(block));
            let storage_bytes: Bytes = in_storage.map(size).sum();

            let mut record = CopyRecord::new(worker, copy.kind, ready, ready, bytes.0);
            record.storage_bytes = storage_bytes.0;
            record.storage_busy = self.storage.time(storage_bytes);
            if crosses_pcie(copy.kind) {
                record.link_busy = group.pcie_time(bytes);
            }
            if let Some(chunk) = copy.spares
                && chunk.tokens > 0
            {
                record.recompute = Some(group.recompute_time(chunk, config.max_num_batched_tokens));
            }
            self.open_one(OpenCopy {
                id: copy.id,
                record,
                gpus: group.gpus_per_worker,
                is_on_links: false,
            });
        }
    }

    fn open_one(&mut self, mut copy: OpenCopy) {
        let record = &mut copy.record;
        let links = &mut self.workers[record.worker];
        let due = match record.kind {
            CopyKind::Store | CopyKind::SwapOut => {
                record.end = links.pcie.down.carry(record.ready, record.link_busy);
                links.saves.insert(copy.id, record.end);
                copy.is_on_links = true;
                record.end
            }
            CopyKind::Spill => record.ready,
            _ if record.bytes == 0 => record.ready,
            _ => record.ready.max(links.writable_at),
        };
        self.insert(due, copy);
    }

    fn insert(&mut self, due: Nanos, copy: OpenCopy) {
        self.num_inserted += 1;
        self.open.insert((due, self.num_inserted), copy);
    }

    /// Begins or ends the copy whose [time](Self::next_time) has come.
    #[cold]
    pub(crate) fn handle_next(
        &mut self,
        cluster: &mut Cluster,
        links: &mut Links,
        observer: &mut dyn Observer,
    ) {
        let Some(((now, _), mut copy)) = self.open.pop_first() else {
            return;
        };
        if copy.is_on_links {
            let worker = copy.record.worker;
            self.workers[worker].saves.remove(&copy.id);
            observer.copy(&copy.record);
            cluster.copied(now, worker, copy.id);
            return;
        }
        copy.record.end = match copy.record.kind {
            CopyKind::Spill => self.spill(now, &copy.record),
            CopyKind::Migration { from } => migrate(now, from, &mut copy, links),
            _ => self.load(now, &copy.record),
        };
        copy.is_on_links = true;
        self.insert(copy.record.end, copy);
    }

    /// Queues a copy from the host to storage, and returns its end.
    fn spill(&mut self, now: Nanos, record: &CopyRecord) -> Nanos {
        let storage = &mut self.storage_links[self.workers[record.worker].storage];
        storage.down.carry(now, record.storage_busy) + self.storage.latency
    }

    /// Queues a copy to the GPU, and returns its end. What comes from storage streams through both links at once.
    fn load(&mut self, now: Nanos, record: &CopyRecord) -> Nanos {
        let links = &mut self.workers[record.worker];
        let through_pcie = links.pcie.up.carry(now, record.link_busy);
        if record.storage_bytes == 0 {
            return through_pcie;
        }
        let storage = &mut self.storage_links[links.storage];
        let through_storage = storage.up.carry(now, record.storage_busy);
        through_pcie.max(through_storage) + self.storage.latency
    }
}

/// Queues a copy from the worker `from`, and returns its end. One with no blocks waits for no link.
fn migrate(now: Nanos, from: usize, copy: &mut OpenCopy, links: &mut Links) -> Nanos {
    let record = &mut copy.record;
    if record.bytes == 0 {
        return now + links.latency;
    }
    let gpus = copy.gpus;
    let [sender, receiver] = [from, record.worker].map(|worker| Endpoint { worker, gpus });
    let transfer = links.transfer(now, Bytes(record.bytes), sender, receiver);
    let [_, receiving] = transfer.busy;
    record.link_busy = receiving;
    now + transfer.time
}

fn touches_storage(block: &BlockCopy) -> bool {
    block.from.tier == Tier::Storage || block.to.tier == Tier::Storage
}

fn crosses_pcie(kind: CopyKind) -> bool {
    !matches!(kind, CopyKind::Spill | CopyKind::Migration { .. })
}

//! The time that a request's cache takes from one worker to another.

use twinfer_model::Bytes;
use twinfer_scheduler::{Nanos, TransferRecord};

const BYTES_PER_GB: f64 = 1e9;

/// For how long `bytes` keep a link of this rate busy.
pub(crate) fn time_at_rate(bytes: Bytes, gb_per_s: f64) -> Nanos {
    Nanos::from_secs(bytes.0 as f64 / (gb_per_s * BYTES_PER_GB))
}

/// The sender or the receiver of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint {
    pub(crate) worker: usize,
    /// The worker's GPUs, which each carry an equal part.
    pub(crate) gpus: usize,
}

/// The links over which caches go from worker to worker, in a handoff or a migration. Each GPU has one, and a worker's
/// transfers queue for its links.
#[derive(Clone, Debug)]
pub struct Links {
    gb_per_s: f64,
    pub(crate) latency: Nanos,
    /// When each worker's links are free.
    free: Vec<Nanos>,
}

impl Links {
    /// Links of this rate per GPU, on which every transfer also takes `latency`.
    pub fn new(gb_per_s: f64, latency: Nanos) -> Self {
        Self {
            gb_per_s,
            latency,
            free: Vec::new(),
        }
    }

    /// Queues a transfer at both ends. The cache has arrived once the slower end is through with it.
    pub(crate) fn transfer(
        &mut self,
        now: Nanos,
        bytes: Bytes,
        sender: Endpoint,
        receiver: Endpoint,
    ) -> TransferRecord {
        let sending = self.occupy(now, bytes, sender);
        let receiving = self.occupy(now, bytes, receiver);
        let arrival = self.free[sender.worker].max(self.free[receiver.worker]) + self.latency;
        TransferRecord::new(arrival - now, [sending, receiving], bytes.0)
    }

    /// Queues `bytes` on one worker's links, and returns for how long they keep those links busy.
    fn occupy(&mut self, now: Nanos, bytes: Bytes, Endpoint { worker, gpus }: Endpoint) -> Nanos {
        if self.free.len() <= worker {
            self.free.resize(worker + 1, Nanos::ZERO);
        }
        let busy = time_at_rate(bytes, gpus as f64 * self.gb_per_s);
        self.free[worker] = self.free[worker].max(now) + busy;
        busy
    }
}

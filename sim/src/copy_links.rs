//! The links between a worker's GPUs, its host and the storage tier.

use twinfer_model::Bytes;
use twinfer_scheduler::Nanos;

use crate::link::time_at_rate;

/// The link to [a storage tier](twinfer_scheduler::Config::storage_blocks). Reads and writes each have the whole rate.
#[derive(Clone, Copy, Debug)]
pub struct StorageLink {
    gb_per_s: f64,
    pub(crate) latency: Nanos,
}

impl StorageLink {
    /// A link that holds nothing up.
    pub(crate) const INSTANT: Self = Self {
        gb_per_s: f64::INFINITY,
        latency: Nanos::ZERO,
    };

    /// A link of this rate, on which every copy also takes `latency`.
    pub fn new(gb_per_s: f64, latency: Nanos) -> Self {
        Self { gb_per_s, latency }
    }

    pub(crate) fn time(&self, bytes: Bytes) -> Nanos {
        time_at_rate(bytes, self.gb_per_s)
    }
}

/// One direction of a link, which carries its copies in order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lane {
    free: Nanos,
}

impl Lane {
    /// Queues a copy that may begin at `ready` and keeps the lane `busy`. Returns when it is through.
    pub(crate) fn carry(&mut self, ready: Nanos, busy: Nanos) -> Nanos {
        self.free = self.free.max(ready) + busy;
        self.free
    }
}

/// The two directions of a link between tiers, which do not hold each other up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Duplex {
    /// Towards the GPU.
    pub(crate) up: Lane,
    /// Away from the GPU.
    pub(crate) down: Lane,
}

use twinfer_model::Bytes;
use twinfer_scheduler::{Nanos, TransferRecord};

/// The links over which caches are transferred. Each GPU has one, and a worker's transfers queue for its links.
#[derive(Clone, Debug)]
pub struct Links {
    gb_per_s: f64,
    latency: Nanos,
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

    /// Books `bytes` between two workers that have so many GPUs.
    pub(crate) fn book(
        &mut self,
        now: Nanos,
        bytes: Bytes,
        between: [usize; 2],
        gpus: [usize; 2],
    ) -> TransferRecord {
        self.free
            .resize(self.free.len().max(between[1] + 1), Nanos::ZERO);
        let busy =
            gpus.map(|gpus| Nanos::from_secs(bytes.0 as f64 / (gpus as f64 * self.gb_per_s * 1e9)));
        for (worker, busy) in between.into_iter().zip(busy) {
            self.free[worker] = self.free[worker].max(now) + busy;
        }
        TransferRecord::new(
            self.free[between[0]].max(self.free[between[1]]) + self.latency - now,
            busy,
            bytes.0,
        )
    }
}

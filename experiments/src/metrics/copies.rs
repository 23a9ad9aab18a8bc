//! The figures of a run's copies between tiers and workers.

use serde::{Deserialize, Serialize};

/// The copies between tiers and workers. A kind of which there was none is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CopySummary {
    /// Blocks of prompts, from the GPU to the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<CopyFigures>,
    /// Stored blocks, from the host to the storage tier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spill: Option<CopyFigures>,
    /// Prefix hits, from a lower tier to the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<CopyFigures>,
    /// Preempted requests, from the GPU to the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_out: Option<CopyFigures>,
    /// Those on their way back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap_in: Option<CopyFigures>,
    /// Requests that took their cache to another worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migration: Option<CopyFigures>,
    /// How busy they kept the links.
    pub link_use: LinkUse,
    /// For how long steps waited for copies, summed over the workers.
    pub stall_ms: f64,
}

/// The copies of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CopyFigures {
    /// How many there were.
    pub count: u64,
    /// What they moved in all.
    pub bytes: u64,
    /// The mean time from when one was ready until it had ended, so with its wait for the link.
    pub mean_ms: f64,
    /// For copies to the GPU, the mean time that the cost model gives for computing the same tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_recompute_ms: Option<f64>,
}

/// The share of the time in which each kind of link was busy. It is the mean over a worker group's links, and in a
/// split deployment that of the busier group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkUse {
    /// PCIe, with stores and swaps out.
    pub gpu_to_host: f64,
    /// PCIe, with loads from either lower tier and swaps in.
    pub host_to_gpu: f64,
    /// The storage tier's link, with spills.
    pub to_storage: f64,
    /// The storage tier's link, with loads.
    pub from_storage: f64,
    /// The link into a worker, with migrations.
    pub between_workers: f64,
}

/// One direction of a kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    GpuToHost,
    HostToGpu,
    ToStorage,
    FromStorage,
    BetweenWorkers,
}

impl Link {
    pub(crate) const ALL: [Self; 5] = [
        Self::GpuToHost,
        Self::HostToGpu,
        Self::ToStorage,
        Self::FromStorage,
        Self::BetweenWorkers,
    ];

    /// As a sentence has it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::GpuToHost => "GPU to host",
            Self::HostToGpu => "host to GPU",
            Self::ToStorage => "to storage",
            Self::FromStorage => "from storage",
            Self::BetweenWorkers => "between workers",
        }
    }
}

impl LinkUse {
    pub(super) fn from_fn(share: impl Fn(Link) -> f64) -> Self {
        Self {
            gpu_to_host: share(Link::GpuToHost),
            host_to_gpu: share(Link::HostToGpu),
            to_storage: share(Link::ToStorage),
            from_storage: share(Link::FromStorage),
            between_workers: share(Link::BetweenWorkers),
        }
    }

    pub(crate) fn of(&self, link: Link) -> f64 {
        match link {
            Link::GpuToHost => self.gpu_to_host,
            Link::HostToGpu => self.host_to_gpu,
            Link::ToStorage => self.to_storage,
            Link::FromStorage => self.from_storage,
            Link::BetweenWorkers => self.between_workers,
        }
    }
}

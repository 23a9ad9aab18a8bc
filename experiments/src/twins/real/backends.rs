//! Backends by name. A new one is a row of [`BACKENDS`], and then works in every command.

use std::ops::Range;

use twinfer_kernels_cpu::Cpu;
use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_kernels_reference::Reference;
use twinfer_model::Dtype;
use twinfer_model::backend::Backend;

use crate::error::{Error, Result};
use crate::input::suggest;

pub(crate) const REFERENCE: &str = "reference";
pub(crate) const CUDA: &str = "cuda";
pub(crate) const CUDA_EMULATED: &str = "cuda-emulated";

/// The ranks of one worker, among all that a run has.
pub(crate) struct RankPlacement {
    /// Float32, or bfloat16 for the fast mode.
    pub(crate) dtype: Dtype,
    pub(crate) ranks: Range<usize>,
    pub(crate) total_ranks: usize,
}

type Backends = Vec<Box<dyn Backend>>;

pub(crate) struct BackendEntry {
    /// As `engine.backend` and `--backend` give it.
    pub(crate) name: &'static str,
    /// Whether each rank has a device to itself. Otherwise all share one, and its memory.
    pub(super) has_device_per_rank: bool,
    /// Gives one backend for each rank.
    open: fn(&RankPlacement) -> Result<Backends>,
}

pub(crate) const BACKENDS: &[BackendEntry] = &[
    BackendEntry {
        name: REFERENCE,
        has_device_per_rank: false,
        open: |place| place.each_rank(|| Ok(Box::new(Reference::default()))),
    },
    BackendEntry {
        name: "cpu",
        has_device_per_rank: false,
        open: |place| {
            place.each_rank(|| Ok(Box::new(Cpu::one_of(place.total_ranks, place.dtype)?)))
        },
    },
    BackendEntry {
        name: CUDA,
        has_device_per_rank: true,
        open: open_cuda,
    },
    BackendEntry {
        name: CUDA_EMULATED,
        has_device_per_rank: false,
        open: |place| {
            place.each_rank(|| Ok(Box::new(Cuda::emulated(place.dtype, Emulator::default())?)))
        },
    },
    BackendEntry {
        name: "cubecl",
        has_device_per_rank: false,
        open: open_cubecl,
    },
];

impl RankPlacement {
    fn each_rank(&self, open: impl Fn() -> Result<Box<dyn Backend>>) -> Result<Backends> {
        self.ranks.clone().map(|_| open()).collect()
    }
}

/// Several ranks are joined by NCCL. One alone does not need it.
fn open_cuda(place: &RankPlacement) -> Result<Backends> {
    let gpus = match place.ranks.len() {
        1 => vec![Cuda::gpu(place.dtype, place.ranks.start)?],
        _ => Cuda::ranks(place.dtype, place.ranks.clone())?,
    };
    Ok(gpus.into_iter().map(|gpu| Box::new(gpu) as _).collect())
}

#[cfg(feature = "cubecl")]
fn open_cubecl(place: &RankPlacement) -> Result<Backends> {
    place.each_rank(|| Ok(twinfer_kernels_cubecl::open(place.dtype)?))
}

#[cfg(not(feature = "cubecl"))]
fn open_cubecl(_: &RankPlacement) -> Result<Backends> {
    Err(Error::unsupported(
        "this twinfer was built without the backend `cubecl`; build it with --features cubecl",
    ))
}

pub(crate) fn find(name: &str) -> Result<&'static BackendEntry> {
    BACKENDS
        .iter()
        .find(|entry| entry.name == name)
        .ok_or_else(|| {
            let advice = suggest(name, BACKENDS.iter().map(|entry| entry.name));
            Error::setting(
                "engine.backend",
                format!("there is no backend `{name}`; {advice}"),
            )
        })
}

impl BackendEntry {
    pub(crate) fn open_ranks(&self, place: &RankPlacement) -> Result<Backends> {
        (self.open)(place)
    }

    /// A lone rank, with the device to itself.
    pub(crate) fn open_one(&self, dtype: Dtype) -> Result<Box<dyn Backend>> {
        let place = RankPlacement {
            dtype,
            ranks: 0..1,
            total_ranks: 1,
        };
        Ok(self.open_ranks(&place)?.remove(0))
    }
}

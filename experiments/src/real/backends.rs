//! Backends by name.

use std::ops::Range;

use anyhow::{Result, bail};
use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_model::Dtype;
use twinfer_model::backend::Backend;

use crate::input::choices;

pub(crate) const BACKENDS: [&str; 5] = ["reference", "cpu", "cuda", "cuda-emulated", "cubecl"];

/// `mode` is float32, or bfloat16 for the fast mode.
pub(crate) fn open_backend(name: &str, mode: Dtype) -> Result<Box<dyn Backend>> {
    Ok(match name {
        "reference" => Box::new(Reference::default()),
        "cpu" => Box::new(Cpu::new(mode)?),
        "cuda" => Box::new(Cuda::gpu(mode, 0)?),
        "cuda-emulated" => Box::new(Cuda::emulated(mode, Emulator::default())?),
        #[cfg(feature = "cubecl")]
        "cubecl" => twinfer_kernels_cubecl::open(mode)?,
        #[cfg(not(feature = "cubecl"))]
        "cubecl" => bail!(
            "this twinfer was built without the backend `cubecl`; build it with --features cubecl"
        ),
        _ => bail!("there is no backend `{name}`; {}", choices(name, BACKENDS)),
    })
}

/// Whether each rank has a device to itself. On other backends all share one.
pub(super) fn has_own_devices(name: &str) -> bool {
    name == "cuda"
}

/// The backends of one worker, whose ranks are `devices` of the `total` that the run has.
pub(crate) fn open_ranks(
    name: &str,
    mode: Dtype,
    devices: Range<usize>,
    total: usize,
) -> Result<Vec<Box<dyn Backend>>> {
    fn boxed(backend: impl Backend + 'static) -> Box<dyn Backend> {
        Box::new(backend)
    }
    match name {
        "cuda" if devices.len() > 1 => {
            Ok(Cuda::ranks(mode, devices)?.into_iter().map(boxed).collect())
        }
        "cuda" => Ok(vec![boxed(Cuda::gpu(mode, devices.start)?)]),
        "cpu" => devices
            .map(|_| Ok(boxed(Cpu::one_of(total, mode)?)))
            .collect(),
        _ => devices.map(|_| open_backend(name, mode)).collect(),
    }
}

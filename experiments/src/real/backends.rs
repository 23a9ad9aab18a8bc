//! Backends by name.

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
        "cuda" => Box::new(Cuda::gpu(mode)?),
        "cuda-emulated" => Box::new(Cuda::emulated(mode, Emulator::default())?),
        #[cfg(feature = "cubecl")]
        "cubecl" => twinfer_kernels_cubecl::open(mode)?,
        #[cfg(not(feature = "cubecl"))]
        "cubecl" => bail!("this twinfer was built without the backend `cubecl`; build it with --features cubecl"),
        _ => bail!("there is no backend `{name}`; {}", choices(name, BACKENDS)),
    })
}

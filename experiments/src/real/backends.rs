//! Backends by name.

use anyhow::{Result, bail};
use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_model::Dtype;
use twinfer_model::backend::Backend;

use crate::input::choices;

const NAMES: [&str; 2] = ["reference", "cpu"];

/// `mode` is float32, or bfloat16 for the fast mode.
pub(crate) fn open_backend(name: &str, mode: Dtype) -> Result<Box<dyn Backend>> {
    Ok(match name {
        "reference" => Box::new(Reference::default()),
        "cpu" => Box::new(Cpu::new(mode)?),
        _ => bail!("there is no backend `{name}`; {}", choices(name, NAMES)),
    })
}

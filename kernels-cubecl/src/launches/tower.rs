//! Launches of the vision tower's operations.

use cubecl::prelude::*;
use twinfer_model::backend::{AddBias, FullAttention, LayerNorm, Result, Rotate};

use super::arguments::{grid, units};
use super::pointwise::{UNITS, unit_per_number};
use crate::device::CubeDevice;
use crate::kernels::tower as kernels;

/// Queries in a cube.
const QUERIES: usize = 64;

pub(crate) fn add_bias<R: Runtime>(device: &CubeDevice<R>, call: &AddBias) -> Result<()> {
    kernels::add_bias::launch(
        &device.client,
        unit_per_number(call.rows, call.x.width),
        units(UNITS),
        device.rows(call.x)?,
        device.array(call.bias),
        device.rows(call.out)?,
        call.x.width,
        call.then,
    );
    Ok(())
}

pub(crate) fn layer_norm<R: Runtime>(device: &CubeDevice<R>, call: &LayerNorm) -> Result<()> {
    kernels::layer_norm::launch(
        &device.client,
        grid([call.rows, 1, 1]),
        units(UNITS),
        device.rows(call.x)?,
        device.array(call.weight_and_bias),
        call.eps,
        device.rows(call.out)?,
        call.x.width,
    );
    Ok(())
}

pub(crate) fn rotate<R: Runtime>(device: &CubeDevice<R>, call: &Rotate) -> Result<()> {
    kernels::rotate_heads::launch(
        &device.client,
        unit_per_number(call.rows, call.x.width / 2),
        units(UNITS),
        device.rows(call.x)?,
        device.rows(call.angles)?,
        call.angles.width / 2,
        call.x.width / 2,
    );
    Ok(())
}

pub(crate) fn full_attention<R: Runtime>(
    device: &CubeDevice<R>,
    call: &FullAttention,
) -> Result<()> {
    kernels::tower_attention::launch(
        &device.client,
        grid([call.rows.div_ceil(QUERIES), call.heads(), 1]),
        units(QUERIES),
        device.rows(call.qkv)?,
        call.rows,
        device.rows(call.out)?,
        call.out.width,
        call.dim,
    );
    Ok(())
}

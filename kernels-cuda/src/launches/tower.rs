//! Launches of the vision tower's operations. Each is a launch by itself, so none takes a fast path.

use twinfer_model::backend::{AddBias, FullAttention, LayerNorm, Result, Rotate};

use super::launcher::Launcher;
use crate::arguments::{DeviceView, arguments};
use crate::device::KernelLaunch;
use crate::format::WORD_BYTES;
use crate::hardware::WARP_SIZE;
use crate::sources::Module;

const THREADS: usize = 128;
/// The queries in a block of `tower_attention.cu`, and the keys and values in its shared memory.
const QUERIES: usize = 32;
const KEYS: usize = 32;

fn row_module(out: DeviceView) -> Module {
    Module::new("tower.cu", &[("OUT", out.format.code())], 0)
}

pub(super) fn add_bias(launcher: &Launcher, call: &AddBias) -> Result<KernelLaunch> {
    let x = launcher.float_view(call.x)?;
    let out = launcher.view(call.out)?;
    Ok(KernelLaunch::new(
        row_module(out),
        "add_bias",
        [call.rows, x.width.div_ceil(THREADS), 1],
        THREADS,
        &arguments![x, launcher.address(call.bias), call.then as usize, out],
    ))
}

pub(super) fn layer_norm(launcher: &Launcher, call: &LayerNorm) -> Result<KernelLaunch> {
    let x = launcher.float_view(call.x)?;
    let out = launcher.activations(call.out)?;
    Ok(KernelLaunch::new(
        row_module(out),
        "layer_norm",
        [call.rows, 1, 1],
        WARP_SIZE,
        &arguments![x, launcher.address(call.weight_and_bias), call.eps, out],
    ))
}

pub(super) fn rotate(launcher: &Launcher, call: &Rotate) -> Result<KernelLaunch> {
    let x = launcher.float_view(call.x)?;
    Ok(KernelLaunch::new(
        row_module(x),
        "rotate_heads",
        [call.rows, (x.width / 2).div_ceil(THREADS), 1],
        THREADS,
        &arguments![x, launcher.float_view(call.angles)?],
    ))
}

pub(super) fn full_attention(launcher: &Launcher, call: &FullAttention) -> Result<KernelLaunch> {
    let qkv = launcher.float_view(call.qkv)?;
    let out = launcher.activations(call.out)?;
    let macros = [("DIM", call.dim), ("OUT", out.format.code())];
    let shared_bytes = 2 * KEYS * call.dim * WORD_BYTES;
    Ok(KernelLaunch::new(
        Module::new("tower_attention.cu", &macros, shared_bytes),
        "tower_attention",
        [call.rows.div_ceil(QUERIES), call.heads(), 1],
        THREADS,
        &arguments![qkv, call.rows, out],
    ))
}

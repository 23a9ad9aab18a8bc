//! Launches of the operations that pass over each row once.

use cubecl::prelude::*;
use twinfer_model::backend::{Argmax, Column, Embed, Gate, GatedNorm, Norm, Result, Select, View};

use super::launch::{FloatArray, WordArray, contiguous, launch, require_float32};
use crate::device::{CubeDevice, WordBuffer};
use crate::kernels::common::FloatRows;
use crate::kernels::gemm::DEPTH;
use crate::kernels::packing::Packing;
use crate::kernels::pointwise as kernels;

/// Units in a cube, for the kernels that have no count of their own below.
const UNITS: usize = 128;
const GATED_NORM_UNITS: usize = 64;
const ARGMAX_UNITS: usize = 256;
const COPY_UNITS: usize = 256;
/// A copy's cubes are laid out in rows of this many, since one axis of a grid may be too short for a large buffer.
const COPY_GRID_WIDTH: usize = 1024;

/// A grid with a unit for each number of `rows` rows of `width`.
fn unit_per_number(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(UNITS), 1]
}

/// Overwrites `to` from `first_word` on.
pub(crate) fn copy<R: Runtime>(
    device: &CubeDevice<R>,
    from: &WordBuffer,
    to: &WordBuffer,
    first_word: usize,
) {
    copy_or_clear(device, Some(from), to, first_word);
}

/// Fills `buffer` with zeros.
pub(crate) fn clear<R: Runtime>(device: &CubeDevice<R>, buffer: &WordBuffer) {
    copy_or_clear(device, None, buffer, 0);
}

fn copy_or_clear<R: Runtime>(
    device: &CubeDevice<R>,
    from: Option<&WordBuffer>,
    to: &WordBuffer,
    first_word: usize,
) {
    let clears = from.is_none();
    // A clear still needs some array in the place of its source.
    let from = from.unwrap_or(to);
    let cubes = from.words.div_ceil(COPY_UNITS);
    let grid = [
        cubes.min(COPY_GRID_WIDTH),
        cubes.div_ceil(COPY_GRID_WIDTH),
        1,
    ];
    launch!(
        device,
        kernels::copy::Copy<R>,
        grid,
        COPY_UNITS,
        [
            WordArray = from.array(),
            WordArray = to.array(),
            usize = first_word,
            usize = from.words
        ],
        clears
    );
}

/// The rows that a gather picks from.
struct GatherSource<'a> {
    buffer: &'a WordBuffer,
    packing: Packing,
    first_word: usize,
    /// Words from one row to the next.
    pitch: usize,
    /// An index past this gives zeros.
    rows: usize,
}

pub(super) fn embed<R: Runtime>(device: &CubeDevice<R>, call: &Embed) -> Result<()> {
    let packing = Packing::of_embedding(call.table.shape.dtype())?;
    let table = GatherSource {
        buffer: &device.matrices[call.table.id].numbers,
        packing,
        first_word: 0,
        pitch: call.out.width.next_multiple_of(DEPTH) / packing.per_word(),
        rows: call.table.shape.rows,
    };
    gather(device, table, call.tokens, call.out, call.rows)
}

pub(super) fn select<R: Runtime>(device: &CubeDevice<R>, call: &Select) -> Result<()> {
    require_float32(call.x)?;
    let source = GatherSource {
        buffer: &device.buffers[call.x.buffer.0],
        packing: Packing::F32,
        first_word: call.x.offset,
        pitch: call.x.stride,
        rows: u32::MAX as usize,
    };
    gather(device, source, call.indices, call.out, call.rows)
}

fn gather<R: Runtime>(
    device: &CubeDevice<R>,
    source: GatherSource,
    indices: Column,
    out: View,
    rows: usize,
) -> Result<()> {
    let width = out.width;
    let out = device.rows(out)?;
    launch!(
        device,
        kernels::gather::Gather<R>,
        unit_per_number(rows, width),
        UNITS,
        [
            WordArray = source.buffer.array(),
            usize = source.first_word,
            usize = source.pitch,
            usize = source.rows,
            WordArray = device.array(indices.buffer),
            usize = indices.offset,
            usize = indices.stride,
            FloatRows = out,
            usize = width
        ],
        source.packing
    );
    Ok(())
}

pub(super) fn norm<R: Runtime>(device: &CubeDevice<R>, call: &Norm) -> Result<()> {
    let x = device.rows(call.x)?;
    let residual = device.rows(call.residual)?;
    let out = device.rows(call.out)?;
    launch!(
        device,
        kernels::add_norm::AddNorm<R>,
        [call.rows, 1, 1],
        UNITS,
        [
            FloatRows = x,
            FloatRows = residual,
            FloatArray = device.array(call.weight),
            f32 = call.eps,
            FloatRows = out,
            usize = call.x.width
        ],
        call.first
    );
    Ok(())
}

pub(super) fn gated_norm<R: Runtime>(device: &CubeDevice<R>, call: &GatedNorm) -> Result<()> {
    let x = device.rows(call.x)?;
    let gate = device.rows(call.gate)?;
    let out = device.rows(call.out)?;
    let heads = call.x.width / call.dim;
    launch!(
        device,
        kernels::gated_norm::GatedNorm<R>,
        [call.rows, heads, 1],
        GATED_NORM_UNITS,
        [
            FloatRows = x,
            FloatRows = gate,
            FloatArray = device.array(call.weight),
            f32 = call.eps,
            FloatRows = out,
            usize = call.dim
        ]
    );
    Ok(())
}

pub(super) fn gate<R: Runtime>(device: &CubeDevice<R>, call: &Gate) -> Result<()> {
    let x = device.rows(call.x)?;
    let gate = device.rows(call.gate)?;
    let out = device.rows(call.out)?;
    let width = call.out.width;
    launch!(
        device,
        kernels::gate::Gate<R>,
        unit_per_number(call.rows, width),
        UNITS,
        [
            FloatRows = x,
            FloatRows = gate,
            FloatRows = out,
            usize = width
        ],
        call.gating
    );
    Ok(())
}

pub(super) fn argmax<R: Runtime>(device: &CubeDevice<R>, call: &Argmax) -> Result<()> {
    let logits = device.rows(call.logits)?;
    launch!(
        device,
        kernels::argmax::Argmax<R>,
        [call.rows, 1, 1],
        ARGMAX_UNITS,
        [
            FloatRows = logits,
            WordArray = device.array(call.out),
            usize = call.logits.width
        ]
    );
    Ok(())
}

/// Adds up the `parts` rows of `x` that belong to each row of `out`, under `weights`.
pub(super) fn combine<R: Runtime>(
    device: &CubeDevice<R>,
    x: &WordBuffer,
    weights: &WordBuffer,
    parts: usize,
    out: View,
    rows: usize,
) -> Result<()> {
    let width = out.width;
    let out = device.rows(out)?;
    launch!(
        device,
        kernels::combine::Combine<R>,
        unit_per_number(rows, width),
        UNITS,
        [
            FloatRows = contiguous(x, width),
            FloatArray = weights.array(),
            usize = parts,
            FloatRows = out,
            usize = width
        ]
    );
    Ok(())
}

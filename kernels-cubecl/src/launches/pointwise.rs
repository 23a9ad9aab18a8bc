//! Launches of the operations that pass over each row once.

use cubecl::prelude::*;
use twinfer_model::backend::{Argmax, Column, Embed, Gate, GatedNorm, Norm, Result, Select, View};

use super::arguments::{DeviceRows, grid, units};
use crate::device::{CubeDevice, WordBuffer};
use crate::kernels::blocks;
use crate::kernels::packing::Packing;
use crate::kernels::pointwise as kernels;
use crate::kernels::tiles::PADDED_COLUMNS;

/// Units in a cube, for the kernels that have no count of their own below.
pub(super) const UNITS: usize = 128;
const GATED_NORM_UNITS: usize = 64;
const ARGMAX_UNITS: usize = 256;
const COPY_UNITS: usize = 256;
/// A copy's cubes are laid out in rows of this many, since one axis of a grid may be too short for a large buffer.
const COPY_GRID_WIDTH: usize = 1024;

/// A grid with a unit for each number of `rows` rows of `width`.
pub(super) fn unit_per_number(rows: usize, width: usize) -> CubeCount {
    grid([rows, width.div_ceil(UNITS), 1])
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
    let count = from.words.div_ceil(COPY_UNITS * kernels::COPIED_WORDS);
    let cubes = grid([
        count.min(COPY_GRID_WIDTH),
        count.div_ceil(COPY_GRID_WIDTH),
        1,
    ]);
    kernels::copy::launch(
        &device.client,
        cubes,
        units(COPY_UNITS),
        from.array(),
        to.array(),
        first_word,
        from.words,
        clears,
    );
}

/// The rows that a gather picks from.
struct GatherSource<'a> {
    buffer: &'a WordBuffer,
    packing: Packing,
    /// Numbers before the first row.
    offset: usize,
    /// Numbers from one row to the next.
    pitch: usize,
    /// An index past this gives zeros.
    rows: usize,
}

pub(super) fn embed<R: Runtime>(device: &CubeDevice<R>, call: &Embed) -> Result<()> {
    if device.is_quantized(call.table) {
        return embed_blocks(device, call);
    }
    let packing = Packing::of_embedding(call.table.shape.dtype())?;
    let table = GatherSource {
        buffer: &device.matrices[call.table.id].numbers,
        packing,
        offset: 0,
        pitch: call.out.width.next_multiple_of(PADDED_COLUMNS),
        rows: call.table.shape.rows,
    };
    gather(device, table, call.tokens, call.out, call.rows)
}

fn embed_blocks<R: Runtime>(device: &CubeDevice<R>, call: &Embed) -> Result<()> {
    let table = &device.matrices[call.table.id];
    blocks::embed_blocks::launch(
        &device.client,
        unit_per_number(call.rows, call.out.width),
        units(UNITS),
        table.numbers.array(),
        table.scales.array(),
        call.table.shape.rows,
        device.array(call.tokens.buffer),
        call.tokens.offset,
        call.tokens.stride,
        device.rows(call.out)?,
        call.out.width,
    );
    Ok(())
}

pub(super) fn select<R: Runtime>(device: &CubeDevice<R>, call: &Select) -> Result<()> {
    let x = device.view(call.x)?;
    let source = GatherSource {
        buffer: &x.buffer,
        packing: x.packing,
        offset: x.offset,
        pitch: x.stride,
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
    kernels::gather::launch(
        &device.client,
        unit_per_number(rows, width),
        units(UNITS),
        source.buffer.array(),
        source.offset,
        source.pitch,
        source.rows,
        device.array(indices.buffer),
        indices.offset,
        indices.stride,
        out,
        width,
        source.packing,
    );
    Ok(())
}

pub(super) fn norm<R: Runtime>(device: &CubeDevice<R>, call: &Norm) -> Result<()> {
    let x = device.rows(call.x)?;
    let residual = device.rows(call.residual)?;
    let out = device.rows(call.out)?;
    kernels::add_norm::launch(
        &device.client,
        grid([call.rows, 1, 1]),
        units(UNITS),
        x,
        residual,
        device.array(call.weight),
        call.eps,
        out,
        call.x.width,
        call.first,
    );
    Ok(())
}

pub(super) fn gated_norm<R: Runtime>(device: &CubeDevice<R>, call: &GatedNorm) -> Result<()> {
    let x = device.rows(call.x)?;
    let gate = device.rows(call.gate)?;
    let out = device.rows(call.out)?;
    let heads = call.x.width / call.dim;
    kernels::gated_norm::launch(
        &device.client,
        grid([call.rows, heads, 1]),
        units(GATED_NORM_UNITS),
        x,
        gate,
        device.array(call.weight),
        call.eps,
        out,
        call.dim,
    );
    Ok(())
}

pub(super) fn gate<R: Runtime>(device: &CubeDevice<R>, call: &Gate) -> Result<()> {
    let x = device.rows(call.x)?;
    let gate = device.rows(call.gate)?;
    let out = device.rows(call.out)?;
    let width = call.out.width;
    kernels::gate::launch(
        &device.client,
        unit_per_number(call.rows, width),
        units(UNITS),
        x,
        gate,
        out,
        width,
        call.gating,
    );
    Ok(())
}

pub(super) fn argmax<R: Runtime>(device: &CubeDevice<R>, call: &Argmax) -> Result<()> {
    let logits = device.rows(call.logits)?;
    kernels::argmax::launch(
        &device.client,
        grid([call.rows, 1, 1]),
        units(ARGMAX_UNITS),
        logits,
        device.array(call.out),
        call.logits.width,
    );
    Ok(())
}

/// Adds up the `parts` rows of `x` that belong to each row of `out`, under `weights`.
pub(super) fn combine<R: Runtime>(
    device: &CubeDevice<R>,
    x: &DeviceRows,
    weights: &WordBuffer,
    parts: usize,
    out: View,
    rows: usize,
) -> Result<()> {
    let width = out.width;
    let out = device.rows(out)?;
    kernels::combine::launch(
        &device.client,
        unit_per_number(rows, width),
        units(UNITS),
        x.rows(),
        weights.array(),
        parts,
        out,
        width,
    );
    Ok(())
}

/// Adds up the `splits` of a product. If `partials` is twice as wide as `out`, it has gates and then ups.
pub(super) fn sum_splits<R: Runtime>(
    device: &CubeDevice<R>,
    partials: &DeviceRows,
    splits: usize,
    out: &DeviceRows,
    rows: usize,
) {
    let is_gated = partials.width == 2 * out.width;
    kernels::sum_splits::launch(
        &device.client,
        unit_per_number(rows, out.width),
        units(UNITS),
        partials.rows(),
        splits,
        out.rows(),
        out.width,
        is_gated,
    );
}

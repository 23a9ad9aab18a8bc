//! A panel times activations in float32. Each block is widened into a scratch that stays in L1.

use twinfer_model::quantized::layout::{
    BLOCK_COLUMNS, BLOCK_QUADS, BlockLayout, Codes, FloatType, PANEL_ROWS, PLANE_BYTES,
    QUAD_COLUMNS,
};

use super::PanelSums;
use super::factors::{BlockFactors, SpanScales};
use super::integer::unpack_quad;
use super::words::{Portable, RowFloats, Words};
use crate::tuned::math::{Strided, add_product};
use crate::tuned::simd::Lanes;

/// As `[column][row]`.
type BlockWeights = [RowFloats; BLOCK_COLUMNS];

/// Adds to `sums`. `inputs` has a row for each, as wide as the panel.
#[inline(always)]
pub(super) fn multiply_panel<L: Lanes>(
    layout: BlockLayout,
    panel: &[u8],
    inputs: &[f32],
    sums: &mut [PanelSums],
) {
    let width = inputs.len() / sums.len();
    let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
    let mut weights = [[0.0; PANEL_ROWS]; BLOCK_COLUMNS];
    let mut first_column = 0;
    for span in panel.chunks_exact(layout.span_bytes()) {
        let (header, blocks) = span.split_at(layout.header_bytes());
        let scales = SpanScales::read(&layout, header, 0);
        for block in blocks.chunks_exact(layout.block_bytes()) {
            let (planes, _) = block[layout.block_scale_bytes()..].as_chunks();
            match layout.codes {
                Codes::Float(float) => widen_floats(float, planes, &mut weights),
                _ => {
                    let factors = scales.factors(layout.scaling, block, 0.0);
                    widen_codes(&layout, planes, &factors, &mut weights);
                }
            }
            let x = Strided::rows(&inputs[first_column..], width);
            add_product::<L>(sums, x, weights.as_flattened(), PANEL_ROWS);
            first_column += BLOCK_COLUMNS;
        }
    }
}

#[inline(always)]
fn widen_floats(float: FloatType, planes: &[[u8; PLANE_BYTES]], out: &mut BlockWeights) {
    let per_plane = size_of::<u32>() / float.width();
    for (column, out) in out.iter_mut().enumerate() {
        let words = Portable::load(&planes[column / per_plane]).0;
        let shift = column % per_plane * 8 * float.width();
        for (out, word) in out.iter_mut().zip(words) {
            *out = float.value(word >> shift);
        }
    }
}

#[inline(always)]
fn widen_codes(
    layout: &BlockLayout,
    planes: &[[u8; PLANE_BYTES]],
    factors: &BlockFactors<Portable>,
    out: &mut BlockWeights,
) {
    let zero_code = layout.zero_code();
    for quad in 0..BLOCK_QUADS {
        let words = unpack_quad::<Portable>(planes, 0, quad, layout.codes.bits()).0;
        let (scales, offsets) = match layout.scaling.has_halves() {
            true if quad >= BLOCK_QUADS / 2 => (&factors.second, &[0.0; PANEL_ROWS]),
            true => (&factors.first, &[0.0; PANEL_ROWS]),
            false => (&factors.first, &factors.second),
        };
        for byte in 0..QUAD_COLUMNS {
            let out = &mut out[quad * QUAD_COLUMNS + byte];
            for (row, out) in out.iter_mut().enumerate() {
                let code = (words[row] >> (8 * byte) & 0xff) as i32;
                let level = match layout.codes.levels() {
                    Some(levels) => levels[code as usize % levels.len()].into(),
                    None => code - zero_code,
                };
                *out = scales[row] * level as f32 - offsets[row];
            }
        }
    }
}

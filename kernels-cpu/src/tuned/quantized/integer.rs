//! A panel times activations that are rounded to 8 bits.
//!
//! A vector has one quad of codes for each of some rows, so a dot-product instruction takes it with one token's quad of
//! activations and no lanes are ever summed. A block is unpacked into registers once, and all tokens then pass by it.

use twinfer_model::quantized::layout::{
    BlockLayout, Codes, EACH_BYTE, NIBBLE_PLANES, PANEL_ROWS, PLANE_BYTES, top_bits_of,
};

use super::PanelSums;
use super::factors::{BlockFactors, SpanScales};
use super::inputs::{HALF_BLOCK_ZERO_CODE, RoundedBlock};
use super::words::Words;
use crate::tuned::simd::{LINE_BYTES, prefetch_into_l1};

/// How far ahead of the block at hand weights are fetched.
const PREFETCH_BYTES: usize = 4096;
/// The code of level 0 once IQ4's levels are looked up, which take all eight bits.
const NONLINEAR_ZERO_CODE: i32 = 128;

/// Adds to `sums`. `inputs` has each block's activations for each of those rows.
#[inline(always)]
pub(super) fn multiply_panel<W: Words>(
    layout: BlockLayout,
    panel: &[u8],
    inputs: &[RoundedBlock],
    sums: &mut [PanelSums],
) {
    // Each arm compiles the kernel for one kind of codes.
    macro_rules! with_codes {
        ($codes:expr) => {{
            let layout = BlockLayout {
                codes: $codes,
                ..layout
            };
            multiply_blocks::<W>(layout, panel, inputs, sums)
        }};
    }
    match layout.codes {
        Codes::Integer(4) => with_codes!(Codes::Integer(4)),
        Codes::Integer(5) => with_codes!(Codes::Integer(5)),
        Codes::Integer(6) => with_codes!(Codes::Integer(6)),
        Codes::Integer(8) => with_codes!(Codes::Integer(8)),
        Codes::Nonlinear => with_codes!(Codes::Nonlinear),
        Codes::Fp4 => with_codes!(Codes::Fp4),
        Codes::Integer(_) | Codes::Float(_) => unreachable!("no integer kernel takes {layout:?}"),
    }
}

/// The quads of half a block.
type HalfBlock<T> = [T; NIBBLE_PLANES];

/// How codes become the unsigned bytes that dot products take.
struct Unpacking {
    stored_bits: usize,
    /// Each code's byte, if that is not the code itself.
    table: Option<[u8; 16]>,
    /// The bits that those bytes use.
    bits: usize,
    /// The byte of level 0.
    zero_code: i32,
}

impl Unpacking {
    #[inline(always)]
    fn of(layout: &BlockLayout) -> Self {
        let (bits, zero_code) = match layout.codes {
            Codes::Nonlinear => (8, NONLINEAR_ZERO_CODE),
            Codes::Fp4 => (6, HALF_BLOCK_ZERO_CODE),
            codes => (codes.bits(), layout.zero_code()),
        };
        let biased = |levels: &[i8; 16]| levels.map(|level| (i32::from(level) + zero_code) as u8);
        Self {
            stored_bits: layout.codes.bits(),
            table: layout.codes.levels().map(biased),
            bits,
            zero_code,
        }
    }

    /// Half `half` of a block, for the rows from `first_row` on.
    #[inline(always)]
    fn half<W: Words>(
        &self,
        planes: &[[u8; PLANE_BYTES]],
        first_row: usize,
        half: usize,
    ) -> HalfBlock<W> {
        let first = half * NIBBLE_PLANES;
        [
            self.quad(planes, first_row, first),
            self.quad(planes, first_row, first + 1),
            self.quad(planes, first_row, first + 2),
            self.quad(planes, first_row, first + 3),
        ]
    }

    #[inline(always)]
    fn quad<W: Words>(&self, planes: &[[u8; PLANE_BYTES]], first_row: usize, quad: usize) -> W {
        let codes: W = unpack_quad(planes, first_row, quad, self.stored_bits);
        match &self.table {
            Some(table) => codes.look_up(table),
            None => codes,
        }
    }
}

/// One quad's codes of so many `bits`, a byte each, for the rows from `first_row` on.
#[inline(always)]
pub(super) fn unpack_quad<W: Words>(
    planes: &[[u8; PLANE_BYTES]],
    first_row: usize,
    quad: usize,
    bits: usize,
) -> W {
    let first_byte = first_row * size_of::<u32>();
    if bits == 8 {
        return W::load(&planes[quad][first_byte..]);
    }
    let nibbles = W::load(&planes[quad % NIBBLE_PLANES][first_byte..]);
    let low = nibbles
        .shift_right(4 * (quad / NIBBLE_PLANES) as u32)
        .and(W::splat(0x0f * EACH_BYTE));
    if bits == 4 {
        return low;
    }
    let (plane, shift, mask) = top_bits_of(quad, bits);
    let top = W::load(&planes[plane][first_byte..]);
    let above_nibble = match shift.checked_sub(4) {
        Some(excess) => top.shift_right(excess),
        None => top.shift_left(4 - shift),
    };
    low.or(above_nibble.and(W::splat(mask << 4)))
}

#[inline(always)]
fn multiply_blocks<W: Words>(
    layout: BlockLayout,
    panel: &[u8],
    inputs: &[RoundedBlock],
    sums: &mut [PanelSums],
) {
    let unpacking = Unpacking::of(&layout);
    let has_halves = layout.scaling.has_halves();
    let header_bytes = layout.header_bytes();
    let scale_bytes = layout.block_scale_bytes();
    let plane_bytes = unpacking.stored_bits * PLANE_BYTES;
    let block_bytes = scale_bytes + plane_bytes;
    let mut panel = panel;
    let mut inputs = inputs;
    while !panel.is_empty() {
        let header = take(&mut panel, header_bytes);
        let span_blocks = take(&mut panel, layout.span * block_bytes);
        let span_inputs = take(&mut inputs, layout.span * sums.len());
        prefetch_ahead_of(header, header_bytes);
        for pass in 0..PANEL_ROWS / W::ROWS {
            let first_row = pass * W::ROWS;
            let scales = SpanScales::<W>::read(&layout, header, first_row);
            let mut blocks = span_blocks;
            let mut inputs = span_inputs;
            for _ in 0..layout.span {
                let block = take(&mut blocks, block_bytes);
                let share = (LINE_BYTES + plane_bytes) * W::ROWS / PANEL_ROWS;
                prefetch_ahead_of(&block[pass * share..], share);
                let (planes, _) = block[scale_bytes..][..plane_bytes].as_chunks();
                let block = UnpackedBlock {
                    first_row,
                    bits: unpacking.bits,
                    left: unpacking.half(planes, first_row, 0),
                    right: unpacking.half(planes, first_row, 1),
                    factors: scales.factors(layout.scaling, block, unpacking.zero_code as f32),
                };
                let inputs = take(&mut inputs, sums.len());
                if has_halves {
                    block.add_by_halves(inputs, sums);
                } else {
                    block.add_whole(inputs, sums);
                }
            }
        }
    }
}

/// Cuts the first `count` items off.
#[inline(always)]
fn take<'a, T>(items: &mut &'a [T], count: usize) -> &'a [T] {
    items.split_off(..count).expect("a panel has whole blocks")
}

/// The panels of a band follow each other, so this runs on into the next.
#[inline(always)]
fn prefetch_ahead_of(bytes: &[u8], count: usize) {
    for line in 0..count.div_ceil(LINE_BYTES) {
        prefetch_into_l1(
            bytes
                .as_ptr()
                .wrapping_add(PREFETCH_BYTES + line * LINE_BYTES),
        );
    }
}

/// Some rows of a block, in registers.
struct UnpackedBlock<W: Words> {
    first_row: usize,
    bits: usize,
    left: HalfBlock<W>,
    right: HalfBlock<W>,
    factors: BlockFactors<W>,
}

impl<W: Words> UnpackedBlock<W> {
    /// For a scale and an offset.
    #[inline(always)]
    fn add_whole(&self, inputs: &[RoundedBlock], sums: &mut [PanelSums]) {
        let BlockFactors {
            first: scales,
            second: offsets,
        } = self.factors;
        for token in 0..sums.len() {
            let input = &inputs[token];
            let sums = &mut sums[token].0[self.first_row..];
            let left = W::splat(0).add_dots(&self.left, &input.halves[0], self.bits);
            let dot = left.add_dots(&self.right, &input.halves[1], self.bits);
            let scale = W::multiply(scales, W::splat_float(input.scale));
            let sum = W::subtract_product(W::load_floats(sums), offsets, W::splat_float(input.sum));
            W::store_floats(W::add_product(sum, dot.to_floats(), scale), sums);
        }
    }

    /// For a scale to each half.
    #[inline(always)]
    fn add_by_halves(&self, inputs: &[RoundedBlock], sums: &mut [PanelSums]) {
        for token in 0..sums.len() {
            let input = &inputs[token];
            let sums = &mut sums[token].0[self.first_row..];
            let left =
                W::splat(input.corrections[0]).add_dots(&self.left, &input.halves[0], self.bits);
            let right =
                W::splat(input.corrections[1]).add_dots(&self.right, &input.halves[1], self.bits);
            let left = W::multiply(left.to_floats(), self.factors.first);
            let both = W::add_product(left, right.to_floats(), self.factors.second);
            let sum = W::add_product(W::load_floats(sums), both, W::splat_float(input.scale));
            W::store_floats(sum, sums);
        }
    }
}

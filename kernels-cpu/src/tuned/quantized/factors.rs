//! A block's scales and offsets, for some rows of a panel at once.

use twinfer_model::numbers::from_e4m3;
use twinfer_model::quantized::layout::{BlockLayout, FloatType, PANEL_ROWS, Scaling};

use super::words::Words;

/// The `d` and `m` of a span.
pub(super) struct SpanScales<W: Words> {
    first_row: usize,
    d: W::Floats,
    m: W::Floats,
}

/// They give `weight = first * code - second`. If each half of the block has a scale, they are those two scales.
pub(super) struct BlockFactors<W: Words> {
    pub(super) first: W::Floats,
    pub(super) second: W::Floats,
}

impl<W: Words> SpanScales<W> {
    /// Those of the rows from `first_row` on.
    #[inline(always)]
    pub(super) fn read(layout: &BlockLayout, header: &[u8], first_row: usize) -> Self {
        let mut scales = Self {
            first_row,
            d: W::splat_float(0.0),
            m: W::splat_float(0.0),
        };
        if layout.scaling != Scaling::None {
            scales.d = floats::<W>(layout.scale_type, header, first_row);
        }
        if layout.scaling.has_offset() {
            scales.m = floats::<W>(layout.scale_type, header, PANEL_ROWS + first_row);
        }
        scales
    }

    /// Those of a `block` whose level 0 has `zero_code`.
    #[inline(always)]
    pub(super) fn factors(
        &self,
        scaling: Scaling,
        block: &[u8],
        zero_code: f32,
    ) -> BlockFactors<W> {
        let Self { d, m, first_row } = *self;
        let s = &block[first_row..];
        let t = &block[PANEL_ROWS + first_row..];
        let zero = W::splat_float(zero_code);
        let (first, second) = match scaling {
            Scaling::None | Scaling::Span => (d, W::multiply(d, zero)),
            Scaling::SpanWithMinimum => (d, m),
            Scaling::SpanWithZeroPoint => (d, W::multiply(d, m)),
            Scaling::Block => {
                let scales = times_signed::<W>(d, s);
                (scales, W::multiply(scales, zero))
            }
            Scaling::BlockWithMinimum => (times_signed::<W>(d, s), times_signed::<W>(m, t)),
            Scaling::HalfBlock => (times_signed::<W>(d, s), times_signed::<W>(d, t)),
            Scaling::HalfBlockE4m3 => (times_e4m3::<W>(d, s), times_e4m3::<W>(d, t)),
        };
        BlockFactors { first, second }
    }
}

/// The numbers of `bytes` from `first` on.
#[inline(always)]
fn floats<W: Words>(float: FloatType, bytes: &[u8], first: usize) -> W::Floats {
    let bytes = &bytes[first * float.width()..];
    match float {
        FloatType::F16 => W::load_f16(bytes),
        FloatType::Bf16 => W::load_halves(bytes).shift_left(u16::BITS).as_floats(),
        FloatType::F32 => W::load(bytes).as_floats(),
    }
}

#[inline(always)]
fn times_signed<W: Words>(factors: W::Floats, bytes: &[u8]) -> W::Floats {
    W::multiply(factors, W::load_signed_bytes(bytes).to_floats())
}

#[inline(always)]
fn times_e4m3<W: Words>(factors: W::Floats, bytes: &[u8]) -> W::Floats {
    let bytes = &bytes[..W::ROWS];
    let mut values = [0.0; PANEL_ROWS];
    for row in 0..W::ROWS {
        values[row] = from_e4m3(bytes[row]);
    }
    W::multiply(factors, W::load_floats(&values))
}

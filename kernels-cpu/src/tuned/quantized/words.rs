//! The integer vectors of each instruction set. A kernel is written once over [`Words`], and [`with_words!`] compiles it
//! for each.

use twinfer_model::quantized::layout::{FloatType, PANEL_ROWS};

/// A number for each row of a panel.
pub(super) type RowFloats = [f32; PANEL_ROWS];

/// Evaluates `$body` with the instructions of `$isa` enabled, and `$words` naming its vector type. Whatever the body
/// calls must be `#[inline(always)]` to share them.
macro_rules! with_words {
    ($isa:expr, $words:ident => $body:expr) => {{
        use $crate::tuned::quantized::words;
        use $crate::tuned::simd::{self, IsaLevel};
        match ($isa.level(), $isa.has_vnni()) {
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx512Bf16 | IsaLevel::Avx512, true) => {
                type $words = words::x86::Avx512<true>;
                simd::x86::avx512_vnni(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx512Bf16 | IsaLevel::Avx512, false) => {
                type $words = words::x86::Avx512<false>;
                simd::x86::avx512(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx2, true) => {
                type $words = words::x86::Avx2<true>;
                simd::x86::avx2_vnni(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx2, false) => {
                type $words = words::x86::Avx2<false>;
                simd::x86::avx2(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }
            (IsaLevel::Portable, _) => {
                type $words = words::Portable;
                $body
            }
        }
    }};
}
pub(super) use with_words;

/// A 32-bit word for each of some rows, in registers. Only [`with_words!`] names the x86 types, so their instructions
/// exist where they run. Methods that take a slice use its start.
pub(super) trait Words: Copy {
    /// As many as the registers hold a block of.
    const ROWS: usize;
    /// A float for each of the same rows.
    type Floats: Copy;

    fn load(bytes: &[u8]) -> Self;
    /// Widens 16-bit numbers.
    fn load_halves(bytes: &[u8]) -> Self;
    fn load_signed_bytes(bytes: &[u8]) -> Self;
    fn splat(word: u32) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    /// Replaces each byte, which is below 16.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Adds the dot product of each of `codes`, four unsigned bytes of so many `bits`, with the signed ones of its input.
    fn add_dots<const N: usize>(self, codes: &[Self; N], inputs: &[u32; N], bits: usize) -> Self;
    /// Of signed words.
    fn to_floats(self) -> Self::Floats;
    /// The floats that have these bits.
    fn as_floats(self) -> Self::Floats;

    fn load_f16(bytes: &[u8]) -> Self::Floats;
    fn load_floats(values: &[f32]) -> Self::Floats;
    fn store_floats(floats: Self::Floats, out: &mut [f32]);
    fn splat_float(value: f32) -> Self::Floats;
    fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn add_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn subtract_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
}

/// Plain loops, for the compiler to vectorise.
#[derive(Clone, Copy)]
pub(super) struct Portable(pub(super) [u32; PANEL_ROWS]);

/// Sets each of `values` to `$value`, in which `$row` is its index.
macro_rules! for_each_row {
    ($values:expr, $row:ident => $value:expr) => {{
        let mut values = $values;
        for $row in 0..PANEL_ROWS {
            values[$row] = $value;
        }
        values
    }};
}

impl Words for Portable {
    const ROWS: usize = PANEL_ROWS;
    type Floats = RowFloats;

    #[inline(always)]
    fn load(bytes: &[u8]) -> Self {
        Self(bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()]))
    }

    #[inline(always)]
    fn load_halves(bytes: &[u8]) -> Self {
        let halves: [u16; PANEL_ROWS] = bytemuck::pod_read_unaligned(&bytes[..2 * PANEL_ROWS]);
        Self(for_each_row!([0; PANEL_ROWS], row => halves[row].into()))
    }

    #[inline(always)]
    fn load_signed_bytes(bytes: &[u8]) -> Self {
        let bytes = &bytes[..PANEL_ROWS];
        Self(
            for_each_row!([0; PANEL_ROWS], row => i32::from(bytes[row].cast_signed()).cast_unsigned()),
        )
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self([word; PANEL_ROWS])
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self(for_each_row!(self.0, row => self.0[row] & other.0[row]))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(for_each_row!(self.0, row => self.0[row] | other.0[row]))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(for_each_row!(self.0, row => self.0[row] << bits))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(for_each_row!(self.0, row => self.0[row] >> bits))
    }

    #[inline(always)]
    fn look_up(mut self, table: &[u8; 16]) -> Self {
        for code in bytemuck::bytes_of_mut(&mut self.0) {
            *code = table[usize::from(*code) % table.len()];
        }
        self
    }

    #[inline(always)]
    fn add_dots<const N: usize>(mut self, codes: &[Self; N], inputs: &[u32; N], _: usize) -> Self {
        for (codes, input) in codes.iter().zip(inputs) {
            let input = input.to_le_bytes();
            for (sum, word) in self.0.iter_mut().zip(codes.0) {
                for (byte, input) in input.into_iter().enumerate() {
                    let code = (word >> (8 * byte) & 0xff).cast_signed();
                    *sum = sum.wrapping_add_signed(code * i32::from(input.cast_signed()));
                }
            }
        }
        self
    }

    #[inline(always)]
    fn to_floats(self) -> RowFloats {
        for_each_row!([0.0; PANEL_ROWS], row => self.0[row].cast_signed() as f32)
    }

    #[inline(always)]
    fn load_floats(values: &[f32]) -> RowFloats {
        *values.first_chunk().expect("there is one for each row")
    }

    #[inline(always)]
    fn store_floats(floats: RowFloats, out: &mut [f32]) {
        out[..PANEL_ROWS].copy_from_slice(&floats);
    }

    #[inline(always)]
    fn splat_float(value: f32) -> RowFloats {
        [value; PANEL_ROWS]
    }

    #[inline(always)]
    fn multiply(a: RowFloats, b: RowFloats) -> RowFloats {
        for_each_row!(a, row => a[row] * b[row])
    }

    #[inline(always)]
    fn add_product(sum: RowFloats, a: RowFloats, b: RowFloats) -> RowFloats {
        for_each_row!(sum, row => sum[row] + a[row] * b[row])
    }

    #[inline(always)]
    fn subtract_product(sum: RowFloats, a: RowFloats, b: RowFloats) -> RowFloats {
        for_each_row!(sum, row => sum[row] - a[row] * b[row])
    }

    #[inline(always)]
    fn as_floats(self) -> RowFloats {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    fn load_f16(bytes: &[u8]) -> RowFloats {
        let halves = Self::load_halves(bytes).0;
        for_each_row!([0.0; PANEL_ROWS], row => FloatType::F16.value(halves[row]))
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(
    clippy::needless_range_loop,
    reason = "loops of a fixed length are sure to be unrolled"
)]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{Pod, bytes_of_mut, cast, pod_read_unaligned};
    use twinfer_model::quantized::layout::EACH_BYTE;

    use super::Words;

    /// Applies an instruction to the vectors at each index of its operands, starting from `$out`.
    macro_rules! each {
        ($out:expr, $index:ident => $value:expr) => {{
            let mut out = $out;
            for $index in 0..out.len() {
                // SAFETY: see `Words`.
                out[$index] = unsafe { $value };
            }
            out
        }};
    }

    /// Defines a type of `$count` vectors. The two widths differ only in the names of their instructions.
    macro_rules! words {
        (
            $name:ident: $count:literal x ($words:ty, $floats:ty),
            $and:ident, $or:ident, $shift_left:ident, $shift_right:ident, $shuffle:ident, $broadcast:ident,
            $dot:ident, $byte_pairs:ident, $add_16:ident, $word_pairs:ident, $add_32:ident, $convert:ident,
            $splat_float:ident, $multiply:ident, $add_product:ident, $subtract_product:ident, $widen_f16:ident,
            $widen_halves:ident, $widen_bytes:ident
        ) => {
            #[derive(Clone, Copy)]
            pub(in crate::tuned) struct $name<const VNNI: bool>([$words; $count]);

            impl<const VNNI: bool> $name<VNNI> {
                /// Without VNNI, pairs of products are summed in 16 bits for as long as they cannot overflow.
                #[inline(always)]
                fn add_dots_in_pairs<const N: usize>(
                    mut self,
                    codes: &[Self; N],
                    inputs: &[u32; N],
                    bits: usize,
                    factor: u32,
                ) -> Self {
                    let factors = Self::splat(factor << 16 | factor).0;
                    let together = N.min(1 << (7 - bits));
                    let mut pairs = Self::splat(0).0;
                    for quad in 0..N {
                        let input = Self::splat(inputs[quad]).0;
                        pairs = each!(pairs, i => $add_16(pairs[i], $byte_pairs(codes[quad].0[i], input[i])));
                        if (quad + 1) % together == 0 {
                            self.0 = each!(self.0, i => $add_32(self.0[i], $word_pairs(pairs[i], factors[i])));
                            pairs = Self::splat(0).0;
                        }
                    }
                    self
                }

                /// The numbers of vector `index`, which have `width` bytes each, in a narrower vector.
                #[inline(always)]
                fn narrow<T: Pod>(bytes: &[u8], index: usize, width: usize) -> T {
                    let count = Self::ROWS / $count * width;
                    let mut vector = T::zeroed();
                    bytes_of_mut(&mut vector)[..count].copy_from_slice(&bytes[index * count..][..count]);
                    vector
                }
            }

            impl<const VNNI: bool> Words for $name<VNNI> {
                const ROWS: usize = size_of::<Self>() / size_of::<u32>();
                type Floats = [$floats; $count];

                #[inline(always)]
                fn load(bytes: &[u8]) -> Self {
                    Self(pod_read_unaligned(&bytes[..size_of::<Self>()]))
                }

                #[inline(always)]
                fn load_halves(bytes: &[u8]) -> Self {
                    Self(each!(Self::splat(0).0, i => $widen_halves(Self::narrow(bytes, i, 2))))
                }

                #[inline(always)]
                fn load_signed_bytes(bytes: &[u8]) -> Self {
                    Self(each!(Self::splat(0).0, i => $widen_bytes(Self::narrow(bytes, i, 1))))
                }

                #[inline(always)]
                fn splat(word: u32) -> Self {
                    // SAFETY: see `Words`.
                    Self([unsafe { $broadcast(word.cast_signed()) }; $count])
                }

                #[inline(always)]
                fn and(self, other: Self) -> Self {
                    Self(each!(self.0, i => $and(self.0[i], other.0[i])))
                }

                #[inline(always)]
                fn or(self, other: Self) -> Self {
                    Self(each!(self.0, i => $or(self.0[i], other.0[i])))
                }

                #[inline(always)]
                fn shift_left(self, bits: u32) -> Self {
                    Self(each!(self.0, i => $shift_left(self.0[i], Self::splat(bits).0[i])))
                }

                #[inline(always)]
                fn shift_right(self, bits: u32) -> Self {
                    Self(each!(self.0, i => $shift_right(self.0[i], Self::splat(bits).0[i])))
                }

                #[inline(always)]
                fn look_up(self, table: &[u8; 16]) -> Self {
                    let in_each_lane: $words = cast([*table; size_of::<$words>() / 16]);
                    Self(each!(self.0, i => $shuffle(in_each_lane, self.0[i])))
                }

                #[inline(always)]
                fn add_dots<const N: usize>(mut self, codes: &[Self; N], inputs: &[u32; N], bits: usize) -> Self {
                    if VNNI {
                        for quad in 0..N {
                            let input = Self::splat(inputs[quad]).0;
                            self.0 = each!(self.0, i => $dot(self.0[i], codes[quad].0[i], input[i]));
                        }
                        return self;
                    }
                    if bits < 8 {
                        return self.add_dots_in_pairs(codes, inputs, bits, 1);
                    }
                    // Even one pair of whole bytes could overflow, so each nibble goes by itself.
                    let mask = Self::splat(0x0f * EACH_BYTE);
                    let mut low = *codes;
                    let mut high = *codes;
                    for quad in 0..N {
                        low[quad] = codes[quad].and(mask);
                        high[quad] = codes[quad].shift_right(4).and(mask);
                    }
                    self.add_dots_in_pairs(&low, inputs, 4, 1)
                        .add_dots_in_pairs(&high, inputs, 4, 1 << 4)
                }

                #[inline(always)]
                fn to_floats(self) -> Self::Floats {
                    each!(Self::splat_float(0.0), i => $convert(self.0[i]))
                }

                #[inline(always)]
                fn load_floats(values: &[f32]) -> Self::Floats {
                    pod_read_unaligned(bytemuck::cast_slice(&values[..Self::ROWS]))
                }

                #[inline(always)]
                fn store_floats(floats: Self::Floats, out: &mut [f32]) {
                    out[..Self::ROWS].copy_from_slice(bytemuck::cast_slice(&floats));
                }

                #[inline(always)]
                fn splat_float(value: f32) -> Self::Floats {
                    // SAFETY: see `Words`.
                    [unsafe { $splat_float(value) }; $count]
                }

                #[inline(always)]
                fn multiply(a: Self::Floats, b: Self::Floats) -> Self::Floats {
                    each!(a, i => $multiply(a[i], b[i]))
                }

                #[inline(always)]
                fn add_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
                    each!(sum, i => $add_product(a[i], b[i], sum[i]))
                }

                #[inline(always)]
                fn subtract_product(sum: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
                    each!(sum, i => $subtract_product(a[i], b[i], sum[i]))
                }

                #[inline(always)]
                fn as_floats(self) -> Self::Floats {
                    cast(self.0)
                }

                #[inline(always)]
                fn load_f16(bytes: &[u8]) -> Self::Floats {
                    each!(Self::splat_float(0.0), i => $widen_f16(Self::narrow(bytes, i, 2)))
                }
            }
        };
    }

    words!(
        Avx512: 2 x (__m512i, __m512),
        _mm512_and_si512, _mm512_or_si512, _mm512_sllv_epi32, _mm512_srlv_epi32, _mm512_shuffle_epi8, _mm512_set1_epi32,
        _mm512_dpbusd_epi32, _mm512_maddubs_epi16, _mm512_add_epi16, _mm512_madd_epi16, _mm512_add_epi32,
        _mm512_cvtepi32_ps, _mm512_set1_ps, _mm512_mul_ps, _mm512_fmadd_ps, _mm512_fnmadd_ps, _mm512_cvtph_ps,
        _mm512_cvtepu16_epi32, _mm512_cvtepi8_epi32
    );
    words!(
        Avx2: 1 x (__m256i, __m256),
        _mm256_and_si256, _mm256_or_si256, _mm256_sllv_epi32, _mm256_srlv_epi32, _mm256_shuffle_epi8, _mm256_set1_epi32,
        _mm256_dpbusd_avx_epi32, _mm256_maddubs_epi16, _mm256_add_epi16, _mm256_madd_epi16, _mm256_add_epi32,
        _mm256_cvtepi32_ps, _mm256_set1_ps, _mm256_mul_ps, _mm256_fmadd_ps, _mm256_fnmadd_ps, _mm256_cvtph_ps,
        _mm256_cvtepu16_epi32, _mm256_cvtepi8_epi32
    );
}

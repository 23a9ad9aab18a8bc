//! The GEMM's innermost loops: a few rows of activations times one panel of weights, in registers.

use super::kernels::CpuKernels;
use super::packed::PANEL;
use super::simd::{LANES, LINE_BYTES, Lanes, prefetch, vectorized};

/// The most rows in a tile: their 24 sums and two vectors of weights fill AVX-512's registers.
pub(super) const TILE_ROWS: usize = 12;

/// For each row, its sum for each output of a panel.
pub(super) type PanelSums = [[f32; PANEL]];

pub(super) struct Tile<'a> {
    /// Rows of float32, or of bfloat16 pairs under `CpuKernels::bf16_inputs`.
    pub(super) x: &'a [u32],
    pub(super) stride: usize,
    /// The bfloat16 pairs to multiply by.
    pub(super) weights: &'a [[u32; PANEL]],
    /// Memory to fetch meanwhile.
    pub(super) prefetched: &'a [u8],
    /// How many bytes of that to advance by for each pair.
    pub(super) prefetch_step: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn prefetch(&self, pair: usize) {
        let address = self.prefetched.as_ptr();
        for line in [0, LINE_BYTES] {
            prefetch(address.wrapping_add(pair * self.prefetch_step + line));
        }
    }

    /// Word `word` of a row.
    ///
    /// # Safety
    /// [`CpuKernels::tile`] has checked the row, and the words of every pair.
    #[inline(always)]
    unsafe fn word(&self, row: usize, word: usize) -> u32 {
        // SAFETY: the caller passes a row and a word that were checked.
        unsafe { *self.x.get_unchecked(row * self.stride + word) }
    }
}

impl CpuKernels {
    /// Overwrites `sums`, which has from 1 to [`TILE_ROWS`] rows.
    pub(super) fn tile(&self, tile: &Tile, sums: &mut PanelSums) {
        let last_row = (sums.len() - 1) * tile.stride;
        assert!(last_row + tile.weights.len() * self.words_per_pair() <= tile.x.len());
        #[cfg(target_arch = "x86_64")]
        if self.bf16_inputs {
            macro_rules! by_rows {
                ($($rows:literal)*) => { [$(bf16_tile::<$rows> as unsafe fn(&Tile, &mut PanelSums)),*] };
            }
            let kernel = by_rows!(1 2 3 4 5 6 7 8 9 10 11 12)[sums.len() - 1];
            // SAFETY: `bf16_inputs` is set only where AVX-512 BF16 was detected.
            return unsafe { kernel(tile, sums) };
        }
        vectorized!(self.isa, L => {
            let mut row = 0;
            while row < sums.len() {
                row += match (sums.len() - row).min(L::REGISTERS) {
                    8.. => f32_tile::<L, 8>(tile, row, sums),
                    4.. => f32_tile::<L, 4>(tile, row, sums),
                    2.. => f32_tile::<L, 2>(tile, row, sums),
                    _ => f32_tile::<L, 1>(tile, row, sums),
                };
            }
        })
    }
}

/// `R` rows, with bfloat16 dot products.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn bf16_tile<const R: usize>(tile: &Tile, out: &mut PanelSums) {
    use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps, _mm512_setzero_ps};
    // SAFETY: any 64 bytes are a vector of bfloat16.
    let vector =
        |words: [u32; LANES]| unsafe { std::mem::transmute::<[u32; LANES], __m512bh>(words) };
    let mut sums = [[_mm512_setzero_ps(); 2]; R];
    for (pair, weights) in tile.weights.iter().enumerate() {
        tile.prefetch(pair);
        let [left, right]: [[u32; LANES]; 2] = bytemuck::cast(*weights);
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the row is one of `out`'s.
            let x = vector([unsafe { tile.word(row, pair) }; LANES]);
            *sums = [
                _mm512_dpbf16_ps(sums[0], x, vector(left)),
                _mm512_dpbf16_ps(sums[1], x, vector(right)),
            ];
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        *out = bytemuck::cast(sums);
    }
}

/// `R` rows from `first` on, in float32 and half a panel at a time. Returns `R`.
#[inline(always)]
fn f32_tile<L: Lanes, const R: usize>(tile: &Tile, first: usize, out: &mut PanelSums) -> usize {
    for half in 0..2 {
        let mut sums = [L::splat(0.0); R];
        for (pair, weights) in tile.weights.iter().enumerate() {
            tile.prefetch(pair);
            let weights = L::load_pairs(&weights.as_chunks().0[half]);
            for (row, sum) in sums.iter_mut().enumerate() {
                for (which, &weights) in weights.iter().enumerate() {
                    // SAFETY: the row is one of `out`'s.
                    let x = f32::from_bits(unsafe { tile.word(first + row, 2 * pair + which) });
                    *sum = sum.add_product(L::splat(x), weights);
                }
            }
        }
        for (out, sum) in out[first..first + R].iter_mut().zip(sums) {
            out.as_chunks_mut().0[half] = sum.to_array();
        }
    }
    R
}

//! Vector instructions, picked at run time. A kernel is written once over [`Lanes`], and [`vectorized!`] compiles it
//! for each instruction set.

use std::fmt;

/// Numbers in a vector.
pub(super) const LANES: usize = 16;
/// Bytes in a cache line.
pub(super) const LINE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IsaLevel {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    level: IsaLevel,
    /// Whether it has dot products of bytes, at the width of `level`.
    has_vnni: bool,
}

impl Isa {
    /// All that this CPU has, the best first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        let mut add = |level, has_vnni| all.push(Self { level, has_vnni });
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 =
                avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
            let avx512_vnni = avx512 && has!("avx512vnni");
            if avx512 && has!("avx512bf16") {
                add(IsaLevel::Avx512Bf16, avx512_vnni);
            } else if avx512_vnni {
                add(IsaLevel::Avx512, true);
            }
            if avx512 {
                add(IsaLevel::Avx512, false);
            }
            if avx2 && has!("avxvnni") {
                add(IsaLevel::Avx2, true);
            }
            if avx2 {
                add(IsaLevel::Avx2, false);
            }
        }
        add(IsaLevel::Portable, false);
        all
    }

    pub(super) fn level(self) -> IsaLevel {
        self.level
    }

    pub(super) fn has_vnni(self) -> bool {
        self.has_vnni
    }

    pub(super) fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.level == IsaLevel::Avx512Bf16;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match (self.level, self.has_vnni) {
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx512Bf16, _) => "AVX-512 with BF16",
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx512, true) => "AVX-512 with VNNI",
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx512, false) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx2, true) => "AVX2 with VNNI",
            #[cfg(target_arch = "x86_64")]
            (IsaLevel::Avx2, false) => "AVX2",
            (IsaLevel::Portable, _) => "portable code",
        })
    }
}

/// Asks for the cache line at `address`, which may be any, to be brought into L2.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch may name any address, and every x86-64 has the instruction.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
    let _ = address;
}

/// The same into L1, for a line that is read very soon.
#[inline(always)]
pub(super) fn prefetch_into_l1(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: as in `prefetch`.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
    let _ = address;
}

/// Evaluates `$body` with the instructions of `$isa` enabled, and `$lanes` naming its vector type. Whatever the
/// body calls must be `#[inline(always)]` to share them.
macro_rules! vectorized {
    ($isa:expr, $body:expr) => { vectorized!($isa, _Lanes => $body) };
    ($isa:expr, $lanes:ident => $body:expr) => {{
        use $crate::tuned::simd;
        match $isa.level() {
            #[cfg(target_arch = "x86_64")]
            simd::IsaLevel::Avx512Bf16 | simd::IsaLevel::Avx512 => {
                type $lanes = simd::x86::Avx512;
                simd::x86::avx512($isa, #[inline(always)] || $body)
            }
            #[cfg(target_arch = "x86_64")]
            simd::IsaLevel::Avx2 => {
                type $lanes = simd::x86::Avx2;
                simd::x86::avx2($isa, #[inline(always)] || $body)
            }
            simd::IsaLevel::Portable => {
                type $lanes = [f32; simd::LANES];
                $body
            }
        }
    }};
}
pub(super) use vectorized;

/// Sixteen floats in registers. Only [`vectorized!`] names the x86 types, so their instructions exist where they run.
pub(super) trait Lanes: Copy {
    /// How many vectors can be accumulators at once.
    const REGISTERS: usize;

    fn splat(value: f32) -> Self;
    fn load(values: &[f32; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    /// `self + a * b`.
    fn add_product(self, a: Self, b: Self) -> Self;

    /// The first and the second numbers of sixteen pairs of bfloat16.
    #[inline(always)]
    fn load_pairs(pairs: &[u32; LANES]) -> [Self; 2] {
        let mut first = [0.0; LANES];
        let mut second = [0.0; LANES];
        for lane in 0..LANES {
            first[lane] = f32::from_bits(pairs[lane] << 16);
            second[lane] = f32::from_bits(pairs[lane] & 0xffff_0000);
        }
        [Self::load(&first), Self::load(&second)]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.to_array().iter().sum()
    }
}

impl Lanes for [f32; LANES] {
    const REGISTERS: usize = 2;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        *values
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self
    }

    #[inline(always)]
    fn add_product(mut self, a: Self, b: Self) -> Self {
        for lane in 0..LANES {
            self[lane] += a[lane] * b[lane];
        }
        self
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Isa, IsaLevel, LANES, Lanes};

    /// Defines a function that does its `work` with `$features` enabled, for an `Isa` of `$level` and `$vnni`.
    macro_rules! enabling {
        ($name:ident, $features:literal, $level:pat, $vnni:pat) => {
            #[inline(always)]
            pub(in crate::tuned) fn $name<R>(isa: Isa, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn enabled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                assert!(matches!((isa.level, isa.has_vnni), ($level, $vnni)));
                // SAFETY: an `Isa` is made only for instructions that were detected.
                unsafe { enabled(work) }
            }
        };
    }

    enabling!(
        avx512,
        "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq",
        IsaLevel::Avx512Bf16 | IsaLevel::Avx512,
        _
    );
    enabling!(
        avx512_vnni,
        "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni",
        IsaLevel::Avx512Bf16 | IsaLevel::Avx512,
        true
    );
    enabling!(avx2, "avx2,fma,f16c", IsaLevel::Avx2, _);
    enabling!(avx2_vnni, "avx2,fma,f16c,avxvnni", IsaLevel::Avx2, true);

    #[derive(Clone, Copy)]
    pub(in crate::tuned) struct Avx512(__m512);

    impl Lanes for Avx512 {
        const REGISTERS: usize = 16;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            Self::load(&[value; LANES])
        }

        #[inline(always)]
        fn load(values: &[f32; LANES]) -> Self {
            Self(cast(*values))
        }

        #[inline(always)]
        fn to_array(self) -> [f32; LANES] {
            cast(self.0)
        }

        #[inline(always)]
        fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: see `Lanes`.
            Self(unsafe { _mm512_fmadd_ps(a.0, b.0, self.0) })
        }

        #[inline(always)]
        fn sum(self) -> f32 {
            // SAFETY: see `Lanes`.
            unsafe { _mm512_reduce_add_ps(self.0) }
        }
    }

    #[derive(Clone, Copy)]
    pub(in crate::tuned) struct Avx2([__m256; 2]);

    impl Lanes for Avx2 {
        const REGISTERS: usize = 4;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            Self::load(&[value; LANES])
        }

        #[inline(always)]
        fn load(values: &[f32; LANES]) -> Self {
            Self(cast(*values))
        }

        #[inline(always)]
        fn to_array(self) -> [f32; LANES] {
            cast(self.0)
        }

        #[inline(always)]
        fn add_product(self, Self(a): Self, Self(b): Self) -> Self {
            // SAFETY: see `Lanes`.
            Self(unsafe {
                [
                    _mm256_fmadd_ps(a[0], b[0], self.0[0]),
                    _mm256_fmadd_ps(a[1], b[1], self.0[1]),
                ]
            })
        }

        #[inline(always)]
        fn sum(self) -> f32 {
            // SAFETY: see `Lanes`.
            unsafe {
                let eight = _mm256_add_ps(self.0[0], self.0[1]);
                let upper_four = _mm256_extractf128_ps::<1>(eight);
                let four = _mm_add_ps(_mm256_castps256_ps128(eight), upper_four);
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
        }
    }
}

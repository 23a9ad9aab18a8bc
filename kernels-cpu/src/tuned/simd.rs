//! Vector instructions, picked at run time. A kernel is written once over [`Lanes`], and [`vectorized!`] compiles it
//! for each instruction set.

use std::fmt;

/// Numbers in a vector.
pub(super) const LANES: usize = 16;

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
pub struct Isa(IsaLevel);

impl Isa {
    /// All that this CPU has, the best first.
    pub fn available() -> Vec<Self> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma");
            let avx512 =
                avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
            if avx512 && has!("avx512bf16") {
                levels.push(Self(IsaLevel::Avx512Bf16));
            }
            if avx512 {
                levels.push(Self(IsaLevel::Avx512));
            }
            if avx2 {
                levels.push(Self(IsaLevel::Avx2));
            }
        }
        levels.push(Self(IsaLevel::Portable));
        levels
    }

    pub(super) fn level(self) -> IsaLevel {
        self.0
    }

    pub(super) fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.0 == IsaLevel::Avx512Bf16;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.0 {
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512Bf16 => "AVX-512 with BF16",
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2 => "AVX2",
            IsaLevel::Portable => "portable code",
        })
    }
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

    #[inline(always)]
    pub(in crate::tuned) fn avx512<R>(isa: Isa, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512vl,avx512dq")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        assert!(matches!(isa.0, IsaLevel::Avx512Bf16 | IsaLevel::Avx512));
        // SAFETY: an `Isa` is made only for instructions that were detected.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    pub(in crate::tuned) fn avx2<R>(isa: Isa, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        assert!(isa.0 == IsaLevel::Avx2);
        // SAFETY: an `Isa` is made only for instructions that were detected.
        unsafe { enabled(work) }
    }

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
    }
}

//! The shapes that every backend is tested at.

use twinfer_model::backend::{AfterBias, MatrixShape, Phase};
use twinfer_model::quantized::NoiseFormat;
use twinfer_model::quantized::layout::FloatType;
use twinfer_model::{Dtype, Gdn, Heads, WeightFormat};

use super::case::Case;
use super::fixtures::{
    AttendFixture, CacheLayout, Chunks, ConvFixture, DeltaFixture, ExpertsFixture, FP8_BLOCK,
    Fixture, FusedFixture, GemmFixture, PointwiseFixture, QuantizedCall, QuantizedFixture,
    RotaryFixture, RowOp, TowerFixture, TowerOp,
};
use super::harness::Bands;

/// The rows and columns that share a scale, or `None` for bfloat16 weights.
type ScaleBlock = Option<[usize; 2]>;

const BF16: ScaleBlock = None;

/// The width that a fused GDN layer's gates are projected from. It is no multiple of a warp's share.
const GDN_HIDDEN: usize = 264;

/// Every case, in both modes. The first shape of each operation is one GPU's share of Qwen3.5-397B at TP8.
pub fn suite() -> Vec<Case> {
    in_both_modes(&[pointwise(), gemms(), experts(), attention(), gdn()].concat())
}

/// The cases for a backend that [reads quantised weights](twinfer_model::backend::Backend::reads_quantized).
pub fn quantized_suite() -> Vec<Case> {
    in_both_modes(&quantized())
}

fn in_both_modes(fixtures: &[Fixture]) -> Vec<Case> {
    let mut cases = Vec::new();
    for mode in [Dtype::F32, Dtype::Bf16] {
        for fixture in fixtures {
            cases.push(Case::new(fixture.clone(), mode));
        }
    }
    cases
}

/// The cases for Hopper's own kernels, whose products with FP8 weights round the activations to FP8 too.
pub fn wgmma_suite() -> Vec<Case> {
    // The first of each kind has more steps than a ring has stages, the second is split along its depth, and the third
    // has more tiles than an H100 has multiprocessors.
    let gemms = [
        gemm(300, 200, 896, FP8_BLOCK).float_out(),
        gemm(65, 256, 4096, FP8_BLOCK),
        gemm(600, 7168, 128, FP8_BLOCK),
        gemm(130, 200, 1024, BF16).float_out(),
        gemm(520, 3456, 320, BF16),
        gemm(1100, 256, 64, BF16),
    ];
    let experts = [
        moe(40, 10, 12, 768, 128, FP8_BLOCK).skewed(),
        moe(300, 2, 2, 1024, 256, FP8_BLOCK).between_others(1),
        moe(500, 3, 40, 768, 128, FP8_BLOCK).skewed(),
        moe(100, 2, 3, 320, 128, BF16),
    ];
    let layouts = [
        cache(4, 1, 256, Dtype::E4m3, 1088),
        cache(9, 3, 64, Dtype::Bf16, 16),
        cache(5, 1, 128, Dtype::E5m2, 48),
        cache(2, 1, 256, Dtype::Bf16, 16),
        cache(2, 2, 64, Dtype::Bf16, 192),
        cache(2, 1, 64, Dtype::Bf16, 12),
    ];
    let mut fixtures = Vec::from(gemms.map(Fixture::Gemm));
    fixtures.extend(experts.map(Fixture::Experts));
    fixtures.extend(layouts.map(|layout| attention_prefill(layout, LONG_CONTEXT)));
    fixtures.into_iter().map(Case::for_wgmma).collect()
}

/// The runs of calls that a backend may fuse. Every backend must pass these, whether or not it fuses them, but for those
/// that are [for Hopper's own kernels](Case::is_wgmma).
pub fn fused_suite() -> Vec<Case> {
    use FusedFixture::{GatedAttention, GdnLayer, Mlp, NormAndGemm, SharedExpert};
    let mlp = |tokens, hidden, width, block| Mlp(tokens, matrices(1, hidden, width, block));
    let gdn_layer = |gdn, state_dtype| {
        GdnLayer(
            GDN_HIDDEN,
            DeltaFixture {
                gdn,
                state_dtype,
                phase: Phase::Decode,
                chunks: gdn_decodes(),
                decay: 1.0,
            },
        )
    };
    let portable = [
        mlp(3, 1024, 128, FP8_BLOCK),
        mlp(40, 128, 72, BF16),
        SharedExpert(moe(5, 3, 6, 256, 128, FP8_BLOCK)),
        SharedExpert(
            moe(20, 2, 4, 128, 256, BF16)
                .between_others(2)
                .unnormalized(),
        ),
        SharedExpert(moe(70, 2, 5, 128, 48, BF16)),
        gdn_layer(heads(2, 8, 128, 128), Dtype::F32),
        gdn_layer(THREE_TAPS, Dtype::Bf16),
        GatedAttention(attention_decode(
            cache(4, 1, 256, Dtype::E4m3, 1088),
            LONG_CONTEXT,
        )),
    ];
    let on_hopper = [
        NormAndGemm(gemm(70, 128, 512, FP8_BLOCK)),
        mlp(70, 256, 256, FP8_BLOCK),
        mlp(130, 128, 192, BF16),
        SharedExpert(moe(70, 2, 3, 256, 128, FP8_BLOCK)),
    ];
    let mut cases = in_both_modes(&portable.map(Fixture::Fused));
    cases.extend(on_hopper.map(Fixture::Fused).map(Case::for_wgmma));
    cases
}

/// The cases for the vision tower, each an [`ExtendedCall`](twinfer_model::backend::ExtendedCall). They are for
/// [`Case::run`], and have no [calls](Case::calls). The first shape has the heads of Qwen3.5-397B's tower.
pub fn tower_suite() -> Vec<Case> {
    use AfterBias::{Accumulate, Gelu, GeluTanh, Store};
    use TowerOp::{AddBias, FullAttention, LayerNorm, Rotate};
    let biases = [Store, Accumulate, Gelu, GeluTanh].map(AddBias);
    let mut fixtures = Vec::new();
    for (rows, heads, dim) in [(140, 2, 72), (5, 3, 12)] {
        for op in biases.into_iter().chain([LayerNorm, Rotate, FullAttention]) {
            fixtures.push(Fixture::Tower(TowerFixture {
                op,
                rows,
                heads,
                dim,
            }));
        }
    }
    in_both_modes(&fixtures)
}

fn pointwise() -> Vec<Fixture> {
    use RowOp::{Argmax, Embed, GatedNorm, Norm, OutputGate, Select, SharedAdd, Swiglu};
    let mut fixtures = Vec::new();
    for (rows, width) in [(4, 4096), (65, 100)] {
        for op in [
            Embed, Norm, OutputGate, GatedNorm, Swiglu, SharedAdd, Select, Argmax,
        ] {
            fixtures.push(Fixture::Pointwise(PointwiseFixture { op, rows, width }));
        }
    }
    fixtures
}

fn matrices(stack: usize, rows: usize, columns: usize, block: ScaleBlock) -> MatrixShape {
    MatrixShape {
        stack,
        rows,
        columns,
        block,
    }
}

fn gemm(m: usize, n: usize, k: usize, block: ScaleBlock) -> GemmFixture {
    GemmFixture::new(m, matrices(1, n, k, block))
}

fn gemms() -> Vec<Fixture> {
    let fixtures = [
        gemm(1, 2560, 4096, FP8_BLOCK),
        gemm(3, 512, 4096, BF16).float_out(),
        gemm(64, 256, 1024, FP8_BLOCK),
        gemm(65, 200, 320, FP8_BLOCK),
        gemm(63, 96, 160, Some([32, 16])),
        gemm(9, 40, 24, Some([8, 8])),
        gemm(200, 136, 576, BF16),
        gemm(130, 144, 256, FP8_BLOCK),
        gemm(17, 1, 96, BF16),
        gemm(5, 33, 35, BF16).float_out(),
    ];
    fixtures.map(Fixture::Gemm).into()
}

fn moe(
    tokens: usize,
    top_k: usize,
    experts: usize,
    hidden: usize,
    width: usize,
    block: ScaleBlock,
) -> ExpertsFixture {
    ExpertsFixture::new(tokens, matrices(experts, hidden, width, block), top_k)
}

fn experts() -> Vec<Fixture> {
    let fixtures = [
        moe(2, 10, 12, 4096, 128, FP8_BLOCK),
        moe(1, 10, 512, 64, 32, Some([64, 128])),
        moe(65, 3, 8, 256, 32, Some([32, 128])).skewed(),
        moe(250, 2, 5, 192, 160, Some([32, 128]))
            .skewed()
            .unnormalized(),
        moe(63, 4, 9, 128, 48, BF16).skewed().unnormalized(),
        moe(7, 1, 4, 36, 12, BF16),
        moe(20, 4, 3, 128, 64, BF16)
            .between_others(5)
            .unnormalized(),
        moe(24, 1, 1, 128, 64, BF16)
            .between_others(5)
            .unnormalized(),
    ];
    fixtures.map(Fixture::Experts).into()
}

/// Every layout that quantised weights are kept in.
const EVERY_FORMAT: &[NoiseFormat] = {
    use NoiseFormat::{Float, Quantized};
    use WeightFormat::*;
    &[
        Quantized(Q4K),
        Quantized(Q6K),
        Quantized(Q5K),
        Quantized(Q8_0),
        Quantized(Q4_0),
        Quantized(Q4_1),
        Quantized(Q5_0),
        Quantized(Q5_1),
        Quantized(Iq4Nl),
        Quantized(Iq4Xs),
        Quantized(Mxfp4),
        Quantized(Int4),
        Quantized(Nvfp4),
        Float(FloatType::F16),
        Float(FloatType::Bf16),
        Float(FloatType::F32),
    ]
};

/// Each format has a case of its own, so that a failure names it. The others join several in one matrix, whose bands
/// are no whole panels.
fn quantized() -> Vec<Fixture> {
    use QuantizedCall::{Embed, Experts, Gemm};
    let fixture = |call, formats, are_scattered| {
        let bands = Bands {
            formats,
            are_scattered,
        };
        Fixture::Quantized(QuantizedFixture { call, bands })
    };
    let alone = |formats| fixture(Gemm(gemm(3, 70, 512, BF16)), formats, false);
    let q4_k_m = &EVERY_FORMAT[..2];
    let mut fixtures = Vec::from_iter(EVERY_FORMAT.chunks(1).map(alone));
    fixtures.extend([
        fixture(Gemm(gemm(1, 640, 4096, BF16).float_out()), q4_k_m, false),
        fixture(Gemm(gemm(150, 200, 384, BF16)), EVERY_FORMAT, false),
        fixture(Gemm(gemm(40, 100, 112, BF16)), EVERY_FORMAT, true),
        fixture(Gemm(gemm(5, 33, 35, BF16).float_out()), EVERY_FORMAT, false),
        fixture(Experts(moe(2, 8, 12, 1024, 128, BF16)), q4_k_m, false),
        fixture(
            Experts(moe(140, 2, 5, 128, 48, BF16).skewed()),
            EVERY_FORMAT,
            false,
        ),
        fixture(
            Experts(moe(20, 4, 3, 64, 40, BF16).between_others(5)),
            q4_k_m,
            true,
        ),
        fixture(Embed(matrices(1, 50, 288, BF16)), EVERY_FORMAT, false),
    ]);
    fixtures
}

/// Contexts that span several pages: the long one is for Qwen3.5's pages of 1088 tokens.
const LONG_CONTEXT: u32 = 1100;
const MEDIUM_CONTEXT: u32 = 300;

fn cache(query: usize, kv: usize, dim: usize, dtype: Dtype, block_size: usize) -> CacheLayout {
    CacheLayout {
        heads: Heads { query, kv, dim },
        dtype,
        block_size,
    }
}

fn attention() -> Vec<Fixture> {
    let layouts = [
        (cache(4, 1, 256, Dtype::E4m3, 1088), LONG_CONTEXT),
        (cache(9, 3, 64, Dtype::Bf16, 16), MEDIUM_CONTEXT),
        (cache(20, 1, 128, Dtype::E5m2, 48), MEDIUM_CONTEXT),
        (cache(2, 2, 64, Dtype::F32, 64), MEDIUM_CONTEXT),
        (cache(4, 2, 40, Dtype::Bf16, 5), MEDIUM_CONTEXT),
    ];
    let mut fixtures = Vec::new();
    for (layout, context) in layouts {
        fixtures.push(rotary(layout, context));
        fixtures.push(Fixture::Attend(attention_decode(layout, context)));
        fixtures.push(attention_prefill(layout, context));
    }
    fixtures
}

/// The number of KV heads picks the variant, so that some cases rotate only part of a head and one has no gates.
fn rotary(layout: CacheLayout, context: u32) -> Fixture {
    let Heads { kv, dim, .. } = layout.heads;
    Fixture::Rotary(RotaryFixture {
        layout,
        rotated: if kv == 1 { dim / 4 } else { dim },
        gated: kv != 3,
        chunks: Chunks::of(&[(63, 1), (context - 20, 19), (0, 3)]),
    })
}

fn attention_decode(layout: CacheLayout, context: u32) -> AttendFixture {
    AttendFixture {
        layout,
        phase: Phase::Decode,
        chunks: Chunks::of(&[(0, 1), (62, 1), (63, 1), (64, 1), (context, 1), (30, 4)]),
    }
}

fn attention_prefill(layout: CacheLayout, context: u32) -> Fixture {
    Fixture::Attend(AttendFixture {
        layout,
        phase: Phase::Prefill,
        chunks: Chunks::of(&[(0, 63), (0, 64), (70, 65), (context, 2)]),
    })
}

const fn heads(key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize) -> Gdn {
    Gdn {
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        conv_kernel: 4,
    }
}

const THREE_TAPS: Gdn = Gdn {
    conv_kernel: 3,
    ..heads(1, 3, 24, 20)
};

fn gdn() -> Vec<Fixture> {
    let few = Chunks::of(&[(0, 63), (64, 130)]);
    let mixed = Chunks::of(&[(0, 63), (3, 64), (0, 65), (64, 150), (9, 2)]);
    // Long prompts are cut into segments, and slow decay carries an error in one through all that follow.
    let long = Chunks::of(&[(5, 450), (0, 64), (0, 300)]);
    [
        gdn_layer(heads(2, 8, 128, 128), Dtype::F32, 0.05, &few),
        gdn_layer(heads(1, 2, 128, 128), Dtype::Bf16, 16.0, &mixed),
        gdn_layer(heads(2, 2, 64, 64), Dtype::F32, 0.0005, &long),
        gdn_layer(heads(2, 6, 32, 16), Dtype::F32, 1.0, &mixed),
        gdn_layer(THREE_TAPS, Dtype::Bf16, 1.0, &mixed),
    ]
    .concat()
}

fn gdn_decodes() -> Chunks {
    Chunks::of(&[(5, 1), (9, 1), (0, 1), (7, 4), (3, 2)])
}

/// The convolution and the delta rule of one layer, for decodes and for prefills.
fn gdn_layer(gdn: Gdn, state_dtype: Dtype, decay: f32, prefills: &Chunks) -> Vec<Fixture> {
    let mut fixtures = Vec::new();
    for (phase, chunks) in [
        (Phase::Decode, gdn_decodes()),
        (Phase::Prefill, prefills.clone()),
    ] {
        fixtures.push(Fixture::Conv(ConvFixture {
            gdn,
            phase,
            chunks: chunks.clone(),
        }));
        fixtures.push(Fixture::Delta(DeltaFixture {
            gdn,
            state_dtype,
            phase,
            chunks,
            decay,
        }));
    }
    fixtures
}

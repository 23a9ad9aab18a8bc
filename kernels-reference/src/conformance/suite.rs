use twinfer_model::backend::{MatrixShape, Phase};
use twinfer_model::{Chunk, Dtype, Gdn, Heads, Op, Pointwise, Ragged, WeightFormat};

use super::Case;
use super::fixtures::{Fixture, Paging};

const FP8: Option<[usize; 2]> = Some([128; 2]);

/// Every case, in both modes. The first shape of each operation is one GPU's share of Qwen3.5-397B at TP8.
pub fn suite() -> Vec<Case> {
    let fixtures = [pointwise(), gemms(), experts(), attention(), gdn()].concat();
    let in_mode = |mode| {
        fixtures.iter().map(move |fixture| Case {
            fixture: fixture.clone(),
            mode,
            wgmma: false,
        })
    };
    in_mode(Dtype::F32).chain(in_mode(Dtype::Bf16)).collect()
}

/// The cases for Hopper's own kernels, whose products with FP8 weights round the activations to FP8 too.
pub fn wgmma_suite() -> Vec<Case> {
    let gemm = |(rows, n, columns, float_out)| Fixture::Gemm {
        rows,
        shape: MatrixShape {
            stack: 1,
            rows: n,
            columns,
            block: FP8,
        },
        float_out,
    };
    // The third of each kind has more tiles than an H100 has multiprocessors.
    let gemms = [
        (65, 256, 4096, false),
        (300, 200, 640, true),
        (600, 5760, 128, false),
    ]
    .map(gemm);
    let moe = |(rows, stack, top_k, hidden, width, others)| {
        let shape = MatrixShape {
            stack,
            rows: hidden,
            columns: width,
            block: FP8,
        };
        Fixture::Experts {
            rows,
            shape,
            top_k,
            renormalize: true,
            skewed: others == 0,
            others,
        }
    };
    let experts = [
        (40, 12, 10, 1024, 128, 0),
        (600, 2, 2, 256, 256, 1),
        (500, 40, 3, 512, 128, 0),
    ]
    .map(moe);
    let attend = |(query, kv, dim, dtype, block_size)| {
        let paging = Paging {
            heads: Heads { query, kv, dim },
            dtype,
            block_size,
        };
        Fixture::Attend {
            paging,
            phase: Phase::Prefill,
            chunks: vec![(0, 63), (0, 64), (70, 65), (1100, 2)],
        }
    };
    let attention = [
        (4, 1, 256, Dtype::E4m3, 1088),
        (9, 3, 64, Dtype::Bf16, 16),
        (5, 1, 128, Dtype::E5m2, 48),
        (2, 1, 256, Dtype::Bf16, 16),
    ];
    let fixtures = gemms
        .into_iter()
        .chain(experts)
        .chain(attention.map(attend));
    fixtures
        .map(|fixture| Case {
            fixture,
            mode: Dtype::Bf16,
            wgmma: true,
        })
        .collect()
}

/// The operations to time, each with a short name: one GPU's share of Qwen3.5-397B at TP8 if `full`, and else the
/// same heads and experts with work that a CPU does in moments.
pub fn benchmarks(full: bool) -> Vec<(String, Op)> {
    let (batch, long, experts, side) = if full {
        (64, 8192, 512, 4096)
    } else {
        (4, 128, 16, 512)
    };
    let gdn = Gdn {
        key_heads: 2,
        value_heads: 8,
        key_dim: 128,
        value_dim: 128,
        conv_kernel: 4,
    };
    let (heads, cache, state, weights) = (
        Heads {
            query: 4,
            kv: 1,
            dim: 256,
        },
        Dtype::E4m3,
        Dtype::F32,
        WeightFormat::Fp8Block,
    );
    let mut ops = Vec::new();
    for count in [1, batch] {
        let decodes = Ragged::of((0..count).map(|_| Chunk {
            start: long - 1,
            tokens: 1,
        }));
        ops.push((
            format!("GDN decode, batch {count}"),
            Op::GdnDecode {
                gdn,
                state,
                sequences: count,
                tokens: count,
            },
        ));
        ops.push((
            format!("Attention decode, {count} x {long}"),
            Op::AttentionDecode {
                heads,
                cache,
                batch: decodes,
            },
        ));
    }
    let prompt = Ragged::of([Chunk {
        start: 0,
        tokens: long,
    }]);
    ops.extend([
        (
            format!("Attention prefill, {long} tokens"),
            Op::AttentionPrefill {
                heads,
                cache,
                batch: prompt,
            },
        ),
        (
            format!("GDN prefill, {long} tokens"),
            Op::GdnPrefill {
                gdn,
                state,
                sequences: 1,
                tokens: long,
                longest: long,
            },
        ),
        (
            format!("GDN convolution, {long} tokens"),
            Op::Conv {
                channels: gdn.channels(),
                sequences: 1,
                tokens: long,
            },
        ),
        (
            format!("Norm, {long} tokens"),
            Op::Pointwise {
                kind: Pointwise::Norm,
                rows: long,
                width: 4096,
            },
        ),
    ]);
    for tokens in [1, batch, long] {
        ops.push((
            format!("FP8 MoE, {tokens} tokens"),
            Op::Experts {
                tokens,
                hidden: side,
                width: 128,
                experts,
                sets: 1,
                top_k: 10,
                weights,
            },
        ));
    }
    for (m, weights) in [
        (1, weights),
        (long, weights),
        (1, WeightFormat::Bf16),
        (long, WeightFormat::Bf16),
    ] {
        ops.push((
            format!("GEMM {weights}, {m} rows"),
            Op::Gemm {
                m,
                n: side,
                k: side,
                weights,
            },
        ));
    }
    ops.sort_by_key(|&(_, op)| op);
    ops
}

fn pointwise() -> Vec<Fixture> {
    use Pointwise::*;
    let kinds = [
        Embed, Norm, OutputGate, GatedNorm, Swiglu, SharedAdd, Select, Argmax,
    ];
    let sized = |(rows, width)| kinds.map(|kind| Fixture::Pointwise { kind, rows, width });
    [(4, 4096), (65, 100)].into_iter().flat_map(sized).collect()
}

fn gemms() -> Vec<Fixture> {
    let cases = [
        (1, 2560, 4096, FP8, false),
        (3, 512, 4096, None, true),
        (64, 256, 1024, FP8, false),
        (65, 200, 320, FP8, false),
        (63, 96, 160, Some([32, 16]), false),
        (9, 40, 24, Some([8, 8]), false),
        (200, 136, 576, None, false),
        (130, 144, 256, FP8, false),
        (17, 1, 96, None, false),
        (5, 33, 35, None, true),
    ];
    let gemm = |(rows, n, columns, block, float_out)| Fixture::Gemm {
        rows,
        shape: MatrixShape {
            stack: 1,
            rows: n,
            columns,
            block,
        },
        float_out,
    };
    cases.map(gemm).into()
}

fn experts() -> Vec<Fixture> {
    let cases = [
        (2, 12, 10, 4096, 128, FP8, false),
        (1, 512, 10, 64, 32, Some([64, 128]), false),
        (65, 8, 3, 256, 32, Some([32, 128]), true),
        (250, 5, 2, 192, 160, Some([32, 128]), true),
        (63, 9, 4, 128, 48, None, true),
        (7, 4, 1, 36, 12, None, false),
        (20, 3, 4, 128, 64, None, false),
        (24, 1, 1, 128, 64, None, false),
    ];
    let moe = |(rows, stack, top_k, hidden, columns, block, skewed): (_, usize, _, _, _, _, _)| {
        let shape = MatrixShape {
            stack,
            rows: hidden,
            columns,
            block,
        };
        Fixture::Experts {
            rows,
            shape,
            top_k,
            renormalize: stack % 2 == 0,
            skewed,
            others: if stack < 4 { 5 } else { 0 },
        }
    };
    cases.map(moe).into()
}

fn attention() -> Vec<Fixture> {
    let cases = [
        (4, 1, 256, Dtype::E4m3, 1088),
        (9, 3, 64, Dtype::Bf16, 16),
        (20, 1, 128, Dtype::E5m2, 48),
        (2, 2, 64, Dtype::F32, 64),
        (4, 2, 40, Dtype::Bf16, 5),
    ];
    let all = |(query, kv, dim, dtype, block_size)| {
        let paging = Paging {
            heads: Heads { query, kv, dim },
            dtype,
            block_size,
        };
        let long = if dim == 256 { 1100 } else { 300 };
        [
            Fixture::Rotary {
                paging,
                rotated: if kv == 1 { dim / 4 } else { dim },
                hybrid: kv != 3,
                chunks: vec![(63, 1), (long - 20, 19), (0, 3)],
            },
            Fixture::Attend {
                paging,
                phase: Phase::Decode,
                chunks: vec![(0, 1), (62, 1), (63, 1), (64, 1), (long, 1), (30, 4)],
            },
            Fixture::Attend {
                paging,
                phase: Phase::Prefill,
                chunks: vec![(0, 63), (0, 64), (70, 65), (long, 2)],
            },
        ]
    };
    cases.into_iter().flat_map(all).collect()
}

fn gdn() -> Vec<Fixture> {
    let cases = [
        (2, 8, 128, 128, Dtype::F32, 0.05),
        (1, 2, 128, 128, Dtype::Bf16, 16.0),
        (2, 2, 64, 64, Dtype::F32, 0.0005),
        (2, 6, 32, 16, Dtype::F32, 1.0),
        (1, 3, 24, 20, Dtype::Bf16, 1.0),
    ];
    let all = |(key_heads, value_heads, key_dim, value_dim, dtype, decay)| {
        let gdn = Gdn {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            conv_kernel: if key_dim == 24 { 3 } else { 4 },
        };
        let decodes = vec![(5, 1), (9, 1), (0, 1), (7, 4), (3, 2)];
        // Long prompts are cut into segments, and slow decay carries an error in one through all that follow.
        let prefills = match value_heads {
            8 => vec![(0, 63), (64, 130)],
            _ if decay < 0.01 => vec![(5, 450), (0, 64), (0, 300)],
            _ => vec![(0, 63), (3, 64), (0, 65), (64, 150), (9, 2)],
        };
        [(Phase::Decode, decodes), (Phase::Prefill, prefills)]
            .into_iter()
            .flat_map(move |(phase, chunks)| {
                [
                    Fixture::Conv {
                        gdn,
                        phase,
                        chunks: chunks.clone(),
                    },
                    Fixture::Delta {
                        gdn,
                        dtype,
                        phase,
                        chunks,
                        decay,
                    },
                ]
            })
    };
    cases.into_iter().flat_map(all).collect()
}

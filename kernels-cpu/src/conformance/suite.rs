use twinfer_model::backend::{MatrixShape, Phase};
use twinfer_model::{Dtype, Gdn, Heads, Pointwise};

use super::Case;
use super::fixtures::{Fixture, Paging};

const FP8: Option<[usize; 2]> = Some([128; 2]);

/// Every case, in both modes. The first shape of each operation is one GPU's share of Qwen3.5-397B at TP8.
pub fn suite() -> Vec<Case> {
    let fixtures = [pointwise(), gemms(), experts(), attention(), gdn()].concat();
    let in_mode = |mode| fixtures.iter().map(move |fixture| Case { fixture: fixture.clone(), mode });
    in_mode(Dtype::F32).chain(in_mode(Dtype::Bf16)).collect()
}

fn pointwise() -> Vec<Fixture> {
    use Pointwise::*;
    let kinds = [Embed, Norm, OutputGate, GatedNorm, Swiglu, SharedAdd, Select, Argmax];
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
        (17, 1, 96, None, false),
        (5, 33, 35, None, true),
    ];
    let gemm = |(rows, n, columns, block, float_out)| Fixture::Gemm {
        rows,
        shape: MatrixShape { stack: 1, rows: n, columns, block },
        float_out,
    };
    cases.map(gemm).into()
}

fn experts() -> Vec<Fixture> {
    let cases = [
        (2, 12, 10, 4096, 128, FP8, false),
        (1, 512, 10, 64, 32, Some([64, 128]), false),
        (65, 8, 3, 256, 32, Some([32, 128]), true),
        (150, 5, 2, 192, 160, Some([32, 128]), true),
        (63, 9, 4, 128, 48, None, true),
        (7, 4, 1, 36, 12, None, false),
    ];
    let moe = |(rows, stack, top_k, hidden, columns, block, skewed): (_, usize, _, _, _, _, _)| {
        let shape = MatrixShape { stack, rows: hidden, columns, block };
        Fixture::Experts { rows, shape, top_k, renormalize: stack % 2 == 0, skewed }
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
        let paging = Paging { heads: Heads { query, kv, dim }, dtype, block_size };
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
            Fixture::Attend { paging, phase: Phase::Prefill, chunks: vec![(0, 63), (0, 64), (70, 65), (long, 2)] },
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
        let gdn = Gdn { key_heads, value_heads, key_dim, value_dim, conv_kernel: if key_dim == 24 { 3 } else { 4 } };
        let decodes = vec![(5, 1), (9, 1), (0, 1), (7, 4), (3, 2)];
        let prefills =
            if value_heads == 8 { vec![(0, 63), (64, 65)] } else { vec![(0, 63), (3, 64), (0, 65), (64, 150), (9, 2)] };
        [(Phase::Decode, decodes), (Phase::Prefill, prefills)].into_iter().flat_map(move |(phase, chunks)| {
            [Fixture::Conv { gdn, phase, chunks: chunks.clone() }, Fixture::Delta { gdn, dtype, phase, chunks, decay }]
        })
    };
    cases.into_iter().flat_map(all).collect()
}

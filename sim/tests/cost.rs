//! The cost model.

use std::sync::Arc;

use twinfer_model::{
    Dtype, EngineSettings, Heads, ModelSpec, Op, Preset, Quantization, Ragged, Shard, WeightFormat,
};
use twinfer_scheduler::{Chunk, StepShape};
use twinfer_sim::{CostModel, KernelModel, Profile, Timing};

/// Its kernels as they were measured, with no engine around them.
fn h100() -> Profile {
    let mut profile = Profile::built_in("h100").unwrap();
    profile.host.clear();
    profile
}

fn qwen(preset: Preset, profile: Profile) -> (Shard, CostModel) {
    let model = ModelSpec::preset("qwen3.5-397b-a17b", Some(Quantization::Fp8)).unwrap();
    let mut settings = EngineSettings::defaults(preset, &model, profile.memory.total());
    settings.tensor_parallel_size = 8;
    let shard = Shard::new(&model, &settings).unwrap();
    let cost_model = CostModel::new(&shard, &settings, Arc::new(profile));
    (shard, cost_model)
}

fn shape(prefill: u32, decodes: u32) -> StepShape {
    let mut shape = StepShape::default();
    (0..decodes).for_each(|_| {
        shape.push(
            Chunk {
                start: 2000,
                tokens: 1,
            },
            1,
        )
    });
    (prefill > 0).then(|| {
        shape.push(
            Chunk {
                start: 0,
                tokens: prefill,
            },
            1,
        )
    });
    shape
}

/// aiconfigurator issue 1150.
#[test]
fn a_mixed_step_costs_one_pass_and_not_a_prefill_plus_a_decode() {
    let (_, mut cost_model) = qwen(Preset::Vllm, h100());
    let [mixed, prefill, decode] =
        [(4096, 3), (4096, 0), (0, 3)].map(|(p, d)| cost_model.price(&shape(p, d)).device.micros());
    assert!(
        prefill < mixed && mixed < prefill + 0.2 * decode,
        "{mixed} {prefill} {decode}"
    );
}

#[test]
fn a_step_costs_the_sum_of_its_operations() {
    let (shard, mut cost_model) = qwen(Preset::Vllm, h100());
    let step = shape(3000, 5);
    let sum: f64 = shard
        .operations(&step)
        .iter()
        .map(|(op, calls)| cost_model.op_micros(op) * *calls as f64)
        .sum();
    assert!((cost_model.price(&step).device.micros() - sum).abs() < 0.01);
}

/// The measured times are rows of the tables that the profile is fitted to.
#[test]
fn the_397bs_kernels_take_about_what_was_measured() {
    let (shard, mut cost_model) = qwen(Preset::Sglang, h100());
    let (gdn, state, weights) = (shard.gdn.unwrap(), Dtype::F32, WeightFormat::Fp8Block);
    let experts = |tokens| Op::Experts {
        tokens,
        hidden: 4096,
        width: 128,
        experts: 512,
        sets: 1,
        top_k: 10,
        weights,
    };
    let cases = [
        (experts(1), 26.5),
        (experts(64), 224.0),
        (experts(8192), 1369.0),
        (
            Op::GdnPrefill {
                gdn,
                state,
                sequences: 1,
                tokens: 8192,
                longest: 8192,
            },
            388.0,
        ),
        (
            Op::GdnDecode {
                gdn,
                state,
                sequences: 1,
                tokens: 1,
            },
            4.2,
        ),
        (
            Op::Gemm {
                m: 8192,
                n: 4096,
                k: 4096,
                weights,
            },
            228.0,
        ),
    ];
    for (op, measured) in cases {
        let predicted = cost_model.op_micros(&op);
        assert!(
            (predicted / measured - 1.0).abs() < 0.15,
            "{op:?}: {predicted} against {measured}"
        );
    }
}

#[test]
fn shapes_beyond_the_tables_stay_near_the_roofline() {
    let (_, mut cost_model) = qwen(Preset::Vllm, h100());
    let heads = Heads {
        query: 24,
        kv: 3,
        dim: 192,
    };
    let long = |tokens| {
        Ragged::of(
            [Chunk {
                start: 1_000_000,
                tokens,
            }; 4],
        )
    };
    let ops = [
        Op::Gemm {
            m: 1,
            n: 248_320,
            k: 32768,
            weights: WeightFormat::Bf16,
        },
        Op::Gemm {
            m: 131_072,
            n: 50_000,
            k: 30_000,
            weights: WeightFormat::Nvfp4,
        },
        Op::AttentionDecode {
            heads,
            cache: Dtype::E5m2,
            batch: long(1),
        },
        Op::AttentionPrefill {
            heads,
            cache: Dtype::Bf16,
            batch: long(8192),
        },
    ];
    for op in ops {
        let ratio = cost_model.op_micros(&op) / h100().device.roofline_micros(&op);
        assert!((1.0..3.0).contains(&ratio), "{op:?}: {ratio}");
    }
    // The largest block-FP8 expert layers in vLLM's tables take 3.2 to 5.9 times their roofline.
    let experts = Op::Experts {
        tokens: 100_000,
        hidden: 12288,
        width: 3000,
        experts: 2048,
        sets: 1,
        top_k: 16,
        weights: WeightFormat::Fp8Block,
    };
    assert!(
        (3.2..5.9)
            .contains(&(cost_model.op_micros(&experts) / h100().device.roofline_micros(&experts)))
    );
}

#[test]
fn a_fit_recovers_a_device_and_shrugs_off_a_stray_row() {
    let gemm = |m: u32, n| Op::Gemm {
        m,
        n,
        k: 2048,
        weights: WeightFormat::Bf16,
    };
    let truth = |m: u32, n: usize| 5.0 + n as f64 * 2048.0 * (2.0 / 2e6 + 2.0 * f64::from(m) / 5e8);
    let sizes = (0..14).flat_map(|m| (8..16).map(move |n| (1 << m, 1 << n)));
    let mut timings: Vec<Timing> = sizes
        .map(|(m, n)| Timing {
            op: gemm(m, n),
            micros: truth(m, n),
        })
        .collect();
    timings[0].micros *= 5.0;
    let mut profile = h100();
    profile.laws = KernelModel::fit("vllm", &profile.device, &timings);
    let (_, mut cost_model) = qwen(
        Preset::Vllm,
        Profile::from_toml(&profile.to_toml()).unwrap(),
    );
    for (m, n) in [(3, 3000), (300, 700), (5000, 20_000), (60_000, 100_000)] {
        assert!(
            (cost_model.op_micros(&gemm(m, n)) / truth(m, n) - 1.0).abs() < 0.08,
            "{m} x {n}"
        );
    }
}

#[test]
fn a_broken_profile_names_the_key() {
    let error = |from: &str, to: &str| {
        Profile::from_toml(&h100().to_toml().replacen(from, to, 1))
            .unwrap_err()
            .to_string()
    };
    assert!(
        error("memory_gb_per_s = 3350.0", "memory_gb_per_s = 0.0")
            .contains("device.memory_gb_per_s")
    );
    assert!(error("total_gib = ", "total_gib = -").contains("memory.total_gib"));
    assert!(error("format = 1", "format = 2").contains("upgrade twinfer"));
}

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
    let chunk = |start, tokens| Chunk { start, tokens };
    let mut shape = StepShape::default();
    for _ in 0..decodes {
        shape.push(chunk(2000, 1), 1);
    }
    if prefill > 0 {
        shape.push(chunk(0, prefill), 1);
    }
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
    let sum = sum_micros(&mut cost_model, &shard.operations(&step));
    assert!((cost_model.price(&step).device.micros() - sum).abs() < 0.01);
}

fn sum_micros(cost_model: &mut CostModel, ops: &[(Op, usize)]) -> f64 {
    let micros = |(op, calls): &(Op, usize)| cost_model.op_micros(op) * *calls as f64;
    ops.iter().map(micros).sum()
}

#[test]
fn every_model_and_layout_is_priced_from_the_list_of_its_operations() {
    let layouts: [fn(&mut EngineSettings); 6] = [
        |_| (),
        |settings| settings.tensor_parallel_size = 4,
        |settings| settings.cpu_offload_gb = 2.0,
        |settings| settings.data_parallel_size = 4,
        |settings| {
            settings.tensor_parallel_size = 2;
            settings.data_parallel_size = 8;
            settings.enable_expert_parallel = true;
        },
        |settings| {
            settings.tensor_parallel_size = 2;
            settings.num_speculative_tokens = 1;
        },
    ];
    let profile = Arc::new(h100());
    for (index, layout) in layouts.iter().enumerate() {
        let mut models_priced = 0;
        for name in ModelSpec::preset_names() {
            let model = ModelSpec::preset(name, None).unwrap();
            let memory = profile.memory.total();
            let mut settings = EngineSettings::defaults(Preset::Vllm, &model, memory);
            // Without graphs no step is padded.
            settings.enforce_eager = true;
            layout(&mut settings);
            let Ok(shard) = Shard::new(&model, &settings) else {
                continue;
            };
            let mut cost_model = CostModel::new(&shard, &settings, Arc::clone(&profile));
            // The last step finds its sums remembered.
            for step in [shape(0, 7), shape(300, 0), shape(3000, 5), shape(0, 7)] {
                let mut ops = shard.step_operations(&step);
                if settings.num_speculative_tokens > 0 {
                    ops.extend(shard.draft_step_operations(&step));
                }
                let micros =
                    |(op, calls): &(_, usize)| cost_model.operation_micros(op) * *calls as f64;
                let sum: f64 = ops.iter().map(micros).sum();
                let priced = cost_model.price(&step).device.micros();
                assert!((priced - sum).abs() < 0.01, "{name}, layout {index}");
            }
            models_priced += 1;
        }
        assert!(models_priced > 0, "layout {index}");
    }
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

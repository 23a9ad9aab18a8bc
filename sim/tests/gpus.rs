//! What differs between GPUs: the formats that they multiply in, and their links.

use std::sync::Arc;

use twinfer_model::WeightFormat::{Bf16, Fp8, Fp8Block, Int4, Nvfp4};
use twinfer_model::{Bytes, EngineSettings, ModelSpec, Op, Preset, Shard, WeightFormat};
use twinfer_sim::{CostModel, Profile};

/// What `op` takes with no engine around it.
fn micros(mut profile: Profile, preset: Preset, op: Op) -> f64 {
    profile.host.clear();
    let model = ModelSpec::preset("qwen3-8b", None).unwrap();
    let settings = EngineSettings::defaults(preset, &model, profile.memory.total());
    let shard = Shard::new(&model, &settings).unwrap();
    CostModel::new(&shard, &settings, Arc::new(profile)).op_micros(&op)
}

fn gpu(name: &str) -> Profile {
    Profile::built_in(name).unwrap()
}

/// The time of a product with weights in `format`, over that of the same in 16 bits.
fn against_bf16(profile: &Profile, m: u32, format: WeightFormat) -> f64 {
    let gemm = |weights| {
        micros(
            profile.clone(),
            Preset::Vllm,
            Op::Gemm {
                m,
                n: 8192,
                k: 8192,
                weights,
            },
        )
    };
    gemm(format) / gemm(Bf16)
}

#[test]
fn a_format_that_the_gpu_lacks_streams_narrow_weights_and_multiplies_in_sixteen_bits() {
    let card = Profile::from_toml("like = 'h100'\n[device]\nlacks = ['fp8']").unwrap();
    for (profile, format) in [
        (gpu("a100"), Fp8),
        (gpu("a100"), Fp8Block),
        (gpu("h100"), Nvfp4),
        (card, Fp8),
    ] {
        let [decode, prefill] = [1, 8192].map(|m| against_bf16(&profile, m, format));
        assert!(
            decode < 0.7 && (prefill - 1.0).abs() < 0.03,
            "{}: {decode} {prefill}",
            profile.device.name
        );
    }
    for (name, format) in [("h100", Fp8), ("l40s", Fp8Block), ("b200", Nvfp4)] {
        assert!(against_bf16(&gpu(name), 8192, format) < 0.8, "{name}");
    }
}

#[test]
fn nvfp4_experts_on_hopper_take_about_what_int4_experts_were_measured_to() {
    let experts = |weights| {
        let op = Op::Experts {
            tokens: 4096,
            hidden: 7168,
            width: 256,
            experts: 384,
            sets: 1,
            top_k: 8,
            weights,
        };
        micros(gpu("h200"), Preset::Vllm, op)
    };
    let ratio = experts(Nvfp4) / experts(Int4);
    assert!((1.0..1.1).contains(&ratio), "{ratio}");
}

/// TensorRT-LLM's kernels were measured at 4.4 and 5.0 microseconds, and NCCL's at 28 and 50.
#[test]
fn an_all_reduce_across_the_nodes_of_a_rack_goes_over_nvlink() {
    for name in ["gb200", "gb300"] {
        for preset in [Preset::Vllm, Preset::Sglang] {
            for ranks in [8, 16] {
                let time = micros(
                    gpu(name),
                    preset,
                    Op::AllReduce {
                        bytes: Bytes(16384),
                        ranks,
                    },
                );
                assert!(
                    (4.0..6.0).contains(&time),
                    "{name}, {preset}, {ranks}: {time}"
                );
            }
        }
    }
}

#[test]
fn without_nvlink_an_all_reduce_is_bound_by_pcie() {
    let op = Op::AllReduce {
        bytes: Bytes(64 << 20),
        ranks: 4,
    };
    let over_nvlink = micros(gpu("a100"), Preset::Vllm, op);
    for name in ["l40s", "rtx_pro_6000"] {
        assert!(
            micros(gpu(name), Preset::Vllm, op) > 3.0 * over_nvlink,
            "{name}"
        );
    }
}

#[test]
fn every_built_in_profile_is_valid_and_has_its_held_out_errors() {
    for name in Profile::built_in_names() {
        assert_eq!(Profile::from_toml(&gpu(name).to_toml()).unwrap(), gpu(name));
        for model in gpu(name).laws {
            let [median, p90] = model.held_out_error;
            assert!(0.0 < median && median <= p90, "{name}: {}", model.kernel);
        }
    }
}

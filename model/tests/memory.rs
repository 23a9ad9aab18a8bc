//! The memory plan against figures from vLLM's start-up logs and sizing code.

use twinfer_model::{
    Bytes, DeviceMemory, Dtype, EngineSettings, Limit, MemoryPlan, ModelError, ModelSpec, Preset,
    Shard,
};
use twinfer_scheduler::StateLayout;

fn plan(
    name: &str,
    preset: Preset,
    edit: impl FnOnce(&mut EngineSettings),
) -> Result<MemoryPlan, ModelError> {
    let model = ModelSpec::preset(name, None).unwrap();
    let mut device = DeviceMemory::default();
    (device.total_gib, device.graph_mib_per_layer) = (79.18, 0.15);
    let mut settings = EngineSettings::defaults(preset, &model, device.total());
    settings.tensor_parallel_size = if name.contains("397b") { 8 } else { 1 };
    settings.max_model_len = 32768;
    edit(&mut settings);
    MemoryPlan::new(&Shard::new(&model, &settings)?, &settings, &device)
}

const QWEN: &str = "qwen3.5-397b-a17b-fp8";

#[test]
fn pages_of_the_397b_are_unified_as_in_vllm() {
    for (kv, drafts, state, group, at_16, at_64) in [
        (Dtype::Bf16, 0, 533_504, 15, (528, 134), (576, 1056)),
        (Dtype::E4m3, 0, 533_504, 15, (1056, 134), (1088, 441)),
        (Dtype::Bf16, 3, 542_720, 16, (544, 264), (576, 868)),
        (Dtype::E4m3, 3, 542_720, 16, (1072, 113), (1088, 264)),
    ] {
        for (preset, expected) in [(Preset::Vllm026, at_16), (Preset::Vllm, at_64)] {
            let plan = plan(QWEN, preset, |s| {
                (s.kv_cache_dtype, s.num_speculative_tokens) = (Some(kv), drafts)
            })
            .unwrap();
            assert_eq!(
                (
                    plan.scheduler.block_size,
                    (plan.state_padding * 1e4).round() as u32
                ),
                expected
            );
            assert_eq!(
                (plan.state_bytes, plan.layers_per_block),
                (Bytes(state * 45), group)
            );
            assert_eq!(plan.scheduler.state, StateLayout::Shared { groups: 3 });
        }
    }
}

/// From the log of a 27B on an H100 under vLLM 0.28, in github.com/cadamcat/dual-radeon-vllm.
#[test]
fn the_two_logged_numbers_come_out() {
    let edit = |s: &mut EngineSettings| {
        (s.kv_cache_memory_bytes, s.max_model_len) = (Some(Bytes::from_gib(46.59)), 132_000)
    };
    let plan = plan("qwen3.5-27b", Preset::Vllm026, edit).unwrap();
    assert_eq!(
        (plan.scheduler.block_size, plan.kv_cache_tokens()),
        (784, 746_720)
    );
    assert_eq!(format!("{:.2}", plan.max_concurrency()), "5.66");
}

#[test]
fn weights_add_up_to_the_published_parameter_counts() {
    for (name, billions) in [
        ("llama-3.1-8b", 8.03),
        ("qwen3-0.6b", 0.596),
        ("qwen3-30b-a3b", 30.5),
    ] {
        let counted = plan(name, Preset::Vllm, |_| {})
            .unwrap()
            .budget
            .weights
            .total()
            .0 as f64
            / 2e9;
        assert!(
            (counted / billions - 1.0).abs() < 0.002,
            "{name}: {counted}"
        );
    }
}

#[test]
fn the_397b_does_not_fit_on_four_h100s() {
    assert!(matches!(
        plan(QWEN, Preset::Vllm, |s| s.tensor_parallel_size = 4),
        Err(ModelError::DoesNotFit { .. })
    ));
}

#[test]
fn a_context_longer_than_the_pool_is_refused_with_the_longest_that_fits() {
    let error = plan("qwen3-8b", Preset::Vllm, |s| {
        s.num_gpu_blocks_override = Some(11)
    })
    .unwrap_err();
    assert!(matches!(
        error,
        ModelError::ContextDoesNotFit { longest: 640, .. }
    ));
}

/// vLLM issues 53013 and 57475.
#[test]
fn both_ways_for_the_graph_estimate_to_fail_are_named() {
    let with = |preset, reserved, used| {
        plan(QWEN, preset, |s| {
            (s.cudagraph_reserved_gib, s.cudagraph_used_gib) = (Some(reserved), Some(used))
        })
    };
    assert!(matches!(
        with(Preset::Vllm026, 100.0, 1.0),
        Err(ModelError::GraphsLeaveNoPool { .. })
    ));
    assert!(matches!(
        with(Preset::Vllm026, 1.0, 9.0),
        Err(ModelError::CaptureRunsOut { .. })
    ));
    let cache = |preset, reserved, used| with(preset, reserved, used).unwrap().budget.cache;
    assert_eq!(
        cache(Preset::Vllm026, 1.0, 1.0),
        cache(Preset::Vllm026, 1.0, 5.0)
    );
    assert_eq!(
        cache(Preset::Vllm, 1.0, 1.0) - cache(Preset::Vllm, 1.0, 5.0),
        Bytes::from_gib(4.0)
    );
}

/// vLLM issue 49064 and SGLang issue 38846.
#[test]
fn gdn_state_is_named_when_it_binds_before_max_num_seqs() {
    let vllm = plan(QWEN, Preset::Vllm, |s| s.max_num_seqs = 2048).unwrap();
    assert_eq!(
        (vllm.fit(128).limit, vllm.fit(128).requests),
        (Limit::GdnState, (vllm.scheduler.num_blocks - 1) / 4)
    );
    assert_eq!(vllm.fit(30_000).limit, Limit::KvCache);
    let sglang = plan(QWEN, Preset::Sglang, |s| {
        (s.max_num_seqs, s.max_mamba_cache_size) = (2048, Some(200))
    })
    .unwrap();
    assert_eq!(
        (sglang.fit(128).limit, sglang.fit(128).requests),
        (Limit::GdnState, 40)
    );
    assert_eq!(
        plan(QWEN, Preset::Vllm, |s| s.max_num_seqs = 8)
            .unwrap()
            .fit(128)
            .limit,
        Limit::MaxNumSeqs
    );
}

#[test]
fn sglang_gives_states_47_percent_of_the_cache() {
    let plan = plan(QWEN, Preset::Sglang, |s| s.mem_fraction_static = Some(0.8)).unwrap();
    assert!(
        (plan.budget.cache.gib() - (0.8 * 79.18 - plan.budget.weights.total().gib())).abs() < 1e-6
    );
    assert!((plan.state_pool.gib() / plan.budget.cache.gib() - 0.9 / 1.9).abs() < 0.002);
}

//! The memory plan against figures from vLLM's start-up logs and sizing code.

use twinfer_model::{
    Bytes, DeviceMemory, Dtype, EngineSettings, Limit, MemoryPlan, ModelError, ModelSpec, Preset,
    Shard,
};
use twinfer_scheduler::StateLayout;

const QWEN_397B: &str = "qwen3.5-397b-a17b-fp8";
const QWEN_397B_GDN_LAYERS: usize = 45;
const H100_GIB: f64 = 79.18;

/// Plans the model called `name` on H100s, with the defaults of `preset` as `edit` changes them.
fn plan(
    name: &str,
    preset: Preset,
    edit: impl FnOnce(&mut EngineSettings),
) -> Result<MemoryPlan, ModelError> {
    let model = ModelSpec::preset(name, None).unwrap();
    let mut device = DeviceMemory::default();
    device.total_gib = H100_GIB;
    device.graph_mib_per_layer = 0.15;
    let mut settings = EngineSettings::defaults(preset, &model, device.total());
    settings.tensor_parallel_size = if name == QWEN_397B { 8 } else { 1 };
    settings.max_model_len = 32768;
    edit(&mut settings);
    MemoryPlan::new(&Shard::new(&model, &settings)?, &settings, &device)
}

#[test]
fn pages_of_the_397b_are_unified_as_in_vllm() {
    // KV format, drafts, one layer's state, layers per block, and then for vLLM 0.26 and for 0.35 the block size and
    // the padding in hundredths of a percent.
    for (kv, drafts, state, layers_per_block, in_026, in_035) in [
        (Dtype::Bf16, 0, 533_504, 15, (528, 134), (576, 1056)),
        (Dtype::E4m3, 0, 533_504, 15, (1056, 134), (1088, 441)),
        (Dtype::Bf16, 3, 542_720, 16, (544, 264), (576, 868)),
        (Dtype::E4m3, 3, 542_720, 16, (1072, 113), (1088, 264)),
    ] {
        for (preset, (block_size, padding)) in [(Preset::Vllm026, in_026), (Preset::Vllm, in_035)] {
            let plan = plan(QWEN_397B, preset, |settings| {
                settings.kv_cache_dtype = Some(kv);
                settings.num_speculative_tokens = drafts;
            })
            .unwrap();
            assert_eq!(plan.scheduler.block_size, block_size);
            assert_eq!((plan.state_padding * 1e4).round() as u32, padding);
            assert_eq!(plan.state_bytes, Bytes(state) * QWEN_397B_GDN_LAYERS);
            assert_eq!(plan.layers_per_block, layers_per_block);
            assert_eq!(plan.scheduler.state, StateLayout::Shared { groups: 3 });
        }
    }
}

/// From the log of a 27B on an H100 under vLLM 0.28, in github.com/cadamcat/dual-radeon-vllm.
#[test]
fn the_kv_cache_size_and_maximum_concurrency_are_those_of_vllms_log() {
    let plan = plan("qwen3.5-27b", Preset::Vllm026, |settings| {
        settings.kv_cache_memory_bytes = Some(Bytes::from_gib(46.59));
        settings.max_model_len = 132_000;
    })
    .unwrap();
    assert_eq!(plan.scheduler.block_size, 784);
    assert_eq!(plan.kv_cache_tokens(), 746_720);
    assert_eq!(format!("{:.2}", plan.max_concurrency()), "5.66");
}

#[test]
fn weights_add_up_to_the_published_parameter_counts() {
    for (name, published) in [
        ("llama-3.1-8b", 8.03e9),
        ("qwen3-0.6b", 0.596e9),
        ("qwen3-30b-a3b", 30.5e9),
    ] {
        let weights = plan(name, Preset::Vllm, |_| {}).unwrap().budget.weights;
        let counted = (weights.total() / Dtype::Bf16.size()) as f64;
        assert!(
            (counted / published - 1.0).abs() < 0.002,
            "{name}: {counted}"
        );
    }
}

#[test]
fn the_397b_does_not_fit_on_four_h100s() {
    let on_four = plan(QWEN_397B, Preset::Vllm, |settings| {
        settings.tensor_parallel_size = 4;
    });
    assert!(matches!(on_four, Err(ModelError::DoesNotFit { .. })));
}

#[test]
fn a_context_longer_than_the_pool_is_refused_with_the_longest_that_fits() {
    let with_context = |max_model_len| {
        plan("qwen3-8b", Preset::Vllm, |settings| {
            settings.num_gpu_blocks_override = Some(11);
            settings.max_model_len = max_model_len;
        })
    };
    for too_long in [32768, 641] {
        assert!(matches!(
            with_context(too_long),
            Err(ModelError::ContextDoesNotFit { longest: 640, .. })
        ));
    }
    assert!(with_context(640).is_ok());
}

/// vLLM issues 53013 and 57475.
#[test]
fn both_ways_for_the_graph_estimate_to_fail_are_named() {
    assert!(matches!(
        plan_with_graph_gib(Preset::Vllm026, 100.0, 1.0),
        Err(ModelError::GraphsLeaveNoPool { .. })
    ));
    assert!(matches!(
        plan_with_graph_gib(Preset::Vllm026, 1.0, 9.0),
        Err(ModelError::CaptureRunsOut { .. })
    ));
}

#[test]
fn only_vllm_035_takes_what_graphs_really_use_from_the_cache() {
    let cache = |preset, used| plan_with_graph_gib(preset, 1.0, used).unwrap().budget.cache;
    assert_eq!(cache(Preset::Vllm026, 1.0), cache(Preset::Vllm026, 5.0));
    assert_eq!(
        cache(Preset::Vllm, 1.0) - cache(Preset::Vllm, 5.0),
        Bytes::from_gib(4.0)
    );
}

fn plan_with_graph_gib(preset: Preset, reserved: f64, used: f64) -> Result<MemoryPlan, ModelError> {
    plan(QWEN_397B, preset, |settings| {
        settings.cudagraph_reserved_gib = Some(reserved);
        settings.cudagraph_used_gib = Some(used);
    })
}

/// vLLM issue 49064 and SGLang issue 38846.
#[test]
fn gdn_state_is_named_when_it_binds_before_max_num_seqs() {
    let vllm = |max_num_seqs| {
        let edit = |settings: &mut EngineSettings| settings.max_num_seqs = max_num_seqs;
        plan(QWEN_397B, Preset::Vllm, edit).unwrap()
    };
    assert_eq!(vllm(8).fit(128).limit, Limit::MaxNumSeqs);

    // A short request holds one block of KV, and one of state for each of the three groups of GDN layers.
    let roomy = vllm(2048);
    let usable_blocks = roomy.scheduler.num_blocks - 1;
    assert_eq!(roomy.fit(128).limit, Limit::GdnState);
    assert_eq!(roomy.fit(128).requests, usable_blocks / 4);
    assert_eq!(roomy.fit(30_000).limit, Limit::KvCache);

    let sglang = plan(QWEN_397B, Preset::Sglang, |settings| {
        settings.max_num_seqs = 2048;
        settings.max_mamba_cache_size = Some(200);
    })
    .unwrap();
    assert_eq!(sglang.fit(128).limit, Limit::GdnState);
    assert_eq!(sglang.fit(128).requests, 40);
}

#[test]
fn sglang_gives_states_47_percent_of_the_cache() {
    let plan = plan(QWEN_397B, Preset::Sglang, |settings| {
        settings.mem_fraction_static = Some(0.8);
    })
    .unwrap();
    let cache = plan.budget.cache.gib();
    let weights = plan.budget.weights.total().gib();
    assert!((cache - (0.8 * H100_GIB - weights)).abs() < 1e-6);
    assert!((plan.state_pool.gib() / cache - 0.9 / 1.9).abs() < 0.002);
}

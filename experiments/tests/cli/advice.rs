//! What is said of a deployment that does not fit.

use std::cell::RefCell;
use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner};
use twinfer::{ErrorKind, ModelError, ScenarioBuilder};

use super::launch::with_settings;
use super::*;

const MODELS: [&str; 6] = [
    "llama-3.1-8b",
    "llama-3.1-70b",
    "qwen3.5-27b",
    "qwen3.5-35b-a3b-fp8",
    "qwen3.5-397b-a17b-fp8",
    "gemma-3-27b",
];
const SETTINGS: [&str; 13] = [
    "hardware.gpu=l40s",
    "engine.tensor_parallel_size=2",
    "engine.gpu_memory_utilization=0.22",
    "engine.gpu_memory_utilization=0.999",
    "engine.max_num_batched_tokens=500000",
    "engine.cudagraph_used_gib=70",
    "engine.cudagraph_reserved_gib=70",
    "engine.kv_cache_memory_bytes=100000000",
    "engine.num_gpu_blocks_override=3",
    "engine.mamba_full_memory_ratio=0.0001",
    "engine.max_model_len=2000000",
    "engine.pipeline_parallel_size=2",
    "prefill.replicas=1 decode.replicas=1",
];

/// Each as the settings that `--set` takes, with spaces between.
pub(super) fn cures_in(message: &str) -> Vec<String> {
    let Some((_, cures)) = message.trim().split_once("tried, and works: ") else {
        return Vec::new();
    };
    cures
        .split("; ")
        .map(|cure| cure.replace(" with ", " "))
        .collect()
}

/// Whether its figures show the lack that it complains of.
fn adds_up(error: &ModelError) -> bool {
    match *error {
        ModelError::DoesNotFit {
            weights,
            other,
            budget,
        } => weights + other >= budget,
        ModelError::GraphsLeaveNoPool { reserved, left, .. } => reserved >= left,
        ModelError::CaptureRunsOut {
            reserved,
            used,
            spare,
        } => used >= reserved + spare,
        ModelError::ContextDoesNotFit {
            needed,
            usable,
            longest,
            max_model_len,
        } => needed > usable && longest < max_model_len.into(),
        ModelError::TooFewStates { slots, needed } => slots < needed.into(),
        _ => panic!("{error}"),
    }
}

#[test]
fn a_messages_figures_add_up_and_each_of_its_cures_gives_a_command() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let cured_kinds = RefCell::new(HashSet::new());
    let inputs = (
        select(&MODELS),
        select(&["vllm", "vllm-0.26", "sglang"]),
        subsequence(&SETTINGS, 0..4),
    );
    let result = TestRunner::new(config).run(&inputs, |(model, preset, settings)| {
        let builder = with_settings(
            ScenarioBuilder::new(model),
            &format!("engine.preset={preset} {}", settings.join(" ")),
        );
        let Err(error) = builder.build().unwrap().deploy() else {
            return Ok(());
        };
        let ErrorKind::Model(cause) = error.kind() else {
            panic!("{error}");
        };
        prop_assert!(adds_up(cause), "{error}");
        for cure in cures_in(&error.to_string()) {
            let cured = with_settings(builder.clone(), &cure).build().unwrap();
            prop_assert!(
                !cured.launch_commands().is_empty(),
                "{cure} does not cure: {error}"
            );
            cured_kinds
                .borrow_mut()
                .insert(std::mem::discriminant(cause));
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert_eq!(cured_kinds.borrow().len(), 5);
}

#[test]
fn only_what_helps_is_offered() {
    let cures = |settings: &str| {
        let (code, _, message) = process(&format!("plan{}", set(settings)));
        assert_eq!(code, 2);
        cures_in(&message)
    };
    // Its weights are in FP8 already, and TP16 would cut their blocks.
    let narrow = cures("engine.tensor_parallel_size=2");
    assert_eq!(narrow[0], "engine.tensor_parallel_size=8");
    assert!(!narrow.concat().contains("=fp8"), "{narrow:?}");
    assert!(
        cures("engine.gpu_memory_utilization=0.3")[0].starts_with("engine.gpu_memory_utilization=")
    );
    let small_pool = "model.name=qwen3-8b engine.tensor_parallel_size=1 engine.num_gpu_blocks_override=41 engine.max_model_len=8192";
    assert_eq!(
        cures(&format!("{small_pool} workload.input_len=100")),
        [
            "engine.max_model_len=2560",
            "engine.num_gpu_blocks_override=164"
        ]
    );
    assert_eq!(
        cures(&format!("{small_pool} workload.input_len=3000")),
        ["engine.num_gpu_blocks_override=164"]
    );
}

#[test]
fn with_a_large_budget_the_margin_for_activations_is_in_the_figures() {
    let builder = with_settings(
        ScenarioBuilder::new("llama-3.1-8b"),
        "engine.max_num_batched_tokens=500000",
    );
    let error = builder.build().unwrap().deploy().unwrap_err();
    assert!(
        matches!(error.kind(), ErrorKind::Model(cause) if adds_up(cause)),
        "{error}"
    );
    let called = twinfer::App::new()
        .call(["plan", "--set=engine.tensor_parallel_size=2"])
        .unwrap_err();
    assert!(called.downcast_ref::<ModelError>().is_some());
    assert!(format!("{called:#}").contains("engine.tensor_parallel_size=8"));
}

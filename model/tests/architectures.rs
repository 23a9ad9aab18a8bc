//! Latent attention, sliding windows and scaled positions: their caches, their operations and their plans.

use serde_json::{Value, json};
use twinfer_model::{
    Bytes, Chunk, DeviceMemory, EngineSettings, MemoryPlan, ModelError, ModelSpec, Op, Operation,
    Preset, Ragged, Shard,
};
use twinfer_scheduler::StepShape;

type Edit<'a> = &'a dyn Fn(&mut EngineSettings);

fn preset(name: &str) -> ModelSpec {
    ModelSpec::preset(name, None).unwrap()
}

/// A small model of a family, with further keys.
fn small(model_type: &str, keys: Value) -> ModelSpec {
    let mut config = json!({"model_type": model_type, "hidden_size": 64, "num_hidden_layers": 6, "vocab_size": 100,
        "max_position_embeddings": 32768, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 64});
    config
        .as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    ModelSpec::from_config(&config.to_string(), None).unwrap()
}

fn deploy(model: &ModelSpec, edit: Edit) -> Result<(Shard, MemoryPlan), ModelError> {
    let mut settings = EngineSettings::defaults(Preset::Vllm, model, Bytes::from_gib(80.0));
    edit(&mut settings);
    let mut device = DeviceMemory::default();
    device.total_gib = 2000.0;
    let shard = Shard::new(model, &settings)?;
    let plan = MemoryPlan::new(&shard, &settings, &device)?;
    Ok((shard, plan))
}

fn step(chunks: &[(u32, u32)]) -> StepShape {
    let mut shape = StepShape::default();
    for &(start, tokens) in chunks {
        shape.push(Chunk { start, tokens }, 1);
    }
    shape
}

/// The totals that the publishers' checkpoints have, without MTP heads and vision towers.
#[test]
fn presets_have_the_published_parameter_counts() {
    for (name, total, active) in [
        (
            "mistralai/Mistral-7B-Instruct-v0.3",
            7_248_023_552,
            7_248_023_552,
        ),
        ("Qwen/Qwen2.5-7B-Instruct", 7_615_616_512, 7_615_616_512),
        (
            "mistralai/Mixtral-8x7B-Instruct-v0.1",
            46_702_792_704,
            12_879_925_248,
        ),
        ("openai/gpt-oss-120b", 116_829_156_672, 5_711_982_912),
        ("google/gemma-3-27b-it", 27_009_346_304, 27_009_346_304),
        (
            "deepseek-ai/DeepSeek-V2-Lite-Chat",
            15_706_484_224,
            2_661_150_208,
        ),
    ] {
        let counted = preset(name).parameters();
        assert_eq!((counted.total, counted.active), (total, active), "{name}");
    }
}

#[test]
fn the_latent_cache_is_copied_by_tensor_ranks_and_split_by_data_ranks() {
    let deepseek = preset("deepseek-r1");
    for (tensor, data) in [(1, 8), (8, 1)] {
        let (shard, plan) = deploy(&deepseek, &|settings| {
            settings.tensor_parallel_size = tensor;
            settings.data_parallel_size = data;
        })
        .unwrap();
        // Each GPU has a whole latent, and each data-parallel rank has a pool of its own.
        assert_eq!(plan.block_bytes, Bytes(70_272) * 64);
        assert_eq!(shard.data_ranks, data as usize);
    }
    let (_, drafting) = deploy(&deepseek, &|settings| settings.num_speculative_tokens = 1).unwrap();
    assert_eq!(drafting.layers_per_block, 62);
}

#[test]
fn latent_decodes_absorb_the_projection_and_prefills_expand_their_whole_context() {
    let (shard, _) = deploy(&preset("deepseek-r1"), &|settings| {
        settings.tensor_parallel_size = 8
    })
    .unwrap();
    let calls = |chunk, is_counted: fn(&Operation) -> bool| -> usize {
        let operations = shard.step_operations(&step(&[chunk]));
        let counted = operations
            .iter()
            .filter(|(operation, _)| is_counted(operation));
        counted.map(|&(_, calls)| calls).sum()
    };
    let kinds: [fn(&Operation) -> bool; 4] = [
        |operation| matches!(operation, Operation::MlaDecode { heads: 16, .. }),
        |operation| matches!(operation, Operation::MlaAbsorb { heads: 16, .. }),
        |operation| matches!(operation, Operation::MlaPrefill { heads: 16, .. }),
        |operation| {
            matches!(
                operation,
                Operation::Op(Op::Gemm {
                    m: 1100,
                    n: 4096,
                    k: 512,
                    ..
                })
            )
        },
    ];
    assert_eq!(kinds.map(|kind| calls((1000, 1), kind)), [61, 122, 0, 0]);
    assert_eq!(kinds.map(|kind| calls((1000, 100), kind)), [0, 0, 61, 61]);
}

#[test]
fn windowed_layers_read_only_their_window() {
    let (shard, _) = deploy(&preset("gemma-3-27b"), &|_| ()).unwrap();
    let operations = shard.operations(&step(&[(5000, 1), (2999, 1)]));
    let contexts = operations.iter().filter_map(|(op, calls)| match op {
        Op::AttentionDecode { batch, .. } => Some((batch.context, *calls)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(contexts), [(2048, 52), (8001, 10)]);
}

#[test]
fn a_chunk_in_a_window_has_the_pairs_that_counting_gives() {
    for window in [1, 5, 16] {
        for start in 0..20 {
            for tokens in 1..20 {
                let counted: u32 = (start..start + tokens)
                    .map(|position| window.min(position + 1))
                    .sum();
                let batch = Ragged::in_window([Chunk { start, tokens }], Some(window));
                assert_eq!(batch.pairs, u64::from(counted));
            }
        }
    }
}

/// The figures are those of vLLM 0.35's own sizing code.
#[test]
fn windowed_layers_are_grouped_as_in_vllm() {
    for (name, groups, block_kib) in [
        ("gpt-oss-20b", 1, 1536),
        ("gpt-oss-120b", 1, 2304),
        ("gemma-3-27b", 6, 5120),
    ] {
        let (_, plan) = deploy(&preset(name), &|_| ()).unwrap();
        assert_eq!(
            (plan.scheduler.window_groups, plan.block_bytes),
            (groups, Bytes(block_kib << 10))
        );
    }
    let (_, plan) = deploy(&preset("gpt-oss-120b"), &|_| ()).unwrap();
    assert_eq!(plan.worst_case_blocks(), 2048 + 259);
}

#[test]
fn without_the_hybrid_manager_windowed_layers_hold_the_whole_context() {
    let edits: [Edit; 2] = [
        &|settings| settings.disable_hybrid_kv_cache_manager = true,
        &|settings| settings.preset = Preset::Sglang,
    ];
    // Only the first is what the engine itself does.
    for (edit, warns) in edits.into_iter().zip([false, true]) {
        let (_, plan) = deploy(&preset("gpt-oss-120b"), edit).unwrap();
        assert_eq!(plan.warnings.concat().contains("not modelled"), warns);
        assert_eq!(
            (plan.scheduler.window_groups, plan.layers_per_block),
            (0, 36)
        );
    }
}

#[test]
fn the_longest_context_that_an_error_names_is_the_longest_that_fits() {
    let all_windowed = small("mistral", json!({"sliding_window": 4096}));
    for (model, blocks) in [
        (preset("gemma-3-27b"), 500),
        (preset("gemma-3-27b"), 3000),
        (all_windowed, 100),
    ] {
        let with_context = |context| {
            deploy(&model, &|settings| {
                settings.num_gpu_blocks_override = Some(blocks);
                settings.max_model_len = context;
            })
        };
        let Err(ModelError::ContextDoesNotFit { longest, .. }) = with_context(model.max_positions)
        else {
            panic!("the whole context fits in {blocks} blocks");
        };
        assert!(with_context(longest as u32).is_ok(), "{blocks}");
        assert!(with_context(longest as u32 + 1).is_err(), "{blocks}");
    }
}

#[test]
fn each_family_says_in_its_own_way_which_layers_have_a_window() {
    let windowed = |model_type, keys| {
        let window = small(model_type, keys).sliding_window;
        window.map(|window| (window.tokens, window.layers))
    };
    assert_eq!(
        windowed("mistral", json!({})),
        Some((4096, vec![0, 1, 2, 3, 4, 5]))
    );
    assert_eq!(windowed("mistral", json!({"sliding_window": null})), None);
    assert_eq!(windowed("mistral", json!({"sliding_window": 32768})), None);
    assert_eq!(
        windowed(
            "qwen2",
            json!({"sliding_window": 512, "max_window_layers": 4})
        ),
        None
    );
    let turned_on =
        json!({"sliding_window": 512, "max_window_layers": 4, "use_sliding_window": true});
    assert_eq!(windowed("qwen2", turned_on), Some((512, vec![4, 5])));
    let pattern = json!({"sliding_window": 512, "sliding_window_pattern": 3});
    assert_eq!(
        windowed("gemma3_text", pattern),
        Some((512, vec![0, 1, 3, 4]))
    );
}

#[test]
fn a_rotary_scaling_extends_the_context_once() {
    let longest = |model_type, scaling: Value| {
        small(model_type, json!({"rope_scaling": scaling})).max_positions
    };
    let yarn = |original: u32| json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": original});
    assert_eq!(longest("qwen2", yarn(32768)), 131_072);
    assert_eq!(longest("qwen2", yarn(8192)), 32768);
    let linear = json!({"rope_type": "linear", "factor": 2.0});
    assert_eq!(longest("llama", linear.clone()), 65536);
    assert_eq!(longest("gemma3_text", linear), 32768);
}

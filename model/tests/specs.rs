//! Configs, sharding, graphs and the list of operations.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use twinfer_model::WeightFormat::{Bf16, Fp8, Fp8Block, Nvfp4};
use twinfer_model::{
    Bytes, EngineSettings, Graphs, Launch, Mixer, ModelSpec, Op, Preset, Quantization, Shard,
};
use twinfer_scheduler::{Chunk, StepShape};

fn nested_config() -> Value {
    json!({"model_type": "qwen3_5_moe", "tie_word_embeddings": false, "text_config": {
        "hidden_size": 64, "num_hidden_layers": 8, "vocab_size": 100, "max_position_embeddings": 512,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "eos_token_id": 7,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}})
}

fn read(config: &Value) -> Result<ModelSpec, String> {
    ModelSpec::from_config(&config.to_string(), None).map_err(|error| error.to_string())
}

fn settings(model: &ModelSpec, ranks: u32) -> EngineSettings {
    let mut settings = EngineSettings::defaults(Preset::Vllm, model, Bytes::from_gib(79.18));
    settings.tensor_parallel_size = ranks;
    settings
}

fn step(decodes: u32, prefill: u32) -> StepShape {
    let chunk = |start, tokens| Chunk { start, tokens };
    let mut shape = StepShape::default();
    for _ in 0..decodes {
        shape.push(chunk(100, 1), 1);
    }
    if prefill > 0 {
        shape.push(chunk(0, prefill), 1);
    }
    shape
}

#[test]
fn a_nested_config_with_no_intermediate_size_loads() {
    let model = read(&nested_config()).unwrap();
    assert_eq!(
        (model.mixers(Mixer::Attention), model.mixers(Mixer::Gdn)),
        (2, 6)
    );
    assert_eq!(
        (
            model.attention.rotary.dims,
            model.attention.rotary.theta,
            model.eos_tokens
        ),
        (8, 1e7, vec![7])
    );
}

#[test]
fn a_broken_config_names_the_key() {
    for (key, value) in [
        ("hidden_size", json!(0)),
        ("hidden_size", json!(null)),
        ("num_hidden_layers", json!(1e12)),
        ("num_key_value_heads", json!(3)),
        ("num_experts_per_tok", json!(9)),
        ("layer_types", json!(["full_attention"])),
    ] {
        let mut config = nested_config();
        config["text_config"][key] = value;
        assert!(read(&config).unwrap_err().contains(key), "{key}");
    }
    assert!(
        read(&json!({"model_type": "gpt2"}))
            .unwrap_err()
            .contains("`gpt2` is not supported")
    );
}

#[test]
fn an_unknown_architecture_is_told_every_known_one() {
    let message = read(&json!({"model_type": "gpt2"})).unwrap_err();
    let (_, list) = message.split_once("one of ").unwrap();
    let known: Vec<&str> = list.split(", ").collect();
    assert!(known.contains(&"llama") && known.contains(&"qwen3_5_text"));
    for model_type in known {
        let message = read(&json!({"model_type": model_type})).unwrap_err();
        assert_eq!(message, "hidden_size is missing", "{model_type}");
    }
}

#[test]
fn exempt_modules_stay_in_sixteen_bits() {
    let formats = |quantization: Value| {
        let mut config = nested_config();
        config["quantization_config"] = quantization;
        read(&config)
            .map(|model| model.formats)
            .map(|f| [f.attention, f.gdn, f.shared_expert, f.experts])
    };
    let gates = [
        "layers.0.mlp.gate",
        "layers.0.mlp.shared_expert_gate",
        "layers.0.linear_attn.in_proj_a",
    ];
    let block = json!({"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": gates});
    assert_eq!(formats(block), Ok([Fp8Block; 4]));
    let ignore = [
        "*.mlp.shared_expert.*",
        "layers.0.linear_attn*",
        "layers.3.self_attn*",
    ];
    assert_eq!(
        formats(json!({"quant_algo": "NVFP4", "ignore": ignore})),
        Ok([Bf16, Bf16, Bf16, Nvfp4])
    );
    assert!(
        formats(json!({"quant_method": "awq"}))
            .unwrap_err()
            .contains("model.quantization")
    );
}

#[test]
fn a_preset_answers_to_its_hugging_face_ids() {
    let by_id = ModelSpec::preset("Qwen/Qwen3.5-397B-A17B-FP8", None);
    assert_eq!(
        by_id,
        ModelSpec::preset("qwen3.5-397b-a17b", Some(Quantization::Fp8))
    );
    assert_eq!(
        ModelSpec::preset("nvidia/Llama-3.1-70B-Instruct-FP8", None)
            .unwrap()
            .formats
            .mlp,
        Fp8
    );
    assert_eq!(ModelSpec::preset("someone/qwen3-8b", None), None);
    assert_eq!(
        ModelSpec::preset_names()
            .filter_map(|name| ModelSpec::preset(name, None))
            .count(),
        38
    );
}

#[test]
fn kv_heads_are_copied_once_there_are_more_ranks_than_heads() {
    let model = ModelSpec::preset("qwen3.5-397b-a17b", None).unwrap();
    let per_token = |ranks| {
        Shard::new(&model, &settings(&model, ranks)).map(|shard| shard.kv_bytes_per_token().0)
    };
    assert_eq!(
        [1, 2, 8].map(|ranks| per_token(ranks).unwrap()),
        [2048, 1024, 1024]
    );
    assert!(
        per_token(3)
            .unwrap_err()
            .to_string()
            .contains("32 attention heads; use one of [1, 2, 4, 8, 16]")
    );
}

#[test]
fn a_step_is_padded_to_the_next_captured_size() {
    let model = ModelSpec::preset("qwen3-8b", None).unwrap();
    let graphs = Graphs::new(&settings(&model, 1));
    assert_eq!(graphs.full_sizes().len(), 51);
    assert_eq!(graphs.launch(&[step(9, 0)]), (Launch::Full, 16));
    assert_eq!(graphs.launch(&[step(9, 250)]), (Launch::Piecewise, 272));
    assert_eq!(graphs.launch(&[step(513, 0)]), (Launch::Eager, 513));
}

/// aiconfigurator issue 1150.
#[test]
fn a_mixed_step_is_one_pass() {
    let model = ModelSpec::preset("qwen3.5-397b-a17b", None).unwrap();
    let ops = Shard::new(&model, &settings(&model, 8))
        .unwrap()
        .operations(&step(3, 4096));
    let experts: Vec<_> = ops
        .iter()
        .filter(|(op, _)| matches!(op, Op::Experts { .. }))
        .collect();
    assert!(matches!(
        experts[..],
        [(
            Op::Experts {
                tokens: 4099,
                width: 128,
                ..
            },
            60
        )]
    ));
    assert!(
        ops.iter()
            .all(|(op, _)| !matches!(op, Op::Gemm { m: 3 | 4096, .. }))
    );
}

#[test]
#[expect(
    deprecated,
    reason = "the methods that list a part of a step must keep working"
)]
fn the_parts_of_a_step_add_up_to_its_operations() {
    let model = ModelSpec::preset("qwen3.5-397b-a17b", None).unwrap();
    let mut settings = settings(&model, 2);
    settings.data_parallel_size = 4;
    settings.enable_expert_parallel = true;
    settings.cpu_offload_gb = 10.0;
    let shard = Shard::new(&model, &settings).unwrap();
    let step = step(3, 500);
    let tokens = step.tokens();

    let mut parts = Vec::new();
    let emit = &mut |op, calls| parts.push((op, calls));
    shard.token_operations(tokens, emit);
    shard.shared_expert_operations(tokens, emit);
    shard.expert_operations(tokens, 4 * tokens, emit);
    shard.gdn_operations(&step, emit);
    shard.attention_operations(&step, model.mixers(Mixer::Attention), emit);
    shard.head_operations(step.samples, emit);
    assert_eq!(tally(parts), tally(shard.operations(&step)));

    let mut draft_parts = shard.drafter().operations(&step);
    shard.joining_operations(tokens, &mut |op, calls| draft_parts.push((op, calls)));
    assert_eq!(tally(draft_parts), tally(shard.draft_operations(&step)));
}

fn tally(ops: Vec<(Op, usize)>) -> BTreeMap<Op, usize> {
    let mut totals = BTreeMap::new();
    for (op, calls) in ops {
        *totals.entry(op).or_default() += calls;
    }
    totals
}

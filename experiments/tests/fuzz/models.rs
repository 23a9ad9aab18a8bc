//! Models' configs, and what they and the files beside them say of quantisation.

use proptest::prelude::*;
use proptest::sample::select;

use crate::damage::{damaged, edits};
use crate::harness::{fuzz, play_whole, small_scenario, write};

const DENSE: &str = include_str!("../../../engine/tests/checkpoints/qwen3/config.json");
const SPARSE: &str = include_str!("../../../engine/tests/checkpoints/qwen3-moe/config.json");
const CONFIGS: &[&str] = &[
    DENSE,
    SPARSE,
    include_str!("../../../engine/tests/checkpoints/llama/config.json"),
    include_str!("../../../engine/tests/checkpoints/mistral/config.json"),
    include_str!("../../../engine/tests/checkpoints/mixtral/config.json"),
    include_str!("../../../engine/tests/checkpoints/moe-fp8/config.json"),
    include_str!("../../../engine/tests/checkpoints/qwen2/config.json"),
    include_str!("../../../engine/tests/checkpoints/qwen3-next/config.json"),
    include_str!("../cases/quant-gptq-exclusions/awq.json"),
    include_str!("../cases/quant-gptq-exclusions/gptq.json"),
    include_str!("../cases/quant-kv-scheme/compressed-tensors.json"),
    include_str!("../cases/quant-kv-scheme/modelopt.json"),
    include_str!("../cases/quant-mixed-precision/config.json"),
    r#"{"model_type": "deepseek_v3", "hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 1000,
"max_position_embeddings": 4096, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 1024,
"q_lora_rank": 192, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64,
"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}"#,
    r#"{"model_type": "gpt_oss", "hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 1000, "head_dim": 64,
"max_position_embeddings": 4096, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 256,
"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 16,
"layer_types": ["sliding_attention", "full_attention"],
"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}}"#,
    r#"{"model_type": "qwen3_5", "text_config": {"hidden_size": 256, "num_hidden_layers": 4, "vocab_size": 1000,
"head_dim": 64, "max_position_embeddings": 4096, "num_attention_heads": 4, "num_key_value_heads": 2,
"intermediate_size": 512, "full_attention_interval": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
"linear_key_head_dim": 32, "linear_value_head_dim": 32, "mtp_num_hidden_layers": 1},
"vision_config": {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 4, "patch_size": 16,
"spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 64, "out_hidden_size": 256}}"#,
];

const QUANTIZATION_FILES: &[(&str, &str)] = &[
    (
        "hf_quant_config.json",
        r#"{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16,
"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0.*"]}}"#,
    ),
    (
        "quantize_config.json",
        r#"{"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true, "desc_act": false,
"dynamic": {"-:.*layers\\.1\\..*": {}, "+:.*down_proj": {"bits": 4, "group_size": 32}}}"#,
    ),
    (
        "quant_config.json",
        r#"{"zero_point": true, "q_group_size": 128, "w_bit": 4, "version": "GEMM", "modules_to_not_convert": ["gate"]}"#,
    ),
];

/// Each plans and prices other parts of a model.
const OPTIONS: &[&str] = &[
    "engine.replicas = 1",
    "engine.preset = 'sglang'",
    "engine.tensor_parallel_size = 2",
    "engine.pipeline_parallel_size = 2",
    "engine.num_speculative_tokens = 2",
    "engine.kv_offloading_size = 1",
    "workload.images_per_prompt = 1",
    "model.quantization = 'nvfp4'",
];

fn play(model: &std::path::Path, option: &str) -> twinfer::Result<()> {
    let (key, value) = option.split_once(" = ").unwrap();
    let builder = small_scenario().set(key, value.parse::<toml::Value>().unwrap())?;
    play_whole(&builder.set("model.name", model)?.build()?)
}

#[test]
fn a_config_is_refused_or_simulated() {
    let inputs = (select(CONFIGS), edits(), select(OPTIONS));
    fuzz(
        "configs",
        inputs,
        &["config.json"],
        |folder, (valid, edits, option)| {
            write(folder, "option.txt", option);
            write(folder, "config.json", damaged(valid, &edits));
            play(folder, option)
        },
    );
}

#[test]
fn a_quantisation_file_is_refused_or_simulated() {
    let inputs = (
        select(&[DENSE, SPARSE]),
        select(QUANTIZATION_FILES),
        edits(),
    )
        .boxed();
    fuzz(
        "quantisation",
        inputs,
        &["config.json"],
        |folder, (config, (name, valid), edits)| {
            write(folder, "config.json", config);
            write(folder, name, damaged(valid, &edits));
            play(folder, OPTIONS[0])
        },
    );
}

#[test]
fn the_undamaged_files_are_read() {
    let folder = tempfile::tempdir().unwrap();
    for config in CONFIGS {
        play(&write(folder.path(), "config.json", config), OPTIONS[0]).unwrap();
    }
    for (name, text) in QUANTIZATION_FILES {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "config.json", DENSE);
        write(folder.path(), name, text);
        play(folder.path(), OPTIONS[0]).unwrap();
    }
}

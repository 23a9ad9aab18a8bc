//! What a 4-bit folder's config says of its tensors. A wrong guess there would give garbage without a word.

use std::fs;

use serde_json::json;

use super::real::{assert_logits, joined};
use super::serve_limits::copy_of_checkpoint;
use super::*;

/// A copy with these keys in its `quantization_config`.
fn with_scheme(name: &str, keys: Value) -> TempDir {
    let folder = copy_of_checkpoint(name);
    let mut config = read_json(folder.path().join("config.json"));
    for (key, value) in keys.as_object().unwrap() {
        config["quantization_config"][key] = value.clone();
    }
    write(&folder, "config.json", config.to_string());
    folder
}

/// Changes the last letter of every tensor's name that ends with `name`.
fn lose_tensors(folder: &TempDir, name: &str) {
    let mut file = fs::read(folder.path().join("model.safetensors")).unwrap();
    let quoted = format!("{name}\"");
    for at in 0..file.len() {
        if file[at..].starts_with(quoted.as_bytes()) {
            file[at + name.len() - 1] = b'0';
        }
    }
    write(folder, "model.safetensors", file);
}

#[track_caller]
fn assert_runs(folder: &TempDir) {
    let case = &read_json(folder.path().join("expected.json"))["cases"][1];
    let answer = json(&format!(
        "generate --model {} --token-ids {} --max-tokens 1 --logits --dtype float32",
        folder.path().display(),
        joined(&case["input_ids"])
    ));
    assert_logits(&answer["prompt_logits"], &case["logits"]);
}

#[track_caller]
fn assert_only_simulated(folder: &TempDir, words: &[&str]) {
    let model = folder.path().display();
    json(&format!("plan smollm2-cpu --set model.name={model}"));
    assert_refused(&format!("generate --model {model} --token-ids 1"), words);
}

#[test]
fn the_file_beside_the_config_may_say_how_gptq_is_packed() {
    let folder = with_scheme("gptq-v2", json!({"checkpoint_format": null}));
    let beside = json!({"checkpoint_format": "gptq_v2"});
    write(&folder, "quantize_config.json", beside.to_string());
    assert_runs(&folder);
}

#[test]
fn a_tensor_that_the_config_calls_for_must_be_there() {
    for (name, tensor) in [
        ("gptq", "g_idx"),
        ("compressed-int4", "weight_zero_point"),
        ("modelopt-nvfp4", "weight_scale_2"),
    ] {
        let folder = copy_of_checkpoint(name);
        lose_tensors(&folder, tensor);
        assert_only_simulated(&folder, &[tensor]);
    }
}

#[test]
fn other_packings_are_refused_by_name() {
    for (name, keys, cause) in [
        ("gptq", json!({"is_marlin_format": true}), "Marlin"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "Marlin"),
        ("gptq", json!({"bits": 8}), "8-bit"),
        ("awq", json!({"version": "GEMV"}), "`gemm`"),
        ("awq", json!({"backend": "llm-awq"}), "`gemm`"),
    ] {
        assert_only_simulated(&with_scheme(name, keys), &[cause]);
    }
}

#[test]
fn a_rotation_runs_only_if_it_is_all_in_the_weights() {
    for name in ["compressed-int4", "compressed-nvfp4"] {
        let rotating = |location: &str| {
            let uses = json!([{"location": "weight_output"}, {"location": location}]);
            let transforms = json!({"config_groups": {"r": {"type": "hadamard", "apply": uses}}});
            with_scheme(name, json!({"transform_config": transforms}))
        };
        assert_runs(&rotating("weight_input"));
        assert_only_simulated(&rotating("input"), &["transform_config"]);
    }
}

//! The forms in which FP8 is stored. Those of the same numbers must give the same tokens.

use serde_json::{Value, json};

use super::{Tensor, Variant};
use crate::{check, cpu};

const PROJECTION: &str = "model.language_model.layers.3.self_attn.o_proj.weight";
const OTHER_FORM: &str = "the form of FP8";
/// One in e4m3.
const ONE: u8 = 0x38;

/// As llm-compressor writes its scheme `FP8_BLOCK`.
fn in_compressed_tensors() -> Variant {
    let mut variant = Variant::of("moe-fp8");
    let scheme = &mut variant.config["quantization_config"];
    *scheme = json!({
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": scheme["modules_to_not_convert"],
        "config_groups": {"group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": true},
        }},
    });
    let renamed = |(name, tensor): (String, Tensor)| (name.replace("_scale_inv", "_scale"), tensor);
    variant.tensors = variant.tensors.into_iter().map(renamed).collect();
    variant
}

fn weights_scheme(variant: &mut Variant) -> &mut Value {
    &mut variant.config["quantization_config"]["config_groups"]["group_0"]["weights"]
}

fn assert_gives_the_same_tokens(variant: &Variant) {
    let folder = variant.save();
    for ranks in [1, 2] {
        check(folder.path(), &cpu, true, 1, &|settings| {
            settings.tensor_parallel_size = ranks
        });
    }
}

#[test]
fn block_fp8_in_compressed_tensors_gives_the_same_tokens() {
    assert_gives_the_same_tokens(&in_compressed_tensors());
}

#[test]
fn experts_in_one_tensor_each_have_their_own_blocks() {
    let mut variant = in_compressed_tensors();
    let experts = variant.config["text_config"]["num_experts"]
        .as_u64()
        .unwrap();
    let layers = variant.config["text_config"]["num_hidden_layers"].as_u64();
    for layer in 0..layers.unwrap() {
        let path = format!("model.language_model.layers.{layer}.mlp.experts");
        for suffix in ["", "_scale"] {
            let name = |expert| format!("{path}.{expert}.down_proj.weight{suffix}");
            let mut fused = variant.tensors.remove(&name(0)).unwrap();
            fused.shape.insert(0, experts as usize);
            for expert in 1..experts {
                let tensor = variant.tensors.remove(&name(expert)).unwrap();
                fused.bytes.extend(tensor.bytes);
            }
            let name = format!("{path}.down_proj{suffix}");
            variant.tensors.insert(name, fused);
        }
    }
    assert_gives_the_same_tokens(&variant);
}

#[test]
fn other_forms_of_fp8_are_refused_by_name() {
    // These matrices have as many blocks of this size as of 128.
    let mut other_blocks = in_compressed_tensors();
    weights_scheme(&mut other_blocks)["block_structure"] = json!([130, 130]);
    other_blocks.assert_refused(OTHER_FORM);

    let mut by_row = in_compressed_tensors();
    *weights_scheme(&mut by_row) = json!({"num_bits": 8, "type": "float", "strategy": "channel"});
    by_row.assert_refused(OTHER_FORM);

    let mut other_shape = in_compressed_tensors();
    let scales = other_shape.tensors.get_mut(&format!("{PROJECTION}_scale"));
    scales.unwrap().shape = vec![4];
    other_shape.assert_refused(OTHER_FORM);

    let mut asymmetric = in_compressed_tensors();
    let name = format!("{PROJECTION}_zero_point");
    asymmetric.tensors.insert(name, ones(&[2, 2]));
    asymmetric.assert_refused(OTHER_FORM);

    let mut with_fp8_norm = in_compressed_tensors();
    let name = "model.language_model.norm.weight";
    with_fp8_norm.tensors.insert(name.into(), ones(&[256]));
    with_fp8_norm.assert_refused("norm.weight` in FP8");
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor {
        dtype: "F8_E4M3".into(),
        shape: shape.into(),
        bytes: vec![ONE; shape.iter().product()],
    }
}

//! YaRN, against what `scripts/make_yarn.py` got from transformers.

use serde_json::json;

use super::{Variant, read_json};
use crate::{check, cpu};

#[test]
fn yarn_matches_transformers_with_each_of_its_parameters() {
    let expected = read_json("yarn.json");
    let cases = expected["variants"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let mut variant = Variant::of(case["checkpoint"].as_str().unwrap());
        let config = match variant.config.get("text_config") {
            Some(_) => &mut variant.config["text_config"],
            None => &mut variant.config,
        };
        for (table, keys) in case["changes"].as_object().unwrap() {
            for (key, value) in keys.as_object().unwrap() {
                config[table][key] = value.clone();
            }
        }
        variant.expected = case.clone();
        println!("{}", case["changes"]);
        check(variant.save().path(), &cpu, false, 1, &|_| ());
    }
}

#[test]
fn a_factor_of_zero_is_refused() {
    let mut variant = Variant::of("qwen3");
    variant.config["rope_scaling"] = json!({"type": "yarn", "factor": 0});
    variant.assert_refused("rotary angles that are not finite");
}

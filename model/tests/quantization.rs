//! The formats that a checkpoint's metadata gives to each matrix.

use serde_json::{Value, json};
use twinfer_model::{
    Bytes, Dtype, EngineSettings, ModelSpec, ModuleKind, Preset, Quantization, Shard, WeightBytes,
    WeightFormat,
};

const HIDDEN: usize = 128;
/// The weights of one of attention's four projections, and of one of an MLP's three.
const PROJECTION: f64 = (HIDDEN * HIDDEN) as f64;
const NVFP4: f64 = 0.5 + 1.0 / 16.0;
const INT4: f64 = 0.5 + 2.5 / 128.0;

/// Two layers in which every matrix is square: a dense one, and one with two experts.
fn config() -> Value {
    json!({"model_type": "qwen3_moe", "hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": HIDDEN,
        "max_position_embeddings": 4096, "num_attention_heads": 4, "intermediate_size": HIDDEN, "mlp_only_layers": [0],
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": HIDDEN})
}

fn read_as(metadata: Value, asked: Option<Quantization>) -> Result<ModelSpec, String> {
    let mut config = config();
    config["quantization_config"] = metadata;
    ModelSpec::from_config(&config.to_string(), asked).map_err(|error| error.to_string())
}

fn read(metadata: Value) -> ModelSpec {
    read_as(metadata, None).unwrap()
}

fn settings(model: &ModelSpec) -> EngineSettings {
    EngineSettings::defaults(Preset::Vllm, model, Bytes(0))
}

/// The bytes that quantisation saves for each weight of one projection: in attention, the dense MLP, the experts, and
/// the embedding and the head.
fn saved(model: &ModelSpec) -> [f64; 4] {
    let bytes = |model: &ModelSpec| {
        let settings = settings(model);
        let weights = WeightBytes::new(&Shard::new(model, &settings).unwrap(), &settings);
        [
            weights.attention,
            weights.mlp,
            weights.experts,
            weights.embeddings,
        ]
    };
    let plain = bytes(&read(Value::Null));
    let quantized = bytes(model);
    std::array::from_fn(|part| (plain[part] - quantized[part]).0 as f64 / PROJECTION)
}

/// What [`saved`] gives if so many projections of each part take `bytes` a weight.
fn saving(projections: [u8; 4], bytes: f64) -> [f64; 4] {
    projections.map(|count| f64::from(count) * (2.0 - bytes))
}

fn float_group(bits: u32, targets: Value) -> Value {
    let arguments = json!({"num_bits": bits, "type": "float"});
    json!({"targets": targets, "weights": arguments, "input_activations": arguments})
}

#[test]
fn every_spelling_of_one_modelopt_scheme_gives_the_same_model() {
    let excluded = ["lm_head", "model.layers.0.self_attn*"];
    let kv = json!({"num_bits": 8, "type": "float", "dynamic": false});
    let nested = json!({"producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}});
    let expected = read(nested.clone());
    assert_eq!(saved(&expected), saving([4, 3, 6, 0], NVFP4));

    for metadata in [
        json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": kv, "ignore": excluded}),
        json!({"quant_method": "ModelOpt_FP4", "quant_algo": "nvfp4", "kv_cache_quant_algo": "fp8",
            "exclude_modules": ["*.0.self_attn.*"]}),
        json!({"quant_algo": "NVFP4", "kv_cache_scheme": "FP8", "ignore": ["language_model.model.layers.0.self_attn"]}),
        json!({"quant_algo": "NVFP4", "kv_cache_scheme": kv, "ignore": ["layers.[0].self_attn.qkv_proj", "0.self_attn.o_proj"]}),
        json!({"quant_method": "compressed-tensors", "kv_cache_scheme": kv, "ignore": [r"re:.*layers\.0\.(?!mlp).*"],
            "config_groups": {"any": float_group(4, json!(["Linear"]))}}),
    ] {
        assert_eq!(read(metadata.clone()), expected, "{metadata}");
    }
    let beside = ModelSpec::from_config_and_quantization_file(
        &config().to_string(),
        &nested.to_string(),
        None,
    );
    assert_eq!(beside.unwrap(), expected);
}

#[test]
fn mixed_precision_is_followed_matrix_by_matrix_from_layers_or_from_groups() {
    let fp8 = ["model.layers.1.self_attn.o_proj"];
    let nvfp4 = ["model.layers.1.mlp.experts", "lm_head"];
    let layers = json!({fp8[0]: {"quant_algo": "FP8"}, nvfp4[0]: {"quant_algo": "NVFP4"}, nvfp4[1]: {"quant_algo": "NVFP4"}});
    let groups = json!({"a": float_group(8, json!(fp8)), "b": float_group(4, json!(nvfp4))});
    let mut expected = saving([0, 0, 6, 1], NVFP4);
    expected[0] = 1.0;
    for (key, value) in [("quantized_layers", &layers), ("config_groups", &groups)] {
        let model = read(json!({"quant_algo": "MIXED_PRECISION", key: value}));
        assert_eq!(saved(&model), expected, "{key}");
        assert_eq!(model.main_format(), WeightFormat::Nvfp4);
    }

    let mut config = config();
    config["quantization_config"] =
        json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"});
    let beside =
        json!({"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}});
    let split = ModelSpec::from_config_and_quantization_file(
        &config.to_string(),
        &beside.to_string(),
        None,
    );
    assert_eq!(saved(&split.unwrap()), expected);
}

#[test]
fn a_group_that_names_a_module_goes_before_the_one_for_all_linear_layers() {
    let int4 = json!({"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "type": "int", "group_size": 32}});
    let groups = json!({"all": float_group(8, json!(["Linear"])), "experts": int4});
    let model = read(json!({"quant_method": "compressed_tensors", "config_groups": groups}));
    assert_eq!(saved(&model), [8.0, 3.0, 6.0 * (2.0 - 0.5625), 0.0]);
}

#[test]
fn the_first_of_gptqs_dynamic_rules_that_matches_decides() {
    let gptq = |dynamic: Value| {
        saved(&read(
            json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": dynamic}),
        ))
    };
    assert_eq!(
        gptq(json!({"-:.*attn": {}, "+:.*": {}})),
        saving([0, 3, 6, 0], INT4)
    );
    assert_eq!(
        gptq(json!({"+:.*": {}, "-:.*attn": {}})),
        saving([8, 3, 6, 0], INT4)
    );
    // An expression is matched from the start of a name.
    assert_eq!(gptq(json!({"-:self_attn": {}})), saving([8, 3, 6, 0], INT4));
    let in_eight_bits = gptq(json!({".*experts": {"bits": 8, "group_size": -1}}));
    assert_eq!(in_eight_bits[2], 6.0);
}

#[test]
fn awqs_exclusions_are_substrings_of_the_layers_that_vllm_runs() {
    let awq = |excluded: Value| {
        saved(&read(
            json!({"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "modules_to_not_convert": excluded}),
        ))
    };
    assert_eq!(awq(json!(["layers.1."])), saving([4, 3, 0, 0], INT4));
    assert_eq!(awq(json!(["gate"])), saving([8, 1, 6, 0], INT4));
}

#[test]
fn a_name_that_excludes_the_router_leaves_the_gate_projections_quantised() {
    let model = read(
        json!({"quant_method": "fp8", "modules_to_not_convert": ["gate", "mlp.gate", "*.gate"]}),
    );
    assert_eq!(saved(&model), saving([8, 3, 6, 0], 1.0));
}

#[test]
fn an_expression_for_all_but_some_names_sees_only_the_checkpoints_own_spelling() {
    let ignoring = |expression: &str| {
        let groups = json!({"all": float_group(8, json!(["Linear"]))});
        saved(&read(
            json!({"config_groups": groups, "ignore": [expression]}),
        ))
    };
    assert_eq!(ignoring(r"re:(?!model\.layers)"), saving([8, 3, 6, 0], 1.0));
    assert_eq!(
        ignoring(r"re:(?!model\.language_model)"),
        saving([8, 3, 6, 0], 1.0)
    );
    assert_eq!(
        ignoring(r"re:.*mlp\.(?!experts\.)"),
        saving([8, 0, 6, 0], 1.0)
    );
}

#[test]
fn weights_without_quantised_activations_are_multiplied_in_sixteen_bits() {
    let group = json!({"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}});
    for metadata in [
        json!({"quant_algo": "W4A16_NVFP4"}),
        json!({"quant_method": "compressed-tensors", "config_groups": {"all": group}}),
    ] {
        assert!(read(metadata).formats.mlp.is_weight_only());
    }
}

#[test]
fn a_scheme_that_is_not_understood_is_an_error_unless_a_format_is_assumed() {
    let w4a8 = json!({"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"},
        "input_activations": {"num_bits": 8, "type": "float"}});
    for (metadata, cause) in [
        (json!({"quant_method": "bitsandbytes"}), "`bitsandbytes`"),
        (json!({"load_in_4bit": true}), "quant_method is missing"),
        (json!({"quant_algo": "INT3_NEW"}), "`INT3_NEW`"),
        (json!({"quant_algo": "MIXED_PRECISION"}), "quantized_layers"),
        (
            json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP6"}}}),
            "`FP6`",
        ),
        (
            json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": "FP8"}}),
            "`lm_head`",
        ),
        (
            json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"h.0.attn": {"quant_algo": "FP8"}}}),
            "no matrix",
        ),
        (json!({"config_groups": {}}), "no format"),
        (
            json!({"config_groups": {"all": {"weights": {"num_bits": 4, "type": "nf4"}}}}),
            "`nf4`",
        ),
        (
            json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin_24"}),
            "sparse",
        ),
        (json!({"quant_method": "gptq", "bits": 3}), "3 bits"),
        (
            json!({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}),
            "`(`",
        ),
        (
            json!({"quant_method": "compressed-tensors"}),
            "config_groups",
        ),
        (
            json!({"quant_method": "compressed-tensors", "config_groups": {"all": w4a8}}),
            "INT4 weights by FP8",
        ),
        (
            json!({"quant_method": "fp8", "ignored_layers": ["k_proj"]}),
            "model.layers.0.self_attn.k_proj",
        ),
    ] {
        let message = read_as(metadata.clone(), None).unwrap_err();
        assert!(
            message.contains(cause) && message.contains("model.quantization"),
            "{message}"
        );
        let assumed = read_as(metadata, Some(Quantization::Int4)).unwrap();
        assert_eq!(assumed.formats.experts, WeightFormat::Int4);
    }
}

#[test]
fn auto_follows_the_kv_scheme_and_a_format_that_is_set_wins() {
    let kv = |algorithm: &str, set: Option<Dtype>| {
        let model = read(json!({"quant_algo": "FP8", "kv_cache_quant_algo": algorithm}));
        let mut settings = settings(&model);
        settings.kv_cache_dtype = set;
        let shard = Shard::new(&model, &settings).map_err(|error| error.to_string());
        shard.map(|shard| shard.precision.kv)
    };
    assert_eq!(kv("FP8", None), Ok(Dtype::E4m3));
    assert_eq!(kv("FP8", Some(Dtype::Bf16)), Ok(Dtype::Bf16));
    assert!(kv("NVFP4", None).unwrap_err().contains("kv_cache_dtype"));
    assert_eq!(kv("NVFP4", Some(Dtype::E4m3)), Ok(Dtype::E4m3));
}

#[test]
fn a_format_that_a_user_gives_to_a_kind_holds_for_all_its_layers() {
    let stated = read(json!({"quant_method": "fp8", "ignored_layers": ["layers.1.self_attn"]}));
    assert_eq!(saved(&stated)[0], 4.0);
    let mut by_method = stated.clone();
    by_method.set_format(ModuleKind::Attention, WeightFormat::Fp8);
    assert_eq!(saved(&by_method)[0], 8.0);
    let mut by_field = stated;
    by_field.formats.attention = WeightFormat::Nvfp4;
    assert_eq!(saved(&by_field)[0], 8.0 * (2.0 - NVFP4));
}

#[test]
fn experts_answer_to_their_class_and_to_transformers_name_for_every_moe() {
    for target in [
        "RoutedExperts",
        "re:.*mlp.experts",
        "re:.*block_sparse_moe.experts",
    ] {
        let mut config = config();
        config["model_type"] = json!("mixtral");
        let groups = json!({"all": float_group(8, json!(["Linear"])), "moe": float_group(4, json!([target]))});
        config["quantization_config"] = json!({"config_groups": groups});
        let formats = ModelSpec::from_config(&config.to_string(), None)
            .unwrap()
            .formats;
        assert_eq!(
            [formats.attention, formats.experts],
            [WeightFormat::Fp8, WeightFormat::Nvfp4],
            "{target}"
        );
    }
}

#[test]
fn a_file_of_another_tool_beside_a_config_with_its_own_scheme_is_not_blended_in() {
    let fp8 = json!({"quant_method": "fp8"});
    let mut config = config();
    config["quantization_config"] = fp8.clone();
    let beside = json!({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["self_attn"]}});
    let both = ModelSpec::from_config_and_quantization_file(
        &config.to_string(),
        &beside.to_string(),
        None,
    );
    assert_eq!(both.unwrap(), read(fp8));
}

#[test]
fn a_format_that_is_assumed_for_unknown_weights_keeps_the_kv_scheme() {
    let metadata = json!({"quant_algo": "W4A8_AWQ", "kv_cache_quant_algo": "FP8"});
    let model = read_as(metadata, Some(Quantization::Int4)).unwrap();
    assert_eq!(
        Shard::new(&model, &settings(&model)).unwrap().precision.kv,
        Dtype::E4m3
    );
}

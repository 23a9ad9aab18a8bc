use twinfer_model::ModelSpec;

use super::*;

#[test]
fn the_parts_of_the_budget_add_up_to_the_gpu() {
    let plan = json(&format!("plan {}", set("engine.preset=vllm-0.26")));
    let parts = [
        "weights_gib",
        "non_torch_gib",
        "activations_gib",
        "graphs_reserved_gib",
        "kv_cache_gib",
    ];
    assert_near(
        &parts
            .iter()
            .map(|part| number(&plan[part]))
            .sum::<f64>()
            .into(),
        0.92 * 79.18,
        1e-6,
    );
    assert_eq!(
        (&plan["block_size"], &plan["limit"]),
        (&1056.into(), &"max_num_seqs".into())
    );
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn block_sizes_and_token_counts_are_those_of_public_start_up_logs() {
    let (folder, mut checked) = (TempDir::new().unwrap(), [0, 0]);
    for row in csv_rows(reference("data/serving/startup_logs.csv")) {
        let model = match &row["model"] {
            name if name.contains("-27B") => "qwen3.5-27b",
            name if name.contains("-35B") => "qwen3.5-35b-a3b",
            name if ModelSpec::preset(name, None).is_some() => name,
            _ => continue,
        };
        let mut line = format!(
            "plan {}",
            write(&folder, "log.toml", format!("model.name = '{model}'"))
        );
        line += &set("model.quantization=nvfp4 engine.preset=vllm-0.26");
        let keys = [
            ("tp", "tensor_parallel_size"),
            ("kv_dtype", "kv_cache_dtype"),
            ("max_model_len", "max_model_len"),
        ];
        for (column, key) in keys
            .into_iter()
            .filter(|(column, _)| !row[*column].is_empty())
        {
            line += &set(&format!("engine.{key}={}", row[column]));
        }
        line += &set(&format!(
            "engine.enable_prefix_caching={}",
            row["prefix_caching"] == "1"
        ));
        if let Ok(size) = row["block_size"].parse::<u64>() {
            assert_eq!(json(&line)["block_size"], size, "{row:?}");
            checked[0] += 1;
        }
        if let (Ok(gib), Ok(tokens)) = (
            row["available_kv_gib"].parse::<f64>(),
            row["kv_tokens"].parse(),
        ) {
            let bytes = (gib * f64::from(1 << 30)) as u64;
            let plan = json(&format!(
                "{line} --set engine.kv_cache_memory_bytes={bytes}"
            ));
            assert_near(&plan["kv_cache_tokens"], tokens, 1e-3);
            checked[1] += 1;
        }
    }
    assert!(checked[0] >= 6 && checked[1] >= 8, "{checked:?}");
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn each_published_config_loads_and_equals_its_preset() {
    let files = reference("data/models")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let configs: Vec<_> = files
        .filter(|path| path.extension().unwrap() == "json")
        .collect();
    assert_eq!(configs.len(), 20);
    for path in configs {
        let id = path
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .replace("--", "/");
        let spec = ModelSpec::from_config(&std::fs::read_to_string(&path).unwrap(), None).unwrap();
        let mut preset =
            ModelSpec::preset(&id, None).unwrap_or_else(|| panic!("{id} has no preset"));
        preset.eos_tokens.clone_from(&spec.eos_tokens);
        // This checkpoint states its quantisation in a file of its own.
        if id == "nvidia/Llama-3.1-70B-Instruct-FP8" {
            preset.formats = spec.formats;
        }
        if spec.mlp_width == 0 {
            preset.formats.mlp = spec.formats.mlp;
        }
        assert_eq!(spec, preset, "{id}");
    }
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_built_in_profile_is_what_calibrate_fits_to_the_tables() {
    let (folder, tables) = (TempDir::new().unwrap(), reference("data/kernels/h100_sxm"));
    let report = json(&format!(
        "calibrate --tables {} --out {}",
        tables.display(),
        folder.path().display()
    ));
    assert!(
        report["laws"]
            .as_array()
            .unwrap()
            .iter()
            .all(|fit| number(&fit["median_error_percent"]) < 10.0)
    );
    let refitted = json(&format!(
        "simulate --set hardware.gpu={}",
        report["profile"].as_str().unwrap()
    ));
    assert_near(
        &refitted["mean_tpot_ms"],
        number(&json("simulate")["mean_tpot_ms"]),
        1e-3,
    );
}

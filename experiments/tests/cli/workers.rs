use super::real::{assert_generates, checkpoint, joined};
use super::*;

const SPLIT: &str = "prefill.replicas=1 decode.replicas=1";

#[test]
fn a_cache_handed_from_prefill_to_decode_gives_the_same_tokens() {
    for settings in [
        "",
        "engine.preset=sglang",
        "prefill.tensor_parallel_size=2",
        "decode.tensor_parallel_size=2 engine.num_speculative_tokens=2",
    ] {
        assert_generates(
            &checkpoint("moe-fp8"),
            &set(&format!("{SPLIT} {settings}")),
            [0, 4, 5],
        );
    }
    assert_generates(
        &checkpoint("qwen3"),
        &set(&format!("{SPLIT} decode.tensor_parallel_size=4")),
        [2],
    );
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_other_qwen35_checkpoints_are_handed_over_too() {
    for name in ["dense", "moe"] {
        assert_generates(
            reference(&format!("reference/checkpoints/{name}"))
                .to_str()
                .unwrap(),
            &set(SPLIT),
            0..6,
        );
    }
}

#[test]
fn compare_works_on_replicas_and_on_a_split() {
    for settings in [
        "engine.replicas=3 engine.router=prefix-aware",
        "prefill.replicas=2 decode.replicas=1 prefill.policy=shortest-prompt",
    ] {
        let base = format!(
            "model.name={} hardware.gpu=h100 workload.num_prompts=12",
            checkpoint("qwen3-next")
        );
        let report = json(&format!("compare {}", set(&format!("{base} {settings}"))));
        assert!(
            report["decisions_identical"] == true && report["measured"]["completed"] == 12,
            "{settings}"
        );
        assert_eq!(
            report["measured"]["transfer"]["count"],
            report["simulated"]["transfer"]["count"]
        );
    }
}

#[test]
fn each_rank_loads_what_plan_says() {
    for (name, settings) in [
        (
            "moe-fp8",
            "engine.tensor_parallel_size=2 engine.num_speculative_tokens=1 workload.images_per_prompt=1 workload.image_size=64",
        ),
        (
            "qwen3-next",
            "engine.tensor_parallel_size=2 engine.enable_expert_parallel=true",
        ),
        ("qwen3", "engine.tensor_parallel_size=4"),
    ] {
        let options = set(&format!(
            "model.name={} workload.num_prompts=2 {settings}",
            checkpoint(name)
        ));
        let (run, plan) = (
            json(&format!("run {options}")),
            json(&format!("plan smollm2-cpu {options}")),
        );
        assert_eq!(
            (&run["loaded_bytes"][0], &run["completed"]),
            (&plan["weights_bytes_by_rank"], &2.into()),
            "{name}"
        );
    }
}

#[test]
fn a_split_that_cannot_run_is_refused_with_the_reason() {
    let run = |setting| {
        format!(
            "run {}",
            set(&format!(
                "model.name={} engine.{setting}",
                checkpoint("moe-fp8")
            ))
        )
    };
    assert_refused(&run("tensor_parallel_size=4"), &["heads"]);
    assert_refused(
        &run("pipeline_parallel_size=2"),
        &["pipeline_parallel_size", "only simulated"],
    );
    assert_refused(&run("replicas=1000"), &["64 ranks", "--slurm"]);
}

pub(crate) fn assert_sees_the_image(options: &str) {
    let folder = reference("reference/checkpoints/moe").display().to_string();
    let case = &read_json(format!("{folder}/expected.json"))["image"];
    let (ids, flags) = (
        joined(&case["input_ids"]),
        "--max-tokens 24 --ignore-eos --logits --dtype float32",
    );
    let answer = json(&format!(
        "generate --model {folder} --image {folder}/image.png --token-ids {ids} {flags} {options}"
    ));
    assert_eq!(
        [&answer["prompt_token_ids"], &answer["token_ids"]],
        [&case["input_ids"], &case["greedy"]],
        "{options}"
    );
    super::real::assert_logits(&answer["prompt_logits"], &case["logits"]);
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn an_image_gives_what_transformers_gives() {
    for settings in [
        "",
        "engine.max_num_batched_tokens=8",
        "engine.tensor_parallel_size=2 engine.num_speculative_tokens=2",
        SPLIT,
    ] {
        assert_sees_the_image(&set(settings));
    }
}

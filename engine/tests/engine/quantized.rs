//! GGUF files and 4-bit safetensors, against transformers on their decoded weights.

use std::collections::BTreeSet;

use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_model::WeightBytes;

use super::*;

const HYBRIDS: [&str; 8] = [
    "gguf-dense",
    "gguf-moe",
    "gptq",
    "gptq-v2",
    "awq",
    "compressed-int4",
    "compressed-nvfp4",
    "modelopt-nvfp4",
];

fn all() -> impl Iterator<Item = PathBuf> {
    let others = ["gguf-llama", "gguf-mixtral", "gguf-qwen2", "gguf-qwen3-moe"];
    let names = HYBRIDS.into_iter().chain(others);
    names.map(committed)
}

#[test]
fn every_format_matches_transformers() {
    for folder in all() {
        check(
            &folder,
            &|| Box::new(Reference::default()),
            true,
            1,
            &|_| (),
        );
        check(&folder, &cpu, true, 1, &|settings| {
            settings.max_num_batched_tokens = 23;
            settings.safetensors_load_strategy = Reading::Parallel;
        });
    }
}

/// Two ranks cut through GGUF's blocks and GPTQ's groups.
#[test]
fn ranks_match_transformers_and_load_what_the_plan_says() {
    for folder in all() {
        let has_experts = spec(&folder).moe.is_some();
        for shares_out_experts in BTreeSet::from([false, has_experts]) {
            let tweak = |settings: &mut EngineSettings| {
                settings.tensor_parallel_size = 2;
                settings.enable_expert_parallel = shares_out_experts;
            };
            check(&folder, &cpu, true, 1, &tweak);

            let (worker, _, shard) = load(&folder, &cpu, &tweak).unwrap();
            let mut settings = EngineSettings::defaults(Preset::Vllm, &shard.model, Bytes(0));
            settings.language_model_only = true;
            let planned = [0, 1].map(|rank| WeightBytes::of_rank(&shard, &settings, rank).total());
            assert_eq!(worker.loaded_bytes(), planned, "{folder:?}");
        }
    }
}

#[test]
fn the_mtp_head_matches_in_every_format() {
    for folder in HYBRIDS.map(committed) {
        let log = check(&folder, &cpu, true, 1, &|settings| {
            settings.num_speculative_tokens = 2
        });
        for (id, case) in (0..).zip(cases(&folder)) {
            assert_near(&log.tokens[&id][0].draft_logits, &case["mtp_logits"]);
        }
    }
}

/// The root mean square of the error of each case's first logits, over that of the logits.
fn errors_in_fast_mode(folder: &Path, open: Open) -> Vec<f64> {
    let fast = |settings: &mut EngineSettings| settings.dtype = Some(Dtype::Bf16);
    let mut engine = start(folder, open, &fast).unwrap().0;
    let mut errors = Vec::new();
    for case in cases(folder) {
        let mut log = Log::default();
        let mut request = request(0, ids(&case["input_ids"]));
        request.max_tokens = 1;
        log.serve(&mut engine, [request]);
        let expected: Vec<f64> = serde_json::from_value(case["logits"].clone()).unwrap();
        let pairs = log.tokens[&0][0].logits.iter().flatten().zip(&expected);
        let squared_error: f64 = pairs.map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
        let squared_size: f64 = expected.iter().map(|logit| logit * logit).sum();
        errors.push((squared_error / squared_size).sqrt());
    }
    errors
}

/// The spy has no kernels for quantised weights, so it gets them in bfloat16.
#[test]
fn the_fast_mode_and_a_backend_that_widens_stay_near() {
    let fast = || -> Box<dyn Backend> { Box::new(Cpu::new(Dtype::Bf16).unwrap()) };
    for open in [&fast as Open, &|| SpyLog::default().spy_on(cpu())] {
        for error in errors_in_fast_mode(&committed("gguf-dense"), open) {
            assert!(error > 1e-4 && error < 0.05, "{error}");
        }
    }
}

/// Its kernels round the weights to bfloat16, so they should be as near as with weights that are loaded so.
#[test]
#[ignore = "needs g++"]
fn the_emulated_gpu_fuses_calls_with_quantised_weights() {
    let emulated = || -> Box<dyn Backend> {
        Box::new(
            Cuda::emulated(Dtype::Bf16, Emulator::default())
                .unwrap()
                .for_checks(),
        )
    };
    // A fault that both ways share would pass the comparison below.
    for error in errors_in_fast_mode(&committed("gguf-dense"), &emulated) {
        assert!(error < 0.05, "{error}");
    }
    let widening = || SpyLog::default().spy_on(emulated());
    for folder in ["gguf-dense", "awq"].map(committed) {
        let total = |open| errors_in_fast_mode(&folder, open).iter().sum::<f64>();
        let (narrow, widened) = (total(&emulated), total(&widening));
        assert!(narrow < 1.25 * widened, "{folder:?}: {narrow}, {widened}");
    }
}

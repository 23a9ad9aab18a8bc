//! Checkpoints with a weight that is NaN or infinite.

use tempfile::TempDir;
use twinfer_engine::is_model_failure;
use twinfer_kernels_cuda::{Cuda, Emulator};

use super::*;

/// In bfloat16.
const NAN: u16 = 0x7fc0;
const INFINITY: u16 = 0x7f80;
/// The columns of the embedding and of the output head of `moe-fp8`.
const HIDDEN: usize = 256;
const EMBEDDING: &str = "model.language_model.embed_tokens.weight";

/// A copy of `moe-fp8`, in which the number at `index` of a bfloat16 tensor has these bits.
fn damaged(tensor: &str, index: usize, bits: u16) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in committed("moe-fp8").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let mut bytes = std::fs::read(&path).unwrap();
        if path.extension().unwrap() == "safetensors" {
            let data_start = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
            let header: Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
            if let Some(offset) = header[tensor]["data_offsets"][0].as_u64() {
                assert_eq!(header[tensor]["dtype"], "BF16");
                let place = data_start + offset as usize + 2 * index;
                bytes[place..place + 2].copy_from_slice(&bits.to_le_bytes());
            }
        }
        std::fs::write(folder.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    folder
}

fn greedy(id: u64, prompt: Vec<u32>) -> Submission {
    Submission::new(RequestId(id), Nanos::ZERO, prompt, 4)
}

#[track_caller]
fn assert_failed(log: &Log, id: u64, words: &str) {
    let Ending::Refused(refusal) = &log.ended[&id].ending else {
        panic!("request {id} was answered: {:?}", log.ids(id));
    };
    assert!(is_model_failure(refusal), "{refusal}");
    assert!(refusal.to_string().contains(words), "{refusal}");
    assert!(!log.tokens.contains_key(&id));
}

#[test]
fn a_weight_that_is_not_finite_fails_greedy_and_sampled_requests() {
    for (tensor, index, bits) in [
        ("model.language_model.layers.0.mlp.gate.weight", 3, NAN),
        (
            "model.language_model.layers.3.self_attn.k_norm.weight",
            3,
            NAN,
        ),
        ("model.language_model.norm.weight", 3, INFINITY),
        // Only one token's logit is NaN, and another wins.
        ("lm_head.weight", 300 * HIDDEN, NAN),
    ] {
        let folder = damaged(tensor, index, bits);
        for ranks in [1, 2] {
            println!("{tensor} on {ranks} ranks");
            let tweak = |settings: &mut EngineSettings| settings.tensor_parallel_size = ranks;
            let mut engine = start(folder.path(), &cpu, &tweak).unwrap().0;
            let mut sampled = greedy(2, vec![1, 2, 3]);
            sampled.sampling.temperature = 1.0;
            let mut log = Log::default();
            log.serve(
                &mut engine,
                [greedy(0, vec![1, 2, 3]), greedy(1, vec![4, 5]), sampled],
            );
            for id in 0..3 {
                assert_failed(&log, id, "the model's logits are not finite");
            }
        }
    }
}

#[test]
fn a_damaged_mtp_head_fails_only_requests_that_it_drafts_for() {
    let folder = damaged("mtp.fc.weight", 3, NAN);
    for (drafts, ranks) in [(0, 1), (2, 1), (2, 2)] {
        let tweak = |settings: &mut EngineSettings| {
            settings.num_speculative_tokens = drafts;
            settings.tensor_parallel_size = ranks;
        };
        let mut log = Log::default();
        let mut engine = start(folder.path(), &cpu, &tweak).unwrap().0;
        log.serve(&mut engine, [greedy(0, vec![1, 2, 3])]);
        match drafts {
            0 => assert_eq!(log.ended[&0].ending, Ending::Length),
            _ => assert_failed(&log, 0, "the MTP head's logits"),
        }
    }
}

/// One token's embedding is NaN. The pool is small, so later requests get the blocks that the failed one has spoilt.
fn check_that_only_its_own_request_fails(open: Open, tweak: Tweak) {
    let case = &cases(&committed("moe-fp8"))[1];
    let prompt = ids(&case["input_ids"]);
    let answer = ids(&case["greedy"]);
    let is_unused = |token: &u32| !prompt.contains(token) && !answer.contains(token);
    let bad_token = (1..).find(is_unused).unwrap();
    let folder = damaged(EMBEDDING, bad_token as usize * HIDDEN, NAN);
    let with_small_pool = |settings: &mut EngineSettings| {
        settings.enable_prefix_caching = false;
        settings.max_model_len = 64;
        settings.max_num_seqs = 2;
        settings.num_gpu_blocks_override = Some(24);
        tweak(settings);
    };
    let mut engine = start(folder.path(), open, &with_small_pool).unwrap().0;
    let mut log = Log::default();
    for id in [0, 2, 4, 6] {
        log.serve(
            &mut engine,
            [
                greedy(id, prompt.clone()),
                greedy(id + 1, vec![bad_token; 40]),
            ],
        );
        assert_eq!(log.ids(id), answer[..4], "request {id}");
        assert_failed(&log, id + 1, "the model's logits are not finite");
    }
}

#[test]
fn a_request_that_fails_spoils_neither_its_batch_nor_later_ones() {
    check_that_only_its_own_request_fails(&|| Box::new(Reference::default()), &|_| ());
    check_that_only_its_own_request_fails(&cpu, &|_| ());
    check_that_only_its_own_request_fails(&cpu, &|settings| settings.tensor_parallel_size = 2);
    check_that_only_its_own_request_fails(&cpu, &|settings| settings.num_speculative_tokens = 1);
}

#[test]
#[ignore = "needs g++"]
fn the_same_holds_on_the_emulated_cuda_backend() {
    let open = || Box::new(Cuda::emulated(Dtype::F32, Emulator::default()).unwrap()) as _;
    check_that_only_its_own_request_fails(&open, &|_| ());
}

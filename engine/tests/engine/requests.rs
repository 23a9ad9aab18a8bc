//! What one request can and cannot do to another, and what is refused.

use std::hash::{DefaultHasher, Hash, Hasher};

use twinfer_engine::Picture;
use twinfer_scheduler::BlockHash;

use super::*;

#[test]
fn a_next_turn_resumes_from_generated_tokens() {
    let folder = committed("moe-fp8");
    let mut log = Log::default();
    let case = &cases(&folder)[2];
    let mut engine = start(&folder, &cpu, &|_| ()).unwrap().0;
    let prompt = ids(&case["input_ids"]);
    let greedy = ids(&case["greedy"]);
    log.serve(&mut engine, [request(0, prompt.clone())]);
    log.serve(&mut engine, [request(1, [&prompt, &greedy[..10]].concat())]);
    assert_eq!(
        (prompt.len(), log.ended[&1].cached_tokens, &log.ids(1)[..14]),
        (63, 64, &greedy[10..])
    );
}

/// The two beginnings were found by a birthday search of a few seconds.
#[test]
fn a_prompt_that_collides_without_a_key_gets_no_hit_from_the_other() {
    let [victim, crafted] = [
        [97, 73, 137, 49, 195, 211, 59, 121],
        [75, 227, 0, 163, 115, 6, 246, 217],
    ]
    .map(|beginning| [&beginning[..], &[7; 62]].concat());
    let unkeyed = |prompt: &[u32]| {
        prompt
            .iter()
            .fold(BlockHash::default(), |hash, &token| hash.then(token.into()))
    };
    assert_eq!(unkeyed(&victim), unkeyed(&crafted));

    let (mut engine, _) = start(&committed("moe-fp8"), &cpu, &|_| ()).unwrap();
    let mut log = Log::default();
    for (id, prompt) in (0..).zip([&victim, &crafted, &victim]) {
        log.serve(&mut engine, [request(id, prompt.clone())]);
    }
    let cached = log.ended.values().map(|record| record.cached_tokens);
    assert_eq!(Vec::from_iter(cached), [0, 0, 64]);
}

#[test]
fn a_pictures_hash_follows_from_its_pixels_and_a_key() {
    let tower = ModelSpec::preset("qwen3.5-0.8b", None)
        .unwrap()
        .vision
        .unwrap();
    let size = [32, 32];
    let frames = |grey| vec![vec![grey; 3 * 32 * 32]];
    let hash = |grey| Picture::new(&tower, 0, size, frames(grey)).image().hash;
    assert_eq!(hash(1), hash(1));
    assert_ne!(hash(1), hash(2));

    let mut unkeyed = DefaultHasher::new();
    (size, frames(1)).hash(&mut unkeyed);
    assert_ne!(hash(1).0, unkeyed.finish());
}

#[test]
fn a_seeded_request_draws_the_same_tokens_whatever_runs_beside_it() {
    let mut engine = start(&committed("llama"), &cpu, &|_| ()).unwrap().0;
    let mut log = Log::default();
    let sampled = |id, seed| {
        let mut request = request(id, vec![1, 2, 3]);
        request.sampling.temperature = 1.0;
        request.sampling.top_p = 0.9;
        request.sampling.seed = seed;
        request
    };
    log.serve(&mut engine, [sampled(0, 7)]);
    log.serve(&mut engine, [sampled(1, 8), sampled(2, 7)]);
    assert!(log.ids(0) == log.ids(2) && log.ids(0) != log.ids(1));
}

#[test]
fn bad_cancelled_and_stopped_requests_leave_the_others_alone() {
    let folder = committed("moe-fp8");
    let mut log = Log::default();
    let case = &cases(&folder)[1];
    let mut engine = start(&folder, &cpu, &|_| ()).unwrap().0;
    let prompt = ids(&case["input_ids"]);
    let greedy = ids(&case["greedy"]);
    let [mut stopping, mut hot] = [4, 5].map(|id| request(id, prompt.clone()));
    stopping.stop_tokens = vec![greedy[0]];
    hot.sampling.temperature = f32::NAN;
    engine.submit(request(6, prompt.clone()));
    engine.advance(None, &mut log).unwrap();
    engine.abort(RequestId(6), None);
    log.serve(
        &mut engine,
        [
            request(0, vec![3, 320]),
            request(1, vec![]),
            request(2, vec![1; 300]),
            request(3, prompt),
            stopping,
            hot,
        ],
    );

    let reason = |id| {
        if let Ending::Refused(reason) = &log.ended[&id].ending {
            reason.to_string()
        } else {
            String::new()
        }
    };
    assert!(
        reason(0).contains("token id 320")
            && reason(1).contains("empty")
            && reason(2).contains("max_model_len")
    );
    assert!(reason(5).contains("temperature") && log.ended[&6].ending == Ending::Cancelled);
    assert_eq!((log.ids(4), log.ids(3)), (vec![greedy[0]], greedy));
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let damaged = |file: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        let folder = tempfile::tempdir().unwrap();
        for entry in committed("moe-fp8")
            .read_dir()
            .unwrap()
            .map(std::io::Result::unwrap)
        {
            let bytes = std::fs::read(entry.path()).unwrap();
            std::fs::write(
                folder.path().join(entry.file_name()),
                if entry.file_name() == file {
                    change(bytes)
                } else {
                    bytes
                },
            )
            .unwrap();
        }
        start(folder.path(), &cpu, &|_| ())
            .err()
            .unwrap()
            .to_string()
    };
    let shard = "model.safetensors-00002-of-00003.safetensors";
    for length in [0, 100, 500_000] {
        let error = damaged(shard, &|bytes| bytes[..length].into());
        assert!(
            error.contains(shard) && error.contains("truncated"),
            "{error}"
        );
    }
    let config = |from: &str, to: &str| {
        damaged("config.json", &|bytes| {
            String::from_utf8(bytes)
                .unwrap()
                .replacen(from, to, 1)
                .into()
        })
    };
    assert!(
        config("\"num_experts\": 8", "\"num_experts\": 9")
            .contains("layers.0.mlp.experts.8.gate_proj.weight` is missing")
    );
    assert!(
        config("\"vocab_size\": 320", "\"vocab_size\": 321")
            .contains("embed_tokens.weight` has the shape [320, 256]")
    );
}

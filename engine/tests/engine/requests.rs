use super::*;

#[test]
fn a_next_turn_resumes_from_generated_tokens() {
    let (folder, mut log) = (committed("moe-fp8"), Log::default());
    let (case, mut engine) = (&cases(&folder)[2], start(&folder, &cpu, &|_| ()).unwrap().0);
    let (prompt, greedy) = (ids(&case["input_ids"]), ids(&case["greedy"]));
    log.serve(&mut engine, [request(0, prompt.clone())]);
    log.serve(&mut engine, [request(1, [&prompt, &greedy[..10]].concat())]);
    assert_eq!(
        (prompt.len(), log.ended[&1].cached_tokens, &log.ids(1)[..14]),
        (63, 64, &greedy[10..])
    );
}

#[test]
fn a_seeded_request_draws_the_same_tokens_whatever_runs_beside_it() {
    let (mut engine, mut log) = (
        start(&committed("llama"), &cpu, &|_| ()).unwrap().0,
        Log::default(),
    );
    let sampled = |id, seed| {
        let mut request = request(id, vec![1, 2, 3]);
        (
            request.sampling.temperature,
            request.sampling.top_p,
            request.sampling.seed,
        ) = (1.0, 0.9, seed);
        request
    };
    log.serve(&mut engine, [sampled(0, 7)]);
    log.serve(&mut engine, [sampled(1, 8), sampled(2, 7)]);
    assert!(log.ids(0) == log.ids(2) && log.ids(0) != log.ids(1));
}

#[test]
fn bad_cancelled_and_stopped_requests_leave_the_others_alone() {
    let (folder, mut log) = (committed("moe-fp8"), Log::default());
    let (case, mut engine) = (&cases(&folder)[1], start(&folder, &cpu, &|_| ()).unwrap().0);
    let (prompt, greedy) = (ids(&case["input_ids"]), ids(&case["greedy"]));
    let [mut stopping, mut hot] = [4, 5].map(|id| request(id, prompt.clone()));
    (stopping.stop_tokens, hot.sampling.temperature) = (vec![greedy[0]], f32::NAN);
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

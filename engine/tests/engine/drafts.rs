use super::*;

#[test]
fn the_mtp_heads_logits_match_and_rejected_drafts_change_nothing() {
    let folder = committed("moe-fp8");
    for (drafts, budget, preset) in [
        (1, 2048, Preset::Vllm),
        (3, 23, Preset::Vllm),
        (2, 2048, Preset::Sglang),
    ] {
        let tweak = |settings: &mut EngineSettings| {
            (
                settings.num_speculative_tokens,
                settings.max_num_batched_tokens,
                settings.preset,
            ) = (drafts, budget, preset)
        };
        let log = check(&folder, &cpu, true, 2, &tweak);
        for (id, case) in (0..)
            .zip(cases(&folder).iter().cycle())
            .take(log.tokens.len())
        {
            assert_near(&log.tokens[&id][0].draft_logits, &case["mtp_logits"]);
        }
    }
}

#[test]
fn accepted_drafts_save_steps_and_change_nothing() {
    let (folder, steps) = (committed("moe-fp8"), Arc::default());
    let graphs = || {
        Box::new(Spy {
            inner: cpu(),
            steps: Arc::clone(&steps),
            graphs: Some(Vec::new()),
        }) as _
    };
    // With every fifth guess wrong, the state is rolled back to each of the drafts in turn.
    for (open, wrong_every, ahead, ranks) in [
        (&cpu as Open, 99, true, 1),
        (&cpu, 5, false, 1),
        (&graphs, 7, true, 1),
        (&cpu, 6, true, 2),
    ] {
        let tweak = |settings: &mut EngineSettings| {
            (
                settings.num_speculative_tokens,
                settings.async_scheduling,
                settings.tensor_parallel_size,
            ) = (3, ahead, ranks)
        };
        let (mut engine, mut log, cases) = (
            start(&folder, open, &tweak).unwrap().0,
            Log::default(),
            cases(&folder),
        );
        for round in [0, 100] {
            let guessing = |(id, case): (u64, &Value)| {
                let mut request = request(id, ids(&case["input_ids"]));
                request.prediction = (1..)
                    .zip(ids(&case["greedy"]))
                    .map(|(nth, token)| token ^ u32::from(nth % wrong_every == 0))
                    .collect();
                request
            };
            log.serve(&mut engine, (round..).zip(&cases).map(guessing));
            for (id, case) in (round..).zip(&cases) {
                assert_eq!(
                    log.ids(id),
                    ids(&case["greedy"]),
                    "request {id}, every {wrong_every}"
                );
                assert_near(
                    &log.tokens[&id][STEPS as usize - 1].logits,
                    &case["final_step_logits"],
                );
            }
        }
        assert!(log.shapes.len() <= 28, "{} steps", log.shapes.len());
    }
}

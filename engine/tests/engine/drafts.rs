//! Speculative decoding with the MTP head.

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
            settings.num_speculative_tokens = drafts;
            settings.max_num_batched_tokens = budget;
            settings.preset = preset;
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
    let folder = committed("moe-fp8");
    let graphs = || SpyLog::default().spy_with_graphs_on(cpu());
    // With every fifth guess wrong, the state is rolled back to each of the drafts in turn.
    for (open, wrong_every, ahead, ranks) in [
        (&cpu as Open, 99, true, 1),
        (&cpu, 5, false, 1),
        (&graphs, 7, true, 1),
        (&cpu, 6, true, 2),
    ] {
        let tweak = |settings: &mut EngineSettings| {
            settings.num_speculative_tokens = 3;
            settings.async_scheduling = ahead;
            settings.tensor_parallel_size = ranks;
        };
        let mut engine = start(&folder, open, &tweak).unwrap().0;
        let mut log = Log::default();
        let cases = cases(&folder);
        for round in [0, 100] {
            let guessing = |(id, case): (u64, &Value)| {
                let mut request = request(id, ids(&case["input_ids"]));
                request.prediction = guess_at(ids(&case["greedy"]), wrong_every);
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

/// The long prompts reach the end of the context together, while the short ones between them go on drafting.
#[test]
fn drafts_stop_at_the_end_of_the_context() {
    const CONTEXT: u32 = 64;
    let serve = |num_drafts: u32, async_scheduling: bool| {
        let tweak = |settings: &mut EngineSettings| {
            settings.preset = Preset::Sglang;
            settings.block_size = 16;
            settings.max_model_len = CONTEXT;
            settings.num_speculative_tokens = num_drafts;
            settings.async_scheduling = async_scheduling;
        };
        let spies = SpyLog::default();
        let (mut engine, _) =
            start(&committed("moe-fp8"), &|| spies.spy_on(cpu()), &tweak).unwrap();
        let prompt_lens = [50, 30, 50, 50, 41];
        let requests = (0u32..).zip(prompt_lens).map(|(id, len)| {
            let mut request = request(id.into(), (id..id + len).collect());
            request.max_tokens = CONTEXT - len;
            request
        });
        let mut log = Log::default();
        log.serve(&mut engine, requests);

        let written = &spies.get().written_blocks;
        assert!(!written.contains_key(&0), "block 0 was written");
        assert!(
            !written.values().any(|&has_repeat| has_repeat),
            "{written:?}"
        );
        assert!(
            log.ended
                .values()
                .all(|record| record.prompt_len + record.output_len == CONTEXT)
        );
        Vec::from_iter(log.tokens.keys().map(|&id| log.ids(id)))
    };
    let without_drafts = serve(0, false);
    assert_eq!(serve(3, false), without_drafts);
    assert_eq!(serve(3, true), without_drafts);
}

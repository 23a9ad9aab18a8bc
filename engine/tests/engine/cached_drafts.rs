//! Drafts together with the prefix cache.

use twinfer_engine::Picture;

use super::*;

const DRAFTS: u32 = 3;
const NEVER: u32 = u32::MAX;

fn engine_with(preset: Preset, drafts: u32, caching: bool, ahead: bool) -> (Engine, u32) {
    let tweak = |settings: &mut EngineSettings| {
        settings.preset = preset;
        settings.block_size = 16;
        settings.num_speculative_tokens = drafts;
        settings.enable_prefix_caching = caching;
        settings.async_scheduling = ahead;
    };
    let (mut engine, _) = start(&committed("moe-fp8"), &cpu, &tweak).unwrap();
    let block_size = engine.cluster().scheduler(0).config().block_size;
    (engine, block_size)
}

fn plain_engine() -> Engine {
    engine_with(Preset::Vllm, 0, false, false).0
}

/// The first turns end a little after the second block. Their lengths and their wrong guesses differ, so that each
/// boundary falls on every place among the drafts of a step.
#[test]
fn a_turn_resumes_from_a_state_that_drafts_have_stepped_over() {
    const SECOND_TURN: u64 = 100;
    for (preset, hit_blocks) in [(Preset::Vllm, 2), (Preset::Vllm026, 1), (Preset::Sglang, 2)] {
        let block_size = engine_with(preset, DRAFTS, true, false).1;
        let mut plain = plain_engine();
        let mut expected = Log::default();
        let first_turn = |id: u64| {
            let prompt_len = block_size - 5 - id as u32 % (DRAFTS + 1);
            let mut turn = request(id, made_up_prompt(id, prompt_len));
            turn.max_tokens = 2 * block_size + 1 + id as u32 % 5 - prompt_len;
            turn
        };
        let mut first_turns = Vec::from_iter((0..16).map(first_turn));
        expected.serve(&mut plain, first_turns.clone());
        let mut second_turns = Vec::new();
        for turn in &mut first_turns {
            let id = turn.id.0;
            let wrong_every = [NEVER, 1, 2, 3][id as usize / 4];
            turn.prediction = guess_at(expected.ids(id), wrong_every);
            let prompt = [turn.prompt.clone(), expected.ids(id), vec![1, 2, 3]].concat();
            let mut second = request(SECOND_TURN + id, prompt);
            second.max_tokens = 3;
            second_turns.push(second);
        }
        expected.serve(&mut plain, second_turns.clone());

        for ahead in [false, true] {
            let (mut engine, _) = engine_with(preset, DRAFTS, true, ahead);
            let mut log = Log::default();
            log.serve(&mut engine, first_turns.clone());
            log.serve(&mut engine, second_turns.clone());
            for &id in expected.tokens.keys() {
                log.assert_answers_as(&expected, id, (preset, ahead));
            }
            for (id, record) in log.ended.range(SECOND_TURN..) {
                let context = format!("request {id}, {preset:?}, {ahead}");
                assert_eq!(record.cached_tokens, hit_blocks * block_size, "{context}");
            }
        }
    }
}

/// The MTP head's KV for a block's last token depends on the token after it.
#[test]
fn a_block_is_hit_only_if_the_token_after_it_is_the_same() {
    let (mut engine, block_size) = engine_with(Preset::Vllm, DRAFTS, true, false);
    let prompt = made_up_prompt(0, block_size + 5);
    let changed_at = |position: u32| {
        let mut prompt = prompt.clone();
        prompt[position as usize] += 1;
        prompt
    };
    let prompts = [
        prompt.clone(),
        changed_at(block_size),
        changed_at(block_size + 1),
    ];
    let mut uncached = engine_with(Preset::Vllm, DRAFTS, false, false).0;
    let mut expected = Log::default();
    let mut log = Log::default();
    for (id, prompt) in (0..).zip(prompts) {
        log.serve(&mut engine, [request(id, prompt.clone())]);
        expected.serve(&mut uncached, [request(id, prompt)]);
        let [drafted, wanted] = [&log, &expected].map(|log| &log.tokens[&id][0].draft_logits);
        assert!(are_near(drafted, wanted), "request {id}");
    }
    let hits = Vec::from_iter(log.ended.values().map(|record| record.cached_tokens));
    assert_eq!(hits, [0, 0, block_size]);
}

#[test]
fn a_picture_that_begins_just_after_a_block_is_part_of_its_hash() {
    let tweak = |settings: &mut EngineSettings| {
        settings.block_size = 16;
        settings.num_speculative_tokens = DRAFTS;
        settings.enable_prefix_caching = true;
        settings.language_model_only = false;
    };
    let (mut engine, shard) = start(&committed("moe-fp8"), &cpu, &tweak).unwrap();
    let block_size = engine.cluster().scheduler(0).config().block_size;
    let tower = shard.model.vision.unwrap();
    let side = 2 * (tower.patch * tower.merge) as u32;
    let mut log = Log::default();
    for (id, shade) in (0..).zip([0, 255, 255]) {
        let mut request = request(id, made_up_prompt(0, block_size + 8));
        let frame = vec![shade; (3 * side * side) as usize];
        request.pictures = vec![Picture::new(&tower, block_size, [side; 2], vec![frame])];
        log.serve(&mut engine, [request]);
    }
    let hits = Vec::from_iter(log.ended.values().map(|record| record.cached_tokens));
    assert_eq!(hits, [0, 0, block_size]);
}

/// A prompt of a block and one token has one token to compute when it comes again.
#[test]
fn the_dummy_drafts_of_a_padded_admission_are_never_accepted() {
    for ahead in [false, true] {
        let (mut engine, block_size) = engine_with(Preset::Vllm, DRAFTS, true, ahead);
        let prompt = made_up_prompt(0, block_size + 1);
        let mut expected = Log::default();
        expected.serve(&mut plain_engine(), [request(1, prompt.clone())]);

        let mut first = Log::default();
        first.serve(&mut engine, [request(0, prompt.clone())]);
        let mut again = request(1, prompt);
        again.prediction = expected.ids(1);
        let mut log = Log::default();
        engine.submit(again);
        log.advance(&mut engine);
        assert_eq!(log.shapes[0].decode_tokens, 1 + DRAFTS);
        assert_eq!(log.ids(1).len(), 1);
        log.serve(&mut engine, []);
        log.assert_answers_as(&expected, 1, ahead);
        assert_eq!(log.ended[&1].cached_tokens, block_size);
    }
}

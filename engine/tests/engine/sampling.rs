//! Log probabilities, and what changes the logits before a token is picked.

use std::sync::Arc;

use twinfer_engine::{Grammar, GrammarError, Logprobs};

use super::*;
use crate::copying_engines::{Mover, Setup};

fn expected_logprobs(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("logprobs.json")).unwrap()).unwrap()
}

fn scoring(id: u64, prompt: Vec<u32>, scores_prompt: bool) -> Submission {
    let mut request = Submission::new(RequestId(id), Nanos::ZERO, prompt, STEPS);
    request.logprobs = Some(1);
    request.prompt_logprobs = scores_prompt.then_some(1);
    request
}

/// Those of a request's prompt, if it has any, and then those of its output.
fn all_logprobs(tokens: &[Token]) -> Vec<&Logprobs> {
    let of_prompt = tokens.iter().flat_map(|token| &token.prompt_logprobs);
    let of_output = tokens.iter().flat_map(|token| &token.logprobs);
    of_prompt.chain(of_output).collect()
}

#[test]
fn log_probabilities_are_transformers_chunked_split_preempted_and_after_a_prefix_hit() {
    let mut worst_error = 0f64;
    for (name, budget, ranks, blocks) in [
        ("qwen3", 2048, 1, None),
        ("qwen3", 7, 2, None),
        ("qwen3", 40, 1, Some(27)),
        ("qwen3-next", 2048, 2, None),
        ("qwen3-next", 33, 1, None),
    ] {
        let folder = committed(name);
        let tweak = |settings: &mut EngineSettings| {
            if name == "qwen3-next" {
                settings.preset = Preset::Sglang;
            }
            settings.max_num_batched_tokens = budget;
            settings.tensor_parallel_size = ranks;
            settings.num_gpu_blocks_override = blocks;
            settings.block_size = 16;
        };
        let mut engine = start(&folder, &cpu, &tweak).unwrap().0;
        let prompt = ids(&cases(&folder)[2]["input_ids"]);
        let mut log = Log::default();
        log.serve(&mut engine, [scoring(0, prompt.clone(), false)]);
        log.serve(&mut engine, [scoring(1, prompt.clone(), false)]);
        assert!(log.ended[&1].cached_tokens >= 128, "{name}");
        // The second round has the ids of the first, and must not find its blocks either.
        for _ in 0..2 {
            log.tokens.retain(|&id, _| id < 2);
            log.serve(
                &mut engine,
                [2, 3, 4].map(|id| scoring(id, prompt.clone(), true)),
            );
        }
        assert_eq!(
            log.total(|request| request.preemptions) > 0,
            blocks.is_some()
        );

        let expected = expected_logprobs(&folder);
        for (id, tokens) in &log.tokens {
            let found = all_logprobs(tokens);
            let first = if *id < 2 { prompt.len() - 1 } else { 0 };
            assert_eq!(
                first + found.len(),
                expected["chosen"].as_array().unwrap().len()
            );
            for (position, found) in (first..).zip(found) {
                for (token, key) in [(found.chosen, "chosen"), (found.top[0], "likeliest")] {
                    let error = (f64::from(token.logprob)
                        - expected[key][position].as_f64().unwrap())
                    .abs();
                    assert!(error < 1e-3, "{name}, request {id}, position {position}");
                    worst_error = worst_error.max(error);
                }
            }
        }
    }
    println!("the largest error is {worst_error:.1e}");
}

/// A sentence is ten tokens, each of which differs from the one before modulo 3.
#[derive(Clone, Debug, Default)]
struct Alternating {
    tokens: Vec<u32>,
    fails_after: Option<usize>,
}

impl Grammar for Alternating {
    fn fork(&self) -> Box<dyn Grammar> {
        Box::new(self.clone())
    }

    fn mask(&mut self, logits: &mut [f32]) -> Result<(), GrammarError> {
        if self.fails_after == Some(self.tokens.len()) {
            return Err("it has run out".into());
        }
        if let Some(last) = self.tokens.last() {
            for logit in logits.iter_mut().skip(*last as usize % 3).step_by(3) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), GrammarError> {
        assert!(!self.is_complete());
        self.tokens.push(token);
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.tokens.len() == 10
    }
}

/// Drafts, async scheduling, ranks, swaps and migrations must not change what a request with a state of its own draws.
#[test]
fn a_grammar_and_penalties_give_the_same_answer_however_it_is_run() {
    let requests = |guesses: Option<&Log>| -> Vec<Submission> {
        let request = |id| {
            let mut request = scoring(id, made_up_prompt(id, 40 + 9 * id as u32), id < 2);
            request.sampling.temperature = id as f32 % 2.0;
            request.sampling.presence_penalty = 1.5;
            request.grammar = Some(Arc::new(Alternating::default()));
            if let Some(log) = guesses {
                request.prediction = guess_at(log.ids(id), 4);
            }
            request
        };
        (0..4).map(request).collect()
    };
    for setup in Setup::all().into_iter().filter(|setup| setup.drafts > 0) {
        let mut plain = Log::default();
        let mut engine = start(&committed(setup.model), &cpu, &|_| ()).unwrap().0;
        plain.serve(&mut engine, requests(None));
        for mut engine in [setup.swapping(), setup.migrating(Mover::RESTLESS, 16)] {
            let mut log = Log::default();
            log.serve(&mut engine, requests(Some(&plain)));
            for id in 0..4 {
                let tokens = log.ids(id);
                assert_eq!(tokens, plain.ids(id), "{setup:?}");
                assert_eq!((tokens.len(), &log.ended[&id].ending), (10, &Ending::Stop));
                assert!(tokens.windows(2).all(|pair| pair[0] % 3 != pair[1] % 3));
                let [found, expected] = [&log, &plain].map(|log| all_logprobs(&log.tokens[&id]));
                assert_eq!(found.len(), expected.len());
                for (found, expected) in found.iter().zip(expected) {
                    assert!((found.chosen.logprob - expected.chosen.logprob).abs() < 1e-3);
                }
            }
        }
    }
}

#[test]
fn a_grammar_that_fails_ends_only_its_own_request() {
    let mut engine = start(&committed("qwen3"), &cpu, &|_| ()).unwrap().0;
    let mut failing = request(0, vec![1]);
    failing.grammar = Some(Arc::new(Alternating {
        tokens: Vec::new(),
        fails_after: Some(3),
    }));
    let mut log = Log::default();
    log.serve(&mut engine, [failing, request(1, vec![1])]);
    assert!(format!("{:?}", log.ended[&0].ending).contains("it has run out"));
    assert_eq!([log.ids(0).len(), log.ids(1).len()], [3, STEPS as usize]);
}

#[test]
fn the_repetition_penalty_is_that_of_transformers() {
    for name in ["qwen3", "qwen3-next"] {
        let folder = committed(name);
        let expected = expected_logprobs(&folder);
        let case = &cases(&folder)[1];
        let mut penalised =
            Submission::new(RequestId(0), Nanos::ZERO, ids(&case["input_ids"]), STEPS);
        penalised.sampling.repetition_penalty =
            expected["repetition_penalty"].as_f64().unwrap() as f32;
        let mut log = Log::default();
        log.serve(&mut start(&folder, &cpu, &|_| ()).unwrap().0, [penalised]);
        assert_eq!(log.ids(0), ids(&expected["penalised"]));
        assert_ne!(expected["penalised"], case["greedy"]);
    }
}

/// Each token is held to OpenAI's formula, on the model's own logits.
#[test]
fn biases_penalties_and_min_tokens_decide_a_greedy_token() {
    const STOP: u32 = 7;
    const MIN_TOKENS: usize = 20;
    let mut adjusted = request(0, made_up_prompt(1, 30));
    adjusted.logit_bias = vec![(3, 9.0), (5, 6.0), (STOP, 100.0)];
    adjusted.sampling.frequency_penalty = 0.7;
    adjusted.sampling.presence_penalty = 2.0;
    adjusted.min_tokens = MIN_TOKENS as u32;
    adjusted.stop_tokens = vec![STOP];
    let mut log = Log::default();
    log.serve(
        &mut start(&committed("qwen3"), &cpu, &|_| ()).unwrap().0,
        [adjusted],
    );

    let output = log.ids(0);
    assert_eq!(output[MIN_TOKENS..], [STOP]);
    for (nth, token) in log.tokens[&0][..MIN_TOKENS].iter().enumerate() {
        let score = |&id: &u32| {
            let count = output[..nth]
                .iter()
                .filter(|&&earlier| earlier == id)
                .count() as f32;
            let bias = match id {
                3 => 9.0,
                5 => 6.0,
                _ => 0.0,
            };
            token.logits.as_ref().unwrap()[id as usize] + bias - 0.7 * count - 2.0 * count.min(1.0)
        };
        let allowed = (0..100).filter(|&id| id != STOP);
        let best = allowed.max_by(|a, b| score(a).total_cmp(&score(b)));
        assert_eq!(Some(token.id), best, "token {nth}");
    }
}

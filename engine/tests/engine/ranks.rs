//! Tensor and expert parallelism.

use std::cell::{Cell, RefCell};

use super::*;

fn split(ranks: u32, experts: bool) -> impl Fn(&mut EngineSettings) {
    move |settings| {
        settings.tensor_parallel_size = ranks;
        settings.enable_expert_parallel = experts;
    }
}

/// `moe-fp8` is cut inside its FP8 blocks, `qwen3-next` has five experts, and the others have two KV heads.
#[test]
fn ranks_match_transformers() {
    for (name, ranks) in [
        ("moe-fp8", 2),
        ("qwen3-next", 2),
        ("qwen3-moe", 4),
        ("llama", 4),
        ("qwen2", 4),
        ("mixtral", 2),
    ] {
        for experts in [false, !["llama", "qwen2"].contains(&name)] {
            check(&committed(name), &cpu, true, 1, &split(ranks, experts));
        }
    }
}

/// The spies' backends are a group already, as GPUs are under NCCL, so the engine leaves the all-reduces to them.
#[test]
fn graphs_hold_the_all_reduces() {
    let spies = SpyLog::default();
    let group = RefCell::new(twinfer_engine::connect(vec![cpu(), cpu()]));
    let open = || spies.spy_with_graphs_on(group.borrow_mut().remove(0));
    let folder = committed("qwen3-next");
    let log = check(&folder, &open, true, 1, &split(2, true));

    let all_reduces = |calls: &Vec<Call>| {
        calls
            .iter()
            .filter(|call| matches!(call, Call::AllReduce(_)))
            .count()
    };
    let seen = spies.get();
    let is_step = |calls: &&Vec<Call>| matches!(calls[0], Call::Embed(_));
    let in_eager_step = seen
        .runs
        .iter()
        .filter(is_step)
        .map(all_reduces)
        .max()
        .unwrap();
    assert!(in_eager_step > 2 && log.decode_steps() > 0);
    let in_replays = Vec::from_iter(seen.replays.iter().map(all_reduces));
    assert_eq!(in_replays, vec![in_eager_step; 2 * log.decode_steps()]);
}

#[test]
fn graphs_are_replayed_in_pieces_between_all_reduces_through_the_host() {
    let spies = SpyLog::default();
    let open = || spies.spy_with_graphs_on(cpu());
    let log = check(&committed("qwen3-next"), &open, true, 1, &split(2, true));

    let seen = spies.get();
    let replayed = || seen.replays.iter().flatten();
    assert!(!replayed().any(|call| matches!(call, Call::AllReduce(_))));
    let whole_steps = replayed()
        .filter(|call| matches!(call, Call::Select(_)))
        .count();
    assert!(whole_steps > 0);
    assert_eq!(whole_steps, 2 * log.decode_steps());
}

/// Runs every case, each request as `tweak` leaves it. Returns the tokens, and the number of passes after
/// which all logits were gathered.
fn tokens_and_gathers(
    ranks: u32,
    drafts: u32,
    tweak: impl Fn(&mut Submission),
) -> (Vec<Vec<u32>>, usize) {
    let spies = SpyLog::default();
    let group = RefCell::new(twinfer_engine::connect((0..ranks).map(|_| cpu()).collect()));
    let open = || spies.spy_on(group.borrow_mut().remove(0));
    let folder = committed("moe-fp8");
    let (mut engine, shard) = start(&folder, &open, &|settings| {
        settings.tensor_parallel_size = ranks;
        settings.num_speculative_tokens = drafts;
    })
    .unwrap();
    let cases = cases(&folder);
    let requests = (0..).zip(&cases).map(|(id, case)| {
        let mut request = request(id, ids(&case["input_ids"]));
        request.wants_logits = false;
        tweak(&mut request);
        request
    });
    let mut log = Log::default();
    log.serve(&mut engine, requests);
    drop(engine);

    let is_gather =
        |call: &&Call| matches!(call, Call::AllReduce(sum) if sum.x.width == shard.model.vocab);
    let seen = spies.get();
    assert_ne!(shard.model.vocab, shard.model.hidden);
    let gathers = seen.runs.iter().flatten().filter(is_gather).count();
    let tokens = (0..cases.len() as u64).map(|id| log.ids(id));
    (tokens.collect(), gathers / ranks as usize)
}

/// The first row is gathered to see that it is finite.
#[test]
fn greedy_steps_gather_no_logits_after_the_first_and_match_transformers() {
    let cases = cases(&committed("moe-fp8"));
    let expected = Vec::from_iter(cases.iter().map(|case| ids(&case["greedy"])));
    for drafts in [0, 2] {
        assert_eq!(tokens_and_gathers(2, drafts, |_| ()), (expected.clone(), 1));
    }
}

#[test]
fn logits_are_gathered_only_while_a_request_samples() {
    const SAMPLED_TOKENS: u32 = 5;
    let first_samples = |request: &mut Submission| {
        if request.id == RequestId(0) {
            request.sampling.temperature = 1.5;
            request.sampling.seed = 7;
            request.max_tokens = SAMPLED_TOKENS;
        }
    };
    let (on_one_rank, _) = tokens_and_gathers(1, 0, first_samples);
    let (tokens, gathers) = tokens_and_gathers(2, 0, first_samples);
    assert_eq!(tokens, on_one_rank);
    assert_eq!(gathers, SAMPLED_TOKENS as usize);
    assert_eq!(tokens_and_gathers(2, 2, first_samples).0, on_one_rank);
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn two_ranks_match_the_other_qwen35_checkpoints() {
    let root = PathBuf::from(std::env::var("TWINFER_REFERENCE_DIR").unwrap())
        .join("reference/checkpoints");
    for (name, experts) in [("dense", false), ("moe", false), ("moe", true)] {
        check(&root.join(name), &cpu, true, 1, &split(2, experts));
    }
}

/// The second rank's spy panics in its first step, on a lock that is poisoned.
#[test]
fn a_rank_that_fails_ends_the_run_with_its_error() {
    let logs = [SpyLog::default(), SpyLog::default()];
    std::panic::catch_unwind(|| {
        let _held = logs[1].get();
        panic!("to poison the lock")
    })
    .unwrap_err();
    let opened = Cell::new(0);
    let spy = || logs[opened.replace(1)].spy_on(cpu());
    let mut engine = start(&committed("llama"), &spy, &split(2, false))
        .unwrap()
        .0;
    engine.submit(request(0, vec![1, 2]));
    let error = engine
        .advance(None, &mut Log::default())
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("rank 1 of worker 0") && error.contains("PoisonError"),
        "{error}"
    );
}

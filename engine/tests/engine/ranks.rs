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
    let in_eager_step = seen.runs.iter().map(all_reduces).max().unwrap();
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
        .filter(|call| matches!(call, Call::Argmax(_)))
        .count();
    assert!(whole_steps > 0);
    assert_eq!(whole_steps, 2 * log.decode_steps());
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

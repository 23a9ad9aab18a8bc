use super::*;

fn split(ranks: u32, experts: bool) -> impl Fn(&mut EngineSettings) {
    move |settings| {
        (
            settings.tensor_parallel_size,
            settings.enable_expert_parallel,
        ) = (ranks, experts)
    }
}

/// `moe-fp8` is cut inside its FP8 blocks, `qwen3-next` has five experts, and the last two have two KV heads.
#[test]
fn ranks_match_transformers() {
    for (name, ranks) in [
        ("moe-fp8", 2),
        ("qwen3-next", 2),
        ("qwen3-moe", 4),
        ("llama", 4),
    ] {
        for experts in [false, name != "llama"] {
            check(&committed(name), &cpu, true, 1, &split(ranks, experts));
        }
    }
}

#[test]
fn graphs_hold_the_all_reduces() {
    let steps = Arc::default();
    let spy = || {
        Box::new(Spy {
            inner: cpu(),
            steps: Arc::clone(&steps),
            graphs: Some(Vec::new()),
        }) as _
    };
    check(&committed("qwen3-next"), &spy, true, 1, &split(2, true));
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
    let (locks, opened) = (
        [Arc::default(), Arc::<Mutex<Vec<_>>>::default()],
        std::cell::Cell::new(0),
    );
    std::panic::catch_unwind(|| locks[1].lock().map(|_held| panic!("to poison it")).is_ok())
        .unwrap_err();
    let spy = || {
        Box::new(Spy {
            inner: cpu(),
            steps: locks[opened.replace(1)].clone(),
            graphs: None,
        }) as _
    };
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

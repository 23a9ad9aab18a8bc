//! The engine against what transformers computes in float32.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use twinfer_engine::{Engine, EngineError, Progress, Runner, Source, Submission, Token};
use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_model::backend::{Backend, BackendInfo, Buffer, Call, Graph, HostMatrix, Matrix, Result};
use twinfer_model::{
    Bytes, Checkpoint, DeviceMemory, Dtype, EngineSettings, MemoryPlan, ModelSpec, Op, Preset, Reading, Shard,
};
use twinfer_scheduler::{
    Ending, Nanos, Observer, RequestId, RequestRecord, Scheduler, StepRecord, StepShape, policy::Fcfs,
};

const STEPS: u32 = 24;

fn committed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints").join(name)
}

fn cpu() -> Box<dyn Backend> {
    Box::new(Cpu::new(Dtype::F32).unwrap())
}

type Tweak<'a> = &'a dyn Fn(&mut EngineSettings);

fn start(folder: &Path, backend: Box<dyn Backend>, tweak: Tweak) -> std::result::Result<(Engine, Shard), EngineError> {
    let model = ModelSpec::from_config(&std::fs::read_to_string(folder.join("config.json")).unwrap(), None).unwrap();
    let mut settings = EngineSettings::defaults(Preset::Vllm, &model, Bytes(0));
    (settings.dtype, settings.max_model_len, settings.kv_cache_memory_bytes) =
        (Some(Dtype::F32), 256, Some(Bytes(64 << 20)));
    settings.max_num_seqs = 16;
    tweak(&mut settings);
    let (shard, mut device) = (Shard::new(&model, &settings).unwrap(), DeviceMemory::default());
    device.total_gib = 1.0;
    let plan = MemoryPlan::new(&shard, &settings, &device).unwrap();
    let checkpoint = Checkpoint::open(folder, settings.safetensors_load_strategy)?;
    let runner = Runner::new(backend, &shard, &plan, Source::Checkpoint(&checkpoint), &mut |_| ())?;
    let scheduler = Scheduler::new(plan.scheduler, Box::new(Fcfs::default())).unwrap();
    Ok((Engine::new(scheduler, runner, Box::new(|_: &StepShape| Nanos::ZERO)), shard))
}

#[derive(Default)]
struct Log {
    shapes: Vec<StepShape>,
    ended: BTreeMap<u64, RequestRecord>,
    tokens: BTreeMap<u64, Vec<Token>>,
}

impl Observer for Log {
    fn step(&mut self, step: &StepRecord) {
        self.shapes.push(step.shape.clone());
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.ended.insert(record.id.0, record.clone());
    }
}

impl Log {
    fn serve(&mut self, engine: &mut Engine, requests: impl IntoIterator<Item = Submission>) {
        requests.into_iter().for_each(|request| engine.submit(request));
        while let Progress::Ran(tokens) = engine.step(self).unwrap() {
            tokens.into_iter().for_each(|token| self.tokens.entry(token.request.0).or_default().push(token));
        }
        assert_eq!((engine.scheduler().audit(), engine.scheduler().load().used_blocks), (Ok(()), 0));
    }

    fn ids(&self, request: u64) -> Vec<u32> {
        self.tokens[&request].iter().map(|token| token.id).collect()
    }

    fn total(&self, count: fn(&RequestRecord) -> u32) -> u32 {
        self.ended.values().map(count).sum()
    }
}

fn cases(folder: &Path) -> Vec<Value> {
    serde_json::from_slice::<Value>(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap()["cases"]
        .as_array()
        .unwrap()
        .clone()
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn request(id: u64, prompt: Vec<u32>) -> Submission {
    let mut request = Submission::new(RequestId(id), Nanos::ZERO, prompt, STEPS);
    request.wants_logits = true;
    request
}

/// Sends every case `rounds` times, together or one by one, and holds each answer to the expected one.
fn check(folder: &Path, backend: Box<dyn Backend>, together: bool, rounds: usize, tweak: Tweak) -> Log {
    let (mut engine, cases, mut log) = (start(folder, backend, tweak).unwrap().0, cases(folder), Log::default());
    let all: Vec<(u64, &Value)> = (0..).zip(cases.iter().cycle().take(rounds * cases.len())).collect();
    for batch in all.chunks(if together { cases.len() } else { 1 }) {
        log.serve(&mut engine, batch.iter().map(|(id, case)| request(*id, ids(&case["input_ids"]))));
    }
    for (id, case) in all {
        assert_eq!(log.ids(id), ids(&case["greedy"]), "{folder:?}, request {id}");
        for (step, key) in [(0, "logits"), (STEPS as usize - 1, "final_step_logits")] {
            let (got, expected) = (log.tokens[&id][step].logits.as_ref().unwrap(), case[key].as_array().unwrap());
            let near =
                got.iter().zip(expected).all(|(&got, want)| (f64::from(got) - want.as_f64().unwrap()).abs() < 1e-3);
            assert!(near && got.len() == expected.len(), "{folder:?}, request {id}: {key}");
        }
    }
    log
}

fn check_every_way(folder: &Path) {
    check(folder, Box::new(Reference::default()), true, 1, &|_| ());
    check(folder, cpu(), false, 1, &|settings| settings.safetensors_load_strategy = Reading::Parallel);
    for budget in [1, 7, 65] {
        check(folder, cpu(), true, 1, &|settings| {
            (settings.max_num_batched_tokens, settings.async_scheduling) = (budget, budget != 7)
        });
    }
    let repeated = check(folder, cpu(), true, 2, &|settings| settings.preset = Preset::Sglang);
    assert!(repeated.total(|request| request.cached_tokens) >= 192, "{folder:?}");
}

#[test]
fn every_architecture_matches_transformers_alone_batched_chunked_and_after_a_prefix_hit() {
    ["moe-fp8", "qwen3-next", "qwen3-moe", "qwen3", "llama"]
        .map(committed)
        .iter()
        .for_each(|folder| check_every_way(folder));
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_other_qwen35_checkpoints_match_too() {
    let root = PathBuf::from(std::env::var("TWINFER_REFERENCE_DIR").unwrap()).join("reference/checkpoints");
    ["dense", "moe"].iter().for_each(|name| check_every_way(&root.join(name)));
}

#[test]
fn states_that_share_the_pool_with_kv_are_saved_and_resumed_from() {
    for preset in [Preset::Vllm, Preset::Vllm026] {
        let tweak = |settings: &mut EngineSettings| (settings.preset, settings.enable_prefix_caching) = (preset, true);
        assert!(check(&committed("moe-fp8"), cpu(), false, 2, &tweak).total(|request| request.cached_tokens) >= 192);
    }
}

#[test]
fn tokens_stay_the_same_after_preemption() {
    for (name, blocks, caching) in
        [("moe-fp8", 17, true), ("moe-fp8", 19, false), ("llama", 17, true), ("llama", 17, false)]
    {
        let tweak = |settings: &mut EngineSettings| {
            (settings.num_gpu_blocks_override, settings.enable_prefix_caching, settings.block_size) =
                (Some(blocks), caching, 16);
        };
        let log = check(&committed(name), cpu(), true, 2, &tweak);
        assert!(log.total(|request| request.preemptions) > 0, "{name}, {blocks} blocks");
    }
}

#[test]
fn a_next_turn_resumes_from_generated_tokens() {
    let (folder, mut log) = (committed("moe-fp8"), Log::default());
    let (case, mut engine) = (&cases(&folder)[2], start(&folder, cpu(), &|_| ()).unwrap().0);
    let (prompt, greedy) = (ids(&case["input_ids"]), ids(&case["greedy"]));
    log.serve(&mut engine, [request(0, prompt.clone())]);
    log.serve(&mut engine, [request(1, [&prompt, &greedy[..10]].concat())]);
    assert_eq!((prompt.len(), log.ended[&1].cached_tokens, &log.ids(1)[..14]), (63, 64, &greedy[10..]));
}

#[test]
fn a_seeded_request_draws_the_same_tokens_whatever_runs_beside_it() {
    let (mut engine, mut log) = (start(&committed("llama"), cpu(), &|_| ()).unwrap().0, Log::default());
    let sampled = |id, seed| {
        let mut request = request(id, vec![1, 2, 3]);
        (request.sampling.temperature, request.sampling.top_p, request.sampling.seed) = (1.0, 0.9, seed);
        request
    };
    log.serve(&mut engine, [sampled(0, 7)]);
    log.serve(&mut engine, [sampled(1, 8), sampled(2, 7)]);
    assert!(log.ids(0) == log.ids(2) && log.ids(0) != log.ids(1));
}

#[test]
fn bad_cancelled_and_stopped_requests_leave_the_others_alone() {
    let (folder, mut log) = (committed("moe-fp8"), Log::default());
    let (case, mut engine) = (&cases(&folder)[1], start(&folder, cpu(), &|_| ()).unwrap().0);
    let (prompt, greedy) = (ids(&case["input_ids"]), ids(&case["greedy"]));
    let [mut stopping, mut hot] = [4, 5].map(|id| request(id, prompt.clone()));
    (stopping.stop_tokens, hot.sampling.temperature) = (vec![greedy[0]], f32::NAN);
    engine.submit(request(6, prompt.clone()));
    engine.step(&mut log).unwrap();
    engine.cancel(RequestId(6));
    log.serve(
        &mut engine,
        [request(0, vec![3, 320]), request(1, vec![]), request(2, vec![1; 300]), request(3, prompt), stopping, hot],
    );

    let reason =
        |id| if let Ending::Refused(reason) = &log.ended[&id].ending { reason.to_string() } else { String::new() };
    assert!(reason(0).contains("token id 320") && reason(1).contains("empty") && reason(2).contains("max_model_len"));
    assert!(reason(5).contains("temperature") && log.ended[&6].ending == Ending::Cancelled);
    assert_eq!((log.ids(4), log.ids(3)), (vec![greedy[0]], greedy));
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let damaged = |file: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        let folder = tempfile::tempdir().unwrap();
        for entry in committed("moe-fp8").read_dir().unwrap().map(std::io::Result::unwrap) {
            let bytes = std::fs::read(entry.path()).unwrap();
            std::fs::write(
                folder.path().join(entry.file_name()),
                if entry.file_name() == file { change(bytes) } else { bytes },
            )
            .unwrap();
        }
        start(folder.path(), cpu(), &|_| ()).err().unwrap().to_string()
    };
    let shard = "model.safetensors-00002-of-00003.safetensors";
    for length in [0, 100, 500_000] {
        let error = damaged(shard, &|bytes| bytes[..length].into());
        assert!(error.contains(shard) && error.contains("truncated"), "{error}");
    }
    let config = |from: &str, to: &str| {
        damaged("config.json", &|bytes| String::from_utf8(bytes).unwrap().replacen(from, to, 1).into())
    };
    assert!(
        config("\"num_experts\": 8", "\"num_experts\": 9")
            .contains("layers.0.mlp.experts.8.gate_proj.weight` is missing")
    );
    assert!(
        config("\"vocab_size\": 320", "\"vocab_size\": 321").contains("embed_tokens.weight` has the shape [320, 256]")
    );
}

/// The tuned backend, noting the operations of each step. Its graphs, if it has any, are lists of calls.
struct Spy {
    inner: Box<dyn Backend>,
    steps: Arc<Mutex<Vec<BTreeMap<Op, usize>>>>,
    graphs: Option<Vec<Vec<Call>>>,
}

impl Backend for Spy {
    fn info(&self) -> BackendInfo {
        let mut info = self.inner.info();
        info.captures = self.graphs.is_some();
        info
    }
    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.inner.alloc(bytes)
    }
    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.inner.load(matrix)
    }
    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.inner.write(buffer, bytes)
    }
    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }
    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.steps.lock().unwrap().push(tally(calls.iter().map(|call| (call.op(), 1))));
        self.inner.run(calls)
    }
    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let graphs = self.graphs.as_mut().unwrap();
        graphs.push(calls.into());
        Ok(Graph(graphs.len() - 1))
    }
    fn replay(&mut self, graph: Graph) -> Result<()> {
        self.inner.run(&self.graphs.as_ref().unwrap()[graph.0])
    }
}

fn tally(ops: impl IntoIterator<Item = (Op, usize)>) -> BTreeMap<Op, usize> {
    let mut calls = BTreeMap::new();
    ops.into_iter().for_each(|(op, count)| *calls.entry(op).or_default() += count);
    calls
}

#[test]
fn the_operations_that_run_are_the_list_that_the_simulator_prices() {
    for folder in ["moe-fp8", "qwen3-next", "qwen3-moe", "llama"].map(committed) {
        let (steps, tweak) = (Arc::default(), |settings: &mut EngineSettings| settings.max_num_batched_tokens = 80);
        let log =
            check(&folder, Box::new(Spy { inner: cpu(), steps: Arc::clone(&steps), graphs: None }), true, 1, &tweak);
        let shard = start(&folder, cpu(), &tweak).unwrap().1;
        assert!(log.shapes.iter().any(|shape| shape.decodes > 0 && !shape.prefills.is_empty()));
        assert_eq!(
            *steps.lock().unwrap(),
            log.shapes.iter().map(|shape| tally(shard.operations(shape))).collect::<Vec<_>>()
        );
    }
}

#[test]
fn decode_steps_replay_padded_graphs_and_give_the_same_tokens() {
    let steps = Arc::default();
    let spy = Spy { inner: Box::new(Reference::default()), steps: Arc::clone(&steps), graphs: Some(Vec::new()) };
    let log = check(&committed("qwen3-next"), Box::new(spy), true, 1, &|_| ());
    assert_eq!(steps.lock().unwrap().len(), log.shapes.iter().filter(|shape| !shape.prefills.is_empty()).count());
}

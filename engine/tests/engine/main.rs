//! The engine against what transformers computes in float32.

mod cached_drafts;
mod conversations;
mod copies;
mod copying_engines;
mod drafts;
mod dry_run;
mod lone_workers;
mod non_finite;
mod quantized;
mod ranks;
mod requests;
mod sampling;
mod spy;
mod variants;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use twinfer_engine::{Engine, EngineError, Submission, Token, WeightSource, Worker};
use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_model::backend::{Backend, Call};
use twinfer_model::{
    Bytes, Checkpoint, DeviceMemory, Dtype, EngineSettings, Gguf, MemoryPlan, ModelSpec, Op,
    Preset, Reading, Shard,
};
use twinfer_scheduler::{
    Cluster, Config, CopyRecord, Ending, Nanos, Observer, RequestId, RequestRecord, Role,
    Scheduler, StepRecord, StepShape, policy::Fcfs, router::RoundRobin,
};

use crate::spy::SpyLog;

const STEPS: u32 = 24;

fn committed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/checkpoints")
        .join(name)
}

/// The folder itself, or the last GGUF file in it.
fn weights_in(folder: &Path) -> PathBuf {
    let files = folder.read_dir().unwrap().map(|file| file.unwrap().path());
    let gguf = files.filter(|file| Gguf::is_at(file)).max();
    gguf.unwrap_or(folder.into())
}

fn spec(folder: &Path) -> ModelSpec {
    let spec = match std::fs::read_to_string(folder.join("config.json")) {
        Ok(config) => ModelSpec::from_config(&config, None),
        Err(_) => ModelSpec::from_gguf(&Gguf::open(&weights_in(folder)).unwrap(), None),
    };
    spec.unwrap()
}

fn cpu() -> Box<dyn Backend> {
    Box::new(Cpu::new(Dtype::F32).unwrap())
}

type Open<'a> = &'a dyn Fn() -> Box<dyn Backend>;
type Tweak<'a> = &'a dyn Fn(&mut EngineSettings);

fn start(
    folder: &Path,
    open: Open,
    tweak: Tweak,
) -> std::result::Result<(Engine, Shard), EngineError> {
    let (worker, config, shard) = load(folder, open, tweak)?;
    let scheduler = Scheduler::new(config, Box::new(Fcfs::default())).unwrap();
    let cluster = Cluster::new(vec![scheduler], Box::new(RoundRobin::default()));
    Ok((Engine::new(cluster, vec![worker])?, shard))
}

fn load(
    folder: &Path,
    open: Open,
    tweak: Tweak,
) -> std::result::Result<(Worker, Config, Shard), EngineError> {
    load_as(Role::Combined, folder, open, tweak)
}

fn load_as(
    role: Role,
    folder: &Path,
    open: Open,
    tweak: Tweak,
) -> std::result::Result<(Worker, Config, Shard), EngineError> {
    let mut model = spec(folder);
    let mut settings = EngineSettings::defaults(Preset::Vllm, &model, Bytes(0));
    settings.dtype = Some(Dtype::F32);
    settings.max_model_len = 256;
    // Mistral's window is no shorter than that.
    model.sliding_window = None;
    settings.kv_cache_memory_bytes = Some(Bytes(64 << 20));
    settings.max_num_seqs = 16;
    settings.language_model_only = true;
    tweak(&mut settings);
    let shard = Shard::new(&model, &settings).unwrap();
    let mut device = DeviceMemory::default();
    device.total_gib = 1.0;
    let mut plan = MemoryPlan::new(&shard, &settings, &device).unwrap();
    plan.scheduler.cache_rules = settings.preset.cache_rules();
    plan.scheduler.role = role;
    let checkpoint = Checkpoint::open(&weights_in(folder), settings.safetensors_load_strategy)?;
    let backends = (0..shard.ranks).map(|_| open()).collect();
    let cost = Box::new(|shape: &StepShape| Nanos(shape.tokens().into()));
    let worker = Worker::load(
        backends,
        &shard,
        &plan,
        WeightSource::Checkpoint(&checkpoint),
        cost,
        &|_| (),
    )?;
    Ok((worker, plan.scheduler, shard))
}

#[derive(Default)]
struct Log {
    shapes: Vec<StepShape>,
    copies: Vec<CopyRecord>,
    ended: BTreeMap<u64, RequestRecord>,
    tokens: BTreeMap<u64, Vec<Token>>,
}

impl Observer for Log {
    fn step(&mut self, step: &StepRecord) {
        self.shapes.push(step.shape.clone());
    }

    fn copy(&mut self, copy: &CopyRecord) {
        self.copies.push(*copy);
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.ended.insert(record.id.0, record.clone());
    }
}

impl Log {
    fn serve(&mut self, engine: &mut Engine, requests: impl IntoIterator<Item = Submission>) {
        for request in requests {
            engine.submit(request);
        }
        while !engine.is_idle() {
            self.advance(engine);
        }
        for scheduler in engine.cluster().schedulers() {
            assert_eq!(scheduler.audit(), Ok(()));
            let load = scheduler.load();
            assert_eq!((load.used_blocks, load.swapped_blocks), (0, 0));
        }
    }

    fn advance(&mut self, engine: &mut Engine) {
        for token in engine.advance(None, self).unwrap() {
            self.tokens.entry(token.request.0).or_default().push(token);
        }
    }

    /// Holds a request's tokens, and the logits of each, to those of the same request in another run.
    #[track_caller]
    fn assert_answers_as(&self, other: &Self, request: u64, context: impl std::fmt::Debug) {
        let tokens = &self.tokens[&request];
        let expected = &other.tokens[&request];
        assert_eq!(
            tokens.len(),
            expected.len(),
            "request {request}, {context:?}"
        );
        for (nth, (token, expected)) in tokens.iter().zip(expected).enumerate() {
            let place = format!("token {nth} of request {request}, {context:?}");
            assert!(are_near(&token.logits, &expected.logits), "{place}");
            assert_eq!(token.id, expected.id, "{place}");
        }
    }

    fn ids(&self, request: u64) -> Vec<u32> {
        self.tokens[&request].iter().map(|token| token.id).collect()
    }

    fn decode_steps(&self) -> usize {
        self.shapes
            .iter()
            .filter(|shape| shape.prefills.is_empty())
            .count()
    }

    fn total(&self, count: fn(&RequestRecord) -> u32) -> u32 {
        self.ended.values().map(count).sum()
    }
}

fn cases(folder: &Path) -> Vec<Value> {
    serde_json::from_slice::<Value>(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap()
        ["cases"]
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
fn check(folder: &Path, open: Open, together: bool, rounds: usize, tweak: Tweak) -> Log {
    let mut engine = start(folder, open, tweak).unwrap().0;
    let cases = cases(folder);
    let mut log = Log::default();
    let all: Vec<(u64, &Value)> = (0..)
        .zip(cases.iter().cycle().take(rounds * cases.len()))
        .collect();
    for batch in all.chunks(if together { cases.len() } else { 1 }) {
        log.serve(
            &mut engine,
            batch
                .iter()
                .map(|(id, case)| request(*id, ids(&case["input_ids"]))),
        );
    }
    for (id, case) in all {
        assert_eq!(
            log.ids(id),
            ids(&case["greedy"]),
            "{folder:?}, request {id}"
        );
        for (step, key) in [(0, "logits"), (STEPS as usize - 1, "final_step_logits")] {
            assert_near(&log.tokens[&id][step].logits, &case[key]);
        }
    }
    log
}

#[track_caller]
fn assert_near(got: &Option<Vec<f32>>, expected: &Value) {
    let got = got.as_ref().unwrap();
    let expected = expected.as_array().unwrap();
    assert_eq!(got.len(), expected.len());
    assert!(
        got.iter()
            .zip(expected)
            .all(|(&got, want)| (f64::from(got) - want.as_f64().unwrap()).abs() < 1e-3)
    );
}

fn are_near(got: &Option<Vec<f32>>, expected: &Option<Vec<f32>>) -> bool {
    let mut pairs = got.as_ref().unwrap().iter().zip(expected.as_ref().unwrap());
    pairs.all(|(got, expected)| (got - expected).abs() < 1e-3)
}

/// Tokens that every checkpoint has. Prompts with different seeds below 90 differ from their first token on.
fn made_up_prompt(seed: u64, len: u32) -> Vec<u32> {
    let token = |position: u32| (seed as u32 + position * (position + 7)) % 90;
    (0..len).map(token).collect()
}

/// A guess at `answer`, in which every `wrong_every`-th token is wrong.
fn guess_at(answer: Vec<u32>, wrong_every: u32) -> Vec<u32> {
    let guess = |(nth, token): (u32, u32)| token ^ u32::from(nth % wrong_every == 0);
    (1..).zip(answer).map(guess).collect()
}

fn check_every_way(folder: &Path) {
    check(folder, &|| Box::new(Reference::default()), true, 1, &|_| ());
    check(folder, &cpu, false, 1, &|settings| {
        settings.safetensors_load_strategy = Reading::Parallel
    });
    for budget in [1, 7, 65] {
        check(folder, &cpu, true, 1, &|settings| {
            settings.max_num_batched_tokens = budget;
            settings.async_scheduling = budget != 7;
        });
    }
    let repeated = check(folder, &cpu, true, 2, &|settings| {
        settings.preset = Preset::Sglang
    });
    assert!(
        repeated.total(|request| request.cached_tokens) >= 192,
        "{folder:?}"
    );
}

#[test]
fn every_architecture_matches_transformers_alone_batched_chunked_and_after_a_prefix_hit() {
    for name in [
        "moe-fp8",
        "qwen3-next",
        "qwen3-moe",
        "qwen3",
        "llama",
        "qwen2",
        "mistral",
        "mixtral",
    ] {
        check_every_way(&committed(name));
    }
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_other_qwen35_checkpoints_match_too() {
    let root = PathBuf::from(std::env::var("TWINFER_REFERENCE_DIR").unwrap())
        .join("reference/checkpoints");
    for name in ["dense", "moe"] {
        check_every_way(&root.join(name));
    }
}

#[test]
fn states_that_share_the_pool_with_kv_are_saved_and_resumed_from() {
    for preset in [Preset::Vllm, Preset::Vllm026] {
        let tweak = |settings: &mut EngineSettings| {
            settings.preset = preset;
            settings.enable_prefix_caching = true;
        };
        assert!(
            check(&committed("moe-fp8"), &cpu, false, 2, &tweak)
                .total(|request| request.cached_tokens)
                >= 192
        );
    }
}

#[test]
fn tokens_stay_the_same_after_preemption() {
    for (name, blocks, caching) in [
        ("moe-fp8", 17, true),
        ("moe-fp8", 19, false),
        ("llama", 20, true),
        ("llama", 20, false),
    ] {
        let tweak = |settings: &mut EngineSettings| {
            settings.num_gpu_blocks_override = Some(blocks);
            settings.enable_prefix_caching = caching;
            settings.block_size = 16;
        };
        let log = check(&committed(name), &cpu, true, 2, &tweak);
        assert!(
            log.total(|request| request.preemptions) > 0,
            "{name}, {blocks} blocks"
        );
    }
}

fn tally(ops: impl IntoIterator<Item = (Op, usize)>) -> BTreeMap<Op, usize> {
    let mut calls = BTreeMap::new();
    for (op, count) in ops {
        *calls.entry(op).or_default() += count;
    }
    calls
}

#[test]
fn the_operations_that_run_are_the_list_that_the_simulator_prices() {
    for folder in ["moe-fp8", "qwen3-next", "qwen3-moe", "llama", "mixtral"].map(committed) {
        let spies = SpyLog::default();
        let tweak = |settings: &mut EngineSettings| settings.max_num_batched_tokens = 80;
        let log = check(&folder, &|| spies.spy_on(cpu()), true, 1, &tweak);
        let is_mixed = |shape: &StepShape| shape.decodes > 0 && !shape.prefills.is_empty();
        assert!(log.shapes.iter().any(is_mixed));

        let shard = start(&folder, &cpu, &tweak).unwrap().1;
        let priced = log
            .shapes
            .iter()
            .map(|shape| tally(shard.operations(shape)));
        let seen = spies.get();
        let run = seen
            .runs
            .iter()
            .map(|calls| tally(calls.iter().map(|call| (call.op(), 1))));
        assert_eq!(Vec::from_iter(run), Vec::from_iter(priced));
    }
}

#[test]
fn decode_steps_replay_padded_graphs_and_give_the_same_tokens() {
    let spies = SpyLog::default();
    let open = || spies.spy_with_graphs_on(Box::new(Reference::default()));
    let log = check(&committed("qwen3-next"), &open, true, 1, &|_| ());
    let seen = spies.get();
    assert_eq!(seen.runs.len(), log.shapes.len() - log.decode_steps());
    assert_eq!(seen.replays.len(), log.decode_steps());
    assert!(seen.written_blocks.contains_key(&0), "no step was padded");
}

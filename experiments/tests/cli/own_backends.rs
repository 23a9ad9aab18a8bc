//! Backends that a program adds.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use twinfer::App;
use twinfer::backend::{
    Backend, BackendError, BackendInfo, Buffer, Bytes, Call, Dtype, Gate, Gating, Graph,
    HostMatrix, Matrix, Overridden, Override, Phase, Result, View, read_rows, write_rows,
};
use twinfer_kernels_reference::Reference;

use super::manual::example;
use super::real::{assert_logits, checkpoint, joined};
use super::*;

/// An override made of two functions.
#[derive(Clone, Copy)]
struct Planted {
    takes: fn(&Call) -> bool,
    run: fn(Call, &mut dyn Backend) -> Result<()>,
}

impl Override for Planted {
    fn takes(&self, call: &Call) -> bool {
        (self.takes)(call)
    }

    fn run(&mut self, call: &Call, base: &mut dyn Backend) -> Result<()> {
        (self.run)(*call, base)
    }
}

impl Planted {
    fn call(self, line: &str) -> Value {
        let app = App::new().backend_over("mine", "cpu", move || self);
        app.call(line.split_whitespace()).unwrap()
    }
}

/// The `cases` of a check that have failed.
pub(super) fn failures(checked: &Value) -> Vec<&Value> {
    let cases = checked["cases"].as_array().unwrap().iter();
    cases.filter(|case| case["passed"] == false).collect()
}

#[test]
fn a_wrong_kernel_fails_the_check_of_its_operation_and_no_other() {
    let sigmoid_for_silu = Planted {
        takes: |call| matches!(call, Call::Gate(gate) if gate.gating == Gating::Silu),
        run: |call, base| {
            let Call::Gate(gate) = call else { panic!() };
            let gating = Gating::Sigmoid;
            base.run(&[Call::Gate(Gate { gating, ..gate })])
        },
    };
    let wrong = sigmoid_for_silu.call("kernels check --backend mine --op swiglu");
    assert_eq!(wrong["passed"], false);
    assert_eq!(
        failures(&wrong).len(),
        wrong["cases"].as_array().unwrap().len()
    );
    let device = wrong["cases"][0]["device"].as_str().unwrap();
    assert!(device.ends_with("overridden by `mine`"), "{device}");
    let other = sigmoid_for_silu.call("kernels check --backend mine --op output_gate");
    assert_eq!(other["passed"], true);
}

#[test]
fn the_whole_model_passes_on_the_cpu_and_fails_with_a_planted_fault() {
    let sound = json("kernels check --backend cpu --op model");
    assert_eq!(sound["passed"], true, "{sound}");

    let stale_gdn_decode = Planted {
        takes: |call| matches!(call, Call::Delta(delta) if delta.phase == Phase::Decode),
        run: |_, _| Ok(()),
    };
    let one_expert_too_few = Planted {
        takes: |call| matches!(call, Call::Experts(_)),
        run: |mut call, base| {
            if let Call::Experts(experts) = &mut call {
                experts.top_k -= 1;
            }
            base.run(&[call])
        },
    };
    // The last is as slight as a tie, but in every row.
    for (fault, least_failures) in [(stale_gdn_decode, 4), (one_expert_too_few, 1)] {
        let checked = fault.call("kernels check --backend mine --op model");
        let failed = failures(&checked);
        assert!(failed.len() >= least_failures, "{checked}");
        assert!(failed.iter().all(|case| number(&case["error"]) < 2.0));
    }
}

/// Right in every result, as a backend is whose fast kernel has failed its trial.
pub(super) struct FallenBack(pub(super) Reference);

impl Backend for FallenBack {
    fn info(&self) -> BackendInfo {
        let mut info = self.0.info();
        info.failed_trials.push("FastGemm".into());
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.0.alloc(bytes)
    }

    fn load(&mut self, weights: &HostMatrix) -> Result<Matrix> {
        self.0.load(weights)
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.0.run(calls)
    }
}

#[test]
fn a_fallback_earns_no_pass() {
    let app = App::new().backend("mine", |_| Ok(FallenBack(Reference::default())));
    for op in ["swiglu", "model"] {
        let line = format!("kernels check --backend mine --op {op}");
        let checked = app.call(line.split(' ')).unwrap();
        assert_eq!(checked["passed"], false, "{op}");
        for case in checked["cases"].as_array().unwrap() {
            let cause = case["worst"].as_str().unwrap();
            assert!(cause.contains("the trial of FastGemm failed"), "{case}");
        }
    }
}

#[test]
fn measured_results_name_a_fallback() {
    let app = App::new().backend("mine", |_| Ok(FallenBack(Reference::default())));
    let scenario = set(&format!(
        "model.name={} engine.backend=mine engine.max_model_len=4 engine.max_num_seqs=1 \
         workload.num_prompts=1 workload.input_len=1 workload.output_len=2",
        checkpoint("llama")
    ));
    let call = |line: String| app.call(line.split_whitespace()).unwrap();
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    call(format!("calibrate {scenario} --out {out}"));
    let profile = std::fs::read_to_string(folder.path().join("profile.toml")).unwrap();
    let device = call(format!("run {scenario}"))["device"].to_string();
    for text in [profile, device] {
        assert!(text.contains("with a fallback for FastGemm"), "{text}");
    }
}

#[test]
fn an_operation_that_is_refused_or_fails_loses_no_other_time() {
    let refuses_one_row = Planted {
        takes: |call| call.rows() == 1,
        run: |_, _| Err(BackendError::Unsupported("one row".into())),
    };
    let fails_on_one_row = Planted {
        run: |_, _| Err(BackendError::Device("one row".into())),
        ..refuses_one_row
    };
    for (planted, is_fault) in [(refuses_one_row, false), (fails_on_one_row, true)] {
        let timed = planted.call("kernels bench --backend mine --op gdn_decode");
        assert_eq!(timed["untimed"][0]["label"], "GDN decode, batch 1");
        assert_eq!(timed["untimed"][0]["is_fault"], is_fault);
        assert_eq!(timed["cases"][0]["label"], "GDN decode, batch 4");
        assert!(number(&timed["cases"][0]["micros"]) > 0.0);
    }
}

#[test]
fn a_whole_backend_is_opened_for_each_rank_and_its_all_reduces_go_through_the_host() {
    let opened = Arc::new(Mutex::new(Vec::new()));
    let log = opened.clone();
    let app = App::new().backend("Plain_Rust", move |place| {
        log.lock().unwrap().push((place.rank, place.total_ranks));
        Ok(Reference::default())
    });
    let checked = app.call("kernels check --backend plain-rust --op all_reduce".split(' '));
    assert_eq!(checked.unwrap()["passed"], true);
    assert!(opened.lock().unwrap().ends_with(&[(0, 2), (1, 2)]));
}

#[test]
fn ranks_that_cannot_be_joined_are_one_failed_outcome() {
    let app = App::new().backend("alone", |place| match place.total_ranks {
        1 => Ok(Reference::default()),
        _ => Err(BackendError::Unavailable("no libnccl".into())),
    });
    let line = "kernels check --backend alone --backend cpu --op all_reduce";
    let checked = app.call(line.split(' ')).unwrap();
    let [failed] = failures(&checked)[..] else {
        panic!("{checked}")
    };
    assert_eq!(failed["worst"], "no libnccl");
    assert_eq!(checked["cases"].as_array().unwrap().len(), 3);
}

#[test]
fn an_override_of_argmax_picks_the_tokens_also_among_ranks() {
    let always_column_3 = Planted {
        takes: |call| matches!(call, Call::Argmax(_)),
        run: |call, base| {
            let Call::Argmax(argmax) = call else { panic!() };
            base.write(argmax.out, &3u32.to_le_bytes().repeat(argmax.rows))
        },
    };
    let answer = always_column_3.call(&format!(
        "generate --model {} --backend mine --token-ids 1 --max-tokens 3 --ignore-eos \
         --set engine.tensor_parallel_size=2",
        checkpoint("llama")
    ));
    let config = read_json(checkpoint("llama") + "/config.json");
    let columns_per_rank = number(&config["vocab_size"]) / 2.0;
    let tokens = answer["token_ids"].as_array().unwrap().iter();
    let columns = tokens.map(|token| number(token) % columns_per_rank);
    assert_eq!(Vec::from_iter(columns), [3.0; 3]);
}

#[test]
fn an_override_of_an_unknown_base_names_both() {
    let nothing = Planted {
        takes: |_| false,
        run: |_, _| Ok(()),
    };
    let app = App::new().backend_over("mine", "cdua", move || nothing);
    let error = app.call(["kernels", "check", "--backend", "mine"]);
    let message = error.unwrap_err().to_string();
    for word in ["`mine`", "`cdua`", "`cuda`"] {
        assert!(message.contains(word), "{message}");
    }
}

/// Notes what it is asked to do, with the rows of each call.
struct Spy(Arc<Mutex<Vec<String>>>);

impl Spy {
    fn note(&self, what: &str, calls: &[Call]) {
        let rows = Vec::from_iter(calls.iter().map(Call::rows));
        self.0.lock().unwrap().push(format!("{what} {rows:?}"));
    }
}

impl Backend for Spy {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new("spy", Dtype::F32);
        info.gpu_memory = Some(Bytes(1 << 30));
        info
    }

    fn alloc(&mut self, _: usize) -> Result<Buffer> {
        Ok(Buffer(0))
    }

    fn alloc_temporary(&mut self, _: usize) -> Result<Buffer> {
        Ok(Buffer(1))
    }

    fn load(&mut self, _: &HostMatrix) -> Result<Matrix> {
        unreachable!("the test loads no weights")
    }

    fn write_at(&mut self, _: Buffer, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, _: Buffer, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.note("run", calls);
        Ok(())
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        for calls in steps {
            self.note("warm up", calls);
        }
        Ok(())
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        Ok(Duration::from_secs(1000 * calls.len() as u64))
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        self.note("capture", calls);
        Ok(Graph(calls[0].rows()))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        self.note(&format!("replay {}", graph.0), &[]);
        Ok(())
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        Some(Bytes(7))
    }
}

#[test]
fn the_base_gets_each_run_of_calls_whole_and_as_one_graph() {
    let view = View::new(Buffer(0), Dtype::F32, 1);
    let calls = [1, 2, 0, 3, 4].map(|rows| {
        Call::Gate(Gate {
            gating: Gating::Silu,
            x: view,
            gate: view,
            out: view,
            rows,
        })
    });
    let own = Planted {
        takes: |call| call.rows() == 0,
        run: |call, base| base.run(&[call]),
    };
    let log = Arc::default();
    let base = Box::new(Spy(Arc::clone(&log)));
    let mut backend = Overridden::new("mine", base, Box::new(own)).unwrap();
    let taken = || std::mem::take(&mut *log.lock().unwrap());

    backend.run(&calls).unwrap();
    assert_eq!(taken(), ["run [1, 2]", "run [0]", "run [3, 4]"]);
    backend.warm_up(&[calls.into()]).unwrap();
    assert_eq!(taken(), ["warm up [1, 2]", "warm up [3, 4]"]);
    let graph = backend.capture(&calls).unwrap();
    assert_eq!(taken(), ["capture [1, 2]", "capture [3, 4]"]);
    backend.replay(graph).unwrap();
    assert_eq!(taken(), ["replay 1 []", "run [0]", "replay 3 []"]);
    assert_eq!(backend.time(&calls).unwrap().as_secs() / 1000, 4);
    assert_eq!(backend.alloc_temporary(4).unwrap(), Buffer(1));
    assert_eq!(backend.free_memory(), Some(Bytes(7)));
}

#[test]
fn a_backend_on_a_gpu_is_told_all_cases_before_it_runs_one() {
    let log = Arc::default();
    let spied = Arc::clone(&log);
    let app = App::new().backend("spy", move |_| Ok(Spy(Arc::clone(&spied))));
    let line = "kernels check --backend spy --op swiglu";
    assert_eq!(app.call(line.split(' ')).unwrap()["passed"], false);
    let log = log.lock().unwrap();
    let (ahead, runs) = log.split_at(log.len() / 2);
    assert!(ahead.iter().all(|line| line.starts_with("warm up")));
    assert!(runs.len() >= 4 && runs.iter().all(|line| line.starts_with("run")));
}

#[test]
fn one_gpu_gets_no_all_reduce() {
    let app = App::new().backend("spy", |place| match place.rank {
        0 => Ok(Spy(Arc::default())),
        _ => Err(BackendError::Unavailable("no such GPU".into())),
    });
    let error = app.call("kernels check --backend spy --op all_reduce".split(' '));
    assert!(error.unwrap_err().to_string().contains("a second GPU"));
}

#[test]
fn a_benchmark_warms_up_and_shows_an_h100s_times_only_where_they_apply() {
    let log = Arc::default();
    let spied = Arc::clone(&log);
    let app = App::new().backend("spy", move |_| Ok(Spy(Arc::clone(&spied))));
    let line = "kernels bench --backend spy --op gdn_decode";
    let on_another_gpu = app.call(line.split(' ')).unwrap();
    assert_eq!(*log.lock().unwrap(), ["warm up [1]", "warm up [64]"]);
    assert!(on_another_gpu["published_source"].is_null());

    let on_cpu = |options| {
        json(&format!(
            "kernels bench --backend cpu --op gdn_decode {options}"
        ))
    };
    let full = on_cpu("--full");
    assert_eq!(full["cases"][1]["published_micros"]["vllm"], 18.9);
    assert!(full["published_source"].to_string().contains("Apache-2.0"));
    for options in ["", "--full --gpu h200"] {
        assert!(on_cpu(options)["published_source"].is_null());
    }
}

#[test]
fn rows_at_odd_places_are_written_and_their_neighbours_stay() {
    let backend = &mut Reference::default();
    let buffer = backend.upload(&Dtype::Bf16.encode(&[9.0; 10])).unwrap();
    let whole = View::new(buffer, Dtype::Bf16, 5);
    write_rows(backend, whole.columns(1, 2), &[1.0, 2.0, 3.0, 4.0]).unwrap();
    assert_eq!(
        read_rows(backend, whole, 2).unwrap(),
        [9.0, 1.0, 2.0, 9.0, 9.0, 9.0, 3.0, 4.0, 9.0, 9.0]
    );
    assert_eq!(
        read_rows(backend, whole.columns(1, 1), 2).unwrap(),
        [1.0, 3.0]
    );
}

/// The JSON of the example program, which must succeed.
fn own_kernel(line: &str) -> Value {
    let mut program = Command::new(example("own_kernel"));
    let output = program.args(line.split_whitespace()).arg("--json").output();
    let output = output.unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{line}: {stderr}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_names_gemv(text: &Value) {
    let is_named = text.to_string().contains("overridden by `gemv");
    assert!(is_named, "{text}");
}

fn assert_example_generates(options: &str) {
    let folder = checkpoint("llama");
    let case = &read_json(format!("{folder}/expected.json"))["cases"][1];
    let answer = own_kernel(&format!(
        "generate --model {folder} --token-ids {} --max-tokens 24 --ignore-eos --logits --dtype float32 {options}",
        joined(&case["input_ids"])
    ));
    assert_eq!(answer["token_ids"], case["greedy"]);
    assert_logits(&answer["prompt_logits"], &case["logits"]);
    assert_names_gemv(&answer["device"]);
}

#[test]
#[ignore = "needs the examples, which `cargo test` builds"]
fn the_examples_kernel_works_in_every_command() {
    for op in ["gemm", "model"] {
        let checked = own_kernel(&format!("kernels check --backend gemv --op {op}"));
        assert_names_gemv(&checked["cases"][0]["device"]);
    }
    let timed = own_kernel("kernels bench --backend gemv --op gemm");
    assert_names_gemv(&timed["cases"][0]["device"]);
    assert_example_generates("--backend gemv --set engine.tensor_parallel_size=2");

    let scenario = set(&format!(
        "model.name={} engine.backend=gemv engine.max_model_len=64 engine.max_num_seqs=4 \
         workload.num_prompts=4 workload.input_len=20 workload.output_len=4",
        checkpoint("llama")
    ));
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    own_kernel(&format!("calibrate {scenario} --out {out}"));
    let profile = std::fs::read_to_string(folder.path().join("profile.toml")).unwrap();
    assert_names_gemv(&profile.into());
    let measured = own_kernel(&format!("run {scenario}"));
    assert_eq!(measured["completed"], 4);
    assert_names_gemv(&measured["device"]);
    let compared = own_kernel(&format!(
        "compare {scenario} --set hardware.gpu={out}/profile.toml"
    ));
    assert_names_gemv(&compared["measured"]["device"]);

    let options = format!("--model {} --backend gemv", checkpoint("llama"));
    super::serve::assert_serves(Command::new(example("own_kernel")), &options);
}

#[test]
#[ignore = "needs g++, and the examples, which `cargo test` builds"]
fn the_examples_kernel_runs_between_the_emulators_graphs() {
    assert_example_generates("--backend gemv-emulated");
}

//! `serve --role`: prefill and decode workers in processes of their own, whose caches NIXL moves.

use std::net::TcpListener;
use std::process::Stdio;
use std::thread;

use serde_json::json;

use super::front::{greedy, start_front, status_of, tokens_from};
use super::network::Network;
use super::real::checkpoint;
use super::serve::{KEY, Server, chunks, finish};
use super::slurm::Daemon;
use super::*;

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(super) const READ_TOKENS: &str = "external_prefix_cache_hits_total";
pub(super) const COMPUTED_TOKENS: &str = "prefill_tokens_computed_total";
pub(super) const FAILED_READS: &str = "nixl_num_failed_transfers_total";

pub(super) fn model(name: &str) -> String {
    format!(
        "--model {} --dtype float32 --served-model-name m",
        checkpoint(name)
    )
}

/// Nobody reads its log, so it has no warnings to fill the pipe with.
pub(super) fn start_worker(mut program: Command, options: &str) -> Server {
    program
        .env("RUST_LOG", "error")
        .env("TWINFER_TRANSFER_KEY", "the-workers-secret");
    Server::start_command(program, &format!("serve {options}"))
}

pub(super) fn on_loopback(role: &str, options: &str) -> Server {
    start_worker(command(""), &format!("--port 0 --role {role} {options}"))
}

/// Two prefill and then two decode workers, each on a host of its own, and their front.
pub(super) struct TwoAndTwo {
    pub(super) front: Server,
    pub(super) workers: Vec<Server>,
    options: [String; 2],
    pub(super) network: Network,
}

impl TwoAndTwo {
    pub(super) fn start(common: &str, prefill: &str, decode: &str) -> Self {
        let network = Network::new(4);
        let options = [
            format!("--role prefill {common} {prefill}"),
            format!("--role decode {common} {decode}"),
        ];
        let workers =
            Vec::from_iter((0..4).map(|host| Self::start_on(&network, &options, host, "0")));
        let flags = Vec::from_iter(
            ["prefill", "prefill", "decode", "decode"]
                .into_iter()
                .zip(&workers),
        );
        let mut program = command("");
        program.env("RUST_LOG", "error");
        let front = start_front(program, "--router round-robin", &flags);
        Self {
            front,
            workers,
            options,
            network,
        }
    }

    fn start_on(network: &Network, options: &[String; 2], host: usize, port: &str) -> Server {
        let options = format!(
            "--host {} --port {port} {}",
            network.address(host),
            options[host / 2]
        );
        start_worker(network.twinfer_on(host), &options)
    }

    /// A new process at the address of one that has been killed.
    pub(super) fn start_again(&self, host: usize) -> Server {
        let port = self.workers[host].address.rsplit(':').next().unwrap();
        Self::start_on(&self.network, &self.options, host, port)
    }

    fn on_decode_workers(&self, metric: &str) -> f64 {
        self.workers[2..]
            .iter()
            .map(|worker| worker.metric(metric))
            .sum()
    }

    /// All but the last token of each prompt has been read or found cached, and all pools are empty.
    fn assert_prompts_were_read(&self, prompt_lens: &[usize]) {
        let moved: usize = prompt_lens.iter().map(|len| len - 1).sum();
        let read = self.on_decode_workers(READ_TOKENS);
        assert_eq!(
            read + self.on_decode_workers("prefix_cache_hits_total"),
            moved as f64
        );
        assert_eq!(self.on_decode_workers(COMPUTED_TOKENS), 0.0);
        for worker in &self.workers[2..] {
            assert!(worker.metric(READ_TOKENS) > 0.0);
        }
        for worker in &self.workers {
            assert!(worker.metric("request_success_total") > 0.0);
            worker.wait_for("kv_cache_usage_perc", 0.0);
        }
    }
}

/// All at once.
fn answers_to(server: &Server, bodies: &[Value]) -> Vec<Value> {
    let streams = Vec::from_iter(bodies.iter().map(|body| server.begin(body)));
    let answer = |stream| serde_json::from_str(&finish(stream).1).unwrap();
    streams.into_iter().map(answer).collect()
}

pub(super) fn hybrid_cases() -> Vec<Value> {
    let expected = read_json(checkpoint("moe-fp8/expected.json"));
    expected["cases"].as_array().unwrap().clone()
}

/// The tokens are those of transformers, to which one process is held too.
fn assert_hybrid_is_right(prefill: &str, decode: &str) -> TwoAndTwo {
    let split = TwoAndTwo::start(&model("moe-fp8"), prefill, decode);
    let cases = hybrid_cases();
    let bodies = Vec::from_iter(cases.iter().map(|case| greedy(&case["input_ids"], 24)));
    let mut prompt_lens = Vec::new();
    // The second time, the workers have parts of the prompts cached.
    for _ in 0..2 {
        for (case, answer) in cases.iter().zip(answers_to(&split.front, &bodies)) {
            assert_eq!(
                answer["choices"][0]["token_ids"], case["greedy"],
                "{prefill} {decode}: {answer}"
            );
            prompt_lens.push(case["input_ids"].as_array().unwrap().len());
        }
    }
    split.assert_prompts_were_read(&prompt_lens);
    split
}

#[test]
#[ignore = "needs NIXL"]
fn two_and_two_give_a_hybrids_tokens() {
    assert_hybrid_is_right("", "");
}

#[test]
#[ignore = "needs NIXL"]
fn two_and_two_may_differ_in_their_ranks_and_their_pools() {
    assert_hybrid_is_right("--tensor-parallel-size 2", "");
    assert_hybrid_is_right("--set engine.preset=sglang", "--tensor-parallel-size 2");
}

#[test]
#[ignore = "needs NIXL"]
fn two_and_two_draft_whether_or_not_the_prefill_workers_do() {
    const DRAFTS: &str = "--set engine.num_speculative_tokens=2";
    for prefill in [&format!("{DRAFTS} --tensor-parallel-size 2"), ""] {
        let split = assert_hybrid_is_right(prefill, DRAFTS);
        assert!(split.on_decode_workers("spec_decode_num_draft_tokens_total") > 0.0);
    }
}

#[test]
#[ignore = "needs NIXL, and downloads SmolLM2"]
fn two_and_two_give_smollm2s_tokens() {
    let common =
        format!("--model {SMOLLM2} --dtype float32 --set engine.kv_cache_memory_bytes=100000000");
    let story = "A fox met a crow who had a piece of cheese. ".repeat(12);
    let questions = [
        "What is the capital of France?",
        "Count to ten.",
        &story,
        "Name three colours.",
    ];
    let chat = |content| json!({"messages": [{"role": "user", "content": content}], "max_tokens": 20, "temperature": 0, "return_token_ids": true});
    let bodies = questions.map(chat);
    let expected = answers_to(&Server::start(&common), &bodies);
    let lens = expected
        .iter()
        .map(|answer| number(&answer["usage"]["prompt_tokens"]) as usize);
    let prompt_lens = Vec::from_iter(lens);
    // Its nine heads go into three ranks, and not into two.
    for prefill in ["", "--tensor-parallel-size 3"] {
        let split = TwoAndTwo::start(&common, prefill, "");
        for (answer, expected) in answers_to(&split.front, &bodies).iter().zip(&expected) {
            assert_eq!(answer["choices"], expected["choices"], "{prefill}");
        }
        split.assert_prompts_were_read(&prompt_lens);
    }
}

#[test]
#[ignore = "needs NIXL"]
fn every_kind_of_request_gets_the_answer_of_one_process() {
    let whole = Server::start(&model("moe-fp8"));
    let prefill = on_loopback("prefill", &(model("moe-fp8") + " --max-model-len 100"));
    let decode = on_loopback("decode", &model("moe-fp8"));
    let front = start_front(
        command(""),
        "",
        &[("prefill", &prefill), ("decode", &decode)],
    );
    let prompt = &hybrid_cases()[4]["input_ids"];
    for extra in [
        json!({"n": 3, "temperature": 1, "seed": 5}),
        json!({"prompt": [prompt, [7], [8, 9, 10]], "n": 2}),
        json!({"min_tokens": 5, "presence_penalty": 1.5, "cache_salt": "salt"}),
        json!({"max_tokens": 1}),
        json!({"max_tokens": 100}),
        json!({"echo": true, "max_tokens": 0}),
    ] {
        let mut body = greedy(prompt, 8);
        body.as_object_mut()
            .unwrap()
            .extend(extra.as_object().unwrap().clone());
        let (status, answer) = front.post(&body);
        assert_eq!(
            (status, &answer["choices"]),
            (200, &whole.post(&body).1["choices"]),
            "{extra}"
        );
    }
    assert_eq!(decode.metric(FAILED_READS), 0.0);

    let mut scored = greedy(&json!([8, 9, 10]), 2);
    scored["prompt_logprobs"] = 0.into();
    assert_eq!(
        front.post(&scored).1["choices"][0]["prompt_logprobs"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    for worker in [&prefill, &decode] {
        assert_eq!(
            tokens_from(worker, &greedy(prompt, 24)),
            hybrid_cases()[4]["greedy"]
        );
        worker.wait_for("kv_cache_usage_perc", 0.0);
    }
}

/// Has `prefill` compute the prompt of `body`, and returns the request for a decode worker.
pub(super) fn prefilled(prefill: &Server, body: &Value) -> Value {
    let mut body = body.clone();
    body["kv_transfer_params"] = json!({"do_remote_decode": true});
    let (status, answer) = prefill.post(&body);
    assert_eq!(status, 200, "{answer}");
    body["kv_transfer_params"] = answer["kv_transfer_params"].clone();
    body
}

#[test]
#[ignore = "needs NIXL"]
fn workers_of_one_user_accept_each_other_and_no_address_of_a_clients() {
    let settings = TempDir::new().unwrap();
    let [prefill, decode] = ["prefill", "decode"].map(|role| {
        let mut program = command("");
        program.env("XDG_CONFIG_HOME", settings.path());
        Server::start_program(program, &format!("--role {role} {}", model("moe-fp8")))
    });
    let case = &hybrid_cases()[4];
    let body = prefilled(&prefill, &greedy(&case["input_ids"], 24));

    let decoy = TcpListener::bind("127.0.0.1:0").unwrap();
    decoy.set_nonblocking(true).unwrap();
    for (field, value) in [
        ("remote_port", json!(decoy.local_addr().unwrap().port())),
        ("remote_host", json!("localhost")),
        ("remote_engine_id", json!("made-up")),
        ("remote_port", json!("text")),
    ] {
        let mut forged = body.clone();
        forged["kv_transfer_params"][field] = value;
        let (status, answer) = decode.post(&forged);
        assert_eq!(
            (status, &answer["error"]["param"]),
            (400, &json!("kv_transfer_params")),
            "{field}"
        );
    }
    assert!(decoy.accept().is_err());
    assert_eq!(
        status_of(&prefill, "POST /twinfer/peer/handshake", KEY),
        401
    );
    assert_eq!(on_loopback("decode", &model("moe-fp8")).post(&body).0, 400);
    assert_eq!(prefill.post(&body).0, 400);

    let mut with_other_blocks = body.clone();
    with_other_blocks["kv_transfer_params"]["remote_block_ids"] = json!([[0], [0, 0, 0]]);
    assert_eq!(tokens_from(&decode, &with_other_blocks), case["greedy"]);
    assert_eq!(decode.metric(READ_TOKENS), 64.0);
}

#[test]
#[ignore = "needs NIXL"]
fn a_handshake_refuses_another_model_or_dtype_by_name() {
    let tuned = TempDir::new().unwrap();
    let mut weights = std::fs::read(checkpoint("qwen3/model.safetensors")).unwrap();
    let half = weights.len() / 2;
    for byte in weights[half..].iter_mut().step_by(4) {
        *byte ^= 1;
    }
    write(&tuned, "model.safetensors", weights);
    std::fs::copy(
        checkpoint("qwen3/config.json"),
        tuned.path().join("config.json"),
    )
    .unwrap();

    let decode = on_loopback("decode", &model("qwen3"));
    for (options, term) in [
        (model("llama"), "its model: it has Llama"),
        (
            format!("--model {} --dtype float32", tuned.path().display()),
            "its model weights",
        ),
        (model("qwen3").replace("float32", "bfloat16"), "its dtype"),
        (
            model("qwen3") + " --kv-cache-dtype fp8",
            "its kv_cache_dtype",
        ),
    ] {
        let prefill = on_loopback("prefill", &options);
        let (status, answer) = decode.post(&prefilled(&prefill, &greedy(&json!([1, 2, 3]), 2)));
        assert!(
            status == 500 && answer.to_string().contains(term),
            "{term}: {answer}"
        );
    }
}

#[test]
#[ignore = "needs NIXL and g++"]
fn the_cuda_backends_pool_is_read_and_filled_too() {
    let emulated = format!(
        "{} --backend cuda-emulated --enforce-eager --max-num-seqs 2",
        model("moe-fp8")
    );
    let [prefill, decode] = ["prefill", "decode"].map(|role| on_loopback(role, &emulated));
    let case = &hybrid_cases()[1];
    let tokens = tokens_from(
        &decode,
        &prefilled(&prefill, &greedy(&case["input_ids"], 4)),
    );
    assert_eq!(
        tokens.as_array().unwrap()[..],
        case["greedy"].as_array().unwrap()[..4]
    );
    assert_eq!(decode.metric(READ_TOKENS), 4.0);
}

#[test]
#[ignore = "needs NIXL and Python's vllm-router, and downloads SmolLM2"]
fn vllms_router_drives_the_workers() {
    let common = format!("--model {SMOLLM2} --dtype float32 --served-model-name m");
    let [prefill, decode] = ["prefill", "decode"].map(|role| on_loopback(role, &common));
    let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, metrics_port] = free.map(|held| held.local_addr().unwrap().port());
    let line = format!(
        "--vllm-pd-disaggregation --prefill http://{} --decode http://{} --host 127.0.0.1 --port {port} \
         --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}",
        prefill.address, decode.address
    );
    let mut router = Command::new("vllm-router");
    router
        .args(line.split_whitespace())
        .env("OPENAI_API_KEY", KEY);
    let _router = Daemon(
        router
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let address = format!("127.0.0.1:{port}");
    wait_until(|| std::net::TcpStream::connect(&address).is_ok());

    let completion = json!({"model": "m", "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0});
    let chat = json!({"model": "m", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8, "temperature": 0, "stream": true});
    let (whole, streamed) = thread::scope(|scope| {
        let whole = scope.spawn(|| finish(super::serve::begin_at(&address, &completion)).1);
        let streamed = chunks(super::serve::begin_at(&address, &chat));
        (whole.join().unwrap(), streamed)
    });
    assert_eq!(decode.metric(COMPUTED_TOKENS), 0.0);
    assert_eq!(decode.metric("nixl_bytes_transferred_count"), 2.0);

    let whole: Value = serde_json::from_str(&whole).unwrap();
    assert_eq!(whole["choices"], prefill.post(&completion).1["choices"]);
    let text = |events: &[Value]| {
        String::from_iter(
            events
                .iter()
                .filter_map(|event| event["choices"][0]["delta"]["content"].as_str()),
        )
    };
    assert_eq!(text(&streamed), text(&chunks(prefill.begin(&chat))));
    assert!(text(&streamed).contains("Hello"));
    prefill.wait_for("kv_cache_usage_perc", 0.0);
}

#[test]
#[ignore = "needs NIXL"]
fn a_transfer_host_with_a_port_is_refused_at_the_start() {
    for host in ["127.0.0.1:8100", "http://node1"] {
        assert_refused(
            &format!("serve --port 0 --role prefill --transfer-key k --transfer-host {host}"),
            &[host, "no port"],
        );
    }
}

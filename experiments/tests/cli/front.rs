//! `twinfer route` before replicas. Prefill and decode workers are in `split_workers.rs`.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use super::real::checkpoint;
use super::serve::{KEY, Server, chunks, endless, finish};
use super::*;

pub(super) fn status_of(server: &Server, line: &str, key: &str) -> u16 {
    finish(server.open(line, key, 0, "")).0
}

pub(super) fn is_up(front: &Server, worker: &Server) -> bool {
    front.sum_of(&format!("twinfer:worker_up{{worker=\"{}\"", worker.address)) == 1.0
}

/// Each worker comes with its flag. Returns once all are up.
pub(super) fn start_front(program: Command, options: &str, workers: &[(&str, &Server)]) -> Server {
    let flags = workers
        .iter()
        .map(|(flag, worker)| format!(" --{flag} http://{}", worker.address));
    let line = format!("route --port 0 {options}{}", String::from_iter(flags));
    let front = Server::start_command(program, &line);
    wait_until(|| workers.iter().all(|(_, worker)| is_up(&front, worker)));
    front
}

pub(super) fn greedy(prompt: &Value, max_tokens: u32) -> Value {
    json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "return_token_ids": true})
}

pub(super) fn tokens_from(server: &Server, body: &Value) -> Value {
    let (status, answer) = server.post(body);
    assert_eq!(status, 200, "{answer}");
    answer["choices"][0]["token_ids"].clone()
}

fn replicas(checkpoint: &str) -> [Server; 2] {
    [(); 2].map(|()| Server::of(checkpoint, ""))
}

fn before(replicas: &[Server], options: &str) -> Server {
    let workers = Vec::from_iter(replicas.iter().map(|replica| ("worker", replica)));
    start_front(command(""), options, &workers)
}

fn served(replicas: &[Server; 2]) -> [f64; 2] {
    replicas
        .each_ref()
        .map(|replica| replica.metric("request_success_total"))
}

/// A stream that has had its first event.
fn running_stream(front: &Server) -> BufReader<TcpStream> {
    let mut stream = BufReader::new(front.begin(&endless()));
    assert!(
        (&mut stream)
            .lines()
            .any(|line| line.unwrap().starts_with("data: "))
    );
    stream
}

#[test]
fn a_front_gives_its_replicas_answers_and_errors_and_has_a_key() {
    let replicas = replicas("moe-fp8");
    let front = before(&replicas, "--router round-robin");
    let case = &read_json(checkpoint("moe-fp8/expected.json"))["cases"][2];
    let mut body = greedy(&case["input_ids"], 24);
    assert_eq!(tokens_from(&front, &body), case["greedy"]);
    body["stream"] = true.into();
    let events = chunks(front.begin(&body));
    let streamed = events
        .iter()
        .flat_map(|event| event["choices"][0]["token_ids"].as_array().unwrap().clone());
    assert_eq!(Value::from_iter(streamed), case["greedy"]);
    assert_eq!(served(&replicas), [1.0, 1.0]);
    wait_until(|| front.sum_of("twinfer:ended_requests_total{outcome=\"answered\"") == 2.0);
    assert_eq!(
        front.sum_of("twinfer:time_to_first_token_seconds_count"),
        2.0
    );

    let misspelt = json!({"prompt": [1], "max_token": 1});
    assert_eq!(front.post(&misspelt), replicas[0].post(&misspelt));
    let (status, answer) =
        front.post(&json!({"prompt": [1, 2], "kv_transfer_params": {"do_remote_decode": true}}));
    assert_eq!(
        (status, &answer["error"]["param"]),
        (400, &json!("kv_transfer_params"))
    );
    for (server, line, key, status) in [
        (&front, "GET /v1/models", KEY, 200),
        (&front, "GET /v1/models", "wrong", 401),
        (&front, "POST /v1/completions", "wrong", 401),
        (&front, "GET /health", "", 200),
        (&front, "GET /twinfer/reports", KEY, 404),
        (&replicas[0], "GET /twinfer/reports", "wrong", 401),
        (&replicas[0], "POST /twinfer/workload", KEY, 404),
    ] {
        assert_eq!(status_of(server, line, key), status, "{line} {key}");
    }
}

#[test]
fn the_prefix_aware_router_sees_what_remote_workers_have_cached() {
    let replicas = replicas("qwen3");
    let front = before(&replicas, "--router prefix-aware");
    let prompt = |first: u32| Value::from_iter((0..100).map(|token| (first + token) % 100));
    for first in [0, 0, 0, 7, 7, 0] {
        tokens_from(&front, &greedy(&prompt(first), 1));
    }
    assert_eq!(served(&replicas), [4.0, 2.0]);
}

#[test]
fn a_client_that_hangs_up_frees_its_worker() {
    let replica = [Server::of("moe-fp8", "")];
    let front = before(&replica, "");
    drop(running_stream(&front));
    wait_until(|| {
        replica[0].sum_of("vllm:request_success_total{engine=\"0\",finished_reason=\"abort\"")
            == 1.0
    });
    wait_until(|| front.sum_of("twinfer:ended_requests_total{outcome=\"cancelled\"") == 1.0);
    replica[0].wait_for("kv_cache_usage_perc", 0.0);
}

#[test]
fn a_replica_that_dies_or_hangs_costs_only_its_streams_and_joins_again() {
    let mut replicas = replicas("moe-fp8");
    let front = before(&replicas, "--router round-robin");
    let body = greedy(&json!([1, 2, 3]), 4);
    let assert_fails = |stream: BufReader<TcpStream>| {
        let lines = Vec::from_iter(
            stream
                .lines()
                .map(Result::unwrap)
                .filter(|line| !line.is_empty()),
        );
        assert!(
            lines[lines.len() - 2].contains("the replica has failed"),
            "{:?}",
            lines.last()
        );
        assert_eq!(lines[lines.len() - 1], "data: [DONE]");
    };

    let [first, second] = [(); 2].map(|()| running_stream(&front));
    replicas[1].signal("STOP");
    replicas[0].signal("KILL");
    assert_fails(first);
    assert_fails(second);
    assert_eq!(
        (front.post(&body).0, status_of(&front, "GET /health", "")),
        (503, 503)
    );

    replicas[1].signal("CONT");
    wait_until(|| is_up(&front, &replicas[1]));
    let expected = tokens_from(&front, &body);
    assert_eq!(tokens_from(&front, &body), expected);

    let port = replicas[0].address.rsplit(':').next().unwrap();
    let line = format!(
        "serve --model {} --dtype float32 --port {port}",
        checkpoint("moe-fp8")
    );
    replicas[0] = Server::start_command(command(""), &line);
    wait_until(|| is_up(&front, &replicas[0]));
    for _ in 0..2 {
        assert_eq!(tokens_from(&front, &body), expected);
    }
    assert_eq!(served(&replicas)[0], 1.0);
    replicas[1].wait_for("kv_cache_usage_perc", 0.0);
}

#[test]
fn a_replica_that_is_asked_to_stop_finishes_its_streams_and_is_watched_meanwhile() {
    let replicas = replicas("moe-fp8");
    let front = before(&replicas, "--router round-robin");
    let finite = front.begin(&greedy(&json!([1, 2, 3]), 4000));
    replicas[0].wait_for("num_requests_running", 1.0);
    let endless = running_stream(&front);
    for replica in &replicas {
        replica.signal("TERM");
        wait_until(|| !is_up(&front, replica));
    }
    replicas[1].signal("STOP");
    assert_eq!(finish(finite).0, 200);
    assert!(
        endless
            .lines()
            .any(|line| line.unwrap().contains("the replica has failed"))
    );
    for outcome in ["answered", "failed"] {
        wait_until(|| {
            front.sum_of(&format!(
                "twinfer:ended_requests_total{{outcome=\"{outcome}\""
            )) == 1.0
        });
    }
}

#[test]
#[ignore = "needs the examples, which `cargo test` builds"]
fn a_users_own_router_holds_requests_at_the_front() {
    let replica = Server::of("moe-fp8", "");
    let program = Command::new(super::manual::example("stateful"));
    let front = start_front(
        program,
        "--router gate --set router.max_open=1",
        &[("worker", &replica)],
    );
    let running = running_stream(&front);
    let held = front.begin(&greedy(&json!([1, 2]), 2));
    wait_until(|| front.sum_of("twinfer:held_requests") == 1.0);
    assert_eq!(front.sum_of("twinfer:routed_requests_total"), 1.0);
    drop(running);
    assert_eq!(finish(held).0, 200);
}

#[test]
fn health_says_why_a_front_cannot_serve() {
    let replica = Server::of("moe-fp8", "");
    let closed = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    for (options, cause) in [
        (
            format!("--worker {} --worker-api-key other", replica.address),
            "--worker-api-key",
        ),
        (
            format!("--prefill {closed} --decode {}", replica.address),
            "started as a replica",
        ),
        (format!("--worker {closed}"), "refused"),
    ] {
        let front = Server::start_command(command(""), &format!("route --port 0 {options}"));
        wait_until(|| {
            let (status, text) = finish(front.open("GET /health", "", 0, ""));
            status == 503 && text.contains(cause)
        });
    }
}

#[test]
fn bad_flags_of_route_are_refused() {
    for (options, word) in [
        ("", "--worker"),
        ("--prefill 127.0.0.1:1", "--decode"),
        (
            "--worker 127.0.0.1:1 --decode 127.0.0.1:2",
            "cannot be used with",
        ),
        ("--worker 127.0.0.1:1 --worker http://127.0.0.1:1/", "twice"),
        ("--worker https://127.0.0.1:1", "http://node1:8000"),
        ("--worker 127.0.0.1:1 --router llumnix", "migrates"),
        ("--worker 127.0.0.1:1 --router round-robbin", "round-robin"),
    ] {
        assert_refused(&format!("route --port 0 {options}"), &[word]);
    }
}

#[test]
#[cfg(not(feature = "nixl"))]
fn a_role_needs_a_build_with_nixl() {
    assert_refused("serve --port 0 --role decode", &["--features nixl"]);
    assert_refused(
        "run --processes --set prefill.replicas=1 --set decode.replicas=1",
        &["--features nixl"],
    );
}

//! What `twinfer bench` sends, and what it makes of the streams of twinfer, vLLM and SGLang.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::mock_server::{self, Response};
use super::real::checkpoint;
use super::serve::{KEY, Server};
use super::*;

const TEXT_MODEL: &str = "[model]\nname = 'llama-3.1-8b'\n[workload]\nmax_concurrency = 1\n";
const VISION_MODEL: &str = "[model]\nname = 'qwen3.5-9b'\n[workload]\nmax_concurrency = 1\n";

/// A server that streams what a test gives it for each request.
struct Mock {
    url: String,
    /// The path and the body of each request.
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Mock {
    /// `chunks` is told how many requests came before.
    fn start(chunks: impl Fn(usize) -> Vec<Value> + Send + Sync + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let url = mock_server::start(move |request| {
            if request.method == "GET" {
                return Response::new(200, json!({"data": [{"id": "mock"}]}).to_string());
            }
            let mut log = log.lock().unwrap();
            let mut events = String::new();
            for chunk in chunks(log.len()) {
                events += &format!("data: {chunk}\n\n");
            }
            log.push((
                request.path.clone(),
                serde_json::from_slice(&request.body).unwrap(),
            ));
            Response::new(200, events + "data: [DONE]\n\n")
        });
        Self { url, requests }
    }

    fn take_bodies(&self) -> Vec<Value> {
        let requests = std::mem::take(&mut *self.requests.lock().unwrap());
        assert!(
            requests
                .iter()
                .all(|(path, _)| path == "/v1/chat/completions")
        );
        Vec::from_iter(requests.into_iter().map(|(_, body)| body))
    }
}

fn delta(delta: Value) -> Value {
    json!({"choices": [{"delta": delta, "finish_reason": null}]})
}

/// As SGLang ends a chat.
fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {"role": null, "content": null}, "finish_reason": reason}]})
}

fn usage(usage: Value) -> Value {
    json!({"choices": [], "usage": usage})
}

/// An answer that ends with the given reason, and has no usage.
fn answer(text: &str, reason: &str) -> Vec<Value> {
    let role = delta(json!({"role": "assistant", "content": ""}));
    vec![role, delta(json!({"content": text})), finish(reason)]
}

/// Returns the summary and `requests.csv`.
fn bench(url: &str, scenario: &str, options: &str) -> (Value, Rows) {
    let folder = TempDir::new().unwrap();
    let scenario = write(&folder, "scenario.toml", scenario);
    let out = folder.path().join("out");
    let line = format!(
        "bench {scenario} --url {url} --out {} {options}",
        out.display()
    );
    let output = command(&line).env("OPENAI_API_KEY", KEY).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    (
        read_json(out.join("summary.json")),
        csv_rows(out.join("requests.csv")),
    )
}

fn cells<'a>(rows: &'a Rows, name: &str) -> Vec<&'a str> {
    Vec::from_iter(rows.iter().map(|row| row[name].as_str()))
}

fn num_words(text: &Value) -> usize {
    text.as_str().unwrap().split_whitespace().count()
}

#[test]
fn a_request_that_the_server_gives_up_has_failed() {
    let scenario = format!("{TEXT_MODEL}num_prompts = 5\ninput_len = 8\noutput_len = 1");
    for options in ["", "--chat"] {
        let mock = Mock::start(move |nth| {
            let ended = |reason| match options {
                "--chat" => answer(" a", reason),
                _ => vec![json!({"choices": [{"text": " a", "finish_reason": reason}]})],
            };
            match nth {
                0 => ended("abort"),
                1 => ended("error"),
                2 => vec![json!({"error": {"message": "out of memory"}})],
                3 => vec![delta(json!({"content": " a"}))],
                _ => ended("length"),
            }
        });
        let (summary, rows) = bench(&mock.url, &scenario, options);
        assert_eq!([&summary["completed"], &summary["failed"]], [1, 4]);
        assert_eq!(summary["total_output_tokens"], 1);
        let reasons = [
            "`abort`",
            "`error`",
            "out of memory",
            "ended before",
            "length",
        ];
        for (ending, reason) in cells(&rows, "ending").into_iter().zip(reasons) {
            assert!(ending.contains(reason), "{ending}");
        }
    }
}

/// With no usage, and an answer that stops by itself, the chunks are the count.
#[test]
fn reasoning_is_tokens_and_a_chunk_with_only_the_role_or_the_finish_is_not() {
    let mock = Mock::start(|_| {
        vec![
            delta(json!({"role": "assistant", "content": ""})),
            delta(json!({"reasoning": "vLLM's"})),
            delta(json!({"reasoning_content": "SGLang's", "content": null})),
            delta(json!({"content": ""})),
            delta(json!({"content": "Hello"})),
            finish("stop"),
        ]
    });
    let scenario = format!("{TEXT_MODEL}num_prompts = 1\ninput_len = 8\noutput_len = 50");
    assert_eq!(
        bench(&mock.url, &scenario, "--chat").0["total_output_tokens"],
        4
    );
}

#[test]
fn what_the_server_does_not_tell_is_null() {
    let scenario = format!(
        "{TEXT_MODEL}num_prompts = 3\ninput_len = 8\noutput_len = 5\n[[workload.classes]]\nname = 'a'"
    );
    let silent = Mock::start(|_| answer("five tokens in one chunk", "length"));
    let (summary, rows) = bench(&silent.url, &scenario, "--chat");
    assert_eq!(summary["total_output_tokens"], 15);
    for figures in [&summary, &summary["classes"]["a"]] {
        assert_eq!(figures.get("prefix_hit_rate"), Some(&Value::Null));
    }
    for name in ["cached_tokens", "preemptions"] {
        assert_eq!(cells(&rows, name), [""; 3], "{name}");
    }

    // SGLang leaves out a count of 0.
    let sglang = Mock::start(|nth| {
        let details = (nth == 1).then(|| json!({"cached_tokens": 4}));
        let counts =
            json!({"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": details});
        let reason = if nth == 2 { "abort" } else { "length" };
        [answer("text", reason), vec![usage(counts)]].concat()
    });
    let (summary, rows) = bench(&sglang.url, &scenario, "--chat");
    assert_eq!(summary["prefix_hit_rate"], 4.0 / 20.0);
    assert_eq!(cells(&rows, "cached_tokens"), ["0", "4", ""]);
}

#[test]
fn a_conversation_is_a_history_of_messages_with_the_servers_answers() {
    let mock = Mock::start(|nth| answer(&format!("answer {nth}"), "length"));
    let scenario =
        format!("{TEXT_MODEL}num_conversations = 1\nturns = 3\ninput_len = 12\noutput_len = 5");
    bench(&mock.url, &scenario, "--chat");
    let bodies = mock.take_bodies();
    let last = bodies[2]["messages"].as_array().unwrap();
    assert_eq!(last.len(), 5);
    for (turn, body) in bodies.iter().enumerate() {
        assert_eq!(body["messages"].as_array().unwrap(), &last[..=2 * turn]);
        assert_eq!(last[2 * turn]["role"], "user");
        assert_eq!(num_words(&last[2 * turn]["content"]), 12);
        // SGLang refuses it in a chat.
        assert!(body.get("return_token_ids").is_none());
    }
    assert_eq!(last[1], json!({"role": "assistant", "content": "answer 0"}));
    assert_eq!(last[3], json!({"role": "assistant", "content": "answer 1"}));

    bench(&mock.url, &scenario, "--chat");
    assert_ne!(
        mock.take_bodies()[0]["messages"][0],
        last[0],
        "a second run has new text"
    );
}

#[test]
fn an_image_has_its_size_and_its_place_and_is_the_same_file_when_it_is_repeated() {
    let mock = Mock::start(|_| answer("text", "length"));
    let scenario = format!(
        "{VISION_MODEL}num_prompts = 12\ninput_len = 30\nprefix_len = 10\noutput_len = 1\n\
         images_per_prompt = 1\nimage_size = [320, 256]\nnum_distinct_images = 2"
    );
    bench(&mock.url, &scenario, "");
    let mut prefixes = BTreeSet::new();
    let mut urls = BTreeSet::new();
    for body in mock.take_bodies() {
        let parts = &body["messages"][0]["content"];
        assert_eq!(
            [num_words(&parts[0]["text"]), num_words(&parts[2]["text"])],
            [10, 20]
        );
        prefixes.insert(parts[0].to_string());
        urls.insert(parts[1]["image_url"]["url"].as_str().unwrap().to_owned());
    }
    assert_eq!([prefixes.len(), urls.len()], [1, 2]);
    for url in urls {
        let file = STANDARD.decode(url.strip_prefix("data:image/png;base64,").unwrap());
        let picture = image::load_from_memory(&file.unwrap()).unwrap();
        assert_eq!([picture.width(), picture.height()], [320, 256]);
    }
}

#[test]
fn twinfers_server_counts_the_tokens_that_the_workload_has() {
    /// More than a chat template and the times of a video's pieces add, and less than one image has.
    const SPARE_TOKENS: f64 = 40.0;
    let server = Server::start("--model qwen3.5-9b --simulated");
    for media in ["", "images_per_prompt = 2", "frames_per_prompt = 4"] {
        let scenario = format!(
            "{VISION_MODEL}num_prompts = 1\ninput_len = 500\noutput_len = 2\nimage_size = [320, 256]\n{media}"
        );
        let simulated = simulate_text(&TempDir::new().unwrap(), &scenario, "").0;
        let measured = bench(&server.address, &scenario, "--chat").0;
        let added =
            number(&measured["total_input_tokens"]) - number(&simulated["total_input_tokens"]);
        assert!((0.0..SPARE_TOKENS).contains(&added), "{media}: {added}");
        assert_eq!(measured["total_output_tokens"], 2);
    }
}

#[test]
fn bench_writes_results_that_validate_reads() {
    let server = Server::start("llama8b-h100 --simulated");
    let folder = TempDir::new().unwrap();
    let workload = set(
        "workload.num_prompts=6 workload.max_concurrency=3 workload.input_len=300 workload.output_len=10",
    );
    let line = format!(
        "bench llama8b-h100 --url {} {workload} --out {}",
        server.address,
        folder.path().display()
    );
    assert_refused(&line, &["401", "OPENAI_API_KEY"]);

    assert!(
        command(&line)
            .env("OPENAI_API_KEY", KEY)
            .output()
            .unwrap()
            .status
            .success()
    );
    let measured = read_json(folder.path().join("summary.json"));
    let checked = json(&format!("validate {}", folder.path().display()));
    for (key, expected) in [
        ("completed", 6),
        ("total_input_tokens", 1800),
        ("total_output_tokens", 60),
    ] {
        assert_eq!(
            [&measured[key], &checked["rows"][0]["predicted"][key]],
            [expected; 2]
        );
    }
}

/// The tiny model's own answers must come back and go into the next prompt, or the hits would end with the last one.
#[test]
fn bench_sends_conversations_classes_and_clients_that_give_up() {
    let server = Server::of("qwen3", "--set engine.block_size=16");
    let folder = TempDir::new().unwrap();
    let scenario = format!(
        "[model]\nname = '{}'\n[workload]\ninput_len = 32\noutput_len = 32\nnum_conversations = 2\n\
         [[workload.classes]]\nname = 'chat'\nturns = 3\n[[workload.classes]]\nname = 'hasty'\ntimeout_s = 1e-6",
        checkpoint("qwen3")
    );
    let line = format!(
        "bench {} --url {} --json",
        write(&folder, "s.toml", scenario),
        server.address
    );
    let output = command(&line).env("OPENAI_API_KEY", KEY).output().unwrap();
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_near(
        &summary["classes"]["chat"]["prefix_hit_rate"],
        (48.0 + 112.0) / (32.0 + 96.0 + 160.0),
        1e-9,
    );
    assert_eq!(
        summary["classes"]["hasty"]["failure_reasons"]["cancelled"],
        2
    );
}

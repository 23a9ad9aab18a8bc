//! `twinfer serve`, over real sockets.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};
use std::thread;
use std::time::Duration;

use base64::Engine;
use serde_json::json;

use super::real::checkpoint;
use super::*;

pub(super) const KEY: &str = "a-test-key";

pub(super) struct Server {
    pub(super) child: Child,
    pub(super) address: String,
    pub(super) log: Lines<BufReader<ChildStderr>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Server {
    pub(super) fn start(options: &str) -> Self {
        Self::start_program(command(""), options)
    }

    pub(super) fn start_program(program: Command, options: &str) -> Self {
        Self::start_command(program, &format!("serve --port 0 {options}"))
    }

    pub(super) fn start_command(mut program: Command, line: &str) -> Self {
        let mut child = program
            .args(line.split_whitespace())
            .env("TWINFER_API_KEY", KEY)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let address = log.find_map(|line| {
            line.unwrap()
                .strip_prefix("Listening on http://")
                .map(String::from)
        });
        Self {
            child,
            address: address.expect("the server starts"),
            log,
        }
    }

    pub(super) fn of(name: &str, options: &str) -> Self {
        Self::start(&format!(
            "--model {} --dtype float32 {options}",
            checkpoint(name)
        ))
    }

    /// Sends a request whose body is said to have `length` bytes, and reads nothing.
    pub(super) fn open(
        &self,
        line: &str,
        key: &str,
        length: usize,
        body: impl AsRef<[u8]>,
    ) -> TcpStream {
        open_at(&self.address, line, key, length, body.as_ref())
    }

    pub(super) fn begin(&self, body: &Value) -> TcpStream {
        begin_at(&self.address, body)
    }

    pub(super) fn post(&self, body: &Value) -> (u16, Value) {
        let (status, text) = finish(self.begin(body));
        (status, serde_json::from_str(&text).unwrap())
    }

    pub(super) fn metric(&self, name: &str) -> f64 {
        self.sum_of(&format!("vllm:{name}{{"))
    }

    /// Of the lines of `/metrics` that begin with `start`.
    pub(super) fn sum_of(&self, start: &str) -> f64 {
        let text = finish(self.open("GET /metrics", "", 0, "")).1;
        let lines = text.lines().filter(|line| line.starts_with(start));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    #[track_caller]
    pub(super) fn wait_for(&self, name: &str, value: f64) {
        wait_until(|| self.metric(name) == value);
    }

    /// Whether none of its threads runs or is ready to.
    pub(super) fn is_asleep(&self) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let mut states = threads
            .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("status")).ok());
        states.all(|status| status.contains("State:\tS"))
    }

    fn terminate(&self) {
        self.signal("TERM");
    }

    pub(super) fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }

    pub(super) fn stop_by_two_signals(&mut self) {
        self.terminate();
        assert!(
            self.log
                .any(|line| line.unwrap().contains("a second signal stops at once"))
        );
        self.terminate();
        wait_until(|| self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success());
    }

    pub(super) fn peak_resident_kib(&self) -> u64 {
        self.status_kib("VmHWM:")
    }

    fn resident_kib(&self) -> u64 {
        self.status_kib("VmRSS:")
    }

    fn status_kib(&self, key: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status
            .split(key)
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

fn open_at(address: &str, line: &str, key: &str, length: usize, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(120)))
        .unwrap();
    let headers = format!(
        "Authorization: Bearer {key}\r\nContent-Type: application/json\r\nContent-Length: {length}"
    );
    let request = format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n");
    stream
        .write_all(&[request.as_bytes(), body].concat())
        .unwrap();
    stream
}

pub(super) fn begin_at(address: &str, body: &Value) -> TcpStream {
    let route = if body.get("messages").is_some() {
        "POST /v1/chat/completions"
    } else {
        "POST /v1/completions"
    };
    let body = body.to_string();
    open_at(address, route, KEY, body.len(), body.as_bytes())
}

pub(super) fn finish(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (
        text[9..12].parse().unwrap(),
        text.split_once("\r\n\r\n").unwrap().1.into(),
    )
}

pub(super) fn chunks(stream: TcpStream) -> Vec<Value> {
    let text = finish(stream).1;
    let events = text
        .strip_suffix("data: [DONE]\n\n")
        .unwrap()
        .split_terminator("\n\n");
    events
        .map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap())
        .collect()
}

pub(super) fn assert_serves(program: Command, options: &str) {
    let server = Server::start_program(program, options);
    let (status, answer) =
        server.post(&json!({"prompt": [1, 2], "max_tokens": 3, "ignore_eos": true}));
    assert_eq!(status, 200, "{answer}");
    assert_eq!(answer["usage"]["completion_tokens"], 3);
}

pub(super) fn endless() -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": 60_000, "ignore_eos": true, "stream": true})
}

#[test]
fn completions_are_the_same_whole_and_streamed_and_stop_where_asked() {
    let server = Server::of("moe-fp8", "--set engine.num_speculative_tokens=2");
    let expected = read_json(checkpoint("moe-fp8/expected.json"));
    let case = &expected["cases"][4];
    let greedy = expected["cases"][4]["greedy"].as_array().unwrap();
    let mut body = json!({"prompt": case["input_ids"], "max_tokens": 24, "temperature": 0, "return_token_ids": true, "n": 1, "ignore_eos": true});
    let whole = server.post(&body).1;
    assert_eq!(
        [
            &whole["choices"][0]["token_ids"],
            &whole["usage"]["total_tokens"]
        ],
        [&case["greedy"], &json!(89)]
    );

    body["stream"] = true.into();
    body["stream_options"] = json!({"include_usage": true});
    let text = |chunks: &[Value]| {
        String::from_iter(
            chunks
                .iter()
                .filter_map(|chunk| chunk["choices"][0]["text"].as_str()),
        )
    };
    let streamed = chunks(server.begin(&body));
    assert!(
        whole["choices"][0]["text"] == text(&streamed)
            && streamed.last().unwrap()["usage"]["completion_tokens"] == 24
    );

    let stop = format!("{} {}", greedy[5], greedy[6]);
    body["stop"] = json!(stop);
    let stopped = chunks(server.begin(&body));
    assert_eq!(text(&stopped), text(&streamed).split(&stop).next().unwrap());
    assert_eq!(
        stopped[stopped.len() - 2]["choices"][0]["finish_reason"],
        "stop"
    );
    assert!(
        server.metric("spec_decode_num_drafts_total") > 0.0
            && server.metric("request_success_total") == 3.0
    );

    let drawn = |seed| {
        server
            .post(&json!({"prompt": [1], "seed": seed, "ignore_eos": true}))
            .1["choices"]
            .take()
    };
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
}

#[test]
fn bad_requests_get_openais_error_shape() {
    let server =
        Server::start("--simulated --served-model-name big --set engine.language_model_only=false");
    let pictured = |url: &str| json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]});
    let png = |width, height| {
        let mut file = std::io::Cursor::new(Vec::new());
        image::GrayImage::new(width, height)
            .write_to(&mut file, image::ImageFormat::Png)
            .unwrap();
        pictured(&format!(
            "data:image/png;base64,{}",
            base64::engine::general_purpose::STANDARD.encode(file.get_ref())
        ))
    };
    for (body, status, words) in [
        (json!({"prompt": "a", "model": "other"}), 404, "`big`"),
        (json!({"prompt": "a", "n": 0}), 400, "n: it must be"),
        (
            json!({"prompt": "a", "max_token": 2}),
            400,
            "`max_token` is not supported",
        ),
        (
            json!({"prompt": "a", "temperature": "hot"}),
            400,
            "temperature",
        ),
        (
            json!({"prompt": "a", "max_tokens": 1_000_000}),
            400,
            "maximum context length",
        ),
        (json!({"prompt": "", "stream": true}), 400, "empty"),
        (json!({"prompt": [1 << 30]}), 400, "vocabulary"),
        (
            json!({"prompt": "a", "max_tokens": 50_000, "timeout": 0.1}),
            408,
            "time-out",
        ),
        (json!({"messages": [7]}), 400, "role"),
        (json!([]), 400, "JSON object"),
        (
            pictured(&format!("http://{}/a.png", server.address)),
            400,
            "fetches no URL",
        ),
        (pictured("data:image/png;base64,AAAA"), 400, "damaged"),
        (png(9000, 8000), 400, "over the limit"),
    ] {
        let answer = server.post(&body);
        assert!(
            answer.0 == status
                && answer.1["error"]["message"]
                    .as_str()
                    .unwrap()
                    .contains(words),
            "{answer:?}"
        );
    }
    assert_eq!(
        finish(server.open("POST /v1/completions", KEY, 1 << 30, "")).0,
        413
    );
    let status = |line, key| finish(server.open(line, key, 0, "")).0;
    assert_eq!(
        [
            status("GET /v1/models", "a-test-kez"),
            status("GET /v1/models", KEY),
            status("GET /health", "")
        ],
        [401, 200, 200]
    );

    let mut body = png(320, 320);
    body["max_tokens"] = 2.into();
    let answer = server.post(&body).1;
    assert_eq!(
        answer["choices"][0]["message"],
        json!({"content": "Simulated output: ", "role": "assistant"})
    );
    assert!((102..130).contains(&answer["usage"]["prompt_tokens"].as_u64().unwrap()));
}

/// The prompts are those of the engine's own test: `BlockHash::then`, which has no key, takes them for the same.
#[test]
fn a_crafted_prompt_gets_no_hit_from_another_clients() {
    let [victim, crafted] = [
        [97, 73, 137, 49, 195, 211, 59, 121],
        [75, 227, 0, 163, 115, 6, 246, 217],
    ]
    .map(|beginning| [&beginning[..], &[7; 62]].concat());
    for server in [
        Server::of("moe-fp8", "--enable-prefix-caching"),
        Server::start("llama8b-h100 --simulated --enable-prefix-caching"),
    ] {
        let cached_tokens = |prompt| {
            let (_, answer) = server.post(&json!({"prompt": prompt, "max_tokens": 1}));
            answer["usage"]["prompt_tokens_details"]["cached_tokens"]
                .as_u64()
                .unwrap()
        };
        let cached = [&victim, &crafted, &victim].map(cached_tokens);
        assert!(cached[..2] == [0, 0] && cached[2] > 0, "{cached:?}");
    }
}

/// Each chunk repeats the model's name, so under a long one the stalled stream soon outgrows the sockets' buffers.
#[test]
fn a_reader_that_stalls_holds_up_nobody_and_a_full_queue_gets_429() {
    let long_name = "x".repeat(50_000);
    let options =
        format!("--max-requests 2 --max-model-len 65536 --served-model-name llama {long_name}");
    let server = Server::of("llama", &options);
    let short = json!({"prompt": [1], "max_tokens": 3});
    let mut bulky = endless();
    bulky["model"] = long_name.into();
    let stalled = server.begin(&bulky);
    wait_until(|| server.metric("generation_tokens_total") > 1000.0);
    assert_eq!(server.post(&short).0, 200);
    let mut whole = endless();
    whole["stream"] = false.into();
    let second = server.begin(&whole);
    server.wait_for("num_requests_running", 2.0);
    assert_eq!(server.post(&short).0, 429);
    drop((stalled, second));
    server.wait_for("kv_cache_usage_perc", 0.0);
    assert!(server.metric("generation_tokens_total") < 60_000.0);
}

#[test]
fn clients_that_hang_up_at_random_leave_no_blocks_and_no_memory() {
    let server = Server::of(
        "qwen3-next",
        "--max-model-len 256 --max-num-seqs 32 --set engine.num_gpu_blocks_override=200",
    );
    let client = |number: u64| {
        let prompt = vec![number % 100; 1 + number as usize % 60];
        let stream = server.begin(
            &json!({"prompt": prompt, "max_tokens": 20, "ignore_eos": true, "stream": true}),
        );
        stream
            .take(number * 7919 % 6000)
            .read_to_end(&mut Vec::new())
            .unwrap();
    };
    let resident = [0, 1, 2, 3].map(|_| {
        thread::scope(|scope| {
            for number in 0..256 {
                scope.spawn(move || client(number));
            }
        });
        for name in [
            "num_requests_waiting",
            "num_requests_running",
            "kv_cache_usage_perc",
        ] {
            server.wait_for(name, 0.0);
        }
        server.resident_kib()
    });
    assert!(resident[3] < resident[1] + 8192, "{resident:?}");
}

#[test]
fn sigterm_lets_a_request_finish_and_the_recorded_traffic_can_be_simulated() {
    let folder = TempDir::new().unwrap();
    let trace = folder.path().join("trace.csv").display().to_string();
    let mut server = Server::start(&format!("--simulated --record {trace}"));
    let stream =
        server.begin(&json!({"prompt": "a secret prompt", "max_tokens": 100, "stream": true}));
    server.wait_for("num_requests_running", 1.0);
    server.terminate();
    assert_eq!(
        chunks(stream).last().unwrap()["choices"][0]["finish_reason"],
        "length"
    );
    assert!(
        server.child.wait().unwrap().success()
            && server.log.all(|line| !line.unwrap().contains(KEY))
    );
    assert!(!std::fs::read_to_string(&trace).unwrap().contains("secret"));
    assert_eq!(
        json(&format!("simulate --set workload.trace={trace}"))["total_output_tokens"],
        100
    );
}

#[test]
#[ignore = "downloads SmolLM2, and needs Python's openai and TWINFER_REFERENCE_DIR"]
fn the_openai_client_gets_smollm2s_texts() {
    let server = Server::start("--model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32");
    let mut python = Command::new("python3");
    python
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../scripts/check_openai.py"
        ))
        .arg(reference("reference/checkpoints/smollm2.json"));
    assert!(
        python
            .env("OPENAI_BASE_URL", format!("http://{}/v1", server.address))
            .env("OPENAI_API_KEY", KEY)
            .status()
            .unwrap()
            .success()
    );
}

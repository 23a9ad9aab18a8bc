//! What large bodies, slow images and many connections can cost a server.

use std::io::{Cursor, ErrorKind, Read};
use std::net::TcpStream;
use std::time::Duration;

use base64::Engine;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use serde_json::json;

use super::real::checkpoint;
use super::serve::{KEY, Server, finish};
use super::*;

pub(super) const CHAT: &str = "POST /v1/chat/completions";
pub(super) const COMPLETION: &str = "POST /v1/completions";

/// A copy of the tiny checkpoint with a vision tower, with a tokenizer of single characters and a chat template.
pub(super) fn checkpoint_with_tokenizer() -> TempDir {
    let folder = copy_of_checkpoint("moe-fp8");
    let vocab: Value = ('\0'..='\x7f').map(String::from).zip(0..).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": false},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    write(&folder, "tokenizer.json", tokenizer.to_string());
    let template = "{% for message in messages %}{{ message.role }}: \
        {% if message.content is string %}{{ message.content | trim }}\
        {% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}\
        {{ eos_token }}{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}";
    write(&folder, "chat_template.jinja", template);
    folder
}

pub(super) fn copy_of_checkpoint(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in std::fs::read_dir(checkpoint(name)).unwrap() {
        let entry = entry.unwrap();
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

pub(super) fn data_url(file: &[u8]) -> String {
    let data = base64::engine::general_purpose::STANDARD.encode(file);
    format!("data:image/png;base64,{data}")
}

/// Each body has one long stretch, of `SIZE` bytes. Each goes to a server of its own, since the allocator keeps what
/// earlier bodies have freed, in amounts that depend on which threads parsed them.
#[test]
fn a_body_costs_a_small_multiple_of_its_size_in_any_field() {
    const SIZE: usize = 8 << 20;
    const MAX_MULTIPLE: u64 = 12;
    const MESSAGE: &str = r#"{"role":"user","content":"a"}"#;
    let folder = checkpoint_with_tokenizer();
    let model = folder.path().display();
    let options = format!("--simulated --model {model} --max-model-len 131072");
    let long_variable = format!(
        r#"{{"messages":[{MESSAGE}{}],"chat_template_kwargs":{{"eos_token":""#,
        format!(",{MESSAGE}").repeat(99)
    );
    let chat_with_tools = format!(r#"{{"messages":[{MESSAGE}],"chat_template_kwargs":{{"tools":["#);
    let video =
        r#"{"messages":[{"role":"user","content":[{"type":"video_url","video_url":"data:;base64,"#;
    for (route, before, repeated, after, status, words) in [
        (
            COMPLETION,
            r#"{"prompt":["#,
            "1,",
            "1]}",
            400,
            "maximum context length",
        ),
        (
            COMPLETION,
            r#"{"prompt":[["#,
            "1,",
            "1]]}",
            400,
            "maximum context length",
        ),
        (
            COMPLETION,
            r#"{"prompt":["#,
            "[1],",
            "[1]]}",
            400,
            "several requests",
        ),
        (
            COMPLETION,
            r#"{"prompt":""#,
            "a ",
            r#""}"#,
            400,
            "maximum context length",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"metadata":["#,
            "[1],",
            "1]}",
            200,
            "Simulated",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"user":""#,
            "u",
            r#""}"#,
            200,
            "Simulated",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"stop":["#,
            r#""a","#,
            "1]}",
            400,
            "stop: ",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"logit_bias":{"#,
            r#""1":1,"#,
            r#""1":1}}"#,
            400,
            "logit_bias",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"other":["#,
            "{},",
            "1]}",
            400,
            "other: ",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"seed":""#,
            "\x7f",
            r#""}"#,
            400,
            "seed: ",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],""#,
            "k",
            r#"":1}"#,
            400,
            "not supported",
        ),
        (
            COMPLETION,
            r#"{"prompt":[1],"n":{"$serde_json::private::RawValue":"["#,
            "1,",
            r#"1]"}}"#,
            400,
            "n: ",
        ),
        (COMPLETION, r#"""#, "\x7f", r#"""#, 400, "JSON object"),
        (
            CHAT,
            r#"{"messages":["#,
            &format!("{MESSAGE},"),
            "1]}",
            400,
            "messages: ",
        ),
        (
            CHAT,
            &chat_with_tools,
            "1,",
            "1]}}",
            400,
            "chat_template_kwargs: ",
        ),
        (
            CHAT,
            &long_variable,
            "e",
            r#""}}"#,
            400,
            "far over the context",
        ),
        (CHAT, video, ",", r#""}]}]}"#, 400, "damaged"),
    ] {
        let server = Server::start(&options);
        let at_start = server.peak_resident_kib();
        let body = [before, &repeated.repeat(SIZE / repeated.len()), after].concat();
        let answer = finish(server.open(route, KEY, body.len(), &body));
        assert!(answer.1.len() < 5000, "{before}");
        assert!(
            answer.0 == status && answer.1.contains(words),
            "{before}: {answer:?}"
        );
        let grown_kib = server.peak_resident_kib() - at_start;
        assert!(
            grown_kib < MAX_MULTIPLE * (SIZE as u64 >> 10),
            "{before}: {grown_kib} KiB"
        );
    }
}

#[test]
fn long_prompts_that_fit_are_served_whole() {
    let folder = checkpoint_with_tokenizer();
    let model = folder.path().display();
    let server = Server::start(&format!(
        "--simulated --model {model} --max-model-len 262144"
    ));
    let messages =
        vec![json!({"role": "user", "content": [{"type": "text", "text": "a"}]}); 20_000];
    for (mut body, tokens) in [
        (json!({"prompt": "ab ".repeat(50_000)}), 150_000),
        (
            json!({"prompt": [vec![1; 150_000]], "messages": null}),
            150_000,
        ),
        (
            json!({"messages": messages, "prompt": null}),
            20_000 * "user: a".len(),
        ),
    ] {
        body["max_tokens"] = 1.into();
        let route = if body["messages"].is_null() {
            COMPLETION
        } else {
            CHAT
        };
        let body = body.to_string();
        let answer = finish(server.open(route, KEY, body.len(), &body)).1;
        assert!(
            answer.contains(&format!("\"prompt_tokens\":{tokens},")),
            "{answer}"
        );
    }
}

/// It takes minutes to decode, and only then would its last frame be found to be damaged.
fn long_video() -> Value {
    let mut file = Cursor::new(Vec::new());
    let encoder =
        PngEncoder::new_with_quality(&mut file, CompressionType::Best, FilterType::NoFilter);
    image::GrayImage::new(2000, 2000)
        .write_with_encoder(encoder)
        .unwrap();
    let file = file.into_inner();
    let mut frames = vec![data_url(&file); 699];
    frames.push(data_url(&file[..200]));
    json!({"messages": [{"role": "user", "content": [{"type": "video", "video": frames}]}], "max_tokens": 1})
}

fn server_of_videos() -> Server {
    Server::start("--simulated --set engine.language_model_only=false")
}

/// Sends more videos than are decoded at once.
fn begin_videos(server: &Server) -> Vec<TcpStream> {
    let video = long_video();
    (0..10).map(|_| server.begin(&video)).collect()
}

#[test]
fn a_time_out_ends_the_decoding_of_a_video() {
    let mut video = long_video();
    video["timeout"] = 0.3.into();
    let (status, answer) = server_of_videos().post(&video);
    assert_eq!(status, 408, "{answer}");
}

#[test]
fn text_does_not_wait_for_videos_and_a_hang_up_ends_their_decoding() {
    let server = server_of_videos();
    let videos = begin_videos(&server);
    for metadata in [String::new(), "m".repeat(1 << 20)] {
        let text = json!({"prompt": [1], "max_tokens": 1, "metadata": metadata});
        assert_eq!(server.post(&text).0, 200);
    }
    for mut video in videos {
        video.set_nonblocking(true).unwrap();
        assert_eq!(
            video.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
    }
    let mut looks = 0..600;
    while !server.is_asleep() {
        assert!(looks.next().is_some(), "the server is still decoding");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_second_signal_does_not_wait_for_videos() {
    let mut server = server_of_videos();
    let _videos = begin_videos(&server);
    assert_eq!(server.post(&json!({"prompt": [1], "max_tokens": 1})).0, 200);
    server.stop_by_two_signals();
}

/// The tower would take minutes over this image.
#[test]
fn a_second_signal_does_not_wait_for_a_step() {
    let folder = checkpoint_with_tokenizer();
    let model = folder.path().display();
    let mut server = Server::start(&format!("--model {model} --max-model-len 20000"));
    let mut file = Cursor::new(Vec::new());
    image::GrayImage::new(4096, 4096)
        .write_to(&mut file, image::ImageFormat::Png)
        .unwrap();
    let image = json!({"type": "image_url", "image_url": data_url(file.get_ref())});
    let _client = server.begin(&json!({"messages": [{"role": "user", "content": [image]}]}));
    // The gauges are set when the engine's thread next wakes, which a request that is refused makes it do.
    wait_until(|| {
        server.post(&json!({"prompt": []}));
        server.metric("num_requests_running") == 1.0
    });
    server.stop_by_two_signals();
}

fn server_under(ulimit: &str) -> Server {
    let mut shell = Command::new("bash");
    let script = format!("ulimit {ulimit}; exec \"$0\" \"$@\"");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_twinfer")]);
    Server::start_program(shell, "llama8b-h100 --simulated")
}

fn idle_connections(server: &Server) -> Vec<TcpStream> {
    let connect = |_| TcpStream::connect(&server.address).unwrap();
    (0..100).map(connect).collect()
}

#[test]
fn the_soft_limit_on_files_is_raised() {
    let server = server_under("-S -n 64");
    let _idle = idle_connections(&server);
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", server.child.id())).unwrap();
    let line = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max open files"));
    let soft: u64 = line
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(soft > 100, "{soft}");
    assert_eq!(finish(server.open("GET /health", "", 0, "")).0, 200);
}

#[test]
fn a_server_that_runs_out_of_files_says_so_and_recovers() {
    let mut server = server_under("-n 64");
    let idle = idle_connections(&server);
    let warning = server.log.next().unwrap().unwrap();
    assert!(warning.contains("cannot accept a connection"), "{warning}");
    drop(idle);
    assert_eq!(finish(server.open("GET /health", "", 0, "")).0, 200);
}

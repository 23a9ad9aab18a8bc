//! GGUF files as models.

use std::fs;

use serde_json::json;

use super::real::checkpoint;
use super::serve::{KEY, Server, finish};
use super::*;

/// The magic, the version, and the counts of tensors and of keys.
const HEADER_BYTES: usize = 24;
const ALIGNMENT: usize = 32;
const TEMPLATE: &str =
    "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}";

fn dense() -> String {
    format!("{}/model.gguf", checkpoint("gguf-dense"))
}

fn part(number: u32) -> String {
    format!(
        "{}/model-0000{number}-of-00003.gguf",
        checkpoint("gguf-moe")
    )
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// GGUF's number for the type of a value, and its bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(string) => (8, text(string)),
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Array(items) => {
            let mut bytes = encoded(&items[0]).0.to_le_bytes().to_vec();
            bytes.extend((items.len() as u64).to_le_bytes());
            bytes.extend(items.iter().flat_map(|item| encoded(item).1));
            (9, bytes)
        }
        number => (4, (number.as_u64().unwrap() as u32).to_le_bytes().into()),
    }
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

/// The dense file with these keys. One that it has already is renamed.
fn with_keys(keys: &Value) -> Vec<u8> {
    let mut file = fs::read(dense()).unwrap();
    let mut added = Vec::new();
    let mut add = |key: &str, value: &Value| {
        let (kind, bytes) = encoded(value);
        added.extend([text(key), kind.to_le_bytes().into(), bytes].concat());
        added.len()
    };
    let keys = keys.as_object().unwrap();
    for (key, value) in keys {
        if let Some(at) = find(&file, &text(key)) {
            file[at + text(key).len() - 1] = b'0';
        }
        add(key, value);
    }
    let length = add("a", &json!(""));
    let entry_bytes = text("b").len() + size_of::<u32>() + text("").len();
    let padding = (length + entry_bytes).next_multiple_of(ALIGNMENT) - length - entry_bytes;
    add("b", &json!(" ".repeat(padding)));
    file[HEADER_BYTES - size_of::<u64>()] += keys.len() as u8 + 2;
    file.splice(HEADER_BYTES..HEADER_BYTES, added);
    file
}

/// Tokens 0 to 255 are the bytes, as GPT-2 spells them. Then come four merges, and three added tokens.
fn tokenizer_keys(split: &str) -> Value {
    let is_printable = |byte: &u32| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    let spelling = |byte: u32| match is_printable(&byte) {
        true => byte,
        false => 256 + (0..byte).filter(|other| !is_printable(other)).count() as u32,
    };
    let bytes = (0..256).map(|byte| char::from_u32(spelling(byte)).unwrap().to_string());
    let more = [
        "hi",
        "Ġhi",
        "12",
        "iÌ",
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
    ];
    let tokens = Vec::from_iter(bytes.chain(more.map(String::from)));
    let types = [vec![1; 260], vec![3, 3, 4]].concat();
    json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": split,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": ["i Ì", "h i", "Ġ hi", "1 2"],
        "tokenizer.ggml.bos_token_id": 260,
        "tokenizer.ggml.eos_token_id": 261,
        "tokenizer.chat_template": TEMPLATE,
    })
}

fn prompt_ids(model: &str, prompt: &str, flags: &[&str]) -> Value {
    let line = [
        "generate",
        "--model",
        model,
        "--max-tokens",
        "1",
        "--prompt",
        prompt,
    ];
    let answer = twinfer::App::new().call(line.iter().chain(flags).copied());
    answer.unwrap()["prompt_token_ids"].take()
}

/// The accent after the last `i` is a mark, and has no composed form.
#[test]
fn each_word_split_gives_its_own_tokens() {
    let folder = TempDir::new().unwrap();
    for (split, expected) in [
        ("qwen2", json!([257, 49, 50, 262, 105, 204, 178, 195, 169])),
        ("qwen35", json!([257, 49, 50, 262, 259, 178, 195, 169])),
        (
            "smollm",
            json!([257, 49, 50, 262, 105, 204, 178, 101, 204, 129]),
        ),
        (
            "gpt-2",
            json!([257, 258, 262, 105, 204, 178, 101, 204, 129]),
        ),
        (
            "llama-bpe",
            json!([260, 257, 258, 262, 105, 204, 178, 101, 204, 129]),
        ),
    ] {
        let model = write(&folder, "m.gguf", with_keys(&tokenizer_keys(split)));
        let prompt = " hi12<think>i\u{332}e\u{301}";
        assert_eq!(prompt_ids(&model, prompt, &[]), expected, "{split}");
    }
}

/// The file's name need not say what it is.
#[test]
fn one_file_answers_chats_with_its_own_template() {
    let folder = TempDir::new().unwrap();
    let model = write(
        &folder,
        "sha256-0a1b",
        with_keys(&tokenizer_keys("llama-bpe")),
    );
    assert_eq!(
        prompt_ids(&model, "hi", &["--chat"]),
        json!([260, 256, 261])
    );

    for twin in ["", "--simulated"] {
        let server = Server::start(&format!("--model {model} {twin}"));
        let chat = json!({"messages": [{"role": "user", "content": "hi hi"}], "max_tokens": 3})
            .to_string();
        let (status, body) =
            finish(server.open("POST /v1/chat/completions", KEY, chat.len(), &chat));
        assert_eq!(status, 200, "{body}");
        let answer: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(answer["usage"]["prompt_tokens"], 4);
    }
}

#[test]
fn the_plan_has_the_files_bytes_and_any_part_names_a_split_model() {
    let plan = |model: &str| {
        let settings = format!("model.name={model} engine.num_speculative_tokens=1");
        json(&format!("plan llama8b-h100 {}", set(&settings)))["weights_bytes"].take()
    };
    let size = |path: &str| fs::metadata(path).unwrap().len() as f64;
    // The plan leaves the headers out, and counts 16 bits for what the files have in 32.
    assert_near(&plan(&dense()), 0.98 * size(&dense()), 0.02);
    assert_near(
        &plan(&part(1)),
        0.96 * (size(&part(2)) + size(&part(3))),
        0.03,
    );
    assert_eq!(plan(&part(1)), plan(&part(3)));

    let folder = TempDir::new().unwrap();
    let link = folder.path().join("current.gguf");
    std::os::unix::fs::symlink(part(1), &link).unwrap();
    assert_eq!(plan(link.to_str().unwrap()), plan(&part(1)));
}

#[test]
fn both_twins_take_a_gguf_file() {
    let settings = format!(
        "model.name={} hardware.gpu=h100 workload.num_prompts=3 workload.input_len=20 workload.output_len=4",
        part(1)
    );
    let both = json(&format!("compare {}", set(&settings)));
    assert_eq!(both["decisions_identical"], true);
    assert_eq!(both["measured"]["total_output_tokens"], 12);
    assert_eq!(both["simulated"]["total_output_tokens"], 12);
}

#[track_caller]
fn assert_file_refused(content: impl AsRef<[u8]>, words: &[&str]) {
    let folder = TempDir::new().unwrap();
    let model = write(&folder, "model.GGUF", content);
    assert_refused(&format!("generate --model {model} --token-ids 1"), words);
}

#[test]
fn what_is_not_read_is_refused_by_name() {
    let refused = |keys: Value, words: &[&str]| assert_file_refused(with_keys(&keys), words);
    refused(
        json!({"tokenizer.ggml.model": "llama"}),
        &["model.GGUF", "SentencePiece"],
    );
    refused(
        json!({"general.architecture": "clip"}),
        &["vision file", "mmproj"],
    );
    refused(
        json!({"general.architecture": "gemma3"}),
        &["`gemma3`", "qwen35moe"],
    );
    refused(json!({"general.type": "adapter"}), &["`adapter`"]);
    refused(tokenizer_keys("tekken"), &["`tekken`", "qwen2"]);
    refused(json!({"qwen35.block_count": 9}), &["no tensor `blk."]);
    refused(
        json!({"qwen35.feed_forward_length": 512}),
        &["blk.0.ffn_gate.weight", "[256, 256]"],
    );

    const Q3_K: u8 = 11;
    let mut file = fs::read(dense()).unwrap();
    let name = text("blk.0.ssm_out.weight");
    let two_dimensions = size_of::<u32>() + 2 * size_of::<u64>();
    let type_at = find(&file, &name).unwrap() + name.len() + two_dimensions;
    file[type_at] = Q3_K;
    assert_file_refused(file, &["blk.0.ssm_out.weight", "Q3_K", "Q4_K"]);

    let folder = checkpoint("gguf-dense");
    assert_refused(
        &format!("generate --model {folder} --token-ids 1"),
        &["name the file itself", "model.gguf"],
    );
    for missing in ["models/missing.gguf", "someone/Model-GGUF:Q4_K_M"] {
        let generate = format!("generate --model {missing} --token-ids 1");
        assert_refused(&generate, &["no file", "download it"]);
    }
}

#[test]
fn a_cut_file_or_a_missing_part_is_named() {
    let file = fs::read(dense()).unwrap();
    for length in [0, 10, 500, 3000, file.len() / 2, file.len() - 1] {
        assert_file_refused(&file[..length], &["model.GGUF", "truncated", "fetch"]);
    }
    assert_file_refused(
        "version https://git-lfs.github.com/spec/v1\n",
        &["not a GGUF file"],
    );
    assert_file_refused(
        fs::read(part(2)).unwrap(),
        &["one of 3 parts", "-00002-of-00003"],
    );

    let folder = TempDir::new().unwrap();
    let first = write(&folder, "m-00001-of-00003.gguf", fs::read(part(1)).unwrap());
    write(&folder, "m-00002-of-00003.gguf", fs::read(part(2)).unwrap());
    let plan = format!("plan llama8b-h100 --set model.name={first}");
    assert_refused(&plan, &["m-00003-of-00003.gguf"]);
    write(&folder, "m-00003-of-00003.gguf", fs::read(part(2)).unwrap());
    assert_refused(&plan, &["m-00003-of-00003.gguf", "not part 3 of 3"]);
}

/// A panic would fail the test.
#[test]
fn no_damaged_byte_of_the_header_is_more_than_an_error() {
    const HEADER_AND_TENSOR_LIST: usize = 3500;
    let folder = TempDir::new().unwrap();
    let whole = fs::read(dense()).unwrap();
    let mut refused = 0;
    for at in (0..HEADER_AND_TENSOR_LIST).step_by(3) {
        let mut file = whole.clone();
        file[at] ^= [0x01, 0x20, 0xff][at / 3 % 3];
        let model = write(&folder, "m.gguf", file);
        let answer = twinfer::App::new().call([
            "generate",
            "--model",
            &model,
            "--token-ids",
            "1",
            "--max-tokens",
            "1",
        ]);
        refused += usize::from(answer.is_err());
    }
    assert!(refused > HEADER_AND_TENSOR_LIST / 6, "{refused}");
}

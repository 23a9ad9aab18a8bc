//! Log probabilities, several choices, and the other parameters of a completion.

use serde_json::json;

use super::real::checkpoint;
use super::serve::{Server, chunks, finish};
use super::serve_limits::checkpoint_with_tokenizer;
use super::*;

fn list(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is no list"))
}

/// As lm-eval asks for them. With a prefill worker, the prompt is scored there.
#[test]
fn an_echoed_prompt_has_the_log_probabilities_of_transformers() {
    let expected = read_json(checkpoint("qwen3/logprobs.json"));
    let prompt = read_json(checkpoint("qwen3/expected.json"))["cases"][2]["input_ids"].take();
    let split = set("prefill.replicas=1 decode.replicas=1");
    for options in ["--max-num-batched-tokens 48", &split] {
        let server = Server::of("qwen3", options);
        let mut body = json!({"prompt": [list(&prompt)[..5], prompt], "echo": true, "logprobs": 1, "max_tokens": 3, "temperature": 0});
        let response = server.post(&body).1;
        let logprobs = &response["choices"][1]["logprobs"];
        assert_eq!(list(&logprobs["tokens"]).len(), 203);
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        let mut text = logprobs["tokens"][0].as_str().unwrap().to_owned();
        for position in 1..203 {
            let top = logprobs["top_logprobs"][position].as_object().unwrap();
            let token = logprobs["tokens"][position].as_str().unwrap();
            let likeliest = top.values().map(number).fold(f64::MIN, f64::max);
            assert!((likeliest - number(&expected["likeliest"][position - 1])).abs() < 1e-3);
            assert!((number(&top[token]) - number(&expected["chosen"][position - 1])).abs() < 1e-3);
            assert_eq!(top[token], logprobs["token_logprobs"][position]);
            assert_eq!(logprobs["text_offset"][position], text.len());
            text += token;
        }
        assert_eq!(response["choices"][1]["text"], text);

        body["max_tokens"] = 0.into();
        body["prompt_logprobs"] = 0.into();
        let scored = server.post(&body).1;
        let short = &scored["choices"][0];
        assert_eq!(list(&short["logprobs"]["tokens"]).len(), 5);
        assert_eq!(
            short["prompt_logprobs"][4][prompt[4].to_string()]["logprob"],
            short["logprobs"]["token_logprobs"][4]
        );
        assert_eq!(
            [
                &scored["usage"]["prompt_tokens"],
                &scored["usage"]["completion_tokens"]
            ],
            [205, 0]
        );
    }
}

#[test]
fn a_chats_log_probabilities_are_the_same_whole_and_streamed() {
    let folder = checkpoint_with_tokenizer();
    let server = Server::start(&format!(
        "--model {} --dtype float32",
        folder.path().display()
    ));
    let mut body = json!({
        "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0,
        "logprobs": true, "top_logprobs": 3, "logit_bias": {"65": 1000},
    });
    let whole = server.post(&body).1["choices"][0]["logprobs"]["content"].take();
    assert_eq!(list(&whole).len(), 4);
    for position in list(&whole) {
        let top: Vec<f64> = list(&position["top_logprobs"])
            .iter()
            .map(|token| number(&token["logprob"]))
            .collect();
        assert!(top.len() == 3 && top.is_sorted_by(|a, b| a >= b));
        // They are the model's own, from before the bias.
        assert!(number(&position["logprob"]) < -0.1);
        assert_eq!(position["bytes"].as_array().unwrap().last().unwrap(), 65);
    }
    body["stream"] = true.into();
    let streamed = chunks(server.begin(&body));
    let pieces = streamed
        .iter()
        .flat_map(|chunk| list(&chunk["choices"][0]["logprobs"]["content"]));
    assert_eq!(Value::from_iter(pieces.cloned()), whole);
}

#[test]
fn a_whole_response_has_a_bound_on_its_log_probabilities() {
    let server = Server::of("qwen3", "");
    let (status, response) =
        server.post(&json!({"prompt": [1], "n": 128, "logprobs": 20, "max_tokens": 400}));
    assert_eq!(
        (status, &response["error"]["param"]),
        (400, &json!("logprobs"))
    );
}

#[test]
fn each_choice_of_each_prompt_is_a_request_of_its_own() {
    let server = Server::of("qwen3", "--max-requests 6");
    let mut body = json!({"prompt": [[1, 2], [3]], "n": 3, "seed": 5, "max_tokens": 8});
    let response = server.post(&body).1;
    assert_eq!(
        [
            &response["usage"]["prompt_tokens"],
            &response["usage"]["completion_tokens"]
        ],
        [3, 48]
    );
    body["stream"] = true.into();
    body["stream_options"] = json!({"include_usage": true});
    let streamed = chunks(server.begin(&body));
    assert_eq!(streamed.last().unwrap()["usage"], response["usage"]);
    for (index, choice) in list(&response["choices"]).iter().enumerate() {
        let alone =
            json!({"prompt": body["prompt"][index / 3], "seed": 5 + index % 3, "max_tokens": 8});
        assert_eq!(choice["text"], server.post(&alone).1["choices"][0]["text"]);
        let pieces = streamed
            .iter()
            .map(|chunk| &chunk["choices"][0])
            .filter(|piece| piece["index"] == index);
        assert_eq!(
            choice["text"],
            String::from_iter(pieces.map(|piece| piece["text"].as_str().unwrap()))
        );
    }

    assert_eq!(server.post(&json!({"prompt": [1], "n": 7})).0, 400);
    let endless = server.begin(&json!({"prompt": [1], "n": 4, "max_tokens": 4000, "stream": true}));
    server.wait_for("num_requests_running", 4.0);
    assert_eq!(server.post(&json!({"prompt": [1], "n": 3})).0, 429);
    drop(endless);
    server.wait_for("num_requests_running", 0.0);
    assert!(server.metric("generation_tokens_total") < 12_000.0);
}

#[test]
fn only_requests_with_the_same_salt_share_blocks() {
    for server in [
        Server::of("qwen3", ""),
        Server::start("llama8b-h100 --simulated"),
    ] {
        let hits = [None, Some("a"), Some("b"), Some("a"), None].map(|salt| {
            let (_, response) =
                server.post(&json!({"prompt": vec![7; 70], "max_tokens": 1, "cache_salt": salt}));
            number(&response["usage"]["prompt_tokens_details"]["cached_tokens"]) > 0.0
        });
        assert_eq!(hits, [false, false, false, true, true]);
    }
}

#[test]
fn min_tokens_outlasts_a_stop_string() {
    let server = Server::of("qwen3", "");
    let body = json!({"prompt": [1], "logit_bias": {"9": 100}, "stop": "9", "min_tokens": 2, "include_stop_str_in_output": true});
    assert_eq!(server.post(&body).1["choices"][0]["text"], " 9 9 9");
}

#[test]
fn what_cannot_change_the_answer_is_accepted_and_the_rest_is_checked() {
    let server = Server::start(
        "llama8b-h100 --simulated --max-model-len 64 --set engine.num_gpu_blocks_override=50",
    );
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let inert = json!({
        "messages": messages, "max_tokens": 1, "store": true, "service_tier": "auto", "metadata": {"a": 1},
        "parallel_tool_calls": true, "tool_choice": "auto", "modalities": ["text"], "best_of": 1, "n": 1.0, "echo": false,
        "prediction": {"type": "content", "content": "a"}, "stream_options": {"include_obfuscation": false},
        "presence_penalty": 1.5, "logprobs": true, "response_format": {"type": "json_object"},
    });
    let (status, response) = server.post(&inert);
    assert_eq!(status, 200, "{response}");

    let overlong = "This model's maximum context length is 64 tokens. However, ";
    for (body, words) in [
        (json!({"prompt": vec![1; 64]}), overlong),
        (json!({"prompt": [1], "max_tokens": 64}), overlong),
        (
            json!({"messages": [{"role": "user", "content": "a".repeat(9999)}]}),
            overlong,
        ),
        (
            json!({"prompt": [1], "best_of": 2}),
            "`best_of` is not supported",
        ),
        (json!({"prompt": [1], "logprobs": 21}), "logprobs must be"),
        (
            json!({"prompt": [1], "presence_penalty": 2.5}),
            "presence_penalty must be",
        ),
        (
            json!({"prompt": [1], "cache_salt": "s".repeat(1025)}),
            "cache_salt: ",
        ),
        (json!({"prompt": [1], "min_p": 2}), "min_p must be"),
        (
            json!({"prompt": [1], "repetition_penalty": 0}),
            "repetition_penalty must be",
        ),
        (
            json!({"prompt": [1], "min_tokens": 17}),
            "min_tokens is over",
        ),
        (
            json!({"prompt": [1], "logit_bias": {"999999": 1}}),
            "vocabulary",
        ),
        (json!({"prompt": [1, "a"]}), "prompt: "),
        (
            json!({"prompt": vec![vec![1; 40]; 20], "n": 128, "prompt_logprobs": 20}),
            "log probabilities",
        ),
        (
            json!({"messages": messages, "top_logprobs": 1}),
            "needs logprobs",
        ),
    ] {
        let (status, response) = server.post(&body);
        let message = response["error"]["message"].as_str().unwrap_or_default();
        assert!(
            status == 400 && message.contains(words),
            "{words}: {response}"
        );
    }
    let metrics = finish(server.open("GET /metrics", "", 0, "")).1;
    let info = r#"vllm:cache_config_info{block_size="64",enable_prefix_caching="True",engine="0",num_gpu_blocks="50"} 1"#;
    assert!(metrics.contains(info), "{metrics}");
}

//! Templates, tool calls, reasoning and structured output, as a chat's client sees them.

use serde_json::json;

use super::scripted_model::{HERMES_CALL, QWEN_CODER_CALL, scripted_model, scripted_model_without};
use super::serve::{KEY, Server, chunks, finish};
use super::serve_limits::{checkpoint_with_tokenizer, copy_of_checkpoint};
use super::*;

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn serve(folder: &TempDir, options: &str) -> Server {
    Server::start(&format!(
        "--model {} --dtype float32 {options}",
        folder.path().display()
    ))
}

fn weather_tool() -> Value {
    let properties = json!({"city": {"enum": ["Paris", "Rome"]}, "days": {"type": "integer", "minimum": 1, "maximum": 3}});
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["city", "days"]});
    json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})
}

fn chat(others: Value) -> Value {
    let mut body =
        json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400, "seed": 1});
    body.as_object_mut()
        .unwrap()
        .extend(others.as_object().unwrap().clone());
    body
}

/// The first choice's message, with its finish reason, and its calls as pairs of a name and arguments. A stream of the
/// same request must add up to it.
#[track_caller]
fn answer(server: &Server, mut body: Value) -> Value {
    let (status, response) = server.post(&body);
    assert_eq!(status, 200, "{response}");
    body["stream"] = true.into();
    let streamed = chunks(server.begin(&body));
    let whole = summary(&[response], "message");
    assert_eq!(summary(&streamed, "delta"), whole);
    whole
}

fn summary(responses: &[Value], key: &str) -> Value {
    let messages = || {
        responses
            .iter()
            .map(|response| &response["choices"][0][key])
    };
    let joined = |name| String::from_iter(messages().filter_map(|message| message[name].as_str()));
    let mut calls: Vec<(Value, String)> = Vec::new();
    for call in messages()
        .filter_map(|message| message["tool_calls"].as_array())
        .flatten()
    {
        if call["id"].is_string() {
            calls.push((call["function"]["name"].clone(), String::new()));
        }
        calls.last_mut().unwrap().1 += call["function"]["arguments"].as_str().unwrap();
    }
    let parsed =
        |(name, arguments): &(Value, String)| json!([name, arguments.parse::<Value>().unwrap()]);
    json!({
        "reasoning": joined("reasoning"),
        "content": joined("content"),
        "calls": Value::from_iter(calls.iter().map(parsed)),
        "finish": responses.last().unwrap()["choices"][0]["finish_reason"],
    })
}

#[test]
fn a_model_reasons_and_calls_a_tool_in_the_form_of_its_template() {
    for form in [HERMES_CALL, QWEN_CODER_CALL] {
        let server = serve(&scripted_model(form), "");
        let reasoning = "The user asks about Paris.";
        let calls = json!([["weather", {"city": "Paris", "days": 2}]]);
        let tools = json!([weather_tool()]);
        assert_eq!(
            answer(&server, chat(json!({"tools": tools}))),
            json!({"reasoning": reasoning, "content": "", "calls": calls, "finish": "tool_calls"})
        );
        let as_text = format!("\n\n<tool_call>{}</tool_call>", form.concat());
        assert_eq!(
            answer(
                &server,
                chat(json!({"tools": tools, "tool_choice": "none", "include_reasoning": false}))
            ),
            json!({"reasoning": "", "content": as_text, "calls": [], "finish": "stop"})
        );
        let unreasoned = answer(
            &server,
            chat(json!({"tools": tools, "reasoning_effort": "none"})),
        );
        assert_eq!(unreasoned["reasoning"], "");

        let mut follow_up = chat(json!({"tools": tools}));
        let call = server.post(&follow_up).1["choices"][0]["message"].take();
        assert!(call["content"].is_null());
        let result =
            json!({"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "sun"});
        follow_up["messages"]
            .as_array_mut()
            .unwrap()
            .extend([call, result]);
        assert_eq!(answer(&server, follow_up)["content"], "It is sunny.");
    }
}

#[test]
fn a_grammar_takes_effect_after_the_reasoning() {
    let server = serve(&scripted_model(QWEN_CODER_CALL), "");
    let choice = answer(
        &server,
        chat(json!({"structured_outputs": {"choice": ["<tool_call>"]}})),
    );
    assert_eq!(
        choice,
        json!({"reasoning": "The user asks about Paris.", "content": "<tool_call>", "calls": [], "finish": "stop"})
    );
    let unclosed =
        json!({"tools": [weather_tool()], "tool_choice": "required", "parallel_tool_calls": false});
    let skipping = serve(&scripted_model_without("</think>", HERMES_CALL), "");
    let call = answer(&skipping, chat(unclosed));
    assert_eq!(call["reasoning"], "The user asks about Paris.\n\n");
    assert_eq!(
        call["calls"],
        json!([["weather", {"city": "Paris", "days": 2}]])
    );

    let json_or_calls = json!({"tools": [weather_tool()], "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}, "parallel_tool_calls": false});
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..12 {
        let mut body = chat(json_or_calls.clone());
        body["seed"] = seed.into();
        let either = answer(&server, body);
        assert_eq!(either["reasoning"], "The user asks about Paris.");
        kinds.insert((
            either["content"].to_string(),
            either["calls"][0][0].to_string(),
        ));
    }
    let expected = [("\"\"", "\"weather\""), ("\"1\"", "null")];
    assert_eq!(
        kinds,
        expected
            .map(|(content, name)| (content.into(), name.into()))
            .into()
    );
}

/// A tiny random model, with a token for each character and a template that teaches no calls.
fn random_model() -> TempDir {
    let folder = checkpoint_with_tokenizer();
    let mut tokenizer = read_json(folder.path().join("tokenizer.json"));
    tokenizer["decoder"] = json!({"type": "Fuse"});
    write(&folder, "tokenizer.json", tokenizer.to_string());
    folder
}

#[test]
fn a_required_call_is_enforced_on_a_model_that_knows_no_tools() {
    let server = serve(&random_model(), "--set engine.num_speculative_tokens=2");
    let tools = json!([weather_tool(), {"type": "function", "function": {"name": "clock"}}]);
    let mut names = std::collections::BTreeSet::new();
    for seed in 0..12 {
        let required = answer(
            &server,
            chat(
                json!({"tools": tools, "tool_choice": "required", "seed": seed, "temperature": 50}),
            ),
        );
        assert_eq!(required["finish"], "tool_calls");
        names.insert(required["calls"][0][0].to_string());
    }
    assert_eq!(names.len(), 2, "{names:?}");

    let named = |name| {
        let choice = json!({"type": "function", "function": {"name": name}});
        answer(
            &server,
            chat(json!({"tools": tools, "tool_choice": choice, "stop": "\""})),
        )
    };
    assert_eq!(
        named("clock"),
        json!({"reasoning": "", "content": "", "calls": [["clock", {}]], "finish": "stop"})
    );
    let arguments = named("weather")["calls"][0][1].take();
    assert!(["Paris", "Rome"].contains(&arguments["city"].as_str().unwrap()));
    assert!((1.0..=3.0).contains(&number(&arguments["days"])));
    assert_eq!(arguments.as_object().unwrap().len(), 2);
}

#[test]
fn every_kind_of_format_holds_its_answers() {
    let server = serve(&random_model(), "--set engine.num_speculative_tokens=2");
    let gbnf = "# Two words.\nroot ::= Word \"\\x2c \" (\n  word-2 | \"\\\"\" )\nWord ::= [a-b] [^\\x00-\\x2c.-\\x7f]{2}\nword-2 ::= [/\\]]";
    for (format, sentences) in [
        (
            json!({"choice": ["a", "b\"", "b\"c"]}),
            &["a", "b\"", "b\"c"][..],
        ),
        (json!({"regex": "^x[12]/\\.$"}), &["x1/.", "x2/."]),
        (
            json!({"json": {"type": "array", "uniqueItems": false, "minItems": 1, "maxItems": 1, "items": {"type": "integer", "minimum": 9007199254740991u64, "maximum": 1e20}}, "disable_any_whitespace": true}),
            &["[9007199254740991]"],
        ),
        (
            json!({"grammar": "start: \"(\" (\"p\" | \"q\") \")\""}),
            &["(p)", "(q)"],
        ),
        (
            json!({"grammar": gbnf}),
            &["a--, /", "a--, ]", "a--, \"", "b--, /", "b--, ]", "b--, \""],
        ),
        (
            json!({"json": r#"{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}"#, "disable_any_whitespace": true}),
            &["[1,1]"],
        ),
        (
            json!({"json": {"type": "string", "format": "own", "maxLength": 0}}),
            &["\"\""],
        ),
    ] {
        let body = json!({"prompt": "a", "structured_outputs": format, "n": 60, "seed": 1, "temperature": 50, "max_tokens": 99});
        let (status, response) = server.post(&body);
        assert_eq!(status, 200, "{response}");
        let choices = response["choices"].as_array().unwrap();
        let texts: std::collections::BTreeSet<&str> = choices
            .iter()
            .map(|choice| choice["text"].as_str().unwrap())
            .collect();
        assert_eq!(texts, sentences.iter().copied().collect(), "{format}");
        assert!(
            choices
                .iter()
                .all(|choice| choice["finish_reason"] == "stop")
        );
    }
}

#[test]
fn a_format_or_a_tool_that_cannot_be_enforced_is_refused_by_name() {
    let server = serve(&random_model(), "");
    let schema = |schema: Value| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let nested =
        |open: &str, close: &str| format!("{}\"a\"{}", open.repeat(50_000), close.repeat(50_000));
    let link = |nth: usize| {
        (
            nth.to_string(),
            json!({"type": "array", "minItems": 1, "items": {"$ref": format!("#/$defs/{}", nth + 1)}}),
        )
    };
    let rules: String = (0..20_000)
        .map(|nth| format!("R{nth}: \"a\" R{}\n", nth + 1))
        .collect();
    for (others, words) in [
        (
            schema(json!({"type": "array", "uniqueItems": true})),
            "uniqueItems",
        ),
        (
            schema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
            "response_format: ",
        ),
        (
            schema(json!({"$ref": format!("http://{}/schema", server.address)})),
            "response_format: ",
        ),
        (
            schema(json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..5000).map(link))})),
            "response_format: ",
        ),
        (json!({"response_format": {"type": "yaml"}}), "json_object"),
        (
            json!({"structured_outputs": {"regex": "("}}),
            "structured_outputs: ",
        ),
        (
            json!({"structured_outputs": {"regex": nested("(", ")")}}),
            "structured_outputs: ",
        ),
        (
            json!({"structured_outputs": {"grammar": format!("start: {}", nested("(", ")"))}}),
            "structured_outputs: ",
        ),
        (
            json!({"structured_outputs": {"grammar": format!("start: R0\n{rules}")}}),
            "structured_outputs: ",
        ),
        (
            json!({"structured_outputs": {"grammar": "root ::= a; b"}}),
            "`;`",
        ),
        (
            json!({"structured_outputs": {"regex": "é"}}),
            "structured_outputs: ",
        ),
        (
            json!({"structured_outputs": {"regex": "aé"}}),
            "cannot be held to its format",
        ),
        (
            json!({"structured_outputs": {"regex": "a", "choice": ["a"]}}),
            "only one of",
        ),
        (json!({"tools": [{"type": "web_search"}]}), "each of tools"),
        (json!({"tool_choice": "required"}), "no tools"),
        (
            json!({"tools": [weather_tool()], "tool_choice": {"function": {"name": "f"}}}),
            "not among tools",
        ),
    ] {
        let (status, response) = server.post(&chat(others.clone()));
        let message = response["error"]["message"].as_str().unwrap_or_default();
        assert!(
            status == 400 && message.contains(words),
            "{:.200}: {response}",
            others.to_string()
        );
    }
}

fn tokenized(server: &Server, route: &str, body: &Value) -> (u16, Value) {
    let body = body.to_string();
    let (status, text) = finish(server.open(&format!("POST /{route}"), KEY, body.len(), body));
    (status, text.parse().unwrap())
}

/// The expected texts are what transformers 5.25 renders.
#[test]
fn a_template_has_what_transformers_adds_to_jinja() {
    let folder = random_model();
    let lines = [
        (
            "{{ data | tojson }}",
            r#"{"z": "<&'", "a": [1e-07, 2.0, {}], "n": null}"#,
        ),
        (
            "{{ data.a | tojson(indent=1) }}",
            "[\n 1e-07,\n 2.0,\n {}\n]",
        ),
        (
            "{{ {'b': '\u{1f600}', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":1,"b":"\ud83d\ude00"}"#,
        ),
        (
            "{{ data }} {{ data.a[0] | string }}",
            r#"{'z': "<&'", 'a': [1e-07, 2.0, {}], 'n': None} 1e-07"#,
        ),
        (
            "{{ [tools is iterable, 'a' is sequence, bos_token is defined] }}",
            "[False, True, False]",
        ),
        (
            "{%- generation -%} {{ messages[1].reasoning_content }} {%- endgeneration %}",
            "Hm.",
        ),
        ("{% if true %}\ra\rb\r\n{% endif %}", "a\nb\n"),
        ("{{ messages[1].content }}!", "It is"),
    ];
    write(
        &folder,
        "chat_template.jinja",
        lines.map(|(line, _)| line).join("|"),
    );
    let server = serve(&folder, "");
    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is", "reasoning": "Hm."}],
        "chat_template_kwargs": {"data": {"z": "<&'", "a": [1e-7, 2.0, {}], "n": null}},
        "continue_final_message": true,
    });
    let (_, counted) = tokenized(&server, "tokenize", &body);
    let (_, text) = tokenized(&server, "detokenize", &json!({"tokens": counted["tokens"]}));
    assert_eq!(
        text["prompt"],
        lines.map(|(_, text)| text).join("|"),
        "{counted}"
    );
    assert_eq!(
        server.post(&body).1["usage"]["prompt_tokens"],
        counted["count"]
    );
    assert_eq!(
        finish(server.open("POST /tokenize", "wrong", 2, "{}")).0,
        401
    );
}

/// With weights or without.
#[test]
fn the_cases_prompts_have_the_tokens_that_transformers_gives_them() {
    for (case, flags, prompt, expected) in [
        ("template-strftime", "--chat", "Hello", 55),
        (
            "tokenizer-truncation",
            "",
            "The first part is kept, and the question is lost?",
            49,
        ),
    ] {
        let folder = copy_of_checkpoint("llama");
        for file in Path::new(CASES)
            .join(case)
            .read_dir()
            .unwrap()
            .map(Result::unwrap)
        {
            std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let line = format!(
            "generate --model {} --max-tokens 1 --json {flags}",
            folder.path().display()
        );
        for _ in 0..2 {
            let output = command(&line).args(["--prompt", prompt]).output().unwrap();
            let generated: Value = serde_json::from_slice(&output.stdout).unwrap();
            assert_eq!(
                generated["prompt_token_ids"].as_array().unwrap().len(),
                expected,
                "{case}"
            );
            _ = std::fs::remove_file(folder.path().join("model.safetensors"));
        }
    }
}

#[track_caller]
fn assert_client_passes(server: &Server, checks: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/check_clients.py");
    let mut python = Command::new("python3");
    python.arg(script).args(checks);
    python.env("OPENAI_BASE_URL", format!("http://{}/v1", server.address));
    assert!(
        python
            .env("OPENAI_API_KEY", KEY)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
#[ignore = "needs Python's openai and jsonschema"]
fn the_openai_client_calls_tools_streams_reasoning_and_gets_valid_json_with_drafts() {
    for form in [HERMES_CALL, QWEN_CODER_CALL] {
        assert_client_passes(
            &serve(&scripted_model(form), ""),
            &["chosen-call", "reasoning"],
        );
    }
    let drafting = "--set engine.num_speculative_tokens=2 --set engine.async_scheduling=true";
    let server = serve(&random_model(), drafting);
    assert_client_passes(&server, &["schemas"]);
    assert!(server.metric("spec_decode_num_drafts_total") > 0.0);
}

#[test]
#[ignore = "downloads SmolLM2, and needs Python's openai and jsonschema"]
fn the_openai_client_gets_calls_and_valid_json_from_smollm2() {
    let server = Server::start(&format!("--model {SMOLLM2}"));
    let digits = json!({"prompt": "a", "structured_outputs": {"regex": "\\d"}, "n": 20, "temperature": 100, "seed": 1});
    assert!(server.post(&digits).1["choices"].to_string().is_ascii());
    assert_client_passes(&server, &["forced-call", "parse", "schemas"]);
}

#[test]
#[ignore = "needs Python's transformers, and the templates of trl in TWINFER_TEMPLATES_DIR"]
fn published_templates_give_the_tokens_that_transformers_gives() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/check_templates.py");
    let templates = std::env::var("TWINFER_TEMPLATES_DIR").expect("TWINFER_TEMPLATES_DIR is set");
    let arguments = [script, env!("CARGO_BIN_EXE_twinfer"), &templates, SMOLLM2];
    assert!(
        Command::new("python3")
            .args(arguments)
            .status()
            .unwrap()
            .success()
    );
}

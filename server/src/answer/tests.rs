use serde_json::json;

use super::*;

/// An answer's reasoning, its content, and the name and arguments of each call.
type Parts = (String, String, Vec<(String, Value)>);

fn read(shape: &AnswerShape, text: &str, piece_len: usize) -> Parts {
    let mut parser = AnswerParser::new(shape);
    let characters: Vec<char> = text.chars().collect();
    let pieces = characters.chunks(piece_len).map(String::from_iter);
    let mut deltas: Vec<AnswerDelta> = pieces.map(|piece| parser.push(&piece, false)).collect();
    deltas.push(parser.push("", true));

    let mut parts = Parts::default();
    let mut calls: Vec<(String, String)> = Vec::new();
    for delta in deltas {
        parts.0 += &delta.reasoning;
        parts.1 += &delta.content;
        for call in delta.calls {
            calls.extend(call.name.map(|name| (name, String::new())));
            assert_eq!(call.index, calls.len() - 1);
            calls[call.index].1 += &call.arguments;
        }
    }
    for (name, arguments) in calls {
        parts
            .2
            .push((name, serde_json::from_str(&arguments).unwrap()));
    }
    parts
}

/// Reads `text` in pieces of every length.
#[track_caller]
fn assert_parts(
    shape: &AnswerShape,
    text: &str,
    [reasoning, content]: [&str; 2],
    calls: &[(&str, Value)],
) {
    let calls = calls
        .iter()
        .map(|(name, arguments)| (name.to_string(), arguments.clone()));
    let expected = (reasoning.into(), content.into(), calls.collect());
    for piece_len in 1..=text.len() {
        assert_eq!(
            read(shape, text, piece_len),
            expected,
            "pieces of {piece_len}"
        );
    }
}

fn shape(reasoning: Reasoning, calls: Calls) -> AnswerShape {
    let has_grammar = matches!(calls, Calls::Forced | Calls::ForcedOrJson);
    AnswerShape {
        reasoning,
        calls_end_reasoning: !has_grammar,
        has_grammar,
        calls,
        allows_several_calls: true,
    }
}

fn with_tools(form: CallForm) -> AnswerShape {
    let parameters = json!({
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "flag": {"type": "boolean"},
            "either": {"type": ["string", "integer"]},
            "level": {"enum": [1, 2]},
            "place": {"$ref": "#/$defs/place"},
            "loop": {"$ref": "#/properties/loop"},
        },
        "$defs": {"place": {"type": "object"}},
    });
    let tool = Tool {
        name: "f".into(),
        parameters,
    };
    shape(Reasoning::Optional, Calls::Tagged(form, [tool].into()))
}

/// The first four have the reasoning that vLLM 0.35's `qwen3` parser gives them.
#[test]
fn reasoning_is_split_as_vllm_splits_it() {
    use Reasoning::{Absent, Opened, Optional};
    for (reasoning, text, expected) in [
        (
            Optional,
            "<think>\né<\n</think>\n\n1 < 2",
            ["\né<\n", "\n\n1 < 2"],
        ),
        (Opened, "a</think>b</think>c<think>", ["a", "bc<think>"]),
        (Opened, "<think>a</thi", ["a</thi", ""]),
        (Opened, "a<tool_call>b", ["a", "<tool_call>b"]),
        (Optional, " <thin", ["", " <thin"]),
        (Optional, "a <think>b</think>", ["", "a <think>b</think>"]),
        (Absent, "<think>a</think>b", ["", "<think>a</think>b"]),
    ] {
        assert_parts(&shape(reasoning, Calls::Nowhere), text, expected, &[]);
    }
    let prompts = [
        "<think>\n",
        "<think>\n\n</think>\n\n",
        "<think>a</think>b assistant\n",
    ];
    assert_eq!(prompts.map(Reasoning::after), [Opened, Absent, Optional]);
}

#[test]
fn hermes_calls_are_found_among_the_text() {
    let mut shape = with_tools(CallForm::Hermes);
    let text = r#"<think>a</think>

Wait. <tool_call>
{"name": "f", "arguments": {"text": "</tool_call></think>é"}}
</tool_call>
<tool_call>{"arguments": "{\"count\": 1}", "name": "g"}</tool_call>
<tool_call>{"name": "h"}"#;
    let calls = [
        ("f", json!({"text": "</tool_call></think>é"})),
        ("g", json!({"count": 1})),
        ("h", json!({})),
    ];
    assert_parts(&shape, text, ["a", "\n\nWait."], &calls);
    shape.allows_several_calls = false;
    assert_parts(&shape, text, ["a", "\n\nWait."], &calls[..1]);
}

#[test]
fn text_that_is_no_call_stays_content() {
    for (form, text) in [
        (CallForm::Hermes, "a \n<tool_cal "),
        (
            CallForm::Hermes,
            r#"<tool_call>{"name": "f", "arguments": {"te"#,
        ),
        (
            CallForm::Hermes,
            r#"<tool_call>{"name": "f", "arguments": 1}</tool_call> b"#,
        ),
        (
            CallForm::QwenCoder,
            "<tool_call>\n<function=f>\n<parameter=text>\nhalf",
        ),
        (CallForm::QwenCoder, "<tool_call>nothing</tool_call>\n"),
    ] {
        assert_parts(&with_tools(form), text, ["", text], &[]);
    }
    let tags = "<tool_call></tool_call>".repeat(50_000);
    assert!(read(&with_tools(CallForm::Hermes), &tags, 11).1 == tags);
    let bad = "<tool_call>{oops}</tool_call>";
    let text = format!(r#"{bad}<tool_call>{{"name": "f"}}</tool_call>"#);
    assert_parts(
        &with_tools(CallForm::Hermes),
        &text,
        ["", bad],
        &[("f", json!({}))],
    );
}

#[test]
fn qwen_coder_values_get_the_types_of_their_schema() {
    for (key, value, expected) in [
        ("text", "007", json!("007")),
        ("text", "12", json!("12")),
        (
            "text",
            "\n  a \"b\" </tool_call>\n",
            json!("\n  a \"b\" </tool_call>\n"),
        ),
        ("text", "None", json!("None")),
        (
            "text",
            "use <parameter=i> or </function>",
            json!("use <parameter=i> or </function>"),
        ),
        ("count", " 12", json!(12)),
        ("count", "many", json!("many")),
        ("ratio", "1", json!(1)),
        ("ratio", "None", json!(null)),
        ("flag", "True", json!(true)),
        ("either", "3", json!(3)),
        ("either", "3.5", json!("3.5")),
        ("level", "2", json!(2)),
        ("place", r#"{"x": [1]}"#, json!({"x": [1]})),
        ("loop", "1", json!("1")),
        ("unknown", "1", json!("1")),
    ] {
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_parts(
            &with_tools(CallForm::QwenCoder),
            &text,
            ["", ""],
            &[("f", json!({key: expected}))],
        );
    }
}

#[test]
fn qwen_coder_calls_may_lack_their_outer_tags_and_the_ends_of_values() {
    let text = "<think>a<tool_call><function=f><parameter=count>1<parameter=text>b</function>\n\
        <tool_call><function=g></function></tool_call>\n<function=h>\n</function>\nDone.";
    let calls = [
        ("f", json!({"count": 1, "text": "b"})),
        ("g", json!({})),
        ("h", json!({})),
    ];
    assert_parts(
        &with_tools(CallForm::QwenCoder),
        text,
        ["a", "\nDone."],
        &calls,
    );
}

#[test]
fn forced_calls_end_where_their_arguments_do() {
    let arguments = json!({"a": {"b": "}\\\"</think>{\"name\": "}});
    let call = |name| {
        format!(
            "<tool_call>\n{}{arguments}}}\n</tool_call>",
            call_opening(name)
        )
    };
    let text = format!("<tool_call></think>{}\n{}", call("f"), call("g\""));
    let calls = [("f", arguments.clone()), ("g\"", arguments.clone())];
    for forced in [Calls::Forced, Calls::ForcedOrJson] {
        assert_parts(
            &shape(Reasoning::Opened, forced),
            &text,
            ["<tool_call>", ""],
            &calls,
        );
    }
    let json = r#"{"name": "f", "arguments": {"a": "<tool_call>"}}"#;
    assert_parts(
        &shape(Reasoning::Absent, Calls::ForcedOrJson),
        json,
        ["", json],
        &[],
    );
}

//! A tool call in the form of Qwen3-Coder and Qwen3.5. Its values have no quotes, so the tool's schema gives their types.
//!
//! ```text
//! <function=f>
//! <parameter=x>
//! 1
//! </parameter>
//! </function>
//! ```

use serde_json::Value;
use serde_json::value::RawValue;

use super::tags::FUNCTION_START;
use super::{Tool, ToolCall};

const FUNCTION_END: &str = "</function>";
const PARAMETER_START: &str = "<parameter=";
const PARAMETER_ON_A_NEW_LINE: &str = "\n<parameter=";
const PARAMETER_END: &str = "</parameter>";
/// How far references and alternatives are followed for a parameter's types. A reference may lead back to itself.
const MAX_SCHEMAS_VISITED: usize = 64;

/// The call that `text` begins with, and the text after it.
pub(super) fn parse<'a>(text: &'a str, tools: &[Tool]) -> Option<(ToolCall, &'a str)> {
    let (name, mut rest) = named_tag(text, FUNCTION_START)?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let schema = tool.map_or(&Value::Null, |tool| &tool.parameters);
    let mut members = Vec::new();
    while let Some((key, after_tag)) = named_tag(rest, PARAMETER_START) {
        let value;
        (value, rest) = split_value(after_tag)?;
        let json = to_json(value, &allowed_types(schema, key));
        members.push(format!("{}: {json}", Value::from(key)));
    }
    let rest = rest.trim_start().strip_prefix(FUNCTION_END)?;
    let call = ToolCall {
        name: name.into(),
        arguments: format!("{{{}}}", members.join(", ")),
    };
    Some((call, rest))
}

/// The name in a tag such as `<function=name>` that `text` begins with, and the text after the tag.
fn named_tag<'a>(text: &'a str, start: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.trim_start().strip_prefix(start)?.split_once('>')?;
    let name = name.trim();
    let is_a_name = !name.is_empty() && !name.contains(['<', '\n']);
    is_a_name.then_some((name, rest))
}

/// A value, and the text after its end tag. If the model has left that out, the next tag ends the value.
fn split_value(text: &str) -> Option<(&str, &str)> {
    // Where values have lines of their own, so have the tags, and one within a line is text.
    let next_tag = if text.starts_with('\n') {
        PARAMETER_ON_A_NEW_LINE
    } else {
        PARAMETER_START
    };
    let before_next = text.split(next_tag).next()?;
    let (value, rest) = if let Some(end) = before_next.find(PARAMETER_END) {
        (&text[..end], &text[end + PARAMETER_END.len()..])
    } else if let Some(end) = before_next.find(FUNCTION_END) {
        text.split_at(end)
    } else {
        text.split_at(before_next.len())
    };
    // The template puts a value on lines of its own.
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some((value.strip_suffix('\n').unwrap_or(value), rest))
}

/// The JSON types that the schema of a tool's arguments allows for one of them. None if it does not say.
fn allowed_types<'a>(root: &'a Value, key: &str) -> Vec<&'a str> {
    let mut types = Vec::new();
    let mut unvisited = vec![&root["properties"][key]];
    for _ in 0..MAX_SCHEMAS_VISITED {
        let Some(schema) = unvisited.pop() else { break };
        let listed = |key| {
            schema
                .get(key)
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
        };
        types.extend(schema["type"].as_str());
        types.extend(listed("type").filter_map(Value::as_str));
        for value in listed("enum").chain(schema.get("const")) {
            types.push(type_of_json(&value.to_string()));
        }
        unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed));
        let pointer = schema["$ref"]
            .as_str()
            .and_then(|uri| uri.strip_prefix('#'));
        unvisited.extend(pointer.and_then(|pointer| root.pointer(pointer)));
    }
    types
}

/// `json` is valid, and has no white space around it.
fn type_of_json(json: &str) -> &'static str {
    match json.as_bytes()[0] {
        b'{' => "object",
        b'[' => "array",
        b'"' => "string",
        b't' | b'f' => "boolean",
        b'n' => "null",
        _ if json.contains(['.', 'e', 'E']) => "number",
        _ => "integer",
    }
}

/// A value is a string if its schema allows that or says nothing, unless it reads as another type that is allowed.
fn to_json(value: &str, types: &[&str]) -> String {
    let may_be_text = types.is_empty() || types.contains(&"string");
    // The template writes these as Python does, and so the model does too.
    let spelt_as_json = match value.trim() {
        "True" => "true",
        "False" => "false",
        "None" if !may_be_text => "null",
        other => other,
    };
    if let Ok(json) = serde_json::from_str::<&RawValue>(spelt_as_json) {
        let is_allowed = match type_of_json(json.get()) {
            "string" => false,
            "integer" => types.contains(&"integer") || types.contains(&"number"),
            other => types.contains(&other),
        };
        if is_allowed || !may_be_text {
            return json.get().into();
        }
    }
    Value::from(value).to_string()
}

//! OpenAI's `response_format`, and vLLM's `structured_outputs`.

use serde_json::{Value, json};

use super::json::ValueBudget;
use super::parameters::Parameters;
use crate::api_error::ApiError;
use crate::format::{Format, JsonFormat, Whitespace};

/// A format, and the parameter that asks for it.
pub(super) struct AskedFormat {
    pub(super) format: Format,
    pub(super) parameter: &'static str,
}

pub(super) fn take_format(parameters: &mut Parameters) -> Result<Option<AskedFormat>, ApiError> {
    let mut take = |parameter, read: fn(Value) -> Result<Option<Format>, String>| {
        let Some(value) = parameters.take_value(parameter) else {
            return Ok(None);
        };
        match read(value) {
            Ok(format) => Ok(format.map(|format| AskedFormat { format, parameter })),
            Err(problem) => Err(ApiError::of_param(parameter, problem)),
        }
    };
    let of_openai = take("response_format", read_response_format)?;
    let of_vllm = take("structured_outputs", read_structured_outputs)?;
    if of_openai.is_some() && of_vllm.is_some() {
        let problem = "response_format asks for a format too; give one of the two";
        return Err(ApiError::of_param("structured_outputs", problem));
    }
    Ok(of_openai.or(of_vllm))
}

fn read_response_format(mut value: Value) -> Result<Option<Format>, String> {
    let schema = match value["type"].as_str() {
        Some("text") => return Ok(None),
        Some("json_object") => any_object(),
        Some("json_schema") => match value.pointer_mut("/json_schema/schema") {
            Some(schema) => read_schema(schema.take())?,
            None => return Err("json_schema has no `schema`".into()),
        },
        _ => return Err("its type must be text, json_object or json_schema".into()),
    };
    Ok(Some(Format::Json(JsonFormat::new(schema))))
}

fn read_structured_outputs(value: Value) -> Result<Option<Format>, String> {
    let Value::Object(keys) = value else {
        return Err("it must be an object".into());
    };
    let mut formats = Vec::new();
    let mut whitespace = Whitespace::default();
    for (key, value) in keys {
        match (key.as_str(), value) {
            (_, Value::Null | Value::Bool(false)) => {}
            ("json", schema) => formats.push(Format::Json(JsonFormat::new(read_schema(schema)?))),
            ("json_object", Value::Bool(true)) => {
                formats.push(Format::Json(JsonFormat::new(any_object())))
            }
            ("regex", Value::String(pattern)) => formats.push(Format::Regex(pattern)),
            ("grammar", Value::String(grammar)) => formats.push(Format::Grammar(grammar)),
            ("choice", choices) => formats.push(read_choices(choices)?),
            ("disable_any_whitespace", Value::Bool(true)) => whitespace = Whitespace::None,
            ("whitespace_pattern", Value::String(pattern)) => {
                whitespace = Whitespace::Pattern(pattern)
            }
            _ => {
                return Err(format!(
                    "`{key:.100}` is not supported, or not with this value; give json, json_object, regex, choice or grammar"
                ));
            }
        }
    }
    if formats.len() > 1 {
        return Err("give only one of json, json_object, regex, choice and grammar".into());
    }
    if let Some(Format::Json(json)) = formats.first_mut() {
        json.whitespace = whitespace;
    }
    Ok(formats.pop())
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// A schema may come as the text of its JSON.
fn read_schema(given: Value) -> Result<Value, String> {
    let schema = match given {
        Value::String(text) => {
            let parsed = ValueBudget::new(0).parse(&text);
            parsed.map_err(|error| format!("the schema is not JSON: {error}"))?
        }
        schema => schema,
    };
    match schema {
        Value::Object(_) => Ok(schema),
        Value::Bool(true) => Ok(json!({})),
        _ => Err("the schema must be an object".into()),
    }
}

fn read_choices(given: Value) -> Result<Format, String> {
    match serde_json::from_value::<Vec<String>>(given) {
        Ok(choices) if !choices.is_empty() => Ok(Format::Choice(choices)),
        _ => Err("choice must be a list of one or more strings".into()),
    }
}

//! `tools`, `tool_choice` and `parallel_tool_calls`.

use std::sync::Arc;

use serde_json::Value;

use super::parameters::Parameters;
use crate::answer::Tool;
use crate::api_error::ApiError;

/// What a chat says of tools.
pub(super) struct ToolUse {
    /// Those that the model may call. With a named choice, that one alone.
    pub(super) callable: Arc<[Tool]>,
    pub(super) choice: ToolChoice,
    pub(super) allows_several_calls: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolChoice {
    None,
    Auto,
    Required,
    Named,
}

impl ToolUse {
    /// `definitions` is the request's `tools`, as the template sees it too.
    pub(super) fn take(
        parameters: &mut Parameters,
        definitions: &[Value],
    ) -> Result<Self, ApiError> {
        let tools: Result<Vec<Tool>, _> = definitions.iter().map(read_tool).collect();
        let mut tools =
            tools.map_err(|problem| ApiError::bad_request(problem).for_param("tools"))?;
        let given = parameters.take_value("tool_choice");
        let choice = choose(given.unwrap_or("auto".into()), &mut tools);
        Ok(Self {
            choice: choice
                .map_err(|problem| ApiError::bad_request(problem).for_param("tool_choice"))?,
            callable: tools.into(),
            allows_several_calls: parameters.take_or("parallel_tool_calls", true)?,
        })
    }

    pub(super) fn none() -> Self {
        Self {
            callable: Arc::default(),
            choice: ToolChoice::None,
            allows_several_calls: false,
        }
    }
}

fn read_tool(definition: &Value) -> Result<Tool, String> {
    let function = &definition["function"];
    let is_function = definition["type"].is_null() || definition["type"] == "function";
    let name = function["name"].as_str().filter(|name| !name.is_empty());
    let (true, Some(name)) = (is_function, name) else {
        let shape = r#"{"type": "function", "function": {"name": ..., "parameters": ...}}"#;
        return Err(format!("each of tools must be {shape}"));
    };
    let parameters = &function["parameters"];
    let has_other_type = parameters["type"]
        .as_str()
        .is_some_and(|kind| kind != "object");
    if !(parameters.is_null() || parameters.is_object()) || has_other_type {
        return Err(format!(
            "the parameters of the tool `{name:.100}` must be the JSON schema of an object"
        ));
    }
    Ok(Tool {
        name: name.into(),
        parameters: parameters.clone(),
    })
}

/// Leaves in `tools` those that `choice` allows.
fn choose(choice: Value, tools: &mut Vec<Tool>) -> Result<ToolChoice, String> {
    if let Some(name) = choice["function"]["name"].as_str() {
        tools.retain(|tool| tool.name == name);
        if tools.is_empty() {
            return Err(format!(
                "tool_choice names `{name:.100}`, which is not among tools"
            ));
        }
        return Ok(ToolChoice::Named);
    }
    match choice.as_str() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") if tools.is_empty() => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") if tools.is_empty() => {
            Err("tool_choice is required, but there are no tools".into())
        }
        Some("required") => Ok(ToolChoice::Required),
        _ => {
            let named = r#"{"type": "function", "function": {"name": ...}}"#;
            Err(format!(
                "tool_choice must be none, auto, required or {named}"
            ))
        }
    }
}

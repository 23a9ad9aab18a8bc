//! Changes to a JSON schema before it is enforced. Whatever is valid under the result was valid before.

use serde_json::{Map, Value, json};

use crate::answer::Tool;

/// The keywords of a schema that only lists its properties.
const PLAIN_OBJECT_KEYWORDS: [&str; 8] = [
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$schema",
    "$defs",
    "definitions",
];
/// The keywords whose value is a schema or a list of them, and those that have schemas by name.
const WITH_SCHEMAS: [&str; 6] = [
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
];
const WITH_NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// llguidance refuses a bound that is much larger. It is the largest integer that every reader of JSON keeps whole.
const MAX_BOUND: i64 = (1 << 53) - 1;

/// Arguments are an object. A function that lists its parameters is not called with others, though its schema may allow them.
pub(super) fn of_arguments(tool: &Tool) -> Value {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    if schema.is_empty() || only_lists_properties(&schema) {
        schema.insert("additionalProperties".into(), json!(false));
    }
    schema.insert("type".into(), json!("object"));
    schema.into()
}

fn only_lists_properties(schema: &Map<String, Value>) -> bool {
    let Some(Value::Object(properties)) = schema.get("properties") else {
        return false;
    };
    let is_plain = |key: &String| PLAIN_OBJECT_KEYWORDS.contains(&key.as_str());
    let is_listed = |name: &Value| {
        name.as_str()
            .is_some_and(|name| properties.contains_key(name))
    };
    let required = schema.get("required").and_then(Value::as_array);
    schema.keys().all(is_plain) && required.into_iter().flatten().all(is_listed)
}

/// Schemas that are made from a program's types often have keywords that llguidance refuses, though they forbid next to nothing.
pub(super) fn simplify(schema: &mut Value) {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => {
            for inner in schemas {
                simplify(inner);
            }
            return;
        }
        _ => return,
    };
    keywords.retain(|keyword, value| !forbids_nothing(keyword, value));
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("maximum" | "exclusiveMaximum", bound) if bound.as_f64() > Some(MAX_BOUND as f64) => {
                *bound = MAX_BOUND.into();
            }
            ("minimum" | "exclusiveMinimum", bound)
                if bound
                    .as_f64()
                    .is_some_and(|bound| bound < -MAX_BOUND as f64) =>
            {
                *bound = (-MAX_BOUND).into();
            }
            (keyword, inner) if WITH_SCHEMAS.contains(&keyword) => simplify(inner),
            (keyword, Value::Object(named)) if WITH_NAMED_SCHEMAS.contains(&keyword) => {
                for inner in named.values_mut() {
                    simplify(inner);
                }
            }
            _ => {}
        }
    }
}

fn forbids_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => *value == json!({"type": "string"}),
        _ => false,
    }
}

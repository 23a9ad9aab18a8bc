//! A tool call in the Hermes form, which Qwen2.5 and Qwen3 have too: `{"name": "f", "arguments": {"x": 1}}`.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::ToolCall;

#[derive(Deserialize)]
struct HermesCall<'a> {
    name: String,
    /// The model's own text, so that no number loses digits.
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// The call that `text` begins with, and the text after it.
pub(super) fn parse(text: &str) -> Option<(ToolCall, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let call: HermesCall = values.next()?.ok()?;
    let written = call.arguments.map_or("{}", RawValue::get);
    // A model may imitate OpenAI's API, where the arguments are JSON within a string.
    let arguments = serde_json::from_str(written).unwrap_or_else(|_| written.to_owned());
    let checked: &RawValue = serde_json::from_str(&arguments).ok()?;
    if !checked.get().starts_with('{') {
        return None;
    }
    let name = call.name;
    Some((ToolCall { name, arguments }, &text[values.byte_offset()..]))
}

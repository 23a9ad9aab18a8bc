//! Reading tool calls that a grammar has forced. They cannot be malformed, so their arguments are sent as they come.

use serde_json::Value;

use super::CallDelta;

const BEFORE_NAME: &str = r#"{"name": "#;
const BEFORE_ARGUMENTS: &str = r#", "arguments": "#;

/// What a grammar must force before the arguments of a call. After them it closes the brace.
pub(crate) fn call_opening(name: &str) -> String {
    format!("{BEFORE_NAME}{}{BEFORE_ARGUMENTS}", Value::from(name))
}

#[derive(Default)]
pub(super) struct ForcedCalls {
    /// The text since the previous call's arguments.
    opening: String,
    /// Within a call's arguments.
    arguments: Option<JsonNesting>,
    num_calls: usize,
}

impl ForcedCalls {
    pub(super) fn push(&mut self, text: &str, deltas: &mut Vec<CallDelta>) {
        for character in text.chars() {
            let Some(nesting) = &mut self.arguments else {
                self.opening.push(character);
                deltas.extend(self.begin_call());
                continue;
            };
            if nesting.closes_with(character) {
                self.arguments = None;
            }
            if deltas.is_empty() {
                deltas.push(self.delta(None));
            }
            let latest = deltas.last_mut().expect("there is one now");
            latest.arguments.push(character);
        }
    }

    /// A call's first delta, once its opening is whole.
    fn begin_call(&mut self) -> Option<CallDelta> {
        let up_to_name = self.opening.strip_suffix(BEFORE_ARGUMENTS)?;
        let (_, quoted_name) = up_to_name.split_once(BEFORE_NAME)?;
        let name = serde_json::from_str(quoted_name).ok()?;
        self.opening.clear();
        self.arguments = Some(JsonNesting::default());
        self.num_calls += 1;
        Some(self.delta(Some(name)))
    }

    fn delta(&self, name: Option<String>) -> CallDelta {
        CallDelta {
            index: self.num_calls - 1,
            name,
            arguments: String::new(),
        }
    }
}

/// Follows a valid JSON object to its end.
#[derive(Default)]
struct JsonNesting {
    open_objects: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonNesting {
    /// Takes the object's next character, and says whether that is its last.
    fn closes_with(&mut self, character: char) -> bool {
        if self.is_escaped {
            self.is_escaped = false;
            return false;
        }
        match (character, self.is_in_string) {
            ('"', _) => self.is_in_string = !self.is_in_string,
            ('\\', true) => self.is_escaped = true,
            ('{', false) => self.open_objects += 1,
            ('}', false) => {
                self.open_objects = self.open_objects.saturating_sub(1);
                return self.open_objects == 0;
            }
            _ => {}
        }
        false
    }
}

//! Chat templates, rendered with what transformers adds to Jinja.

mod python_json;
mod python_values;

use std::io::Write;
use std::sync::LazyLock;

use fancy_regex::Regex;
use jiff::ZonedDateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

/// The names under which clients send an earlier answer's reasoning, the one that counts first.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The name in `{% generation %}` or `{% endgeneration %}`, after the rest of the tag's beginning.
static GENERATION_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid")
});

/// A Jinja template that turns messages into a prompt.
pub(crate) struct ChatTemplate {
    source: String,
}

impl ChatTemplate {
    pub(crate) fn new(source: &str) -> Self {
        // `generation` marks the assistant's text for training. For a prompt it is only a scope, as `with` is.
        let source = GENERATION_TAG.replace_all(source, "${1}with${2}");
        Self {
            // Jinja reads every line ending as a line feed.
            source: source.replace("\r\n", "\n").replace('\r', "\n"),
        }
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    /// `variables` are all that the template sees besides the messages.
    pub(crate) fn render(
        &self,
        mut messages: Value,
        mut variables: Map<String, Value>,
        out: &mut dyn Write,
    ) -> Result<(), Error> {
        let objects = messages.as_array_mut().into_iter().flatten();
        for message in objects.filter_map(Value::as_object_mut) {
            message.retain(|_, value| !value.is_null());
            alias_reasoning(message);
        }
        variables.insert("messages".into(), messages);
        let jinja = environment()?;
        let template = jinja.template_from_str(&self.source)?;
        template.render_captured_to(Serde(variables), out).map(drop)
    }
}

/// Templates differ in the name that they read, so transformers gives them the usual two.
fn alias_reasoning(message: &mut Map<String, Value>) {
    let given = REASONING_FIELDS.iter().find_map(|&name| message.get(name));
    if let Some(reasoning) = given.cloned() {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
}

fn environment<'a>() -> Result<Environment<'a>, Error> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()?;
    let mut jinja = Environment::new();
    jinja.set_syntax(syntax);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_values::to_text(value))?));
    jinja.add_filter("string", python_values::to_text);
    jinja.add_test("iterable", python_values::is_iterable);
    jinja.add_test("sequence", python_values::is_sequence);
    jinja.add_filter("tojson", python_json::tojson);
    jinja.add_function("raise_exception", raise_exception);
    jinja.add_function("strftime_now", strftime_now);
    Ok(jinja)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn raise_exception(message: String) -> Result<(), Error> {
    Err(invalid(message))
}

/// The local time, as Python's `datetime.now().strftime` writes it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let as_in_c = Config::new().custom(PosixCustom::new()).lenient(true);
    let now = BrokenDownTime::from(&ZonedDateTime::now());
    now.to_string_with_config(&as_in_c, format).map_err(invalid)
}

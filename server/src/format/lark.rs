//! The grammar of a whole answer in llguidance's Lark: its reasoning, and then its content or its tool calls.

use std::sync::Arc;

use llguidance::JsonCompileOptions;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::{Format, JsonFormat, Whitespace, gbnf};
use crate::answer::tags::{CALL_END, CALL_START, THINK_END, THINK_START};
use crate::answer::{Reasoning, Tool, call_opening};

/// A space, or up to two line breaks and an indent.
const LIMITED_WHITESPACE: &str = r" |\n{1,2}[ \t]{0,40}";
/// Each rule may lead into the next, which takes the compiler's stack.
const MAX_RULES: usize = 2048;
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

/// What a request demands of its answer. With both a format and calls, the answer is either.
pub(crate) struct AnswerGrammar {
    pub(crate) reasoning: Reasoning,
    pub(crate) format: Option<Format>,
    pub(crate) calls: Option<RequiredCalls>,
}

/// Calls in the Hermes form, whatever form the model has, since only JSON can be held to any schema.
pub(crate) struct RequiredCalls {
    pub(crate) tools: Arc<[Tool]>,
    /// Whether the model knows the tags around a call.
    pub(crate) has_tags: bool,
    pub(crate) allows_several: bool,
}

/// Rules, and the grammars that they name with `@`.
#[derive(Default)]
struct LarkBuilder {
    rules: Vec<String>,
    parts: Vec<GrammarWithLexer>,
}

impl AnswerGrammar {
    /// The error says what is wrong with a user's own grammar.
    pub(super) fn build(self) -> Result<TopLevelGrammar, String> {
        let mut lark = LarkBuilder::default();
        let mut alternatives = Vec::new();
        if let Some(format) = self.format {
            alternatives.push(lark.part(content(format)?));
        }
        if let Some(calls) = self.calls {
            alternatives.push(lark.calls(&calls));
        }
        let reasoning = lark.reasoning(self.reasoning);
        let answer = alternatives.join(" | ");
        lark.rules.push(format!("start: {reasoning} ({answer})"));

        let mut grammar = TopLevelGrammar::from_lark(lark.rules.join("\n"));
        grammar.grammars.extend(lark.parts);
        Ok(grammar)
    }
}

/// Each method adds what it needs, and returns an expression for a rule to use.
impl LarkBuilder {
    fn part(&mut self, mut grammar: GrammarWithLexer) -> String {
        let name = format!("part_{}", self.parts.len());
        let reference = format!("@{name}");
        grammar.name = Some(name);
        self.parts.push(grammar);
        reference
    }

    /// The reasoning is free text, and cannot end the answer.
    fn reasoning(&mut self, reasoning: Reasoning) -> String {
        let expression = match reasoning {
            Reasoning::Absent => return String::new(),
            Reasoning::Optional => format!("({} thought)?", literal(THINK_START)),
            Reasoning::Opened => "thought".into(),
        };
        let end = literal(THINK_END);
        self.rules.push(format!("thought[lazy]: /(?s:.*)/ {end}"));
        expression
    }

    fn calls(&mut self, calls: &RequiredCalls) -> String {
        let mut alternatives = Vec::new();
        for tool in calls.tools.iter() {
            let mut opening = call_opening(&tool.name);
            let mut closing = "}".to_owned();
            if calls.has_tags {
                opening = format!("{CALL_START}\n{opening}");
                closing = format!("{closing}\n{CALL_END}");
            }
            let arguments = self.part(json_grammar(JsonFormat::new(arguments_schema(tool))));
            let [opening, closing] = [opening, closing].map(|text| literal(&text));
            alternatives.push(format!("{opening} {arguments} {closing}"));
        }
        self.rules
            .push(format!("call: {}", alternatives.join(" | ")));
        if calls.allows_several {
            return r#"call ("\n" call)*"#.into();
        }
        "call".into()
    }
}

/// Lark's strings are those of JSON.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn content(format: Format) -> Result<GrammarWithLexer, String> {
    Ok(match format {
        Format::Json(json) => json_grammar(json),
        Format::Regex(pattern) => GrammarWithLexer::from_regex(&pattern),
        Format::Choice(choices) => {
            let literals: Vec<String> = choices.iter().map(|choice| literal(choice)).collect();
            GrammarWithLexer::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
        }
        Format::Grammar(text) => users_grammar(text)?,
    })
}

fn users_grammar(mut text: String) -> Result<GrammarWithLexer, String> {
    if gbnf::is_gbnf(&text) {
        text = gbnf::to_lark(&text)?;
    }
    let rules = text.split(['\n', '\r']).filter(|line| line.contains(':'));
    if rules.count() > MAX_RULES {
        return Err(format!("a grammar may have up to {MAX_RULES} rules"));
    }
    Ok(GrammarWithLexer::from_lark(text))
}

/// The schema is an object.
fn json_grammar(
    JsonFormat {
        mut schema,
        whitespace,
    }: JsonFormat,
) -> GrammarWithLexer {
    let whitespace_pattern = match whitespace {
        Whitespace::Limited => Some(LIMITED_WHITESPACE.into()),
        Whitespace::None => None,
        Whitespace::Pattern(pattern) => Some(pattern),
    };
    let options = JsonCompileOptions {
        whitespace_flexible: false,
        whitespace_pattern,
        // What is not enforced then gives a warning, and the compiler decides which of those matter.
        lenient: true,
        ..JsonCompileOptions::default()
    };
    options.apply_to(&mut schema);
    GrammarWithLexer::from_json_schema(schema)
}

/// Arguments are an object. A function that lists its parameters is not called with others, though its schema may allow them.
fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    let properties = &tool.parameters["properties"];
    let is_listed = |name: &Value| {
        name.as_str()
            .is_some_and(|name| properties.get(name).is_some())
    };
    let mut required = tool.parameters["required"].as_array().into_iter().flatten();
    let is_plain = schema
        .keys()
        .all(|key| PLAIN_OBJECT_KEYWORDS.contains(&key.as_str()));
    let lists_parameters = properties.is_object() || schema.is_empty();
    if is_plain && lists_parameters && required.all(is_listed) {
        schema.insert("additionalProperties".into(), json!(false));
    }
    schema.insert("type".into(), json!("object"));
    schema.into()
}

//! The grammar of a whole answer in llguidance's Lark: its reasoning, and then its content or its tool calls.

use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{JsonCompileOptions, regex_to_lark};
use serde_json::Value;

use super::{Format, JsonFormat, Whitespace, gbnf, schema};
use crate::answer::tags::{CALL_END, CALL_START, THINK_END, THINK_START};
use crate::answer::{Reasoning, Tool, call_opening};

/// A space, or up to two line breaks and an indent.
const LIMITED_WHITESPACE: &str = r" |\n{1,2}[ \t]{0,40}";
/// `\d` and `\w`, as in a schema's `pattern`. Whoever asks for a phone number does not mean the digits of every script.
const ASCII_CLASSES: &str = "dw";
/// Each rule may lead into the next, which takes the compiler's stack.
const MAX_RULES: usize = 2048;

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
        let mut answers = Vec::new();
        if let Some(format) = self.format {
            answers.push(lark.part(content(format)?));
        }
        if let Some(calls) = &self.calls {
            answers.push(lark.calls(calls));
        }
        lark.rules.push(format!("answer: {}", answers.join(" | ")));
        let has_tagged_calls = self.calls.is_some_and(|calls| calls.has_tags);
        let start = match self.reasoning {
            Reasoning::Absent => "answer".into(),
            Reasoning::Opened => lark.reasoned_answer(has_tagged_calls),
            Reasoning::Optional => {
                let reasoned = lark.reasoned_answer(has_tagged_calls);
                format!("answer | {} ({reasoned})", literal(THINK_START))
            }
        };
        lark.rules.push(format!("start: {start}"));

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

    /// The reasoning is free text up to its end tag, or up to the tag of a call. No stop token can come within it.
    fn reasoned_answer(&mut self, has_tagged_calls: bool) -> String {
        let up_to = |name, tag| format!("{name}[lazy]: /(?s:.*)/ {}", literal(tag));
        self.rules.push(up_to("up_to_end", THINK_END));
        if !has_tagged_calls {
            return "up_to_end answer".into();
        }
        self.rules.push(up_to("up_to_call", CALL_START));
        "up_to_end answer | up_to_call opened_calls".into()
    }

    /// Adds the rule `opened_calls`, which is what follows the first call's tag.
    fn calls(&mut self, calls: &RequiredCalls) -> String {
        let (start_tag, line_break, end_tag) = if calls.has_tags {
            (literal(CALL_START), "\n", CALL_END)
        } else {
            (String::new(), "", "")
        };
        let mut alternatives = Vec::new();
        for tool in calls.tools.iter() {
            let opening = literal(&format!("{line_break}{}", call_opening(&tool.name)));
            let arguments = self.part(json_grammar(JsonFormat::new(schema::of_arguments(tool))));
            let closing = literal(&format!("}}{line_break}{end_tag}"));
            alternatives.push(format!("{opening} {arguments} {closing}"));
        }
        self.rules
            .push(format!("call: {}", alternatives.join(" | ")));
        if calls.allows_several {
            self.rules
                .push(format!(r#"opened_calls: call ("\n" {start_tag} call)*"#));
        } else {
            self.rules.push("opened_calls: call".into());
        }
        format!("{start_tag} opened_calls")
    }
}

/// Lark's strings are those of JSON.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn content(format: Format) -> Result<GrammarWithLexer, String> {
    Ok(match format {
        Format::Json(json) => json_grammar(json),
        Format::Regex(pattern) => {
            let regex = regex_to_lark(&pattern, ASCII_CLASSES);
            GrammarWithLexer::from_lark(format!("start: /{regex}/"))
        }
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
    schema::simplify(&mut schema);
    options.apply_to(&mut schema);
    GrammarWithLexer::from_json_schema(schema)
}

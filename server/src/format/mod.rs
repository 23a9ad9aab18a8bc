//! Structured output: from what a request says of its answer's form to a grammar for the engine.

mod gbnf;
mod lark;
mod matcher;
mod schema;

pub(crate) use lark::{AnswerGrammar, RequiredCalls};
pub(crate) use matcher::GrammarCompiler;
use serde_json::Value;

/// What the content of an answer must be.
pub(crate) enum Format {
    Json(JsonFormat),
    /// The whole content matches it.
    Regex(String),
    Choice(Vec<String>),
    /// In Lark, or in GBNF.
    Grammar(String),
}

pub(crate) struct JsonFormat {
    pub(crate) schema: Value,
    pub(crate) whitespace: Whitespace,
}

/// What JSON may have between its tokens.
#[derive(Default)]
pub(crate) enum Whitespace {
    /// Enough for any usual layout. Without a limit, a weak model may write white space until its tokens run out.
    #[default]
    Limited,
    None,
    Pattern(String),
}

impl JsonFormat {
    pub(crate) fn new(schema: Value) -> Self {
        Self {
            schema,
            whitespace: Whitespace::default(),
        }
    }
}

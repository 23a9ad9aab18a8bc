//! From the text that a model writes to the parts of a chat's answer: reasoning, content and tool calls.
//!
//! The parts are the same however the text is cut into pieces, so a stream adds up to the whole response.

mod forced_calls;
mod hermes;
mod qwen_coder;
mod reasoning;
mod tagged_calls;
pub(crate) mod tags;

use std::sync::Arc;

use forced_calls::ForcedCalls;
pub(crate) use forced_calls::call_opening;
pub(crate) use reasoning::Reasoning;
use reasoning::ReasoningSplitter;
use serde_json::Value;
pub(crate) use tagged_calls::CallForm;
use tagged_calls::TaggedCalls;

/// A function that the model may call.
#[derive(Clone)]
pub(crate) struct Tool {
    pub(crate) name: String,
    /// The JSON schema of its arguments, or null if it has none.
    pub(crate) parameters: Value,
}

/// What an answer may consist of.
#[derive(Clone)]
pub(crate) struct AnswerShape {
    pub(crate) reasoning: Reasoning,
    pub(crate) calls: Calls,
    /// Whether a call's tag ends the reasoning, as it does unless a grammar allows no call there.
    pub(crate) calls_end_reasoning: bool,
    /// Whether a grammar holds what follows the reasoning, so that tags there are only text.
    pub(crate) has_grammar: bool,
    /// Otherwise calls after the first are dropped, as in vLLM.
    pub(crate) allows_several_calls: bool,
}

impl AnswerShape {
    /// Nothing but content.
    pub(crate) const PLAIN: Self = Self {
        reasoning: Reasoning::Absent,
        calls: Calls::Nowhere,
        calls_end_reasoning: false,
        has_grammar: false,
        allows_several_calls: false,
    };
}

/// Where an answer's tool calls are.
#[derive(Clone)]
pub(crate) enum Calls {
    Nowhere,
    /// Anywhere in the text, in the form that the template teaches.
    Tagged(CallForm, Arc<[Tool]>),
    /// They are the whole answer, in the form that a grammar gives them.
    Forced,
    /// The same if the answer begins with a tag. Otherwise it is JSON.
    ForcedOrJson,
}

/// What a piece of text adds to an answer.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct AnswerDelta {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    pub(crate) calls: Vec<CallDelta>,
}

/// A tool call, or more of its arguments.
#[derive(Debug, PartialEq)]
pub(crate) struct CallDelta {
    /// The call's place among those of the answer.
    pub(crate) index: usize,
    /// Only a call's first delta has this.
    pub(crate) name: Option<String>,
    /// JSON text.
    pub(crate) arguments: String,
}

/// A call that has been read whole.
struct ToolCall {
    name: String,
    arguments: String,
}

/// Reads one answer.
pub(crate) struct AnswerParser {
    reasoning: ReasoningSplitter,
    calls: CallParser,
    allows_several_calls: bool,
}

enum CallParser {
    None,
    Tagged(TaggedCalls),
    Forced(ForcedCalls),
    Undecided,
}

impl AnswerParser {
    pub(crate) fn new(shape: &AnswerShape) -> Self {
        Self {
            reasoning: ReasoningSplitter::new(shape),
            calls: match &shape.calls {
                Calls::Nowhere => CallParser::None,
                Calls::Tagged(form, tools) => {
                    CallParser::Tagged(TaggedCalls::new(*form, tools.clone()))
                }
                Calls::Forced => CallParser::Forced(ForcedCalls::default()),
                Calls::ForcedOrJson => CallParser::Undecided,
            },
            allows_several_calls: shape.allows_several_calls,
        }
    }

    /// Takes the next piece of text. What may be the beginning of a tag is held back, unless the piece is the last.
    pub(crate) fn push(&mut self, text: &str, is_last: bool) -> AnswerDelta {
        let mut delta = AnswerDelta::default();
        let answer = self.reasoning.push(text, is_last, &mut delta.reasoning);
        if matches!(self.calls, CallParser::Undecided) && !answer.is_empty() {
            self.calls = if answer.starts_with('<') {
                CallParser::Forced(ForcedCalls::default())
            } else {
                CallParser::None
            };
        }
        match &mut self.calls {
            CallParser::None | CallParser::Undecided => delta.content = answer,
            CallParser::Tagged(calls) => calls.push(&answer, is_last, &mut delta),
            CallParser::Forced(calls) => calls.push(&answer, &mut delta.calls),
        }
        if !self.allows_several_calls {
            delta.calls.retain(|call| call.index == 0);
        }
        delta
    }
}

#[cfg(test)]
mod tests;

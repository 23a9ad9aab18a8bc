//! From a request's format and tools to the grammar that holds its answer, and to how that answer is read.

use std::sync::Arc;

use twinfer_engine::Grammar;

use super::format::AskedFormat;
use super::prompt::TemplateHints;
use super::tools::{ToolChoice, ToolUse};
use crate::answer::{AnswerShape, Calls, Reasoning};
use crate::api_error::ApiError;
use crate::format::{AnswerGrammar, Format, RequiredCalls};
use crate::model::ServedModel;

pub(super) struct AnswerPlan {
    pub(super) shape: AnswerShape,
    pub(super) grammar: Option<UncompiledGrammar>,
}

pub(crate) struct UncompiledGrammar {
    grammar: AnswerGrammar,
    /// The one that an error names.
    parameter: &'static str,
}

impl UncompiledGrammar {
    /// This can take seconds.
    pub(crate) fn compile(self, model: &ServedModel) -> Result<Arc<dyn Grammar>, ApiError> {
        let compiler = model.grammar_compiler();
        let compiled = compiler.and_then(|compiler| compiler.compile(self.grammar));
        compiled.map_err(|problem| ApiError::of_param(self.parameter, problem))
    }
}

impl AnswerPlan {
    /// For an answer that is all content, as the simulator's placeholder text is, whatever was asked for.
    pub(super) fn plain() -> Self {
        Self {
            shape: AnswerShape::PLAIN,
            grammar: None,
        }
    }

    pub(super) fn new(hints: TemplateHints, tools: &ToolUse, asked: Option<AskedFormat>) -> Self {
        let calls = where_calls_are(hints, tools, asked.as_ref());
        let has_grammar = asked.is_some() || matches!(calls, Calls::Forced);
        let mut reasoning = hints.reasoning;
        // A grammar leaves room for reasoning only if the model has been taught some.
        if has_grammar && reasoning == Reasoning::Optional && !hints.knows_reasoning {
            reasoning = Reasoning::Absent;
        }

        let mut grammar = AnswerGrammar {
            reasoning,
            format: None,
            calls: None,
        };
        let mut parameter = "tools";
        if matches!(calls, Calls::Forced | Calls::ForcedOrJson) {
            grammar.calls = Some(required_calls(hints, tools));
        }
        if let Some(asked) = asked
            && !matches!(calls, Calls::Forced)
        {
            grammar.format = Some(asked.format);
            parameter = asked.parameter;
        }
        let has_tagged_calls = grammar.calls.as_ref().is_some_and(|calls| calls.has_tags);
        Self {
            shape: AnswerShape {
                reasoning,
                calls,
                calls_end_reasoning: !has_grammar || has_tagged_calls,
                has_grammar,
                allows_several_calls: tools.allows_several_calls,
            },
            grammar: has_grammar.then_some(UncompiledGrammar { grammar, parameter }),
        }
    }
}

fn required_calls(hints: TemplateHints, tools: &ToolUse) -> RequiredCalls {
    let knows_calls = hints.call_form.is_some();
    let wants_several = tools.allows_several_calls && tools.choice != ToolChoice::Named;
    RequiredCalls {
        tools: tools.callable.clone(),
        has_tags: knows_calls,
        // A model that was not taught calls would not know when to stop making them.
        allows_several: knows_calls && wants_several,
    }
}

fn where_calls_are(hints: TemplateHints, tools: &ToolUse, asked: Option<&AskedFormat>) -> Calls {
    let asks_for_json = asked.is_some_and(|asked| matches!(asked.format, Format::Json(_)));
    match (tools.choice, hints.call_form) {
        (ToolChoice::Required | ToolChoice::Named, _) => Calls::Forced,
        (ToolChoice::Auto, Some(_)) if asks_for_json => Calls::ForcedOrJson,
        (ToolChoice::Auto, Some(form)) => Calls::Tagged(form, tools.callable.clone()),
        (ToolChoice::Auto, None) | (ToolChoice::None, _) => Calls::Nowhere,
    }
}

//! Splitting reasoning from the answer, by the rules of vLLM's `qwen3` parser.
//!
//! That parser is turned on by a flag, and takes every answer to begin within its reasoning. Here the prompt tells.

use super::AnswerShape;
use super::tags::{CALL_START, THINK_END, THINK_START, take_before};

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reasoning {
    /// The prompt has closed the reasoning, or the model has none.
    Absent,
    /// The model opens it, if it wants to.
    Optional,
    /// The prompt has opened it.
    Opened,
}

impl Reasoning {
    pub(crate) fn after(prompt: &str) -> Self {
        let prompt = prompt.trim_end();
        if prompt.ends_with(THINK_START) {
            Self::Opened
        } else if prompt.ends_with(THINK_END) {
            Self::Absent
        } else {
            Self::Optional
        }
    }
}

pub(super) struct ReasoningSplitter {
    state: State,
    /// The tags that matter within the reasoning.
    tags: &'static [&'static str],
    has_grammar: bool,
    pending: String,
}

#[derive(Clone, Copy)]
enum State {
    BeforeReasoning,
    InReasoning,
    /// A model may close its reasoning twice, and the second tag is dropped.
    AfterReasoning,
    Verbatim,
}

impl ReasoningSplitter {
    pub(super) fn new(shape: &AnswerShape) -> Self {
        Self {
            state: match shape.reasoning {
                Reasoning::Absent => State::Verbatim,
                Reasoning::Optional => State::BeforeReasoning,
                Reasoning::Opened => State::InReasoning,
            },
            tags: if shape.calls_end_reasoning {
                &[THINK_START, THINK_END, CALL_START]
            } else {
                &[THINK_START, THINK_END]
            },
            has_grammar: shape.has_grammar,
            pending: String::new(),
        }
    }

    /// Adds to `reasoning`, and returns the text of the answer.
    pub(super) fn push(&mut self, text: &str, is_last: bool, reasoning: &mut String) -> String {
        self.pending += text;
        if let State::BeforeReasoning = self.state {
            self.look_for_start(is_last);
        }
        if let State::InReasoning = self.state {
            self.read_reasoning(is_last, reasoning);
        }
        match self.state {
            State::BeforeReasoning | State::InReasoning => String::new(),
            State::AfterReasoning => self.take_without_end_tags(is_last),
            State::Verbatim => std::mem::take(&mut self.pending),
        }
    }

    fn look_for_start(&mut self, is_last: bool) {
        let text = self.pending.trim_start();
        if text.starts_with(THINK_START) {
            self.pending = text.into();
            self.state = State::InReasoning;
        } else if is_last || !THINK_START.starts_with(text) {
            self.state = State::Verbatim;
        }
    }

    fn read_reasoning(&mut self, is_last: bool, reasoning: &mut String) {
        let next_state = if self.has_grammar {
            State::Verbatim
        } else {
            State::AfterReasoning
        };
        loop {
            let (text, tag) = take_before(&mut self.pending, self.tags, is_last);
            *reasoning += &text;
            let Some(tag) = tag else { return };
            if tag != CALL_START {
                self.pending.drain(..tag.len());
            }
            if tag != THINK_START {
                self.state = next_state;
                return;
            }
        }
    }

    /// From a tool call on, an end tag may be part of an argument, and is kept.
    fn take_without_end_tags(&mut self, is_last: bool) -> String {
        let mut answer = String::new();
        loop {
            let (text, tag) = take_before(&mut self.pending, &[THINK_END, CALL_START], is_last);
            answer += &text;
            match tag {
                None => return answer,
                Some(THINK_END) => _ = self.pending.drain(..THINK_END.len()),
                Some(_) => {
                    self.state = State::Verbatim;
                    return answer + &std::mem::take(&mut self.pending);
                }
            }
        }
    }
}

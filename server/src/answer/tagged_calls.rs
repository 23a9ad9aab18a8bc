//! Finding the tool calls that a model makes by its own choice.
//!
//! Such a call may be malformed or cut short, so it is sent only once it is whole. Text that turns out to be no call
//! is content, and so is never lost.

use std::sync::Arc;

use super::tags::{CALL_END, CALL_START, FUNCTION_START, take_before};
use super::{AnswerDelta, CallDelta, Tool, ToolCall, hermes, qwen_coder};
use crate::template::ChatTemplate;

/// Each try may read all that is held, so an answer of nothing but tags would take a time that grows with its square.
const MAX_FAILED_TRIES: u32 = 256;

/// How a model writes a call between its tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CallForm {
    /// `{"name": "f", "arguments": {"x": 1}}`
    Hermes,
    /// `<function=f><parameter=x>1</parameter></function>`
    QwenCoder,
}

impl CallForm {
    /// The form that a template teaches, if it is one of these.
    pub(crate) fn of(template: &ChatTemplate) -> Option<Self> {
        if !template.mentions(CALL_START) {
            None
        } else if template.mentions(FUNCTION_START) {
            Some(Self::QwenCoder)
        } else {
            Some(Self::Hermes)
        }
    }

    /// Qwen3-Coder often leaves the outer tag out.
    fn opening_tags(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &[CALL_START],
            Self::QwenCoder => &[CALL_START, FUNCTION_START],
        }
    }
}

pub(super) struct TaggedCalls {
    form: CallForm,
    tools: Arc<[Tool]>,
    pending: String,
    /// Within a call, which `pending` then begins with: how much of it has been searched for the end tag.
    searched: Option<usize>,
    /// White space at the end of the content so far, which is dropped if it only sets calls apart.
    held_space: String,
    num_calls: usize,
    failed_tries: u32,
}

impl TaggedCalls {
    pub(super) fn new(form: CallForm, tools: Arc<[Tool]>) -> Self {
        Self {
            form,
            tools,
            pending: String::new(),
            searched: None,
            held_space: String::new(),
            num_calls: 0,
            failed_tries: 0,
        }
    }

    pub(super) fn push(&mut self, text: &str, is_last: bool, delta: &mut AnswerDelta) {
        self.pending += text;
        while self.find_call(is_last, delta) {
            if !self.close_call(is_last, delta) {
                return;
            }
        }
        if is_last && self.num_calls == 0 {
            delta.content += &self.held_space;
        }
    }

    /// Sends the content before the next call, and says whether one has begun.
    fn find_call(&mut self, is_last: bool, delta: &mut AnswerDelta) -> bool {
        if self.searched.is_none() {
            let (content, tag) = take_before(&mut self.pending, self.form.opening_tags(), is_last);
            self.add_content(&content, delta);
            self.searched = tag.map(str::len);
        }
        self.searched.is_some()
    }

    /// Sends the open call if it is whole, and says whether it has been dealt with.
    fn close_call(&mut self, is_last: bool, delta: &mut AnswerDelta) -> bool {
        // An end tag may lie within an argument, so one that does not complete the call is passed over.
        while self.failed_tries < MAX_FAILED_TRIES
            && let Some(end) = self.next_end_tag()
        {
            if self.send_call(end, delta) {
                return true;
            }
        }
        if !is_last {
            return false;
        }
        if !self.send_call(self.pending.len(), delta) {
            // What follows its opening tag is searched again, since a good call may come after a bad one.
            let len = if self.failed_tries < MAX_FAILED_TRIES {
                "<".len()
            } else {
                self.pending.len()
            };
            let text: String = self.pending.drain(..len).collect();
            self.add_content(&text, delta);
            self.searched = None;
        }
        true
    }

    /// Where the next end tag of the open call ends.
    fn next_end_tag(&mut self) -> Option<usize> {
        let searched = self.searched.as_mut()?;
        let Some(offset) = self.pending[*searched..].find(CALL_END) else {
            let may_begin_one = self.pending.len().saturating_sub(CALL_END.len());
            *searched = self
                .pending
                .floor_char_boundary(may_begin_one)
                .max(*searched);
            return None;
        };
        *searched += offset + CALL_END.len();
        Some(*searched)
    }

    /// Sends the call that `pending` begins with, if it is whole before `end`.
    fn send_call(&mut self, end: usize, delta: &mut AnswerDelta) -> bool {
        let text = &self.pending[..end];
        let body = text.strip_prefix(CALL_START).unwrap_or(text);
        let parsed = match self.form {
            CallForm::Hermes => hermes::parse(body),
            CallForm::QwenCoder => qwen_coder::parse(body, &self.tools),
        };
        let Some((ToolCall { name, arguments }, rest)) = parsed else {
            self.failed_tries += 1;
            return false;
        };
        let rest = rest.trim_start().strip_prefix(CALL_END).unwrap_or(rest);
        self.pending.drain(..end - rest.len());
        self.searched = None;
        self.held_space.clear();
        delta.calls.push(CallDelta {
            index: self.num_calls,
            name: Some(name),
            arguments,
        });
        self.num_calls += 1;
        true
    }

    fn add_content(&mut self, text: &str, delta: &mut AnswerDelta) {
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            delta.content += &std::mem::take(&mut self.held_space);
            delta.content += words;
        }
        self.held_space += space;
    }
}

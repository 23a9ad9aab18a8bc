//! Log probabilities in the three shapes that clients know.
//!
//! Each position is written out as text at once. As a [`Value`], a response's million would take a gigabyte.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use twinfer_engine::{Logprobs, TokenLogprob};

use crate::vocabulary::Vocabulary;

pub(super) type JsonText = Box<RawValue>;

fn to_text(value: impl Serialize) -> JsonText {
    to_raw_value(&value).expect("its keys are strings")
}

#[derive(Serialize)]
struct ChatLogprobs {
    content: Vec<JsonText>,
}

/// Each has an item for each token.
#[derive(Default, Serialize)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    text_offset: Vec<usize>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<JsonText>,
}

pub(super) struct LogprobWriter<'a> {
    pub(super) vocabulary: &'a Vocabulary,
    /// How many of the likeliest tokens each position shows.
    pub(super) num_top: usize,
    /// A token that is part of a character has no text of its own to tell it by.
    pub(super) names_tokens_by_id: bool,
}

impl LogprobWriter<'_> {
    /// A chat's `logprobs`.
    pub(super) fn for_chat(&self, positions: &[Logprobs]) -> JsonText {
        let describe = |token: &TokenLogprob| {
            json!({
                "token": self.name(token.id),
                "logprob": f64::from(token.logprob),
                "bytes": self.vocabulary.bytes(token.id),
            })
        };
        let position = |position: &Logprobs| {
            let mut entry = describe(&position.chosen);
            entry["top_logprobs"] = self.top(position).map(describe).collect();
            to_text(entry)
        };
        let content = positions.iter().map(position).collect();
        to_text(ChatLogprobs { content })
    }

    /// A completion's `logprobs`. `unscored` is the first token of an echoed prompt. `text_offset` counts the characters
    /// of the tokens so far.
    pub(super) fn for_completion<'a>(
        &self,
        unscored: Option<u32>,
        positions: impl Iterator<Item = &'a Logprobs>,
        text_offset: &mut usize,
    ) -> JsonText {
        let mut columns = CompletionLogprobs::default();
        let scored = positions.map(|position| (position.chosen.id, Some(position)));
        for (id, position) in unscored.map(|id| (id, None)).into_iter().chain(scored) {
            let logprob = position.map(|position| position.chosen.logprob.into());
            let top = position.map(|position| self.top_by_name(position));
            columns.tokens.push(self.name(id));
            columns.text_offset.push(*text_offset);
            columns.token_logprobs.push(logprob);
            columns.top_logprobs.push(to_text(top));
            *text_offset += self.vocabulary.num_characters(id);
        }
        to_text(columns)
    }

    /// vLLM's `prompt_logprobs`: null for the first token, and then each position's tokens by their ids.
    pub(super) fn for_prompt(&self, positions: &[Logprobs]) -> JsonText {
        let describe = |token: &TokenLogprob| {
            let entry = json!({
                "logprob": f64::from(token.logprob),
                "rank": token.rank,
                "decoded_token": self.vocabulary.text(token.id),
            });
            (token.id.to_string(), entry)
        };
        let position = |position: &Logprobs| {
            let tokens = [&position.chosen].into_iter().chain(self.top(position));
            to_text(Value::from_iter(tokens.map(describe)))
        };
        let mut all = vec![to_text(Value::Null)];
        all.extend(positions.iter().map(position));
        to_text(all)
    }

    /// The chosen token is among them, as at OpenAI. Of tokens with the same text, the likeliest is kept.
    fn top_by_name(&self, position: &Logprobs) -> Map<String, Value> {
        let mut by_name = Map::new();
        for token in self.top(position).chain([&position.chosen]) {
            by_name
                .entry(self.name(token.id))
                .or_insert(f64::from(token.logprob).into());
        }
        by_name
    }

    fn top<'a>(&self, position: &'a Logprobs) -> impl Iterator<Item = &'a TokenLogprob> + use<'a> {
        position.top.iter().take(self.num_top)
    }

    fn name(&self, id: u32) -> String {
        if self.names_tokens_by_id {
            return format!("token_id:{id}");
        }
        self.vocabulary.text(id).into()
    }
}

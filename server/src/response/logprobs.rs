//! Log probabilities in the three shapes that clients know.

use serde_json::{Map, Value, json};
use twinfer_engine::{Logprobs, TokenLogprob};

use crate::vocabulary::Vocabulary;

pub(super) struct LogprobWriter<'a> {
    pub(super) vocabulary: &'a Vocabulary,
    /// How many of the likeliest tokens each position shows.
    pub(super) num_top: usize,
    /// A token that is part of a character has no text of its own to tell it by.
    pub(super) names_tokens_by_id: bool,
}

impl LogprobWriter<'_> {
    /// A chat's `logprobs`.
    pub(super) fn for_chat(&self, positions: &[Logprobs]) -> Value {
        let describe = |token: &TokenLogprob| {
            json!({
                "token": self.name(token.id),
                "logprob": token.logprob,
                "bytes": self.vocabulary.bytes(token.id),
            })
        };
        let position = |position: &Logprobs| {
            let mut entry = describe(&position.chosen);
            entry["top_logprobs"] = self.top(position).map(describe).collect();
            entry
        };
        Value::from_iter([("content", Value::from_iter(positions.iter().map(position)))])
    }

    /// A completion's `logprobs`. `unscored` is the first token of an echoed prompt. `text_offset` counts the characters
    /// of the tokens so far.
    pub(super) fn for_completion<'a>(
        &self,
        unscored: Option<u32>,
        positions: impl Iterator<Item = &'a Logprobs>,
        text_offset: &mut usize,
    ) -> Value {
        let mut tokens = Vec::new();
        let mut offsets = Vec::new();
        let mut logprobs = Vec::new();
        let mut tops = Vec::new();
        let scored = positions.map(|position| (position.chosen.id, Some(position)));
        for (id, position) in unscored.map(|id| (id, None)).into_iter().chain(scored) {
            tokens.push(self.name(id).into());
            offsets.push((*text_offset).into());
            *text_offset += self.vocabulary.num_characters(id);
            logprobs.push(position.map(|position| position.chosen.logprob).into());
            tops.push(position.map(|position| self.top_by_name(position)).into());
        }
        let columns: [(&str, Vec<Value>); 4] = [
            ("tokens", tokens),
            ("text_offset", offsets),
            ("token_logprobs", logprobs),
            ("top_logprobs", tops),
        ];
        Value::from_iter(columns)
    }

    /// vLLM's `prompt_logprobs`: null for the first token, and then each position's tokens by their ids.
    pub(super) fn for_prompt(&self, positions: &[Logprobs]) -> Value {
        let describe = |token: &TokenLogprob| {
            let entry = json!({
                "logprob": token.logprob,
                "rank": token.rank,
                "decoded_token": self.vocabulary.text(token.id),
            });
            (token.id.to_string(), entry)
        };
        let position = |position: &Logprobs| {
            let tokens = [&position.chosen].into_iter().chain(self.top(position));
            Value::from_iter(tokens.map(describe))
        };
        [Value::Null]
            .into_iter()
            .chain(positions.iter().map(position))
            .collect()
    }

    /// The chosen token is among them, as at OpenAI. Of tokens with the same text, the likeliest is kept.
    fn top_by_name(&self, position: &Logprobs) -> Map<String, Value> {
        let mut by_name = Map::new();
        for token in self.top(position).chain([&position.chosen]) {
            by_name
                .entry(self.name(token.id))
                .or_insert(token.logprob.into());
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

//! The bytes of each token by itself, which grammars and log probabilities need. A token may be part of a character.

use std::borrow::Cow;
use std::ops::Range;

use llguidance::token_bytes_from_tokenizer_json;
use llguidance::toktrie::TokTrie;
use tokenizers::Tokenizer;

use crate::tokenizer::id_as_text;

/// What each token of a model adds to a text.
pub(crate) struct Vocabulary {
    tokens: Vec<TokenBytes>,
}

#[derive(Clone, Default)]
pub(crate) struct TokenBytes {
    /// Empty for an id that the model has and the tokenizer lacks.
    pub(crate) bytes: Vec<u8>,
    pub(crate) is_special: bool,
}

impl Vocabulary {
    /// Without a tokenizer, a token's text is its id, as in an answer.
    pub(crate) fn new(tokenizer: Option<&Tokenizer>, size: usize) -> Self {
        let Some(tokenizer) = tokenizer else {
            let of_id = |id| TokenBytes {
                bytes: id_as_text(id).into(),
                is_special: false,
            };
            return Self {
                tokens: (0..size as u32).map(of_id).collect(),
            };
        };
        let mut bytes = raw_bytes(tokenizer).unwrap_or_else(|| decoded_texts(tokenizer));
        bytes.resize(size, Vec::new());
        let ordinary = |bytes| TokenBytes {
            bytes,
            is_special: false,
        };
        let mut tokens: Vec<TokenBytes> = bytes.into_iter().map(ordinary).collect();
        for (id, added) in tokenizer.get_added_tokens_decoder() {
            if let Some(token) = tokens.get_mut(id as usize) {
                token.bytes = added.content.into();
                token.is_special = added.special;
            }
        }
        Self { tokens }
    }

    pub(crate) fn tokens(&self) -> &[TokenBytes] {
        &self.tokens
    }

    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        &self.tokens[id as usize].bytes
    }

    /// The characters that begin within the token.
    pub(crate) fn num_characters(&self, id: u32) -> usize {
        const CONTINUATION_BYTES: Range<u8> = 0x80..0xc0;
        let bytes = self.bytes(id).iter();
        bytes
            .filter(|byte| !CONTINUATION_BYTES.contains(byte))
            .count()
    }

    pub(crate) fn text(&self, id: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(id))
    }
}

impl TokenBytes {
    /// The bytes by which llguidance knows a token that no text has.
    pub(crate) fn marked_as_special(&self) -> Vec<u8> {
        [&[TokTrie::SPECIAL_TOKEN_MARKER], &self.bytes[..]].concat()
    }
}

/// For the two kinds of tokenizer whose tokens may split a character: byte-level ones, and those that fall back on bytes.
fn raw_bytes(tokenizer: &Tokenizer) -> Option<Vec<Vec<u8>>> {
    let json = serde_json::to_value(tokenizer).ok()?;
    token_bytes_from_tokenizer_json(&json).ok()
}

/// For any other kind. A decoder may drop the space before a text's first token, so each is decoded after itself.
fn decoded_texts(tokenizer: &Tokenizer) -> Vec<Vec<u8>> {
    let decode = |ids: &[u32]| tokenizer.decode(ids, false).unwrap_or_default();
    let text_of = |id| {
        let once = decode(&[id]);
        let twice = decode(&[id, id]);
        twice.strip_prefix(&once).unwrap_or(&once).into()
    };
    let size = tokenizer.get_vocab_size(true) as u32;
    (0..size).map(text_of).collect()
}

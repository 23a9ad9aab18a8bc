//! Tokenizing a long text in windows, since the `tokenizers` crate takes over a hundred bytes for each byte of a text.
//!
//! A window has a margin on each side of the part whose tokens it gives, and begins where a token of the window before
//! does. The tokens are thus those of the whole text, unless one depends on text that is further off than a margin.

use tokenizers::Tokenizer;

/// A text of up to this length is tokenized whole.
pub(crate) const PART_BYTES: usize = 128 << 10;
const MARGIN_BYTES: usize = 4 << 10;

/// The tokens of a text, a part at a time.
pub(crate) struct TokenizedParts<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    add_special_tokens: bool,
    window_start: usize,
    part_start: usize,
}

impl<'a> TokenizedParts<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, text: &'a str, add_special_tokens: bool) -> Self {
        Self {
            tokenizer,
            text,
            add_special_tokens,
            window_start: 0,
            part_start: 0,
        }
    }

    /// A token belongs to the part that it begins in. Those that the tokenizer puts around a text have the offset 0,
    /// so only the first part has the leading ones, and only the last the trailing ones.
    fn next_part(&mut self) -> tokenizers::Result<Vec<u32>> {
        let part_end = self.part_start + PART_BYTES;
        let window_end = self.text.floor_char_boundary(part_end + MARGIN_BYTES);
        let window = &self.text[self.window_start..window_end];
        let encoding = self.tokenizer.encode(window, self.add_special_tokens)?;
        let offsets = encoding.get_offsets().iter();
        let starts: Vec<usize> = offsets
            .map(|(start, _)| self.window_start + start)
            .collect();
        let first_from = |place| starts.iter().position(|&start| start >= place);

        let first = first_from(self.part_start).unwrap_or(starts.len());
        if window_end == self.text.len() {
            self.part_start = window_end;
            return Ok(encoding.get_ids()[first..].into());
        }
        let end = first_from(part_end).unwrap_or(starts.len());
        let margin_start = part_end - MARGIN_BYTES;
        let token_start = first_from(margin_start).map_or(margin_start, |index| starts[index]);
        self.window_start = self.text.floor_char_boundary(token_start.min(part_end - 1));
        self.part_start = part_end;
        Ok(encoding.get_ids()[first..end].into())
    }
}

impl Iterator for TokenizedParts<'_> {
    type Item = tokenizers::Result<Vec<u32>>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.part_start < self.text.len()).then(|| self.next_part())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    /// A BPE with tokens before and after each text, and one added token.
    fn tokenizer(normalizer: Value, pre_tokenizer: Value, space: char) -> Tokenizer {
        let merges = [
            ("a", "a"),
            ("aa", "aa"),
            ("t", "h"),
            ("th", "e"),
            (&*space.to_string(), "the"),
        ]
        .map(|(left, right)| [left.to_owned(), right.to_owned()]);
        let mut tokens: Vec<String> = ["<s>", "</s>", "<|turn|>", "▁", " ", "\n", "中"]
            .map(String::from)
            .into();
        tokens.extend(ByteLevel::alphabet().into_iter().map(String::from));
        tokens.extend(merges.iter().map(|pair| pair.concat()));
        let vocab: Value = tokens.into_iter().zip(0..).collect();
        let file = json!({
            "added_tokens": [{
                "id": 2, "content": "<|turn|>", "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }],
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]},
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        });
        file.to_string().parse().unwrap()
    }

    #[test]
    fn the_parts_have_the_tokens_of_the_whole_text() {
        let as_gpt2 = tokenizer(
            Value::Null,
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}),
            'Ġ',
        );
        let as_llama2 = tokenizer(
            json!({"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]}),
            Value::Null,
            '▁',
        );
        // The first part ends within an added token, a character or a token of a word that is longer than a margin.
        let prose = "in the  中 aaaaa\n".repeat(PART_BYTES / 10);
        let before = &prose[..prose.floor_char_boundary(PART_BYTES - 100)];
        let across_the_end = [
            "<|turn|>".repeat(99),
            "中".repeat(99),
            "the".to_owned() + &"a".repeat(9999),
        ];
        let mut texts = across_the_end
            .map(|text| format!("{before} {text}{}", &before[..MARGIN_BYTES / 18 * 36]))
            .to_vec();
        texts.push(format!(
            "t{}",
            "a".repeat(2 * PART_BYTES + 2 * MARGIN_BYTES)
        ));
        for tokenizer in [as_gpt2, as_llama2] {
            for (index, text) in texts.iter().enumerate() {
                let parts = TokenizedParts::new(&tokenizer, text, true);
                let parts: Vec<Vec<u32>> = parts.map(Result::unwrap).collect();
                let whole = tokenizer.encode_fast(text.as_str(), true).unwrap();
                assert!(parts.len() > 1, "text {index}");
                assert!(parts.concat() == whole.get_ids(), "text {index}");
            }
        }
    }
}

//! The tokenizer, chat template and sampling defaults in a GGUF file's metadata.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};
use twinfer_model::Gguf;

use crate::template::ChatTemplate;
use crate::tokenizer::{Cause, Result, TokenizerError};
use crate::tokenizer_files::ChatTemplates;

// The values of `tokenizer.ggml.token_type` for tokens that are plain text, and are matched whole.
const CONTROL_TOKEN: i64 = 3;
const ADDED_TOKEN: i64 = 4;

/// llama.cpp ends an answer at these, whichever token the file calls the last.
const END_OF_TURN_TOKENS: [&str; 4] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>"];

/// What templates call a token, and what the file does.
const TOKEN_NAMES: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];

/// The keys of `generation_config.json`, each with the one after `general.sampling.`.
const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

/// How text is cut into the words that are merged apart. A file has only its name, in `tokenizer.ggml.pre`.
#[derive(Clone, Copy, PartialEq)]
enum WordSplit {
    Gpt2,
    SmolLm,
    Llama3,
    Qwen2,
    Qwen35,
}

const WORD_SPLITS: [(&str, WordSplit); 8] = [
    ("qwen35", WordSplit::Qwen35),
    ("qwen2", WordSplit::Qwen2),
    ("deepseek-r1-qwen", WordSplit::Qwen2),
    ("llama-bpe", WordSplit::Llama3),
    ("llama3", WordSplit::Llama3),
    ("llama-v3", WordSplit::Llama3),
    ("smollm", WordSplit::SmolLm),
    ("gpt-2", WordSplit::Gpt2),
];

impl WordSplit {
    fn pre_tokenizer(self) -> Result<PreTokenizerWrapper, Cause> {
        let bytes = |has_gpt2_split| ByteLevel::new(false, false, has_gpt2_split).into();
        let (letters, digits) = match self {
            Self::Gpt2 => return Ok(bytes(true)),
            Self::SmolLm => {
                let each_digit = Digits::new(true).into();
                return Ok(Sequence::new(vec![each_digit, bytes(true)]).into());
            }
            Self::Llama3 => (r"\p{L}", r"\p{N}{1,3}"),
            Self::Qwen2 => (r"\p{L}", r"\p{N}"),
            Self::Qwen35 => (r"\p{L}\p{M}", r"\p{N}"),
        };
        let words = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        let words = SplitPattern::Regex(words);
        let split = Split::new(words, SplitDelimiterBehavior::Isolated, false)?;
        Ok(Sequence::new(vec![split.into(), bytes(false)]).into())
    }
}

/// The text side of a GGUF file.
pub(crate) struct GgufText<'a> {
    gguf: &'a Gguf,
    settings: Value,
    tokens: Vec<&'a str>,
}

impl<'a> GgufText<'a> {
    pub(crate) fn new(gguf: &'a Gguf) -> Self {
        Self {
            gguf,
            settings: gguf.settings(),
            tokens: gguf.texts("tokenizer.ggml.tokens").unwrap_or_default(),
        }
    }

    fn setting(&self, key: &str) -> &Value {
        &self.settings[format!("tokenizer.ggml.{key}")]
    }

    /// The id and the text of the token that the file calls `name`, such as `eos`.
    fn token(&self, name: &str) -> Option<(u32, &str)> {
        let id = self.setting(&format!("{name}_token_id")).as_u64()?;
        Some((id as u32, self.tokens.get(id as usize)?))
    }

    fn unusable(&self, problem: impl Into<Cause>) -> TokenizerError {
        TokenizerError::Gguf(self.gguf.path().into(), problem.into())
    }

    /// `None` if the file has none.
    pub(crate) fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let kind = match self.setting("model").as_str() {
            None | Some("none" | "no_vocab") => return Ok(None),
            Some("gpt2") => {
                let tokenizer = self.byte_level_bpe();
                return tokenizer.map(Some).map_err(|error| self.unusable(error));
            }
            Some("llama") => "SentencePiece".into(),
            Some(other) => format!("`{other}`"),
        };
        Err(self.unusable(format!(
            "it is {kind}, and only byte-level BPE is read from GGUF; use the model's safetensors"
        )))
    }

    fn word_split(&self) -> Result<WordSplit, Cause> {
        let name = self.setting("pre").as_str().unwrap_or("default");
        let known = WORD_SPLITS.into_iter().find(|pair| pair.0 == name);
        let Some((_, split)) = known else {
            let names = WORD_SPLITS.map(|pair| pair.0).join(", ");
            return Err(
                format!("tokenizer.ggml.pre is `{name}`, and must be one of {names}").into(),
            );
        };
        Ok(split)
    }

    fn byte_level_bpe(&self) -> Result<Tokenizer, Cause> {
        let split = self.word_split()?;
        let mut tokenizer = Tokenizer::new(self.merging_model(split)?);
        tokenizer.with_pre_tokenizer(Some(split.pre_tokenizer()?));
        tokenizer.with_decoder(Some(ByteLevel::default()));
        // The file does not say so, but these models' own tokenizers do it.
        if matches!(split, WordSplit::Qwen2 | WordSplit::Qwen35) {
            tokenizer.with_normalizer(Some(NFC));
        }
        let adds_bos = self.setting("add_bos_token").as_bool();
        if adds_bos.unwrap_or(split == WordSplit::Llama3)
            && let Some((id, text)) = self.token("bos")
        {
            let bos = SpecialToken::new("bos".into(), vec![id], vec![text.into()])?;
            let mut template = TemplateProcessing::builder();
            template.try_single("bos $A")?.special_tokens(vec![bos]);
            tokenizer.with_post_processor(Some(template.build()?));
        }
        let types = self.gguf.integers("tokenizer.ggml.token_type");
        let mut added = Vec::new();
        for (&text, kind) in self.tokens.iter().zip(types.unwrap_or_default()) {
            if kind == CONTROL_TOKEN || kind == ADDED_TOKEN {
                added.push(AddedToken::from(text, kind == CONTROL_TOKEN).normalized(false));
            }
        }
        tokenizer.add_tokens(&added);
        Ok(tokenizer)
    }

    fn merging_model(&self, split: WordSplit) -> Result<BPE, Cause> {
        if self.tokens.is_empty() {
            return Err("it has no tokenizer.ggml.tokens".into());
        }
        let vocabulary: Vocab = self
            .tokens
            .iter()
            .map(|&text| text.into())
            .zip(0..)
            .collect();
        let listed = self.gguf.texts("tokenizer.ggml.merges");
        let mut merges = Vec::new();
        for merge in listed.ok_or("it has no tokenizer.ggml.merges")? {
            let pair = merge.split_once(' ');
            let (left, right) = pair.ok_or_else(|| format!("the merge `{merge}` has one part"))?;
            merges.push((left.into(), right.into()));
        }
        let model = BPE::builder().vocab_and_merges(vocabulary, merges);
        model.ignore_merges(split == WordSplit::Llama3).build()
    }

    pub(crate) fn templates(&self) -> ChatTemplates {
        let template = |key: &str| self.settings[key].as_str().map(ChatTemplate::new);
        ChatTemplates {
            default: template("tokenizer.chat_template"),
            tool_use: template("tokenizer.chat_template.tool_use"),
        }
    }

    pub(crate) fn named_tokens(&self) -> BTreeMap<String, String> {
        let named =
            |(name, in_file): (&str, &str)| Some((name.into(), self.token(in_file)?.1.into()));
        TOKEN_NAMES.into_iter().filter_map(named).collect()
    }

    /// As `generation_config.json` would have it.
    pub(crate) fn generation_config(&self) -> Value {
        let mut config = Map::new();
        for (key, in_file) in SAMPLING_KEYS {
            let value = &self.settings[format!("general.sampling.{in_file}")];
            config.insert(key.into(), value.clone());
        }
        let named = ["eot", "eom"]
            .into_iter()
            .filter_map(|name| self.token(name));
        let all = (0..).zip(self.tokens.iter().copied());
        let known = all.filter(|(_, text)| END_OF_TURN_TOKENS.contains(text));
        let ends = Vec::from_iter(named.chain(known).map(|(id, _)| id));
        config.insert("eos_token_id".into(), json!(ends));
        Value::Object(config)
    }
}

//! llguidance as the engine's [`Grammar`].

use std::fmt;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use twinfer_engine::{Grammar, GrammarError};

use super::AnswerGrammar;
use crate::answer::tags::TOKEN_TAGS;
use crate::vocabulary::{TokenBytes, Vocabulary};

/// `format` only annotates a schema, so an answer is valid without it. Any other warning is of a rule that is not enforced.
const HARMLESS_WARNING: &str = "Unknown format";

/// llguidance follows references by recursion, and an overflow would end the process. Its own limit on a schema's size
/// and ours on a grammar's rules keep it within this. Only what is used takes memory.
const COMPILER_STACK_BYTES: usize = 512 << 20;

/// Compiles grammars for one model's tokens. llguidance catches its own panics, and keeps nothing of a failed call.
pub(crate) struct GrammarCompiler(AssertUnwindSafe<ParserFactory>);

impl GrammarCompiler {
    /// Any of `stop_tokens` may end an answer that is a whole sentence of its grammar.
    pub(crate) fn new(vocabulary: &Vocabulary, stop_tokens: &[u32]) -> Self {
        let mut words: Vec<Vec<u8>> = vocabulary.tokens().iter().map(word).collect();
        let mut end_tokens = Vec::new();
        for &id in stop_tokens {
            if let Some(token) = vocabulary.tokens().get(id as usize) {
                words[id as usize] = token.marked_as_special();
                end_tokens.push(id);
            }
        }
        // llguidance needs an end token. A model without one gets one that has no logit.
        if end_tokens.is_empty() {
            end_tokens.push(words.len() as u32);
            words.push(TokenBytes::default().marked_as_special());
        }
        let info = TokRxInfo::new(words.len() as u32, end_tokens[0]);
        let trie = TokTrie::from(&info, &words).with_eos_tokens(&end_tokens);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));

        let mut factory = ParserFactory::new_simple(&tokens).expect("its own patterns are valid");
        // Its log and its verbose errors quote the answer.
        factory.quiet();
        factory.limits_mut().verbose_errors = false;
        Self(AssertUnwindSafe(factory))
    }

    /// The error says what is wrong with the request's format.
    pub(crate) fn compile(&self, grammar: AnswerGrammar) -> Result<Arc<dyn Grammar>, String> {
        let grammar = grammar.build()?;
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler = builder.spawn_scoped(scope, || self.compile_here(grammar));
            let compiled = compiler.map_err(|error| error.to_string())?.join();
            compiled.unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    fn compile_here(&self, grammar: TopLevelGrammar) -> Result<Arc<dyn Grammar>, String> {
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        let mut warnings = matcher.grammar_warnings().into_iter();
        if let Some(warning) = warnings.find(|warning| !warning.contains(HARMLESS_WARNING)) {
            return Err(warning);
        }
        // This also does the first mask's work here, and not within a step.
        let first_mask = matcher.compute_mask_or_eos();
        first_mask.map_err(without_backtrace)?;
        Ok(Arc::new(MatcherGrammar(AssertUnwindSafe(matcher))))
    }
}

/// llguidance reports some of its limits by a panic, whose frames are nothing for a client.
fn without_backtrace(error: impl fmt::Display) -> String {
    let mut message = error.to_string();
    if let Some(start) = message.find("\n<backtrace>") {
        message.truncate(start);
    }
    message
}

/// A special token is no part of any text, unless it is a tag that an answer's grammar names.
fn word(token: &TokenBytes) -> Vec<u8> {
    let is_tag = TOKEN_TAGS.iter().any(|tag| tag.as_bytes() == token.bytes);
    if token.is_special && !is_tag {
        return token.marked_as_special();
    }
    token.bytes.clone()
}

struct MatcherGrammar(AssertUnwindSafe<Matcher>);

impl fmt::Debug for MatcherGrammar {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("MatcherGrammar")
    }
}

impl Grammar for MatcherGrammar {
    fn fork(&self) -> Box<dyn Grammar> {
        Box::new(Self(AssertUnwindSafe(self.0.deep_clone())))
    }

    fn mask(&mut self, logits: &mut [f32]) -> Result<(), GrammarError> {
        let allowed = self.0.compute_mask_or_eos().map_err(without_backtrace)?;
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), GrammarError> {
        // A grammar of only the empty text has stopped before its first token, which is an end token.
        if !self.0.is_stopped() {
            self.0.consume_token(token).map_err(without_backtrace)?;
        }
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}

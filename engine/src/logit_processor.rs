//! What changes a request's logits before a token is picked: its biases, penalties, grammar and `min_tokens`.

use rustc_hash::FxHashMap;

use crate::grammar::{Grammar, GrammarError};
use crate::request::Submission;

/// What a request's earlier tokens mean for its next one.
#[derive(Clone)]
pub(crate) struct LogitProcessor {
    /// How often each token has been generated: 0 for one that only the prompt has. Empty without penalties.
    counts: FxHashMap<u32, u32>,
    grammar: Option<Box<dyn Grammar>>,
    num_output_tokens: u32,
}

impl LogitProcessor {
    pub(crate) fn new(request: &Submission) -> Self {
        let mut counts = FxHashMap::default();
        if request.sampling.repetition_penalty != 1.0 {
            counts.extend(request.prompt.iter().map(|&token| (token, 0)));
        }
        Self {
            counts,
            grammar: request.grammar.as_ref().map(|grammar| grammar.fork()),
            num_output_tokens: 0,
        }
    }

    /// Whether [`Self::apply`] would change the next token's logits.
    pub(crate) fn has_effect(&self, request: &Submission) -> bool {
        !self.counts.is_empty()
            || self.grammar.is_some()
            || !request.logit_bias.is_empty()
            || self.num_output_tokens < request.min_tokens
    }

    /// Changes `logits` in vLLM's order, and returns the best token among them.
    pub(crate) fn apply(
        &mut self,
        request: &Submission,
        logits: &mut [f32],
    ) -> Result<u32, GrammarError> {
        for &(token, bias) in &request.logit_bias {
            logits[token as usize] += bias;
        }
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            *logit = request.sampling.penalize(*logit, count);
        }
        if let Some(grammar) = &mut self.grammar {
            grammar.mask(logits)?;
        }
        if self.num_output_tokens < request.min_tokens {
            forbid_stopping(logits, &request.stop_tokens);
        }
        best_token(logits).ok_or("no token of the vocabulary may come next".into())
    }

    /// Takes the request's next token, and says whether that completes its grammar.
    pub(crate) fn accept(
        &mut self,
        request: &Submission,
        token: u32,
    ) -> Result<bool, GrammarError> {
        self.num_output_tokens += 1;
        if request.sampling.has_penalties() {
            *self.counts.entry(token).or_default() += 1;
        }
        // A step that was already in flight samples past the request's end, and must not find a grammar there.
        let Some(mut grammar) = self.grammar.take() else {
            return Ok(false);
        };
        grammar.accept(token)?;
        if grammar.is_complete() {
            return Ok(true);
        }
        self.grammar = Some(grammar);
        Ok(false)
    }
}

/// A grammar that allows nothing but a stop token has the last word.
fn forbid_stopping(logits: &mut [f32], stop_tokens: &[u32]) {
    let goes_on = |(token, &logit)| logit > f32::NEG_INFINITY && !stop_tokens.contains(&token);
    if !(0..).zip(&*logits).any(goes_on) {
        return;
    }
    for &token in stop_tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

/// The lowest id wins a tie, as on a device. `None` if every token is forbidden.
fn best_token(logits: &[f32]) -> Option<u32> {
    let mut best = None;
    let mut best_logit = f32::NEG_INFINITY;
    for (token, &logit) in (0..).zip(logits) {
        if logit > best_logit {
            best = Some(token);
            best_logit = logit;
        }
    }
    best
}

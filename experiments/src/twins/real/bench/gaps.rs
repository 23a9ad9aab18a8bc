//! Where a server's answers leave a run less exact than its workload.

use twinfer_scheduler::Arrival;

use super::answer::StreamedAnswer;

/// The share of the prompts' tokens beyond which a difference in their count gets a warning.
const NOTABLE_DIFFERENCE: f64 = 0.1;

#[derive(Default)]
pub(super) struct Gaps {
    /// Whether any answer gave them. SGLang leaves out a count of 0, so one is enough to take the others for that.
    pub(super) has_cached_tokens: bool,
    /// Whether an answer came without the token ids that a later turn was to quote.
    pub(super) lacks_token_ids: bool,
    lacks_usage: bool,
    /// The prompt tokens of the completed requests, by the workload and by the server.
    meant_tokens: u64,
    counted_tokens: u64,
}

impl Gaps {
    pub(super) fn add(&mut self, arrival: &Arrival, answer: &StreamedAnswer) {
        let usage = &answer.usage;
        let meant = arrival.request.prompt_len;
        self.has_cached_tokens |= usage.cached_tokens.is_some();
        self.lacks_usage |= usage.completion_tokens.is_none();
        self.meant_tokens += u64::from(meant);
        self.counted_tokens += u64::from(usage.prompt_tokens.unwrap_or(meant));
    }

    pub(super) fn warn(&self) {
        if self.lacks_token_ids {
            tracing::warn!(
                "the server does not return token ids, so later turns quoted made-up answers, which it had not cached"
            );
        }
        if self.lacks_usage {
            tracing::warn!(
                "the server does not give its usage, so the counts of tokens are those that were asked for"
            );
        }
        let difference = self.counted_tokens.abs_diff(self.meant_tokens);
        if difference as f64 > NOTABLE_DIFFERENCE * self.meant_tokens as f64 {
            tracing::warn!(
                "the server counted {} prompt tokens where the workload has {}; its chat template, its tokenizer or its \
                 scaling of images makes the difference",
                self.counted_tokens,
                self.meant_tokens
            );
        }
    }
}

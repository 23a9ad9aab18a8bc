//! The gaps between tokens, as clients see them.

use rustc_hash::FxHashMap;
use twinfer_scheduler::{Emitted, Nanos, RequestId};

use super::stats::{LatencyHistogram, Stats};

/// The tokens after each request's first.
#[derive(Default)]
pub(super) struct TokenGaps {
    /// As clients see them.
    gaps: LatencyHistogram,
    /// Each request's decode steps, summed, and the tokens that they gave.
    decode_steps: u64,
    decoded_tokens: u64,
    stream_interval: u32,
    unsent: FxHashMap<RequestId, UnsentTokens>,
}

/// What a stream holds back from its client until it has `stream_interval` tokens.
#[derive(Default)]
struct UnsentTokens {
    tokens: u32,
    since_last_sent: Nanos,
}

impl TokenGaps {
    pub(super) fn new(stream_interval: u32) -> Self {
        Self {
            stream_interval,
            ..Self::default()
        }
    }

    pub(super) fn stats(&self) -> Stats {
        self.gaps.stats()
    }

    pub(super) fn add(&mut self, emitted: &[Emitted]) {
        // Most requests of a step get their tokens after the same gap, and are counted together.
        for alike in emitted.chunk_by(|a, b| a.gap == b.gap) {
            let Some(gap) = alike[0].gap else { continue };
            let requests = alike.len() as u64;
            self.decode_steps += requests;
            self.decoded_tokens += alike.iter().map(|each| u64::from(each.tokens)).sum::<u64>();
            if self.stream_interval <= 1 {
                self.gaps.add(gap, requests);
                continue;
            }
            for each in alike {
                self.hold_back(each, gap);
            }
        }
    }

    /// A decode step of so many requests, whose streams hold nothing back.
    #[inline]
    pub(super) fn add_step(&mut self, gap: Nanos, requests: u32, tokens: u32) {
        self.decode_steps += u64::from(requests);
        self.decoded_tokens += u64::from(tokens);
        self.add_gap(gap, requests);
    }

    /// Its gap alone.
    #[inline]
    pub(super) fn add_gap(&mut self, gap: Nanos, requests: u32) {
        self.gaps.add(gap, requests.into());
    }

    fn hold_back(&mut self, emitted: &Emitted, gap: Nanos) {
        let unsent = self.unsent.entry(emitted.id).or_default();
        unsent.tokens += emitted.tokens;
        unsent.since_last_sent += gap;
        if unsent.tokens >= self.stream_interval {
            self.gaps.add(unsent.since_last_sent, 1);
            *unsent = UnsentTokens::default();
        }
    }

    /// Sends what is left of a request that has ended.
    pub(super) fn flush(&mut self, id: RequestId) {
        if let Some(unsent) = self.unsent.remove(&id)
            && unsent.tokens > 0
        {
            self.gaps.add(unsent.since_last_sent, 1);
        }
    }

    pub(super) fn mean_per_decode_step(&self) -> Option<f64> {
        if self.decode_steps == 0 {
            return None;
        }
        Some(self.decoded_tokens as f64 / self.decode_steps as f64)
    }
}

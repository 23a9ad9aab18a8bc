//! The `longest-prefix` policy: SGLang's longest prefix match, as Cao et al. study it in
//! "Locality-aware Fair Scheduling in LLM Serving" (arXiv:2501.14312).

use serde::Deserialize;

use super::interface::Policy;
use crate::rank::Rank;
use crate::record::RequestRecord;
use crate::request::Request;
use crate::step::Step;
use crate::units::RequestId;

/// The longest queue that SGLang sorts by its matches.
const DEFAULT_WINDOW: usize = 128;

/// The request with the most tokens in the prefix cache is admitted first, before they are evicted.
/// This raises the hit rate under load, and can starve requests that share nothing. A preempted
/// request goes to the front.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LongestPrefix {
    /// How many requests at the head of the queue are matched. The others wait in order of arrival.
    pub window: usize,
    /// Whether the queue or the cache has changed since they were.
    #[serde(skip)]
    is_stale: bool,
}

impl Default for LongestPrefix {
    fn default() -> Self {
        Self {
            window: DEFAULT_WINDOW,
            is_stale: false,
        }
    }
}

impl Policy for LongestPrefix {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }

    fn on_arrival(&mut self, _: &Request) {
        self.is_stale = true;
    }

    fn on_finish(&mut self, _: &RequestRecord) {
        self.is_stale = true;
    }

    fn plan(&mut self, step: &mut Step) {
        step.advance_running(self);
        if !step.preempted().is_empty() {
            return;
        }
        if self.is_stale {
            self.rank_by_match(step);
        }
        let waiting_before = step.waiting().len();
        step.admit_waiting();
        let is_filling_cache = step.running().any(Request::is_prefilling);
        self.is_stale = step.waiting().len() < waiting_before || is_filling_cache;
    }
}

impl LongestPrefix {
    fn rank_by_match(&self, step: &mut Step) {
        let matches: Vec<(RequestId, u32)> = step
            .waiting()
            .filter(|request| request.preemptions() == 0)
            .take(self.window)
            .map(|request| (request.id(), step.cached_tokens(request)))
            .collect();
        for (id, cached_tokens) in matches {
            let _ = step.rerank(id, Rank::from(-i64::from(cached_tokens)));
        }
    }
}

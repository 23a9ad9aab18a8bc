//! The `conversation-affinity` router, after the load balancer of Luo et al., "Autellix: An
//! Efficient Serving Engine for LLM Agents as General Programs" (arXiv:2502.13965).

use serde::Deserialize;

use super::interface::Router;
use super::workers::Workers;
use crate::new_request::NewRequest;
use crate::recent::RecentMap;

/// A conversation stays on the worker that has its history. All else goes to the least loaded one.
/// It needs no view of the workers' caches.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ConversationAffinity {
    /// A conversation moves to the least loaded worker if its own has more than this many requests
    /// beyond that one's. With `None` it never moves.
    pub max_imbalance: Option<u32>,
    #[serde(skip)]
    homes: RecentMap<u64, usize>,
}

impl Router for ConversationAffinity {
    fn can_skip(&self) -> bool {
        true
    }

    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        let least_loaded = workers.least_loaded();
        let Some(turn) = request.turn else {
            return least_loaded;
        };
        let max_imbalance = u64::from(self.max_imbalance.unwrap_or(u32::MAX));
        let max_pressure = workers.pressure(least_loaded) + max_imbalance;
        let chosen = match self.homes.get(&turn.conversation) {
            Some(home) if workers.pressure(home) <= max_pressure => home,
            _ => least_loaded,
        };
        self.homes.insert(turn.conversation, chosen);
        chosen
    }
}

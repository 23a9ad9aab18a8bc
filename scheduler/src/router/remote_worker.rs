//! What a router is shown of a worker in another process.

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::record::Load;
use crate::units::RequestId;

/// The queue that a worker seems to have while it is down, so that a router which looks at loads avoids it.
const WAITING_WHILE_DOWN: u32 = 1 << 24;

pub(crate) struct RemoteWorker {
    pub(crate) config: Config,
    /// What it has reported last. `None` while it is down.
    pub(crate) reported: Option<Load>,
    /// What it had cached of each request that has yet to be routed, when that arrived.
    pub(crate) cached: FxHashMap<RequestId, u32>,
}

impl Default for RemoteWorker {
    /// Its limits are the least that a scheduler can have, until it has said what they are.
    fn default() -> Self {
        Self {
            config: Config::new(1, 2, 2),
            reported: None,
            cached: FxHashMap::default(),
        }
    }
}

impl RemoteWorker {
    pub(crate) fn is_up(&self) -> bool {
        self.reported.is_some()
    }

    /// The report lacks those of the `num_routed` open requests that are still on their way, and may have those of
    /// other fronts.
    #[cold]
    pub(crate) fn load(&self, num_routed: u32) -> Load {
        let Some(mut load) = self.reported else {
            return Load {
                waiting: WAITING_WHILE_DOWN,
                used_blocks: self.config.num_blocks,
                ..Load::default()
            };
        };
        load.waiting = load.waiting.max(num_routed.saturating_sub(load.running));
        load
    }

    pub(crate) fn cached_tokens(&self, id: RequestId) -> u32 {
        self.cached.get(&id).copied().unwrap_or(0)
    }
}

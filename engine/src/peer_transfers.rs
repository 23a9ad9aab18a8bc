//! The part of an engine with one prefill or one decode worker in a transfer whose other end is in another process.
//! Its driver moves the bytes, straight from one pool to the other, while the ranks go on stepping.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use twinfer_scheduler::{RequestId, Role};

use crate::engine::Engine;
use crate::pool_layout::PoolLayout;
use crate::rank_threads::RankCommand;
use crate::transfer::CacheLocation;

#[derive(Default)]
pub(crate) struct PeerTransfers {
    /// `None` unless the engine's cluster is a lone worker.
    pub(crate) layout: Option<Arc<PoolLayout>>,
    /// The requests whose new blocks earlier steps may still use, each with the ranks that have yet to get past those.
    clearing: FxHashMap<RequestId, (Arc<CacheLocation>, usize)>,
    /// What the driver has yet to be told of.
    ready: Vec<(RequestId, CacheLocation)>,
    /// The requests whose blocks the driver may be writing to.
    receiving: FxHashMap<RequestId, Option<PendingAbort>>,
}

/// An abort that waits for the end of a read, since it would free the blocks that are being written.
struct PendingAbort {
    reason: Option<String>,
}

impl PeerTransfers {
    /// Puts off the abort of a request if need be, and says whether it has.
    pub(crate) fn defers_abort(&mut self, id: RequestId, reason: Option<&str>) -> bool {
        let Some(pending) = self.receiving.get_mut(&id) else {
            return false;
        };
        let reason = reason.map(String::from);
        pending.get_or_insert(PendingAbort { reason });
        true
    }

    pub(crate) fn forget(&mut self, id: RequestId) {
        self.clearing.remove(&id);
        self.ready.retain(|(other, _)| *other != id);
    }
}

#[doc(hidden)]
impl Engine {
    /// Where the pool of a lone prefill or decode worker lies. It stays there for as long as the process lives.
    pub fn pool_layout(&self) -> Option<Arc<PoolLayout>> {
        self.peer.layout.clone()
    }

    /// The requests whose transfer can begin. On a prefill worker each location has the prompt's cache, and on a decode
    /// worker it is for the driver to fill. Their blocks are held until [`Engine::end_transfer`].
    pub fn take_ready_transfers(&mut self) -> Vec<(RequestId, CacheLocation)> {
        std::mem::take(&mut self.peer.ready)
    }

    /// Nothing reads or writes a request's blocks any longer. A decode worker whose cache `has_arrived` goes on from
    /// there, and otherwise computes the prompt. It may also be told so before it has made room. Returns false if the request
    /// has been aborted.
    pub fn end_transfer(&mut self, id: RequestId, has_arrived: bool) -> bool {
        self.peer.forget(id);
        let now = self.now();
        if let Some(Some(abort)) = self.peer.receiving.remove(&id) {
            self.cluster.abort(now, id, abort.reason.as_deref());
            return false;
        }
        if has_arrived {
            self.cluster.transferred(now, id);
        } else {
            self.cluster.give_up_transfer(now, id);
        }
        self.requests.contains_key(&id)
    }
}

impl Engine {
    /// To be called between a plan and the sending of its step, and after a step.
    ///
    /// A prefill's cache is whole on every rank once the first has ended the step, since an all-reduce follows each
    /// layer's write.
    pub(crate) fn begin_peer_transfers(&mut self) {
        for id in self.cluster.take_ready_for_peer() {
            let scheduler = self.cluster.scheduler(0);
            let Some(held) = scheduler.held(id) else {
                continue;
            };
            let num_tokens = self.requests[&id].prompt.len() as u32 - 1;
            if scheduler.config().role == Role::Prefill {
                let location = CacheLocation::new(held, 0..num_tokens);
                self.peer.ready.push((id, location));
                continue;
            }
            let missing = held.cached_tokens.min(num_tokens)..num_tokens;
            let location = Arc::new(CacheLocation::new(held, missing));
            let ranks = &self.workers[0].ranks;
            ranks.broadcast(RankCommand::ClearForRead(id, location.clone()));
            self.peer.clearing.insert(id, (location, ranks.num_ranks()));
        }
    }

    /// One rank will not touch the request's blocks again before its cache has arrived.
    pub(crate) fn note_cleared(&mut self, id: RequestId) {
        let Some((location, missing_ranks)) = self.peer.clearing.get_mut(&id) else {
            return;
        };
        *missing_ranks -= 1;
        if *missing_ranks == 0 {
            self.peer.ready.push((id, CacheLocation::clone(location)));
            self.peer.clearing.remove(&id);
            self.peer.receiving.insert(id, None);
        }
    }
}

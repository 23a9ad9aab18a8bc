//! The engine's part in moving a request's cache from a prefill to a decode worker. The ranks' is in `transfer.rs`.

use std::ops::Range;

use twinfer_scheduler::{Nanos, Observer, RequestId, TransferRecord};

use crate::engine::Engine;
use crate::rank_threads::RankCommand;
use crate::transfer::{CacheLocation, HostCache};

/// A request's cache on its way from a prefill to a decode worker.
pub(crate) struct CacheTransfer {
    start: Nanos,
    receiver: usize,
    /// The tokens whose KV moves. The receiver has found those before them in its prefix cache.
    tokens: Range<u32>,
    /// The sender's ranks that have yet to export their part.
    missing_ranks: usize,
    cache: HostCache,
    bytes: u64,
}

impl Engine {
    /// A rank carries out its commands in order, so blocks that are held now keep their content until it has exported
    /// them. A request that has ended in the meantime holds none.
    pub(crate) fn start_transfer(
        &mut self,
        id: RequestId,
        sender: usize,
        receiver: usize,
        num_tokens: u32,
    ) {
        let source = self.cluster.scheduler(sender).held(id);
        let destination = self.cluster.scheduler(receiver).held(id);
        let (Some(source), Some(destination)) = (source, destination) else {
            return;
        };
        let tokens = destination.cached_tokens.min(num_tokens)..num_tokens;
        let ranks = &self.workers[sender].ranks;
        ranks.broadcast(RankCommand::ExportCache(
            id,
            CacheLocation::new(source, tokens.clone()),
        ));
        let transfer = CacheTransfer {
            start: self.now(),
            receiver,
            tokens,
            missing_ranks: ranks.num_ranks(),
            cache: HostCache::default(),
            bytes: 0,
        };
        self.transfers.insert(id, transfer);
    }

    /// Takes one rank's part of a cache. With the last part, the whole goes to the receiver's ranks.
    pub(crate) fn forward_cache(&mut self, id: RequestId, part: HostCache) {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return;
        };
        transfer.cache.extend(part);
        transfer.missing_ranks -= 1;
        if transfer.missing_ranks > 0 {
            return;
        }
        let Some(destination) = self.cluster.scheduler(transfer.receiver).held(id) else {
            return;
        };
        let cache = std::mem::take(&mut transfer.cache);
        transfer.bytes = cache.values().map(|bytes| bytes.len() as u64).sum();
        let location = CacheLocation::new(destination, transfer.tokens.clone());
        let ranks = &self.workers[transfer.receiver].ranks;
        ranks.broadcast(RankCommand::ImportCache(id, location, cache));
    }

    pub(crate) fn finish_transfer(&mut self, id: RequestId, observer: &mut dyn Observer) {
        let Some(transfer) = self.transfers.remove(&id) else {
            return;
        };
        let now = self.now();
        let time = now - transfer.start;
        observer.transfer(&TransferRecord::new(time, [time; 2], transfer.bytes));
        self.cluster.transferred(now, id);
    }
}

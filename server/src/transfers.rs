//! The part of the twin's thread in the transfers of a prefill or a decode worker.

use std::time::Duration;

use rustc_hash::FxHashMap;
use twinfer_engine::{CacheLocation, Engine};
use twinfer_scheduler::{Nanos, RequestId};

use crate::handle::{ChoiceHandoff, PeerCommand};
use crate::metrics::ServerMetrics;
use crate::peer::Leases;
use crate::reporter::Reporter;

pub(crate) struct Transfers<'a> {
    metrics: &'a ServerMetrics,
    /// The requests that are not yet ready for their transfer.
    awaited: FxHashMap<RequestId, ChoiceHandoff>,
    leases: Leases,
}

impl<'a> Transfers<'a> {
    pub(crate) fn new(metrics: &'a ServerMetrics, lease: Duration) -> Self {
        Self {
            metrics,
            awaited: FxHashMap::default(),
            leases: Leases::new(lease),
        }
    }

    pub(crate) fn await_ready(&mut self, id: RequestId, handoff: ChoiceHandoff) {
        self.awaited.insert(id, handoff);
    }

    /// Begins the leases of the prompts that have been computed, and the reads that there is room for. Returns the
    /// former, whose clients can be answered.
    pub(crate) fn begin_ready(&mut self, engine: &mut Engine) -> Vec<(RequestId, CacheLocation)> {
        let mut lent = Vec::new();
        for (id, location) in engine.take_ready_transfers() {
            match self.awaited.remove(&id) {
                Some(ChoiceHandoff::Lend(claim)) => {
                    self.leases.begin(engine.now(), id, claim, location.clone());
                    lent.push((id, location));
                }
                // A task that has given up has said so, and that command frees the room.
                Some(ChoiceHandoff::Fetch(room)) => _ = room.send(location),
                None => unreachable!("any other request is served whole"),
            }
        }
        lent
    }

    pub(crate) fn carry_out(
        &mut self,
        command: PeerCommand,
        engine: &mut Engine,
        reporter: &mut Reporter,
    ) {
        match command {
            PeerCommand::Claim(claim, reply) => {
                let _ = reply.send(self.leases.renew(engine.now(), &claim));
            }
            PeerCommand::Release(lease, reply) => {
                let request = self.leases.release(&lease);
                if let Some(id) = request {
                    engine.end_transfer(id, true);
                }
                let _ = reply.send(request.is_some());
            }
            PeerCommand::FetchEnded(id, result) => {
                self.awaited.remove(&id);
                let is_wanted = engine.end_transfer(id, result.is_ok());
                match result {
                    Ok(fetched) => {
                        self.metrics
                            .record_transfer(fetched.tokens, &fetched.record);
                        reporter.add_transfer(id, fetched.record);
                    }
                    Err(cause) if is_wanted => self.note_failure(&cause),
                    Err(_) => {}
                }
            }
            PeerCommand::Unreachable(cause) => self.note_failure(&cause),
        }
    }

    pub(crate) fn end_expired(&mut self, engine: &mut Engine) {
        for id in self.leases.take_expired(engine.now()) {
            tracing::warn!(
                "no decode worker has read the cache of request {}, so it is freed",
                id.0
            );
            self.metrics.record_expired_lease();
            engine.abort(id, None);
        }
    }

    pub(crate) fn next_expiry(&self) -> Option<Nanos> {
        self.leases.next_end()
    }

    /// For a request that has ended. To be called before the next command, since its blocks may be another's by now.
    pub(crate) fn forget(&mut self, id: RequestId) {
        self.awaited.remove(&id);
        self.leases.forget(id);
    }

    /// For a request that is being cancelled. One that is being read goes on until that has ended.
    pub(crate) fn revoke_lease(&mut self, id: RequestId) {
        self.leases.forget(id);
    }

    fn note_failure(&self, cause: &str) {
        tracing::warn!("{cause}; the prompt is computed here");
        self.metrics.record_failed_transfer();
    }
}

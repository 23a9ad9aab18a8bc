//! The blocks that a prefill worker holds for decode workers.

use std::collections::HashMap;
use std::time::Duration;

use twinfer_engine::CacheLocation;
use twinfer_scheduler::{Nanos, RequestId};

use super::messages::{Claim, Grant, LeaseId, PromptDigest};

struct Lease {
    request: RequestId,
    prompt: PromptDigest,
    location: CacheLocation,
    end: Nanos,
}

/// Each method that takes a lease away returns its request, whose blocks the caller frees. Every lease holds a block,
/// so the pool bounds their number.
pub(crate) struct Leases {
    duration: Duration,
    open: HashMap<LeaseId, Lease>,
}

impl Leases {
    pub(crate) fn new(duration: Duration) -> Self {
        let open = HashMap::new();
        Self { duration, open }
    }

    pub(crate) fn begin(
        &mut self,
        now: Nanos,
        request: RequestId,
        claim: Claim,
        location: CacheLocation,
    ) {
        let lease = Lease {
            request,
            prompt: claim.prompt,
            location,
            end: now + self.duration.into(),
        };
        self.open.insert(claim.lease, lease);
    }

    pub(crate) fn renew(&mut self, now: Nanos, claim: &Claim) -> Option<Grant> {
        let lease = self.open.get_mut(&claim.lease)?;
        if lease.prompt != claim.prompt {
            return None;
        }
        lease.end = now + self.duration.into();
        Some(Grant {
            location: lease.location.clone(),
            duration: self.duration,
        })
    }

    pub(crate) fn release(&mut self, lease: &LeaseId) -> Option<RequestId> {
        Some(self.open.remove(lease)?.request)
    }

    /// Those of all choices of a response.
    pub(crate) fn release_all(&mut self, remote_request_id: &str) -> Vec<RequestId> {
        self.take(|id, _| id.remote_request_id == remote_request_id)
    }

    pub(crate) fn take_expired(&mut self, now: Nanos) -> Vec<RequestId> {
        self.take(|_, lease| lease.end <= now)
    }

    /// For a request that has been cancelled, and has lost its blocks.
    pub(crate) fn forget(&mut self, request: RequestId) {
        self.open.retain(|_, lease| lease.request != request);
    }

    pub(crate) fn next_end(&self) -> Option<Nanos> {
        self.open.values().map(|lease| lease.end).min()
    }

    fn take(&mut self, is_wanted: impl Fn(&LeaseId, &Lease) -> bool) -> Vec<RequestId> {
        let taken = self.open.extract_if(|id, lease| is_wanted(id, lease));
        taken.map(|(_, lease)| lease.request).collect()
    }
}

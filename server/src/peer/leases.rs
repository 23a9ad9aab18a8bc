//! The blocks that a prefill worker holds for decode workers.

use std::collections::HashMap;
use std::time::Duration;

use twinfer_engine::CacheLocation;
use twinfer_scheduler::{Nanos, RequestId};

use super::messages::{Claim, Grant, PromptDigest};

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
    /// By their `remote_request_id`.
    open: HashMap<String, Lease>,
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
        self.open.insert(claim.remote_request_id, lease);
    }

    pub(crate) fn renew(&mut self, now: Nanos, claim: &Claim) -> Option<Grant> {
        let lease = self.open.get_mut(&claim.remote_request_id)?;
        if lease.prompt != claim.prompt {
            return None;
        }
        lease.end = now + self.duration.into();
        Some(Grant {
            location: lease.location.clone(),
            duration: self.duration,
        })
    }

    pub(crate) fn release(&mut self, remote_request_id: &str) -> Option<RequestId> {
        Some(self.open.remove(remote_request_id)?.request)
    }

    pub(crate) fn take_expired(&mut self, now: Nanos) -> Vec<RequestId> {
        let expired = self.open.extract_if(|_, lease| lease.end <= now);
        expired.map(|(_, lease)| lease.request).collect()
    }

    /// For a request that has been cancelled, and has lost its blocks.
    pub(crate) fn forget(&mut self, request: RequestId) {
        self.open.retain(|_, lease| lease.request != request);
    }

    pub(crate) fn next_end(&self) -> Option<Nanos> {
        self.open.values().map(|lease| lease.end).min()
    }
}

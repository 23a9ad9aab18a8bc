//! What a decode worker asks a prefill worker over HTTP.

use std::time::Duration;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinfer_engine::{CacheLocation, Submission};

use super::key::hex;
use super::options::TransferTerms;

/// Gives a [`Handshake`].
pub(crate) const HANDSHAKE_ROUTE: &str = "/twinfer/peer/handshake";
/// Takes a [`Claim`] and renews its lease. Gives a [`Grant`], or null if there is no such lease.
pub(crate) const CLAIM_ROUTE: &str = "/twinfer/peer/claim";
/// Takes a `remote_request_id` and frees its blocks. Says whether they were still held, and so whether what was read is good.
pub(crate) const RELEASE_ROUTE: &str = "/twinfer/peer/release";

#[derive(Serialize, Deserialize)]
pub(super) struct Handshake {
    pub(super) terms: TransferTerms,
    /// A [`PoolLayout`](twinfer_engine::PoolLayout), which can be read only if the terms agree.
    pub(super) layout: Value,
    /// In base64.
    pub(super) nixl_metadata: String,
    /// Whether NIXL listens only there.
    pub(super) is_on_loopback: bool,
}

/// Keeps a client from pairing one prompt with the cache of another, which would then stay in the prefix cache.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PromptDigest(String);

impl PromptDigest {
    pub(crate) fn of(submission: &Submission) -> Self {
        let mut context = Context::new(&SHA256);
        submission.spell_prompt(|bytes| context.update(bytes));
        Self(hex(context.finish().as_ref()))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) remote_request_id: String,
    pub(crate) prompt: PromptDigest,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(super) location: CacheLocation,
    /// How long the lease lasts from now.
    pub(super) duration: Duration,
}

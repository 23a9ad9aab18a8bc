//! A prefill worker and a decode worker in processes of their own.
//!
//! The prefill worker computes a prompt, holds its blocks under a lease, and answers with `kv_transfer_params`. Whoever
//! drives the two passes those to the decode worker. That one claims the lease over HTTP, reads the blocks through
//! NIXL once it has room, and releases the lease. If anything fails, it computes the prompt.
//!
//! | File | Worker | Thread | Job |
//! |---|---|---|---|
//! | `params.rs`, `key.rs` | Both | HTTP | Read and write `kv_transfer_params`, and sign the address in them |
//! | `messages.rs` | Both | HTTP | The handshake, and the calls about a lease |
//! | `lender.rs` | Prefill | HTTP | Has the pool registered, and the handshake ready |
//! | `leases.rs` | Prefill | The twin's | Keeps the leases, and finds those that have run out |
//! | `fetcher.rs` | Decode | HTTP | Takes a request from the handshake to the release |
//! | `reader.rs`, `nixl.rs` | Decode | One for each prefill worker | Read the blocks |

mod fetcher;
mod key;
mod leases;
mod lender;
mod messages;
#[cfg_attr(not(feature = "nixl"), path = "without_nixl.rs")]
mod nixl;
mod options;
mod params;
mod reader;

pub(crate) use fetcher::{Fetched, Fetcher, FindError, Peer};
pub use key::random_id;
pub(crate) use leases::Leases;
pub(crate) use lender::Lender;
pub(crate) use messages::{
    CLAIM_ROUTE, Claim, Grant, HANDSHAKE_ROUTE, PromptDigest, RELEASE_ROUTE,
};
pub(crate) use nixl::Agent;
pub use nixl::check_nixl;
pub use options::{PeerOptions, TransferTerms};
pub(crate) use params::{PARAMS_FIELD, TransferParams};

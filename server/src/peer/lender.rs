//! What a prefill worker tells others of itself.

use std::net::SocketAddr;

use axum::body::Bytes;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use twinfer_engine::PoolLayout;

use super::key::TransferKey;
use super::messages::Handshake;
use super::nixl::Agent;
use super::options::PeerOptions;
use super::params::RemoteCache;

pub(crate) struct Lender {
    engine_id: String,
    host: String,
    port: u16,
    ranks: usize,
    /// What decode workers must show.
    pub(crate) token: String,
    /// As JSON.
    pub(crate) handshake: Bytes,
}

impl Lender {
    /// Decode workers can read the pool for as long as the agent lives. `address` is that of the HTTP server.
    pub(crate) fn new(
        options: PeerOptions,
        layout: &PoolLayout,
        address: SocketAddr,
    ) -> Result<(Self, Agent), String> {
        let is_on_loopback = address.ip().is_loopback();
        let agent = Agent::to_be_read(layout, is_on_loopback)?;
        let handshake = Handshake {
            terms: options.terms,
            layout: serde_json::to_value(layout).expect("its keys are numbers"),
            nixl_metadata: STANDARD.encode(agent.metadata()?),
            is_on_loopback,
        };
        let key = TransferKey::new(&options.key);
        let engine_id = key.new_engine_id(&options.host, address.port());
        let lender = Self {
            token: key.token_for(&engine_id),
            engine_id,
            host: options.host,
            port: address.port(),
            ranks: layout.num_ranks(),
            handshake: serde_json::to_vec(&handshake)
                .expect("its keys are strings")
                .into(),
        };
        Ok((lender, agent))
    }

    /// The `kv_transfer_params` of a response.
    pub(crate) fn params(&self, remote_request_id: String) -> Value {
        let cache = RemoteCache {
            remote_engine_id: self.engine_id.clone(),
            remote_request_id,
            remote_host: self.host.clone(),
            remote_port: self.port,
        };
        cache.to_json(self.ranks)
    }
}

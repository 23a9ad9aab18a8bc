//! A decode worker's calls to the prefill workers.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::http::uri::Authority;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::sync::{OnceCell, oneshot};
use twinfer_engine::{CacheLocation, PoolLayout};
use twinfer_scheduler::{Nanos, TransferRecord};

use super::key::TransferKey;
use super::messages::{CLAIM_ROUTE, Claim, Grant, HANDSHAKE_ROUTE, Handshake, RELEASE_ROUTE};
use super::nixl::Agent;
use super::options::{PeerOptions, TransferTerms};
use super::params::{PARAMS_FIELD, RemoteCache};
use super::reader::{Link, Reader};
use crate::api_error::ApiError;
use crate::http_client::{CallError, PATIENCE, WorkerClient};

/// A prefill worker that no request has named for this long is forgotten when a new one turns up.
const MAX_UNUSED_TIME: Duration = Duration::from_secs(600);
const RENEWALS_PER_LEASE: u32 = 3;

pub(crate) struct Fetcher {
    key: TransferKey,
    terms: TransferTerms,
    layout: Arc<PoolLayout>,
    /// By their engine ids.
    peers: Mutex<HashMap<String, KnownPeer>>,
}

struct KnownPeer {
    address: Authority,
    /// A handshake that has failed leaves it empty.
    verdict: Arc<OnceCell<Verdict>>,
    last_used: Instant,
}

enum Verdict {
    Accepted(Arc<Peer>),
    /// With the reason.
    Refused(String),
}

pub(crate) enum FindError {
    /// The request fails.
    Refused(ApiError),
    /// The request can still be served whole.
    Unreachable(String),
}

/// A prefill worker that has passed the handshake.
pub(crate) struct Peer {
    client: WorkerClient,
    reader: Reader,
}

/// A cache that has arrived.
pub(crate) struct Fetched {
    pub(crate) tokens: u32,
    pub(crate) record: TransferRecord,
}

impl Fetcher {
    /// An agent is made and dropped, so that a pool which NIXL cannot register fails the start and not each request.
    pub(crate) fn new(
        options: PeerOptions,
        layout: Arc<PoolLayout>,
        address: SocketAddr,
    ) -> Result<Self, String> {
        Agent::to_read(&layout, address.ip().is_loopback())?;
        Ok(Self {
            key: TransferKey::new(&options.key),
            terms: options.terms,
            layout,
            peers: Mutex::default(),
        })
    }

    /// The worker that has a cache.
    pub(crate) async fn find(&self, cache: &RemoteCache) -> Result<Arc<Peer>, FindError> {
        let address = self.signed_address(cache).map_err(FindError::Refused)?;
        let engine_id = &cache.remote_engine_id;
        let verdict = self.verdict_on(engine_id, &address);
        let reached = verdict.get_or_try_init(|| self.shake_hands(engine_id, &address));
        let reached = tokio::time::timeout(PATIENCE, reached).await;
        match reached.unwrap_or_else(|_| Err(CallError::silent())) {
            Ok(Verdict::Accepted(peer)) => Ok(peer.clone()),
            Ok(Verdict::Refused(reason)) => {
                let error = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, reason);
                Err(FindError::Refused(error))
            }
            Err(cause) => Err(FindError::Unreachable(format!(
                "the handshake with {address} has failed: {cause}"
            ))),
        }
    }

    pub(crate) fn close(&self) {
        for known in self.peers.lock().expect("no holder panics").values() {
            if let Some(Verdict::Accepted(peer)) = known.verdict.get() {
                peer.reader.close();
            }
        }
    }

    fn signed_address(&self, cache: &RemoteCache) -> Result<Authority, ApiError> {
        let RemoteCache {
            remote_engine_id: engine_id,
            remote_host: host,
            remote_port: port,
            ..
        } = cache;
        if !self.key.has_signed(engine_id, host, *port) {
            let problem = "no prefill worker with this worker's transfer key has given these; \
                pass them on as they are, and give all workers the same TWINFER_TRANSFER_KEY";
            tracing::warn!("{PARAMS_FIELD}: {problem}");
            return Err(ApiError::of_param(PARAMS_FIELD, problem));
        }
        let address = match host.parse::<Ipv6Addr>() {
            Ok(_) => format!("[{host}]:{port}"),
            Err(_) => format!("{host}:{port}"),
        };
        let address = address.parse::<Authority>();
        address.map_err(|cause| ApiError::of_param(PARAMS_FIELD, cause))
    }

    /// A worker that is new takes the place of any that had its address.
    fn verdict_on(&self, engine_id: &str, address: &Authority) -> Arc<OnceCell<Verdict>> {
        let mut peers = self.peers.lock().expect("no holder panics");
        if !peers.contains_key(engine_id) {
            peers.retain(|_, known| {
                known.address != *address && known.last_used.elapsed() < MAX_UNUSED_TIME
            });
        }
        let last_used = Instant::now();
        let known = peers.entry(engine_id.into()).or_insert_with(|| KnownPeer {
            address: address.clone(),
            verdict: Arc::default(),
            last_used,
        });
        known.last_used = last_used;
        known.verdict.clone()
    }

    async fn shake_hands(
        &self,
        engine_id: &str,
        address: &Authority,
    ) -> Result<Verdict, CallError> {
        let token = self.key.token_for(engine_id);
        let client = WorkerClient::new(address.clone(), Some(token));
        let handshake: Handshake = client.call(HANDSHAKE_ROUTE, &()).await?;
        if let Some(difference) = self.terms.difference_from(&handshake.terms) {
            let refusal = format!("the prefill worker at {address} {difference}");
            tracing::warn!("{refusal}");
            return Ok(Verdict::Refused(refusal));
        }
        tracing::info!("reading caches from the prefill worker at {address}");
        let metadata = STANDARD.decode(handshake.nixl_metadata);
        let reader = Reader::start(Link {
            own: self.layout.clone(),
            remote: serde_json::from_value(handshake.layout).map_err(CallError::broken)?,
            metadata: metadata.map_err(CallError::broken)?,
            is_on_loopback: handshake.is_on_loopback,
        });
        Ok(Verdict::Accepted(Arc::new(Peer { client, reader })))
    }
}

impl Peer {
    /// Keeps the lease until the twin has made `room`, reads the cache into that, and releases the lease. The result is
    /// `None` if the request has ended first.
    pub(crate) async fn fetch(
        &self,
        claim: &Claim,
        room: oneshot::Receiver<CacheLocation>,
    ) -> Result<Option<Fetched>, String> {
        let fetched = self.read_and_release(claim, room).await;
        let address = self.client.address();
        fetched.map_err(|cause| format!("the cache at {address} was not read: {cause}"))
    }

    /// For a lease that is not needed after all. If this fails, the lease runs out.
    pub(crate) async fn give_up(&self, claim: &Claim) {
        let _ = self.release(claim).await;
    }

    async fn read_and_release(
        &self,
        claim: &Claim,
        room: oneshot::Receiver<CacheLocation>,
    ) -> Result<Option<Fetched>, String> {
        let grant = self.claim(claim).await?;
        let mut loss = pin!(self.renew_until_lost(claim, grant.duration));
        let destination = tokio::select! {
            room = room => room,
            cause = &mut loss => return Err(cause),
        };
        let Ok(destination) = destination else {
            return Ok(None);
        };

        let start = Instant::now();
        let tokens = destination.num_tokens();
        let mut read = pin!(self.reader.read(grant.location, destination));
        let read = tokio::select! {
            read = &mut read => read?,
            // The blocks cannot be given up while they are being written. The release tells whether they are good.
            _ = loss => read.await?,
        };
        if !self.release(claim).await? {
            return Err("its lease has ended during the read".into());
        }
        let busy = Nanos::from(read.duration);
        let record = TransferRecord::new(start.elapsed().into(), [busy; 2], read.bytes);
        Ok(Some(Fetched { tokens, record }))
    }

    async fn claim(&self, claim: &Claim) -> Result<Grant, String> {
        let grant: Result<Option<Grant>, _> = self.client.call(CLAIM_ROUTE, claim).await;
        let grant = grant.map_err(|cause| cause.to_string())?;
        grant.ok_or_else(|| "its lease has ended, or is for another prompt".into())
    }

    async fn renew_until_lost(&self, claim: &Claim, duration: Duration) -> String {
        loop {
            tokio::time::sleep(duration / RENEWALS_PER_LEASE).await;
            if let Err(cause) = self.claim(claim).await {
                return cause;
            }
        }
    }

    async fn release(&self, claim: &Claim) -> Result<bool, String> {
        let was_held = self
            .client
            .call(RELEASE_ROUTE, &claim.remote_request_id)
            .await;
        was_held.map_err(|cause| cause.to_string())
    }
}

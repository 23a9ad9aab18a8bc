//! What a prefill or a decode worker must be told.

use std::time::Duration;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use twinfer_engine::PoolLayout;
use twinfer_model::Shard;

use super::key::hex;

/// The bytes of a digest that a message shows.
const SHOWN_DIGEST_BYTES: usize = 6;

/// How a worker finds the others, and what it asks of them.
pub struct PeerOptions {
    /// A secret that the workers share, and their clients do not have.
    pub key: String,
    /// The name or the address by which decode workers reach this one.
    pub host: String,
    /// How long a prefill worker holds blocks that no decode worker asks about.
    pub lease: Duration,
    /// What both sides of a transfer must have in common.
    pub terms: TransferTerms,
}

/// All that a cache depends on, each under the name that a refusal gives it.
#[derive(Clone, Serialize, Deserialize)]
pub struct TransferTerms(Vec<(String, String)>);

impl TransferTerms {
    /// `weights` is a sample of the checkpoint. Without one, the weights are random.
    pub fn new(shard: &Shard, weights: Option<&[u8]>) -> Self {
        let model = &shard.model;
        let precision = shard.precision;
        let layout = format!("version {}", PoolLayout::VERSION);
        let config = short_digest(format!("{model:?}").as_bytes());
        let shape = format!(
            "{:?} with {} layers, config {config}",
            model.architecture,
            model.layers.len()
        );
        let mut terms = vec![
            ("cache layout", layout),
            ("model", shape),
            (
                "model weights",
                weights.map_or("random".into(), short_digest),
            ),
            ("dtype", precision.activations.to_string()),
            ("kv_cache_dtype", precision.kv.to_string()),
        ];
        if model.gdn.is_some() {
            terms.push(("mamba_ssm_cache_dtype", precision.state.to_string()));
        }
        let owned = terms.into_iter().map(|(name, value)| (name.into(), value));
        Self(owned.collect())
    }

    /// The first term on which a prefill worker's differ from these, as the end of a sentence about that worker.
    pub(super) fn difference_from(&self, theirs: &Self) -> Option<String> {
        self.0.iter().find_map(|(name, own)| {
            let term = theirs.0.iter().find(|(other, _)| other == name);
            let other = term.map_or("none", |(_, value)| value);
            (other != own).then(|| {
                format!("differs in its {name}: it has {other}, and this worker has {own}")
            })
        })
    }
}

fn short_digest(bytes: &[u8]) -> String {
    hex(&digest(&SHA256, bytes).as_ref()[..SHOWN_DIGEST_BYTES])
}

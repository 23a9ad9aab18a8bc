//! vLLM's `kv_transfer_params`, as its NIXL connector has them.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api_error::{ApiError, parse_param};

pub(crate) const PARAMS_FIELD: &str = "kv_transfer_params";

/// What a request asks of a worker.
pub(crate) enum TransferParams {
    /// Compute the prompt, and hold its cache.
    RemoteDecode,
    /// Read the prompt's cache from there.
    RemotePrefill(RemoteCache),
}

/// The block ids that come with these are not read. They could name another request's cache, so the decode worker asks
/// the prefill worker for them.
#[derive(Deserialize)]
pub(crate) struct RemoteCache {
    pub(crate) remote_engine_id: String,
    pub(crate) remote_request_id: String,
    pub(crate) remote_host: String,
    pub(crate) remote_port: u16,
}

#[derive(Deserialize)]
struct Directions {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
}

impl TransferParams {
    /// `None` if they ask for nothing.
    pub(crate) fn read(value: Option<Value>) -> Result<Option<Self>, ApiError> {
        let Some(value) = value else {
            return Ok(None);
        };
        let directions: Directions = parse_param(PARAMS_FIELD, value.clone())?;
        match (directions.do_remote_decode, directions.do_remote_prefill) {
            (Some(true), Some(true)) => Err(ApiError::of_param(
                PARAMS_FIELD,
                "give do_remote_decode or do_remote_prefill, and not both",
            )),
            (Some(true), _) => Ok(Some(Self::RemoteDecode)),
            (_, Some(true)) => Ok(Some(Self::RemotePrefill(parse_param(PARAMS_FIELD, value)?))),
            _ => Ok(None),
        }
    }

    /// What a front sends to a prefill worker.
    pub(crate) fn for_prefill() -> Value {
        json!({"do_remote_decode": true, "do_remote_prefill": false})
    }
}

impl RemoteCache {
    /// What a prefill worker answers, but for `remote_block_ids`.
    pub(super) fn to_json(&self, ranks: usize) -> Value {
        json!({
            "do_remote_prefill": true,
            "do_remote_decode": false,
            "remote_engine_id": self.remote_engine_id,
            "remote_request_id": self.remote_request_id,
            "remote_host": self.remote_host,
            "remote_port": self.remote_port,
            "tp_size": ranks,
        })
    }
}

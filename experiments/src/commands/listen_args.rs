//! The flags with which `serve` and `route` take their clients.

use std::net::TcpListener;

use clap::Args;
use serde_json::json;

use crate::error::{Error, Result};
use crate::report::Report;
use crate::twins::ServeOptions;

#[derive(Args)]
pub(super) struct ListenArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send; VLLM_API_KEY is read too
    #[arg(
        long,
        env = "TWINFER_API_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    api_key: Option<String>,
    /// The most requests that run or wait; more get 429
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..=i64::from(ServeOptions::MAX_REQUESTS)))]
    pub(super) max_requests: u32,
}

impl ListenArgs {
    pub(super) fn api_key(&self) -> Option<String> {
        let given = self.api_key.clone();
        given.or_else(|| std::env::var("VLLM_API_KEY").ok())
    }

    pub(super) fn listen(&self) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        TcpListener::bind((host.as_str(), *port)).map_err(|cause| {
            let message =
                format!("cannot listen on {host}:{port}; choose another --host or --port: {cause}");
            Error::setting("port", message)
        })
    }
}

pub(super) fn stopped_after(requests: u64) -> Report {
    let text = format!("Stopped after {requests} requests.");
    Report::new(json!({"requests": requests}), text)
}

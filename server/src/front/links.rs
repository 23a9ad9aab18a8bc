//! A front's workers, as its HTTP thread has them, and the commands to the thread of the routers.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Sender;
use std::time::Instant;

use axum::http::Uri;
use axum::http::uri::Authority;
use tokio::sync::{oneshot, watch};
use twinfer_scheduler::{RequestId, Role};

use super::metrics::FrontMetrics;
use crate::http_client::{CallError, WorkerClient};
use crate::protocol::{Description, Report};

/// What users may leave on the end of a worker's address.
const EMPTY_PATHS: [&str; 3] = ["/", "/v1", "/v1/"];

#[derive(Clone, PartialEq)]
pub(super) enum Health {
    Up,
    /// It takes no more requests, and finishes those that it has.
    Leaving,
    /// With the reason.
    Down(String),
}

pub(super) struct WorkerLink {
    pub(super) role: Role,
    pub(super) client: WorkerClient,
    pub(super) health: watch::Sender<Health>,
    /// Whether its router has asked what workers have cached.
    pub(super) is_asked_for_cache: AtomicBool,
}

impl WorkerLink {
    pub(super) fn new(role: Role, url: &str, key: Option<String>) -> Result<Self, String> {
        let address = address_in(url).ok_or_else(|| {
            format!("`{url}` is not a worker's address; write it as in http://node1:8000")
        })?;
        Ok(Self {
            role,
            client: WorkerClient::new(address, key),
            health: watch::Sender::new(Health::Down("it has not answered yet".into())),
            is_asked_for_cache: AtomicBool::new(false),
        })
    }

    pub(super) fn is_up(&self) -> bool {
        *self.health.borrow() == Health::Up
    }

    /// Gives up on `work` when the worker goes down, which a connection does not always show.
    pub(super) async fn unless_lost<T>(
        &self,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let mut health = self.health.subscribe();
        tokio::select! {
            biased;
            result = work => result,
            _ = health.wait_for(|health| matches!(health, Health::Down(_))) => {
                Err(CallError::Broken("it has gone down".into()))
            }
        }
    }

    pub(super) fn role_name(&self) -> &'static str {
        role_name(self.role)
    }
}

impl std::fmt::Display for WorkerLink {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the {} at {}", self.role_name(), self.client.address())
    }
}

pub(super) fn role_name(role: Role) -> &'static str {
    match role {
        Role::Prefill => "prefill worker",
        Role::Decode => "decode worker",
        _ => "replica",
    }
}

fn address_in(url: &str) -> Option<Authority> {
    let url = url.trim();
    let scheme = if url.contains("://") { "" } else { "http://" };
    let uri: Uri = format!("{scheme}{url}").parse().ok()?;
    let address = uri.authority()?;
    let is_plain = uri.scheme_str()?.eq_ignore_ascii_case("http")
        && EMPTY_PATHS.contains(&uri.path())
        && !address.as_str().contains('@');
    is_plain.then(|| address.clone())
}

/// Where a request goes. Workers are numbered as in the cluster.
pub(super) struct Placement {
    pub(super) prefill: Option<usize>,
    pub(super) decode: usize,
}

pub(super) enum FrontCommand {
    /// The reply is dropped if no worker can take the request.
    Route {
        description: Description,
        /// Workers, each with the prompt tokens that it has cached.
        cached: Vec<(usize, u32)>,
        reply: oneshot::Sender<Placement>,
    },
    /// With the reason, unless its client has given up.
    Abort(RequestId, Option<String>),
    /// From a worker, with when it arrived.
    Report(usize, Instant, Box<Report>),
    Down(usize),
    Quit,
}

/// What all of a front's tasks share.
pub(super) struct Links {
    /// The prefill workers first.
    pub(super) workers: Vec<WorkerLink>,
    pub(super) metrics: FrontMetrics,
    pub(super) commands: Sender<FrontCommand>,
}

impl Links {
    /// If the routers' thread has stopped, the command is dropped.
    pub(super) fn send(&self, command: FrontCommand) {
        let _ = self.commands.send(command);
    }

    /// What keeps the front from serving as it should: each worker of a role that has none up.
    pub(super) fn missing(&self) -> Vec<String> {
        let has_one_up = |role| {
            self.workers
                .iter()
                .any(|other| other.role == role && other.is_up())
        };
        let unreplaced = self
            .workers
            .iter()
            .filter(|worker| !has_one_up(worker.role));
        let describe = |worker: &WorkerLink| match &*worker.health.borrow() {
            Health::Down(cause) => format!("{worker} is down: {cause}"),
            _ => format!("{worker} has been stopped"),
        };
        unreplaced.map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_users_write_it() {
        for url in [
            "http://node1:8000",
            "node1:8000",
            " HTTP://node1:8000/ ",
            "http://node1:8000/v1",
        ] {
            assert_eq!(address_in(url).unwrap(), "node1:8000", "{url}");
        }
        assert_eq!(address_in("http://[::1]:80").unwrap(), "[::1]:80");
        for url in [
            "",
            "https://node1",
            "http://node1/other",
            "http://me:key@node1",
            "a b",
        ] {
            assert_eq!(address_in(url), None, "{url}");
        }
    }
}

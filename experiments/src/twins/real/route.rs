//! A scenario's routers in front of workers in other processes.

use std::net::TcpListener;

use twinfer_server::{Front, FrontOptions, RoleOptions, ServerError, ServerOptions};

use crate::error::{Error, Result};
use crate::progress;
use crate::scenario::{GroupSettings, Scenario};

/// Where a front's workers are.
pub(crate) struct WorkerUrls {
    /// Empty if the others are replicas.
    pub(crate) prefill: Vec<String>,
    /// The workers that generate output.
    pub(crate) decode: Vec<String>,
    /// Their API key.
    pub(crate) key: Option<String>,
}

/// Serves on `listener` until the process gets SIGTERM or SIGINT and the running requests have ended. Returns how many
/// requests there were.
pub(crate) fn route(
    scenario: &Scenario,
    workers: WorkerUrls,
    listener: TcpListener,
    options: ServerOptions,
) -> Result<u64> {
    let address = listener.local_addr().map_err(ServerError::from)?;
    super::serve::warn_if_open(address, options.api_key.as_deref());
    let groups = scenario.groups();
    let decode_router = &groups[groups.len() - 1].engine.router;
    let title = match (workers.prefill.len(), workers.decode.len()) {
        (0, replicas) => format!("Replicas: {replicas}, behind {decode_router}"),
        (prefill, decode) => format!(
            "Prefill workers: {prefill}, behind {}. Decode workers: {decode}, behind {decode_router}",
            groups[0].engine.router
        ),
    };
    let announce = || {
        progress::notice(title);
        progress::notice(format_args!("Listening on http://{address}"));
    };
    Ok(new_front(scenario, workers)?.serve(listener, options, announce)?)
}

/// A front with the scenario's routers and SLOs.
pub(super) fn new_front(scenario: &Scenario, workers: WorkerUrls) -> Result<Front> {
    let groups = scenario.groups();
    let mut prefill = None;
    if !workers.prefill.is_empty() {
        prefill = Some(with_router(scenario, &groups[0], workers.prefill)?);
    }
    let mut front = Front::new(FrontOptions {
        prefill,
        decode: with_router(scenario, &groups[groups.len() - 1], workers.decode)?,
        worker_key: workers.key,
    })?;
    let slos = scenario.class_slos();
    front.cluster().set_slos(scenario.slo.for_scheduler(), slos);
    Ok(front)
}

/// A front cannot move a request from one of its workers to another.
pub(super) fn refuse_migration(scenario: &Scenario) -> Result<()> {
    for group in scenario.groups() {
        with_router(scenario, group, Vec::new())?;
    }
    Ok(())
}

fn with_router(
    scenario: &Scenario,
    group: &GroupSettings,
    urls: Vec<String>,
) -> Result<RoleOptions> {
    let router = scenario.router_of(group)?;
    if router.rebalance_interval().is_some() {
        return Err(Error::unsupported(format!(
            "the router `{}` migrates requests, which works only within one process; choose another",
            group.engine.router
        )));
    }
    Ok(RoleOptions { urls, router })
}

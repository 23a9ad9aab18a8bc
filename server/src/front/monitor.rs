//! Follows one worker's reports. It is up for as long as they come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::{Method, StatusCode};
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::links::{FrontCommand, Health, Links, WorkerLink, role_name};
use crate::http_client::{CallError, PATIENCE, Reassembler, successful};
use crate::protocol::{REPORTS_ROUTE, Report};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub(super) async fn monitor(links: Arc<Links>, index: usize) {
    let worker = &links.workers[index];
    loop {
        let ending = follow_reports(&links, index).await;
        let before = worker.health.borrow().clone();
        let health = match ending {
            Ok(()) => Health::Leaving,
            // Its last responses may still be on their way.
            Err(CallError::Unreachable(_)) if before == Health::Leaving => Health::Leaving,
            Err(cause) => Health::Down(explain(cause)),
        };
        links.send(FrontCommand::Down(index));
        if health != before {
            if let Health::Down(cause) = &health {
                tracing::warn!("{worker} is down: {cause}");
            }
            set_health(&links, worker, health);
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Returns when the worker ends its reports, as it does when it has been asked to stop and has no request left.
async fn follow_reports(links: &Links, index: usize) -> Result<(), CallError> {
    let worker = &links.workers[index];
    let opened = async {
        let request = worker.client.request(Method::GET, REPORTS_ROUTE);
        successful(worker.client.send(request, Bytes::new()).await?).await
    };
    let body = timeout(PATIENCE, opened).await;
    let mut chunks = body.map_err(|_| CallError::silent())??.into_data_stream();
    let mut lines = Reassembler::new(b"\n");
    loop {
        let next = timeout(PATIENCE, chunks.next()).await;
        let Some(chunk) = next.map_err(|_| CallError::silent())? else {
            return Ok(());
        };
        let received = Instant::now();
        let whole = lines.push(&chunk.map_err(CallError::cut_off)?);
        for report in serde_json::Deserializer::from_slice(&whole).into_iter::<Report>() {
            let report = report.map_err(CallError::broken)?;
            let role = report.config.as_ref().map(|config| config.role);
            if let Some(role) = role
                && role != worker.role
            {
                return Err(CallError::Broken(format!(
                    "it was started as a {}; --prefill and --decode name servers with that --role, and --worker those with none",
                    role_name(role)
                )));
            }
            if role.is_some() {
                tracing::info!("{worker} is up");
                set_health(links, worker, Health::Up);
            } else if report.load.is_none() && worker.is_up() {
                tracing::info!("{worker} is stopping");
                set_health(links, worker, Health::Leaving);
            }
            // The routers learn last, or a request could be sent to a worker that still counts as down.
            links.send(FrontCommand::Report(index, received, Box::new(report)));
        }
    }
}

fn set_health(links: &Links, worker: &WorkerLink, health: Health) {
    let address = worker.client.address().as_str();
    links.metrics.set_up(address, health == Health::Up);
    worker.health.send_replace(health);
}

fn explain(cause: CallError) -> String {
    match cause {
        CallError::Status(StatusCode::UNAUTHORIZED, _) => {
            "it refuses the key; give its --api-key to the front as --worker-api-key".into()
        }
        CallError::Status(StatusCode::NOT_FOUND, _) => {
            "it is not a `twinfer serve` of this release".into()
        }
        other => other.to_string(),
    }
}

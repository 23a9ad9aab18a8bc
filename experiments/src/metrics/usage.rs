//! Sums up how the workers and the links between them were used.

use twinfer_scheduler::{Nanos, Role, StepRecord, TransferRecord};

use super::roles::{RoleSummary, TransferSummary};
use super::stats::LatencyHistogram;
use super::summary::Summary;
use crate::scenario::{Deployment, GroupPlan, MeanLengths};

/// Stands for the duration of a run that took no time.
const MIN_DURATION_S: f64 = 1e-9;
const NANOS_PER_SECOND: f64 = 1e9;
const BYTES_PER_MIB: f64 = (1 << 20) as f64;

#[derive(Default)]
pub(super) struct Usage {
    pub(super) num_steps: u64,
    pub(super) peak_running: u32,
    pub(super) peak_pool_use: f64,
    workers: Vec<WorkerTotals>,
    transfers: TransferTotals,
}

#[derive(Clone, Copy, Default)]
struct WorkerTotals {
    busy: Nanos,
    /// Running requests, integrated over time.
    request_nanos: u128,
    last_end: Nanos,
    peak_used_blocks: u32,
}

#[derive(Default)]
struct TransferTotals {
    times: LatencyHistogram,
    bytes: u64,
    /// The links of the prefill workers, and those of the decode workers.
    busy: [Nanos; 2],
}

impl Usage {
    #[inline]
    pub(super) fn add_step(&mut self, step: &StepRecord) {
        let load = step.load;
        self.num_steps += 1;
        self.peak_running = self.peak_running.max(load.running);

        if self.workers.len() <= step.worker {
            self.workers
                .resize(step.worker + 1, WorkerTotals::default());
        }
        let worker = &mut self.workers[step.worker];
        if load.used_blocks > worker.peak_used_blocks {
            worker.peak_used_blocks = load.used_blocks;
            self.peak_pool_use = self.peak_pool_use.max(load.pool_use());
        }
        // Steps overlap in a pipeline, and that time counts once.
        let busy = step.end - step.start.max(worker.last_end);
        worker.last_end = step.end;
        worker.busy += busy;
        worker.request_nanos += u128::from(busy.0) * u128::from(load.running);
    }

    pub(super) fn add_transfer(&mut self, transfer: &TransferRecord) {
        let totals = &mut self.transfers;
        totals.times.add(transfer.time, 1);
        totals.bytes = totals.bytes.saturating_add(transfer.bytes);
        for (total, busy) in totals.busy.iter_mut().zip(transfer.busy) {
            *total += busy;
        }
    }

    pub(super) fn add_roles(
        &self,
        summary: &mut Summary,
        deployment: &Deployment,
        lengths: MeanLengths,
        elapsed: Nanos,
    ) {
        let duration_s = elapsed.secs().max(MIN_DURATION_S);
        let mut workers = self.workers.iter().copied();
        for group in &deployment.groups {
            let own: Vec<_> = workers
                .by_ref()
                .take(group.settings.num_workers())
                .collect();
            let role = role_summary(group, &own, lengths, duration_s);
            summary
                .roles
                .insert(group.settings.role_name().into(), role);
        }
        if deployment.groups.len() > 1 {
            let transfer = self.transfers.summary(&deployment.groups, duration_s);
            summary.bottleneck = Some(bottleneck(summary, &transfer).into());
            summary.transfer = Some(transfer);
        }
    }
}

fn role_summary(
    group: &GroupPlan,
    workers: &[WorkerTotals],
    lengths: MeanLengths,
    duration_s: f64,
) -> RoleSummary {
    let worker_seconds = duration_s * group.settings.num_workers() as f64;
    let mut busy_seconds = 0.0;
    let mut request_seconds = 0.0;
    for worker in workers {
        busy_seconds += worker.busy.secs();
        request_seconds += worker.request_nanos as f64 / NANOS_PER_SECOND;
    }
    // A step may outlast the last request, if that was cancelled.
    let utilization = (busy_seconds / worker_seconds).min(1.0);
    let mean_running = request_seconds / worker_seconds;
    let max_running = group.request_fit(lengths).fit.requests.max(1);
    let occupancy = match group.settings.role {
        Role::Prefill => utilization,
        _ => (mean_running / f64::from(max_running)).min(1.0),
    };
    RoleSummary {
        topology: group.settings.topology(),
        num_gpus: group.settings.engine.gpus(),
        utilization,
        occupancy,
        step_time_shares: Default::default(),
        extrapolated_share: None,
    }
}

/// Whichever has the largest share of its capacity in use.
fn bottleneck<'a>(summary: &'a Summary, transfer: &TransferSummary) -> &'a str {
    let links = ("transfer", transfer.utilization);
    let roles = summary.roles().map(|(name, role)| (name, role.occupancy));
    let fullest = roles.chain([links]).max_by(|a, b| a.1.total_cmp(&b.1));
    fullest.unwrap_or(links).0
}

impl TransferTotals {
    fn summary(&self, groups: &[GroupPlan], duration_s: f64) -> TransferSummary {
        let mut utilization: f64 = 0.0;
        for (busy, group) in self.busy.iter().zip(groups) {
            let share = busy.secs() / duration_s / group.settings.num_workers() as f64;
            utilization = utilization.max(share);
        }
        let count = self.times.len();
        let times = self.times.stats();
        TransferSummary {
            count,
            mean_ms: times.mean,
            p99_ms: times.p99,
            mean_mib: self.bytes as f64 / count.max(1) as f64 / BYTES_PER_MIB,
            utilization,
        }
    }
}

//! How busy each side of a deployment was, and which of them limits it.

use serde_json::{Map, Value, json};
use twinfer_model::Fit;
use twinfer_scheduler::{Nanos, Role};
use twinfer_sim::Spent;

use super::collector::WorkerTotals;
use super::stats::Stats;
use super::{Collector, table};
use crate::scenario::Deployment;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RoleReport {
    pub(crate) name: &'static str,
    topology: String,
    gpus: u32,
    /// The share of the time in which its workers computed.
    utilization: f64,
    /// The share of its capacity that was in use. A prefill worker is full when it always computes. Any other does
    /// that as soon as it has one request, and is full when it has as many as fit.
    occupancy: f64,
    /// How many requests of the mean length fit on a worker.
    pub(crate) fit: (Fit, u32),
    /// Only the simulator knows.
    pub(crate) spent: Option<Spent>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TransferReport {
    count: u64,
    millis: Stats,
    mean_mib: f64,
    /// Of the busier side's links.
    utilization: f64,
}

pub(super) fn roles(
    deployment: &Deployment,
    lengths: [u32; 2],
    run: &Collector,
    seconds: f64,
) -> Vec<RoleReport> {
    let mut workers = run.workers.iter();
    let report = |placed: &crate::scenario::Placed| {
        let (side, capacity) = (&placed.side, seconds.max(1e-9) * placed.workers() as f64);
        let own: Vec<&WorkerTotals> = workers.by_ref().take(placed.workers()).collect();
        let utilization = own.iter().fold(0.0, |sum, worker| sum + worker.busy.secs()) / capacity;
        let (fit, tokens) = placed.fit(lengths);
        let seated = own.iter().fold(0.0, |sum, worker| sum + worker.running)
            / capacity
            / f64::from(fit.requests.max(1));
        RoleReport {
            name: if side.role == Role::Combined {
                "combined"
            } else {
                side.section()
            },
            topology: side.topology(),
            gpus: side.engine.gpus(),
            utilization,
            occupancy: if side.role == Role::Prefill {
                utilization
            } else {
                seated.min(1.0)
            },
            fit: (fit, tokens),
            spent: None,
        }
    };
    deployment.sides.iter().map(report).collect()
}

pub(super) fn transfers(
    deployment: &Deployment,
    run: &Collector,
    seconds: f64,
) -> Option<TransferReport> {
    let totals = &run.transfers;
    let share = |(busy, placed): (&Nanos, &crate::scenario::Placed)| {
        busy.secs() / seconds.max(1e-9) / placed.workers() as f64
    };
    (deployment.sides.len() > 1).then(|| TransferReport {
        count: totals.count,
        millis: totals.times.stats(),
        mean_mib: totals.bytes as f64 / totals.count.max(1) as f64 / f64::from(1 << 20),
        utilization: totals
            .busy
            .iter()
            .zip(&deployment.sides)
            .map(share)
            .fold(0.0, f64::max),
    })
}

/// Whichever has the largest share of its capacity in use.
fn bottleneck(roles: &[RoleReport], transfers: &TransferReport) -> &'static str {
    let shares = roles
        .iter()
        .map(|role| (role.name, role.occupancy))
        .chain([("transfer", transfers.utilization)]);
    shares
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map_or("transfer", |(name, _)| name)
}

pub(super) fn add_to_json(
    roles: &[RoleReport],
    transfers: Option<&TransferReport>,
    json: &mut Value,
) {
    for role in roles {
        let mut entry = json!({"topology": role.topology, "num_gpus": role.gpus, "utilization": role.utilization, "occupancy": role.occupancy});
        if let Some(spent) = role.spent {
            entry["step_time_shares"] = spent
                .shares()
                .map(|(name, share)| (name.into(), share.into()))
                .collect::<Map<_, _>>()
                .into();
            entry["extrapolated_share"] = spent.extrapolated_share().into();
        }
        (json["requests_that_fit"], json["limit"]) =
            (role.fit.0.requests.into(), json!(role.fit.0.limit));
        json["roles"][role.name] = entry;
    }
    if let Some(
        report @ TransferReport {
            count,
            millis,
            mean_mib,
            utilization,
        },
    ) = transfers
    {
        json["transfer"] = json!({"count": count, "mean_ms": millis.mean, "p99_ms": millis.p99, "mean_mib": mean_mib, "utilization": utilization});
        json["bottleneck"] = bottleneck(roles, report).into();
    }
}

pub(super) fn describe(roles: &[RoleReport], transfers: Option<&TransferReport>) -> Vec<String> {
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let row = |role: &RoleReport| {
        vec![
            role.name.into(),
            role.topology.clone(),
            role.gpus.to_string(),
            percent(role.utilization),
            percent(role.occupancy),
        ]
    };
    let mut lines = Vec::new();
    if !roles.is_empty() {
        lines.push(table(
            &["Role", "topology", "GPUs", "utilisation", "capacity in use"],
            2,
            roles.iter().map(row),
        ));
    }
    if let Some(
        report @ TransferReport {
            millis: Stats { mean, p99, .. },
            mean_mib,
            utilization,
            ..
        },
    ) = transfers
    {
        lines.push(format!(
            "A transfer of {mean_mib:.1} MiB takes {mean:.1} ms (p99 {p99:.1}), and the links are {} busy. The bottleneck is {}.",
            percent(*utilization),
            bottleneck(roles, report)
        ));
    }
    lines.extend(
        roles
            .last()
            .map(|role| super::describe_fit(role.fit.0, role.fit.1)),
    );
    for role in roles {
        let share = role
            .spent
            .map(|spent| spent.extrapolated_share())
            .filter(|&share| share >= 0.05);
        lines.extend(share.map(|share| {
            format!(
                "Extrapolated: {} of the {} role's time is priced beyond the profile's measurements.",
                percent(share),
                role.name
            )
        }));
    }
    lines
}

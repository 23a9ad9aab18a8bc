//! Sums up the copies between tiers and workers, and how busy they kept the links.

use std::ops::Range;

use twinfer_scheduler::{CopyKind, CopyRecord, Nanos};

use super::busy_time::BusyTime;
use super::copies::{CopyFigures, CopySummary, Link, LinkUse};
use crate::scenario::{Deployment, GroupPlan, Scenario};

/// For each link that a worker group used, the share of it that was busy against the time in seconds.
pub(crate) type LinkCurves = Vec<(Link, Vec<(f64, f64)>)>;

pub(super) struct CopyTally {
    /// When the warm-up ends.
    start: Nanos,
    store: KindTotals,
    spill: KindTotals,
    load: KindTotals,
    swap_out: KindTotals,
    swap_in: KindTotals,
    migration: KindTotals,
    stall: Nanos,
    groups: Vec<GroupLinks>,
}

#[derive(Default)]
struct KindTotals {
    count: u64,
    bytes: u64,
    time_ms: f64,
    recompute_ms: Option<f64>,
}

/// The links of one worker group, in the order of [`Link::ALL`].
struct GroupLinks {
    workers: Range<usize>,
    links: [LinkTotals; Link::ALL.len()],
}

#[derive(Default)]
struct LinkTotals {
    after_warm_up: Nanos,
    /// With the warm-up, as in every plot over time.
    over_time: BusyTime,
}

impl CopyTally {
    pub(super) fn new(scenario: &Scenario, start: Nanos) -> Self {
        let mut groups = Vec::new();
        let mut first_worker = 0;
        for group in &scenario.groups {
            let workers = first_worker..first_worker + group.num_workers();
            first_worker = workers.end;
            let links = Default::default();
            groups.push(GroupLinks { workers, links });
        }
        Self {
            start,
            store: KindTotals::default(),
            spill: KindTotals::default(),
            load: KindTotals::default(),
            swap_out: KindTotals::default(),
            swap_in: KindTotals::default(),
            migration: KindTotals::default(),
            stall: Nanos::ZERO,
            groups,
        }
    }

    pub(super) fn add(&mut self, copy: &CopyRecord) {
        // A waiting request migrates with no cache, and would only lower the mean time.
        if copy.bytes == 0 {
            return;
        }
        let (totals, gpu_link, storage_link) = match copy.kind {
            CopyKind::Store => (&mut self.store, Link::GpuToHost, Link::ToStorage),
            CopyKind::Spill => (&mut self.spill, Link::GpuToHost, Link::ToStorage),
            CopyKind::SwapOut => (&mut self.swap_out, Link::GpuToHost, Link::ToStorage),
            CopyKind::Load => (&mut self.load, Link::HostToGpu, Link::FromStorage),
            CopyKind::SwapIn => (&mut self.swap_in, Link::HostToGpu, Link::FromStorage),
            CopyKind::Migration { .. } => {
                (&mut self.migration, Link::BetweenWorkers, Link::FromStorage)
            }
            _ => return,
        };
        let is_warm = copy.ready >= self.start;
        if is_warm {
            totals.add(copy);
        }

        let mut groups = self.groups.iter_mut();
        let Some(group) = groups.find(|group| group.workers.contains(&copy.worker)) else {
            return;
        };
        for (link, busy) in [
            (gpu_link, copy.link_busy),
            (storage_link, copy.storage_busy),
        ] {
            if busy == Nanos::ZERO {
                continue;
            }
            let totals = &mut group.links[link as usize];
            // A copy waits first, and has the link last.
            totals.over_time.add(copy.end - busy, copy.end);
            if is_warm {
                totals.after_warm_up += busy;
            }
        }
    }

    pub(super) fn add_stall(&mut self, time: Nanos) {
        self.stall += time;
    }

    /// `None` if there is no lower tier, and no cache migrated. `elapsed` is the time since the warm-up.
    pub(super) fn summary(&self, deployment: &Deployment, elapsed: Nanos) -> Option<CopySummary> {
        let has_host_tier = |group: &GroupPlan| group.memory.scheduler.offload_blocks > 0;
        if !deployment.groups.iter().any(has_host_tier) && self.migration.count == 0 {
            return None;
        }
        Some(CopySummary {
            store: self.store.figures(),
            spill: self.spill.figures(),
            load: self.load.figures(),
            swap_out: self.swap_out.figures(),
            swap_in: self.swap_in.figures(),
            migration: self.migration.figures(),
            link_use: LinkUse::from_fn(|link| self.link_use(link, deployment, elapsed)),
            stall_ms: self.stall.millis(),
        })
    }

    fn link_use(&self, link: Link, deployment: &Deployment, elapsed: Nanos) -> f64 {
        if elapsed == Nanos::ZERO {
            return 0.0;
        }
        let mut busiest: f64 = 0.0;
        for (group, plan) in self.groups.iter().zip(&deployment.groups) {
            let busy = group.links[link as usize].after_warm_up;
            let link_seconds = elapsed.secs() * num_links(link, plan) as f64;
            busiest = busiest.max(busy.secs() / link_seconds);
        }
        // Copies may outlast the last request.
        busiest.min(1.0)
    }

    /// Those of each worker group, until `end`.
    pub(super) fn link_curves(&self, deployment: &Deployment, end: Nanos) -> Vec<LinkCurves> {
        let curves_of = |(group, plan): (&GroupLinks, &GroupPlan)| {
            let mut curves = LinkCurves::new();
            for (link, totals) in Link::ALL.into_iter().zip(&group.links) {
                if totals.over_time != BusyTime::default() {
                    curves.push((link, totals.over_time.shares(num_links(link, plan), end)));
                }
            }
            curves
        };
        let groups = self.groups.iter().zip(&deployment.groups);
        groups.map(curves_of).collect()
    }
}

/// Each worker has its own, but workers that share a storage tier share its link too.
fn num_links(link: Link, group: &GroupPlan) -> usize {
    let is_of_storage = matches!(link, Link::ToStorage | Link::FromStorage);
    if is_of_storage && group.memory.scheduler.storage_is_shared {
        return 1;
    }
    group.settings.num_workers()
}

impl KindTotals {
    fn add(&mut self, copy: &CopyRecord) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(copy.bytes);
        self.time_ms += (copy.end - copy.ready).millis();
        if let Some(recompute) = copy.recompute {
            *self.recompute_ms.get_or_insert(0.0) += recompute.millis();
        }
    }

    fn figures(&self) -> Option<CopyFigures> {
        if self.count == 0 {
            return None;
        }
        let mean = |total_ms: f64| total_ms / self.count as f64;
        Some(CopyFigures {
            count: self.count,
            bytes: self.bytes,
            mean_ms: mean(self.time_ms),
            mean_recompute_ms: self.recompute_ms.map(mean),
        })
    }
}

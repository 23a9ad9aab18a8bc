//! The deployments of a given number of GPUs, among which a search chooses.

use std::collections::HashSet;

use twinfer_model::ModelSpec;

use super::evaluator::Evaluator;
use super::grid::{MAX_POINTS, Settings};
use crate::error::{Error, Result};
use crate::scenario::{Document, Scenario, in_section};

const DRAFT_COUNTS: [u32; 3] = [0, 1, 3];
/// The most GPUs in a replica: a rack's worth.
pub(super) const MAX_REPLICA_GPUS: u32 = 64;
/// The most ways in which the GPUs are split between two given kinds of replica.
const MAX_SPLITS: u32 = 16;
/// The keys of `[engine]` that the search chooses.
const SEARCHED_KEYS: [&str; 5] = [
    "replicas",
    "tensor_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "num_speculative_tokens",
];

/// How one replica is split over its GPUs.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    tp: u32,
    dp: u32,
    ep: bool,
}

impl Layout {
    fn gpus(self) -> u32 {
        self.tp * self.dp
    }

    /// As many replicas of it as `gpus` hold, in a section of the scenario.
    fn settings(self, section: &str, gpus: u32) -> Settings {
        let replicas = (gpus / self.gpus()).max(1);
        let mut settings = Settings::new();
        settings.insert(format!("{section}.replicas"), replicas.into());
        settings.extend(in_section(section, self.keys()));
        settings
    }

    /// Without a section.
    pub(super) fn keys(self) -> Settings {
        Settings::from_iter([
            ("tensor_parallel_size".into(), self.tp.into()),
            ("data_parallel_size".into(), self.dp.into()),
            ("enable_expert_parallel".into(), self.ep.into()),
        ])
    }
}

/// TP and DP in powers of two. Without expert parallelism, replicas do what DP would.
pub(super) fn layouts_within(budget: u32, spec: &ModelSpec) -> Vec<Layout> {
    let max_gpus = budget.clamp(1, MAX_REPLICA_GPUS);
    let sizes: Vec<u32> = (0..=max_gpus.ilog2()).map(|power| 1 << power).collect();
    let mut layouts = Vec::new();
    for &tp in &sizes {
        layouts.push(Layout {
            tp,
            dp: 1,
            ep: false,
        });
        for &dp in &sizes {
            let layout = Layout { tp, dp, ep: true };
            if spec.moe.is_some() && (2..=max_gpus).contains(&layout.gpus()) {
                layouts.push(layout);
            }
        }
    }
    layouts
}

pub(super) fn draft_counts(spec: &ModelSpec) -> &'static [u32] {
    if spec.mtp_layers > 0 {
        &DRAFT_COUNTS
    } else {
        &[0]
    }
}

/// Every pair of a prefill and a decode layout, with the `budget` split between them in whole replicas.
fn disaggregated(layouts: &[Layout], budget: u32) -> Vec<Settings> {
    let mut candidates = Vec::new();
    for prefill in layouts {
        for decode in layouts {
            let unit = prefill.gpus().max(decode.gpus());
            let stride = unit * (budget / unit).div_ceil(MAX_SPLITS).max(1);
            // Each role needs a unit, so a budget of less than two gives no split.
            for prefill_gpus in (unit..=budget.saturating_sub(unit)).step_by(stride as usize) {
                let mut settings = prefill.settings("prefill", prefill_gpus);
                settings.extend(decode.settings("decode", budget - prefill_gpus));
                candidates.push(settings);
            }
        }
    }
    candidates
}

/// A layout's settings with the drafts and the grid's own point, which has the last word.
fn complete(mut layout: Settings, drafts: u32, point: &Settings) -> Settings {
    layout.insert("engine.num_speculative_tokens".into(), drafts.into());
    layout.extend(point.clone());
    layout
}

/// Says so where a value was set that the search then chooses itself.
pub(super) fn warn_of_searched_keys(base: &Document) {
    for key in SEARCHED_KEYS {
        if base.is_overridden(&format!("engine.{key}")) {
            tracing::warn!(
                "the search chooses engine.{key}, so setting it has no effect; list it under [sweep] to fix it"
            );
        }
    }
}

impl Evaluator {
    /// Each point of the grid under each layout, combined and split, with and without drafts.
    pub(super) fn candidates(&self, gpus: u32) -> Result<Vec<Settings>> {
        let mut candidates = Vec::new();
        for point in &self.grid.points {
            match self.scenario(point) {
                Ok(scenario) => candidates.extend(self.candidates_at(point, &scenario, gpus)),
                // Its evaluation will say what is wrong with it.
                Err(_) => candidates.push(point.clone()),
            }
            if candidates.len() > MAX_POINTS {
                let message = format!(
                    "the search has over {MAX_POINTS} candidates; sweep fewer values beside it"
                );
                return Err(Error::setting("sweep", message));
            }
        }
        let mut seen = HashSet::new();
        candidates.retain(|settings| seen.insert(sorted_text(settings)));
        Ok(candidates)
    }

    fn candidates_at(&self, point: &Settings, scenario: &Scenario, gpus: u32) -> Vec<Settings> {
        let budget = gpus / scenario.engine().pipeline_parallel_size.max(1);
        let layouts = layouts_within(budget, scenario.model());
        let mut candidates = Vec::new();
        for &drafts in draft_counts(scenario.model()) {
            // A layout that does not fit is listed once, and not in every pair.
            let mut fitting = Vec::new();
            for &layout in &layouts {
                let combined = complete(layout.settings("engine", budget), drafts, point);
                if self.deploy(&combined).is_ok() {
                    fitting.push(layout);
                }
                candidates.push(combined);
            }
            for split in disaggregated(&fitting, budget) {
                candidates.push(complete(split, drafts, point));
            }
        }
        candidates
    }
}

pub(super) fn sorted_text(settings: &Settings) -> Vec<String> {
    let line = |(key, value)| format!("{key}={value}");
    let mut lines: Vec<String> = settings.iter().map(line).collect();
    lines.sort();
    lines
}

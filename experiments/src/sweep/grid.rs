//! The `[sweep]` table.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::load_axis::LoadAxis;
use super::result::Aim;
use super::speedups;
use crate::error::{Error, Locate, Result, require};
use crate::input::strict;
use crate::scenario::{Document, GPU_TYPE_KEYS, Slo, check_key};

pub(super) const MAX_POINTS: usize = 100_000;
const MAX_SEEDS: u32 = 1000;
pub(super) const MAX_SEARCH_GPUS: u32 = 4096;
/// The sections of a split deployment.
pub(super) const ROLES: [&str; 2] = ["prefill", "decode"];

// What is swept when nothing else is.
const DEFAULT_RATE_MULTIPLIERS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
const DEFAULT_CONCURRENCIES: [u32; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];
const DEFAULT_PROMPTS_PER_CLIENT: u32 = 8;

/// Keys whose one value may be a list. In a listed point, a list for any other key is an axis.
const LIST_VALUED_KEYS: [&str; 12] = [
    "turns",
    "think_time_s",
    "rate_schedule",
    "values",
    "weights",
    "input_len",
    "output_len",
    "priorities",
    "images_per_prompt",
    "frames_per_prompt",
    "image_size",
    "synthetic_acceptance_rates",
];

/// The keys of `[engine]` whose values hold for one layout on one GPU, as a log gives them.
const PER_LAYOUT_KEYS: [&str; 9] = [
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "max_total_tokens",
    "max_mamba_cache_size",
    "weights_gib",
    "activations_gib",
    "non_torch_gib",
    "cudagraph_reserved_gib",
    "cudagraph_used_gib",
];

/// Dotted keys, and what a point sets them to.
pub type Settings = Table;

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Grid {
    /// As read, the listed points. Afterwards, every point.
    pub(super) points: Vec<Settings>,
    pub(super) seeds: u32,
    pub(super) max_load: Option<LoadAxis>,
    /// The share of requests that must meet the SLO.
    pub(super) attainment: f64,
    /// The GPUs of a search.
    pub(super) gpus: Option<u32>,
    pub(super) fewest_gpus: bool,
    pub(super) speedups: bool,
    pub(super) exhaustive: bool,
    /// Whether what the engine would refuse is infeasible.
    pub(super) engine_checks: bool,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            points: Vec::new(),
            seeds: 1,
            max_load: None,
            attainment: Slo::USUAL_ATTAINMENT,
            gpus: None,
            fewest_gpus: false,
            speedups: false,
            exhaustive: false,
            engine_checks: true,
        }
    }
}

impl Grid {
    /// Takes `[sweep]` out of `base`, and leaves there what all points have in common.
    pub(super) fn take_from(base: &mut Document) -> Result<Self> {
        let entries = base.take_section("sweep").into_iter();
        let (mut axes, options): (Table, Table) = entries.partition(|(key, _)| key.contains('.'));
        let mut grid: Self = strict("sweep", options)
            .at("a key to sweep needs its section, as in \"engine.max_num_seqs\"")?;
        grid.validate()?;
        match grid.aim() {
            Aim::Grid => {}
            Aim::MostLoad => grid.prepare_search(base),
            Aim::FewestGpus => grid.prepare_sizing(base, &mut axes),
            Aim::Speedups => grid.prepare_speedups(base, &mut axes),
        }

        let varies_nothing =
            axes.is_empty() && grid.max_load.is_none() && grid.seeds == 1 && !grid.fewest_gpus;
        let mut points = if !grid.points.is_empty() {
            expand_listed(&grid.points)?
        } else if varies_nothing {
            rising_load(base)?
        } else {
            vec![Settings::new()]
        };
        for (key, values) in &axes {
            let values = values
                .as_array()
                .map_or(std::slice::from_ref(values), Vec::as_slice);
            points = cross(&points, key, values)?;
        }
        grid.points = points;
        base.rivals.policies = grid.names_for("policy");
        base.rivals.routers = grid.names_for("router");
        base.rivals.evictions = grid.names_for("eviction");
        Ok(grid)
    }

    /// A flag for one of the later aims goes before the `gpus` of a file.
    pub(super) fn aim(&self) -> Aim {
        match self.gpus {
            _ if self.speedups => Aim::Speedups,
            _ if self.fewest_gpus => Aim::FewestGpus,
            Some(_) => Aim::MostLoad,
            None => Aim::Grid,
        }
    }

    /// Every name that a point gives to this key of `[engine]`, `[prefill]` or `[decode]`.
    fn names_for(&self, key: &str) -> BTreeSet<String> {
        let suffix = format!(".{key}");
        let settings = self.points.iter().flatten();
        let values = settings.filter(|(dotted, _)| dotted.ends_with(&suffix));
        let names = values.filter_map(|(_, value)| value.as_str());
        names.map(|name| name.trim().to_owned()).collect()
    }

    fn validate(&self) -> Result<()> {
        require(
            (1..=MAX_SEEDS).contains(&self.seeds),
            "sweep.seeds",
            format_args!("must be from 1 to {MAX_SEEDS}"),
        )?;
        require(
            self.attainment > 0.0 && self.attainment <= 1.0,
            "sweep.attainment",
            "must be above 0 and at most 1",
        )?;
        require(
            !(self.speedups && self.fewest_gpus),
            "sweep.speedups",
            "cannot go with fewest_gpus; ask for one at a time",
        )?;
        require(
            (1..=MAX_SEARCH_GPUS).contains(&self.gpus.unwrap_or(1)),
            "sweep.gpus",
            format_args!("must be from 1 to {MAX_SEARCH_GPUS}"),
        )
    }

    fn prepare_search(&mut self, base: &mut Document) {
        leave_layout_to_search(base);
        if PER_LAYOUT_KEYS
            .iter()
            .any(|key| base.get("engine", key).is_some())
        {
            tracing::warn!(
                "[engine] has sizes of memory, which the search then takes for every layout; remove them to have each estimated"
            );
        }
        self.max_load.get_or_insert(own_axis(base));
    }

    /// The load is the scenario's own, and the types of GPU that its roles name are those that they may have.
    fn prepare_sizing(&mut self, base: &mut Document, axes: &mut Table) {
        self.gpus = None;
        self.max_load = None;
        self.keep_gpus_of_roles(base, axes);
        leave_layout_to_search(base);
        let fixed = Vec::from_iter(
            PER_LAYOUT_KEYS
                .into_iter()
                .filter(|key| base.get("engine", key).is_some()),
        );
        if !fixed.is_empty() {
            tracing::warn!(
                "the search estimates each layout's memory in place of {}; list a key under [sweep] to keep it",
                fixed.join(", ")
            );
        }
        for key in fixed {
            base.remove("engine", key);
        }
        let is_of_traffic = |key: &str| key.starts_with("workload.") || key.starts_with("slo.");
        for settings in self.points.iter_mut().chain([axes]) {
            for key in settings.keys().filter(|key| is_of_traffic(key)) {
                tracing::warn!(
                    "the search is for the scenario's own traffic and SLO, so it does not vary {key}"
                );
            }
            settings.retain(|key, _| !is_of_traffic(key));
        }
    }

    /// Makes an axis of what `[prefill]` and `[decode]` say of their GPUs, unless that is swept.
    fn keep_gpus_of_roles(&self, base: &Document, axes: &mut Table) {
        let swept = |axes: &Table| {
            Vec::from_iter(
                self.points
                    .iter()
                    .flat_map(Table::keys)
                    .chain(axes.keys())
                    .cloned(),
            )
        };
        for role in ROLES {
            if swept(axes).contains(&format!("{role}.gpu")) {
                continue;
            }
            for key in GPU_TYPE_KEYS {
                if let Some(value) = base.get(role, key) {
                    axes.entry(format!("{role}.{key}")).or_insert(value.clone());
                }
            }
        }
        // A point is a scenario, which has both roles or neither.
        let is_of_a_role = |key: &String| ROLES.iter().any(|role| key.starts_with(role));
        if swept(axes).iter().any(is_of_a_role) {
            axes.extend(ROLES.map(|role| (format!("{role}.replicas"), 1.into())));
        }
    }

    fn prepare_speedups(&mut self, base: &Document, axes: &mut Table) {
        if !axes.is_empty() || !self.points.is_empty() {
            tracing::warn!(
                "only the kernels are varied, so the axes and points of [sweep] have no effect"
            );
        }
        axes.clear();
        self.gpus = None;
        self.points = speedups::points(base);
        self.max_load.get_or_insert(own_axis(base));
    }
}

/// A search chooses the split and the sets of experts itself.
fn leave_layout_to_search(base: &mut Document) {
    base.take_section("prefill");
    base.take_section("decode");
    base.remove("engine", "expert_parallel_size");
}

/// The kind of load that the workload has.
fn own_axis(base: &Document) -> LoadAxis {
    match base.get("workload", "max_concurrency") {
        Some(_) => LoadAxis::Users,
        None => LoadAxis::Rate,
    }
}

fn too_many_points(cure: &str) -> Error {
    let message = format!("the sweep has over {MAX_POINTS} points; {cure}");
    Error::setting("sweep", message)
}

/// Each of `points` with each value of `key`.
fn cross(points: &[Settings], key: &str, values: &[Value]) -> Result<Vec<Settings>> {
    check_key(key).at("[sweep]")?;
    if values.is_empty() {
        let message = format!("[sweep] lists no value for `{key}`; add one, or remove the key");
        return Err(Error::setting(key, message));
    }
    if points.len() * values.len() > MAX_POINTS {
        return Err(too_many_points("list fewer values"));
    }
    let mut crossed = Vec::new();
    for point in points {
        for value in values {
            let mut point = point.clone();
            point.insert(key.into(), value.clone());
            crossed.push(point);
        }
    }
    Ok(crossed)
}

/// Each listed point may be a small grid of its own.
fn expand_listed(listed: &[Settings]) -> Result<Vec<Settings>> {
    let mut all = Vec::new();
    for settings in listed {
        let mut points = vec![Settings::new()];
        for (key, value) in settings {
            let takes_a_list = LIST_VALUED_KEYS.iter().any(|name| key.ends_with(name));
            let values = match value {
                Value::Array(values) if !takes_a_list => values,
                value => std::slice::from_ref(value),
            };
            points = cross(&points, key, values)?;
        }
        all.extend(points);
        if all.len() > MAX_POINTS {
            return Err(too_many_points("list fewer"));
        }
    }
    Ok(all)
}

/// With nothing to vary, the load is: the pace of a trace, a schedule or a mix of classes, or else the clients of a
/// closed loop.
fn rising_load(base: &mut Document) -> Result<Vec<Settings>> {
    let patterns = ["trace", "rate_schedule", "classes"];
    if patterns
        .iter()
        .any(|key| base.get("workload", key).is_some())
    {
        let multipliers = DEFAULT_RATE_MULTIPLIERS.map(Value::from);
        return default_axis(base, "rate_multiplier", &multipliers);
    }
    for key in ["request_rate", "num_prompts"] {
        let was_just_set = base.is_overridden(&format!("workload.{key}"));
        let held_before_the_override = base.has_lost_axis() && base.get("workload", key).is_some();
        if was_just_set || held_before_the_override {
            tracing::warn!(
                "with nothing else to vary, the sweep runs closed loops, so workload.{key} has no effect; \
                 list it under [sweep] to keep it"
            );
        }
        base.remove("workload", key);
    }
    if base.get("workload", "duration_s").is_none() {
        base.insert_default("workload", "prompts_per_client", DEFAULT_PROMPTS_PER_CLIENT);
    }
    default_axis(
        base,
        "max_concurrency",
        &DEFAULT_CONCURRENCIES.map(Value::from),
    )
}

/// As on any axis, a key of `[workload]` that was set on top of the file keeps that one value.
fn default_axis(base: &Document, key: &str, values: &[Value]) -> Result<Vec<Settings>> {
    let dotted = format!("workload.{key}");
    let values = match base.get("workload", key) {
        Some(value) if base.is_overridden(&dotted) => std::slice::from_ref(value),
        _ => values,
    };
    cross(&[Settings::new()], &dotted, values)
}

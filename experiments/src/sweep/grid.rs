//! The `[sweep]` table.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::input::strict;
use crate::scenario::{Source, check_key, plain_key};

pub(super) const MOST_POINTS: usize = 100_000;
/// Keys whose one value may be a list. In a listed point, a list for any other key is an axis.
const LISTS: [&str; 7] = [
    "input_len",
    "output_len",
    "priorities",
    "images_per_prompt",
    "frames_per_prompt",
    "image_size",
    "synthetic_acceptance_rates",
];

/// Dotted keys, and what a point sets them to.
pub(super) type Settings = Table;

/// What is turned up to find the most load that meets the SLO.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Dial {
    /// Requests per second
    #[serde(alias = "request_rate")]
    Rate,
    /// Clients in a closed loop
    #[serde(alias = "max_concurrency")]
    Users,
}

#[derive(Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Grid {
    pub(super) points: Vec<Settings>,
    pub(super) seeds: u32,
    max_load: Option<Dial>,
    /// The share of requests that must meet the SLO.
    pub(super) attainment: f64,
    pub(super) gpus: Option<u32>,
    pub(super) exhaustive: bool,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            points: Vec::new(),
            seeds: 1,
            max_load: None,
            attainment: 0.9,
            gpus: None,
            exhaustive: false,
        }
    }
}

/// Keys with their sections, whether or not they were written in quotes.
fn dotted(table: Table) -> Table {
    let entries = table.into_iter().flat_map(|(name, value)| match value {
        Value::Table(inner) => inner
            .into_iter()
            .map(|(key, value)| (format!("{name}.{key}"), value))
            .collect(),
        value => vec![(name, value)],
    });
    entries
        .map(|(key, value)| {
            (
                if key.contains("policy.") || key.contains("router.") {
                    key
                } else {
                    plain_key(&key)
                },
                value,
            )
        })
        .collect()
}

/// Each of `points` with each value of `key`.
fn cross(points: Vec<Settings>, key: &str, values: &[Value]) -> Result<Vec<Settings>> {
    check_key(key).context("[sweep]")?;
    ensure!(
        !values.is_empty(),
        "[sweep] lists no value for `{key}`; add one, or remove the key"
    );
    ensure!(
        points.len() * values.len() <= MOST_POINTS,
        "the sweep has over {MOST_POINTS} points; list fewer values"
    );
    let with = |point: &Settings, value: &Value| {
        point
            .clone()
            .into_iter()
            .chain([(key.into(), value.clone())])
            .collect()
    };
    Ok(points
        .iter()
        .flat_map(|point| values.iter().map(|value| with(point, value)))
        .collect())
}

fn expand(point: Settings) -> Result<Vec<Settings>> {
    dotted(point)
        .iter()
        .try_fold(vec![Settings::new()], |points, (key, value)| match value {
            Value::Array(values) if !LISTS.iter().any(|list| key.ends_with(list)) => {
                cross(points, key, values)
            }
            value => cross(points, key, std::slice::from_ref(value)),
        })
}

/// With nothing to vary, the load is.
fn rising_load(base: &mut Source) -> Result<Vec<Settings>> {
    if base.get("workload", "trace").is_some() {
        return cross(
            vec![Settings::new()],
            "workload.rate_multiplier",
            &[0.25, 0.5, 1.0, 2.0, 4.0].map(Value::from),
        );
    }
    ["request_rate", "num_prompts"]
        .into_iter()
        .for_each(|key| base.remove("workload", key));
    base.default_to("workload", "prompts_per_client", 8);
    cross(
        vec![Settings::new()],
        "workload.max_concurrency",
        &Vec::from_iter((0..9).map(|power| Value::from(1 << power))),
    )
}

impl Grid {
    pub(super) fn take_from(base: &mut Source) -> Result<Self> {
        let Value::Table(table) = base.0.remove("sweep").unwrap_or(Table::new().into()) else {
            bail!("[sweep] is no table")
        };
        let (axes, options): (Table, Table) = dotted(table)
            .into_iter()
            .partition(|(key, _)| key.contains('.'));
        let mut grid: Self = strict("sweep", options)
            .context("a key to sweep needs its section, as in \"engine.max_num_seqs\"")?;
        ensure!(
            (1..=1000).contains(&grid.seeds),
            "sweep.seeds must be from 1 to 1000"
        );
        ensure!(
            grid.attainment > 0.0 && grid.attainment <= 1.0,
            "sweep.attainment must be above 0 and at most 1"
        );
        ensure!(
            grid.gpus.is_none_or(|gpus| (1..=4096).contains(&gpus)),
            "sweep.gpus must be from 1 to 4096"
        );
        let mut points = Vec::new();
        for point in std::mem::take(&mut grid.points) {
            points.extend(expand(point)?);
            ensure!(
                points.len() <= MOST_POINTS,
                "the sweep has over {MOST_POINTS} points; list fewer"
            );
        }
        if grid.gpus.is_some() {
            ["prefill", "decode"]
                .into_iter()
                .for_each(|section| _ = base.0.remove(section));
            let closed = base.get("workload", "max_concurrency").is_some();
            grid.max_load
                .get_or_insert(if closed { Dial::Users } else { Dial::Rate });
        }
        if points.is_empty() {
            let is_bare = axes.is_empty() && grid.max_load.is_none() && grid.seeds == 1;
            points = if is_bare {
                rising_load(base)?
            } else {
                vec![Settings::new()]
            };
        }
        grid.points = axes.iter().try_fold(points, |points, (key, value)| {
            cross(
                points,
                key,
                value
                    .as_array()
                    .map_or(std::slice::from_ref(value), Vec::as_slice),
            )
        })?;
        Ok(grid)
    }

    pub(super) fn dial(&self) -> Option<Dial> {
        self.max_load
    }

    /// Whether any point sets a key that begins so.
    pub(super) fn varies(&self, start: &str) -> bool {
        self.points
            .iter()
            .flat_map(Settings::keys)
            .any(|key| key.starts_with(start))
    }
}

//! The deployments among which the cheapest is looked for, each but for how many replicas it has.

use toml::Value;

use crate::error::Result;
use crate::scenario::{GPU_TYPE_KEYS, Scenario, in_section};
use crate::sweep::candidates::{Layout, MAX_REPLICA_GPUS, draft_counts, layouts_within};
use crate::sweep::evaluation::attempt;
use crate::sweep::evaluator::Evaluator;
use crate::sweep::grid::{MAX_SEARCH_GPUS, ROLES, Settings};
use crate::sweep::point::Point;
use crate::twins::Assessment;

const DRAFTS: &str = "engine.num_speculative_tokens";
/// With so many times the replicas that the cost model suggests, each is all but idle, and more would not help.
const MAX_OVERSIZE: u32 = 32;

/// The replicas of one role, or of each.
pub(super) type Counts = Vec<u32>;

/// One replica's GPUs, and how the model is split over them.
#[derive(Clone, PartialEq)]
pub(super) struct Replica {
    /// The keys of its type of GPU, without a section.
    gpu: Settings,
    /// The same for its parallel sizes.
    layout: Settings,
    pub(super) gpus: u32,
    /// Its price for an hour, or else its GPUs.
    pub(super) cost: f64,
    /// How many the cost model suggests, if each serves whole requests.
    pub(super) guess: u32,
    pub(super) max_count: u32,
    /// Whether its GPU's profile has the overheads of the user's own runs.
    pub(super) is_calibrated: bool,
}

/// Combined workers, or prefill and then decode ones.
#[derive(Clone)]
pub(super) struct Family {
    /// What the grid and the drafts set.
    pub(super) common: Settings,
    pub(super) roles: Vec<Replica>,
}

/// A family, and counts below which it cannot serve.
pub(super) struct Candidate {
    pub(super) family: Family,
    pub(super) least: Counts,
}

/// The replicas that fit with one point of the grid and one number of drafts.
pub(super) struct Shelf {
    pub(super) common: Settings,
    pub(super) combined: Vec<Replica>,
    /// Those that may serve in prefill, and in decode.
    pub(super) by_role: [Vec<Replica>; 2],
}

impl Family {
    pub(super) fn cost(&self, counts: &[u32]) -> f64 {
        let roles = self.roles.iter().zip(counts);
        roles
            .map(|(replica, &count)| replica.cost * f64::from(count))
            .sum()
    }

    pub(super) fn gpus(&self, counts: &[u32]) -> u32 {
        let roles = self.roles.iter().zip(counts);
        roles.map(|(replica, count)| replica.gpus * count).sum()
    }

    /// Those of the deployment with so many replicas. With no `counts`, they are left out.
    pub(super) fn settings(&self, counts: &[u32]) -> Settings {
        let is_split = self.roles.len() > 1;
        let mut settings = Settings::new();
        for (index, replica) in self.roles.iter().enumerate() {
            let [section, gpu_section] = if is_split {
                [ROLES[index]; 2]
            } else {
                ["engine", "hardware"]
            };
            settings.extend(
                counts
                    .get(index)
                    .map(|&count| (format!("{section}.replicas"), count.into())),
            );
            settings.extend(in_section(section, replica.layout.clone()));
            settings.extend(in_section(gpu_section, replica.gpu.clone()));
        }
        let applies = |(key, _): &(String, Value)| {
            is_split || !ROLES.iter().any(|role| key.starts_with(role))
        };
        settings.extend(self.common.clone().into_iter().filter(applies));
        settings
    }
}

/// Takes the keys of a type of GPU out of one section of `point`.
fn take_gpu(point: &mut Settings, section: &str) -> Settings {
    let take = |key: &str| Some((key.into(), point.remove(&format!("{section}.{key}"))?));
    GPU_TYPE_KEYS.into_iter().filter_map(take).collect()
}

/// Points of the grid that differ only in their types of GPU.
#[derive(Default)]
struct GpuChoice {
    others: Settings,
    /// Every type that they name.
    all: Vec<Settings>,
    /// Those that prefill may have, and those that decode may.
    by_role: [Vec<Settings>; 2],
}

fn add_once(list: &mut Vec<Settings>, settings: &Settings) {
    if !list.contains(settings) {
        list.push(settings.clone());
    }
}

fn gpu_choices(points: &[Settings]) -> Vec<GpuChoice> {
    let mut choices: Vec<GpuChoice> = Vec::new();
    for point in points {
        let mut others = point.clone();
        let common = take_gpu(&mut others, "hardware");
        let own = ROLES.map(|role| take_gpu(&mut others, role));
        others.retain(|key, _| !key.ends_with(".replicas"));
        let index = choices
            .iter()
            .position(|choice| choice.others == others)
            .unwrap_or_else(|| {
                choices.push(GpuChoice {
                    others,
                    ..GpuChoice::default()
                });
                choices.len() - 1
            });
        let choice = &mut choices[index];
        if common.contains_key("gpu") {
            add_once(&mut choice.all, &common);
        }
        for (types, own) in choice.by_role.iter_mut().zip(own) {
            let mut gpu = common.clone();
            gpu.extend(own);
            add_once(types, &gpu);
            add_once(&mut choice.all, &gpu);
        }
    }
    choices
}

impl Evaluator {
    /// The replicas that do not fit are added to `infeasible`.
    pub(super) fn shelves(&self, infeasible: &mut Vec<Point>) -> Result<Vec<Shelf>> {
        let mut shelves: Vec<Shelf> = Vec::new();
        for choice in gpu_choices(&self.grid.points) {
            let any = Family {
                common: choice.others.clone(),
                roles: vec![Replica::unsized_one(&choice.all[0], Settings::new())],
            };
            let scenario = match attempt(|| self.scenario(&any.settings(&[])))? {
                Ok(scenario) => scenario,
                Err(reason) => {
                    infeasible.push(Point::new(&choice.others, Err(reason)));
                    continue;
                }
            };
            let layouts = layouts_of(&scenario, &choice.others);
            for &drafts in draft_counts(scenario.model()) {
                let mut common = choice.others.clone();
                common.entry(DRAFTS).or_insert(drafts.into());
                if shelves.iter().any(|shelf| shelf.common == common) {
                    continue;
                }
                let combined = self.fitting_replicas(&common, &choice.all, &layouts, infeasible)?;
                let allowed = |types: &Vec<Settings>| {
                    Vec::from_iter(
                        combined
                            .iter()
                            .filter(|each| types.contains(&each.gpu))
                            .cloned(),
                    )
                };
                shelves.push(Shelf {
                    by_role: choice.by_role.each_ref().map(allowed),
                    common,
                    combined,
                });
            }
        }
        Ok(shelves)
    }

    fn fitting_replicas(
        &self,
        common: &Settings,
        types: &[Settings],
        layouts: &[Settings],
        infeasible: &mut Vec<Point>,
    ) -> Result<Vec<Replica>> {
        let mut replicas = Vec::new();
        for gpu in types {
            for layout in layouts {
                let family = Family {
                    common: common.clone(),
                    roles: vec![Replica::unsized_one(gpu, layout.clone())],
                };
                let settings = family.settings(&[1]);
                match attempt(|| self.measure_replica(&settings, family.roles[0].clone()))? {
                    Ok(replica) => replicas.push(replica),
                    Err(reason) => infeasible.push(Point::new(&settings, Err(reason))),
                }
            }
        }
        Ok(replicas)
    }

    /// `settings` are those of one `replica` by itself.
    fn measure_replica(&self, settings: &Settings, replica: Replica) -> Result<Replica> {
        let trial = self.trial_at_own_load(settings, 1.0)?;
        let scenario = &trial.deployment.scenario;
        let gpus = scenario.num_gpus();
        let guess = trial.replicas_suggested();
        let useful = guess
            .saturating_mul(MAX_OVERSIZE)
            .max(trial.workload.num_clients().unwrap_or(0));
        let max_count = useful.min(MAX_SEARCH_GPUS / gpus).max(1);
        Ok(Replica {
            gpus,
            cost: scenario.price_per_hour().unwrap_or(gpus.into()),
            guess: guess.min(max_count),
            max_count,
            is_calibrated: Assessment::of(&trial.deployment, &trial.workload).is_calibrated(),
            ..replica
        })
    }
}

impl Replica {
    fn unsized_one(gpu: &Settings, layout: Settings) -> Self {
        Self {
            gpu: gpu.clone(),
            layout,
            gpus: 0,
            cost: 0.0,
            guess: 1,
            max_count: 1,
            is_calibrated: false,
        }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (&self.gpu, &self.layout) == (&other.gpu, &other.layout)
    }
}

/// A size that the grid's `point` sets holds for every role.
fn layouts_of(scenario: &Scenario, point: &Settings) -> Vec<Settings> {
    let budget = MAX_REPLICA_GPUS / scenario.engine().pipeline_parallel_size.max(1);
    let mut layouts = Vec::new();
    for mut keys in layouts_within(budget, scenario.model())
        .into_iter()
        .map(Layout::keys)
    {
        for (key, value) in &mut keys {
            if let Some(given) = point.get(&format!("engine.{key}")) {
                value.clone_from(given);
            }
        }
        add_once(&mut layouts, &keys);
    }
    layouts
}

//! Advice for a deployment that does not fit, or that its engine would refuse. Each cure is tried before it is offered.

mod lever;

use std::mem::{Discriminant, discriminant};

use twinfer_model::{EngineSettings, ModelError};
use twinfer_scheduler::Role;

pub(super) use self::lever::Lever;
use self::lever::{Change, levers_for};
use super::deployment::Deployment;
use super::resolved::Scenario;
use super::sections::to_table;
use crate::error::{Error, ErrorKind, Result};
use crate::input::strict;
use crate::terminal::shell_word;

const MAX_CURES: usize = 5;
/// With fewer cures of one lever than this, those that take several are looked for too.
const ENOUGH_SIMPLE_CURES: usize = 2;
const MAX_LEVERS_IN_A_CURE: usize = 4;
/// Bounds the time that one message takes.
const MAX_TRIES: usize = 1000;

/// What a cure must bring about.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    /// The engine that the scenario imitates starts.
    Starts,
    /// It fits the device at hand, with the model and the ranks as they are.
    #[cfg(feature = "engine")]
    RunsHere,
}

/// What tells one obstacle from the next.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Memory(Discriminant<ModelError>),
    Rule(&'static str),
}

/// The first thing that keeps a scenario from its goal.
struct Obstacle {
    cause: Cause,
    role: Role,
    levers: Vec<Lever>,
}

enum Outcome {
    Reached,
    Blocked(Obstacle),
    /// The change is no valid setting.
    Invalid,
}

struct Search {
    goal: Goal,
    tries_left: usize,
}

impl Scenario {
    /// `error`, which is this scenario's, with the cures that work. One of another kind is left as it is.
    pub(crate) fn with_cures(&self, error: Error, goal: Goal) -> Error {
        let is_curable = match error.kind() {
            ErrorKind::Model(error) => !levers_for(error).is_empty(),
            kind => matches!(kind, ErrorKind::Refused { .. }),
        };
        if !is_curable {
            return error;
        }
        let mut search = Search {
            goal,
            tries_left: MAX_TRIES,
        };
        let mut scenario = self.clone();
        scenario.document.inputs.keep();
        let Outcome::Blocked(obstacle) = search.outcome(&scenario) else {
            return error;
        };
        let cures = search.cures(&scenario, &obstacle);
        let cures = Vec::from_iter(cures.iter().map(describe));
        error.with_advice(match &cures[..] {
            [] => "No change of the usual settings helps".into(),
            [only] => format!("This was tried, and works: {only}"),
            _ => format!("Each of these was tried, and works: {}", cures.join("; ")),
        })
    }

    /// What `--set` of each key would give. The real engine has fitted its scenario to its device, so a key of the engine
    /// changes only itself.
    fn changed(&self, change: &Change) -> Result<Self> {
        let mut changed = self.clone();
        for (dotted, value) in change {
            changed.document.override_key(dotted, value.clone())?;
            let (section, key) = dotted.split_once('.').unwrap_or_default();
            let group = changed
                .groups
                .iter_mut()
                .find(|group| group.section() == section);
            match group {
                Some(group) if !["preset", "gpu"].contains(&key) => {
                    let mut table = to_table(&group.engine)?;
                    table.insert(key.into(), value.clone());
                    group.engine = strict::<EngineSettings>(section, table)?;
                }
                _ => changed = changed.with_document(changed.document.clone())?,
            }
        }
        Ok(changed)
    }
}

impl Deployment {
    /// Fails with the first thing that the engine would refuse, and its cures.
    pub(crate) fn require_that_it_starts(&self) -> Result<()> {
        match self.refusals().first() {
            Some(refusal) => Err(self.scenario.with_cures(refusal.to_error(), Goal::Starts)),
            None => Ok(()),
        }
    }
}

impl Search {
    fn cures(&mut self, scenario: &Scenario, obstacle: &Obstacle) -> Vec<Change> {
        let mut cures = Vec::new();
        let mut idle_levers = Vec::new();
        for &lever in &obstacle.levers {
            match self.cure_by(lever, scenario, obstacle, 1) {
                Some(cure) => cures.push(cure),
                None => idle_levers.push(lever),
            }
        }
        for lever in idle_levers {
            if cures.len() < ENOUGH_SIMPLE_CURES {
                cures.extend(self.cure_by(lever, scenario, obstacle, MAX_LEVERS_IN_A_CURE));
            }
        }
        cures.truncate(MAX_CURES);
        cures
    }

    /// The mildest move of `lever` that reaches the goal. With `depth` above 1, further levers may then remove the
    /// obstacles that were behind this one.
    fn cure_by(
        &mut self,
        lever: Lever,
        scenario: &Scenario,
        obstacle: &Obstacle,
        depth: usize,
    ) -> Option<Change> {
        let group = scenario
            .groups
            .iter()
            .find(|group| group.role == obstacle.role)?;
        for mut change in lever.moves(scenario, group) {
            self.tries_left = self.tries_left.checked_sub(1)?;
            let Ok(changed) = scenario.changed(&change) else {
                continue;
            };
            match self.outcome(&changed) {
                Outcome::Reached => return Some(change),
                Outcome::Blocked(next)
                    if depth > 1 && (next.cause, next.role) != (obstacle.cause, obstacle.role) =>
                {
                    if let Some(rest) = self.first_cure(&changed, &next, depth - 1) {
                        change.extend(rest);
                        return Some(change);
                    }
                }
                Outcome::Blocked(_) | Outcome::Invalid => {}
            }
        }
        None
    }

    /// One lever alone if any does.
    fn first_cure(
        &mut self,
        scenario: &Scenario,
        obstacle: &Obstacle,
        max_depth: usize,
    ) -> Option<Change> {
        let mut depths = vec![1, max_depth];
        depths.dedup();
        depths.into_iter().find_map(|depth| {
            let mut levers = obstacle.levers.iter();
            levers.find_map(|&lever| self.cure_by(lever, scenario, obstacle, depth))
        })
    }

    fn outcome(&self, scenario: &Scenario) -> Outcome {
        let mut groups = Vec::new();
        for settings in &scenario.groups {
            match scenario.plan_group(settings) {
                Ok(plan) => groups.push(plan),
                Err(error) => return self.blocked_by(&error, settings.role),
            }
        }
        let deployment = Deployment {
            scenario: scenario.clone(),
            groups,
        };
        if self.goal != Goal::Starts {
            let fits = |group: &super::GroupPlan| {
                group.memory.budget.claimed() <= group.memory.budget.total
            };
            return if deployment.groups.iter().all(fits) {
                Outcome::Reached
            } else {
                Outcome::Invalid
            };
        }
        match deployment.refusals().first() {
            Some(refusal) => Outcome::Blocked(Obstacle {
                cause: Cause::Rule(refusal.rule),
                role: refusal.role,
                levers: refusal.levers.clone(),
            }),
            None => Outcome::Reached,
        }
    }

    fn blocked_by(&self, error: &Error, role: Role) -> Outcome {
        let ErrorKind::Model(error) = error.kind() else {
            return Outcome::Invalid;
        };
        let mut levers = levers_for(error);
        if levers.is_empty() {
            return Outcome::Invalid;
        }
        levers.retain(|lever| self.goal == Goal::Starts || lever.keeps_model_and_ranks());
        Outcome::Blocked(Obstacle {
            cause: Cause::Memory(discriminant(error)),
            role,
            levers,
        })
    }
}

/// As in `engine.tensor_parallel_size=8 with engine.max_model_len=32768`.
fn describe(change: &Change) -> String {
    let setting = |(key, value): (&String, &toml::Value)| match value {
        toml::Value::String(word) => format!("{key}={}", shell_word(word)),
        value => format!("{key}={value}"),
    };
    Vec::from_iter(change.iter().map(setting)).join(" with ")
}

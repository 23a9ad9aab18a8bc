//! What to run: a model, a GPU, one engine or two, and a workload.

mod deployment;
mod hardware;
mod model;
mod source;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use deployment::{Deployment, Placed};
use hardware::Hardware;
pub(crate) use hardware::load_profile;
use model::ModelChoice;
pub(crate) use model::read_config;
use serde::Deserialize;
use serde_aux::serde_introspection::serde_introspect;
pub(crate) use source::{Source, plain_key};
use toml::{Table, Value};
use twinfer_model::{EngineSettings, ModelSpec, Preset, Vision};
use twinfer_scheduler::Role;
use twinfer_sim::Profile;

use crate::input::{choices, strict, typed};
use crate::registry::Plugins;
use crate::report::Slo;
use crate::workload::{SYNTHETIC_KEYS, Workload, WorkloadSettings};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sections {
    model: Table,
    hardware: Table,
    engine: Table,
    prefill: Option<Table>,
    decode: Option<Table>,
    policy: Table,
    prefill_policy: Table,
    decode_policy: Table,
    router: Table,
    workload: Table,
    slo: Table,
    #[serde(rename = "sweep")]
    _sweep: Table,
}

/// The engines of one role.
#[derive(Clone)]
pub(crate) struct Side {
    pub(crate) role: Role,
    pub(crate) engine: EngineSettings,
    /// The parameters of its policy and of its router.
    pub(crate) policy: Table,
    router: Table,
}

impl Side {
    /// Its table in a scenario.
    pub(crate) fn section(&self) -> &'static str {
        match self.role {
            Role::Prefill => "prefill",
            Role::Decode => "decode",
            _ => "engine",
        }
    }

    /// As in `2 x TP4 DP2 EP MTP3`.
    pub(crate) fn topology(&self) -> String {
        let engine = &self.engine;
        let counted =
            |name: &str, count: u32, least: u32| (count >= least).then(|| format!("{name}{count}"));
        let parts = [
            (engine.replicas > 1).then(|| format!("{} x", engine.replicas)),
            counted("TP", engine.tensor_parallel_size, 1),
            counted("DP", engine.data_parallel_size, 2),
            counted("PP", engine.pipeline_parallel_size, 2),
            engine
                .expert_parallel_size
                .map_or(engine.enable_expert_parallel.then(|| "EP".into()), |sets| {
                    counted("EP", sets, 2)
                }),
            counted("MTP", engine.num_speculative_tokens, 1),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

/// A scenario with every default filled in.
#[derive(Clone)]
pub(crate) struct Scenario {
    pub(crate) model: ModelChoice,
    hardware: Hardware,
    /// One, or prefill and then decode.
    pub(crate) sides: Vec<Side>,
    pub(crate) workload: WorkloadSettings,
    pub(crate) slo: Slo,
    pub(crate) spec: ModelSpec,
    pub(crate) profile: Arc<Profile>,
    pub(crate) warnings: Vec<String>,
}

/// Keeps a path valid wherever the resolved scenario is saved.
fn anchor(name: &mut String) -> Result<()> {
    *name = std::path::absolute(&name)?.to_string_lossy().into_owned();
    Ok(())
}

/// Refuses a dotted key that no scenario has. Those of policies and routers are checked when they are made.
pub(crate) fn check_key(dotted: &str) -> Result<()> {
    let (section, key) = dotted
        .split_once('.')
        .with_context(|| format!("`{dotted}` names no section; write it as engine.{dotted}"))?;
    let (name, known) = match section {
        "model" => (key, serde_introspect::<ModelChoice>()),
        "hardware" => (key, serde_introspect::<Hardware>()),
        "engine" | "prefill" | "decode" => (key, serde_introspect::<EngineSettings>()),
        "workload" => (key, serde_introspect::<WorkloadSettings>()),
        "slo" => (key, serde_introspect::<Slo>()),
        _ => (section, serde_introspect::<Sections>()),
    };
    ensure!(
        known.contains(&name),
        "unknown key `{dotted}`; {}",
        choices(name, known)
    );
    Ok(())
}

impl Sections {
    /// Each side has its preset's defaults, then `[engine]`, then its own table.
    fn sides(&self, spec: &ModelSpec, profile: &Profile) -> Result<Vec<Side>> {
        let side = |role: Role, section: &str, own: &Table| {
            let given: Table = self.engine.clone().into_iter().chain(own.clone()).collect();
            let preset: Option<Preset> = given
                .get("preset")
                .map(|name| typed("engine.preset", name.clone()))
                .transpose()?;
            let mut table = Table::try_from(EngineSettings::defaults(
                preset.unwrap_or_default(),
                spec,
                profile.memory.total(),
            ))?;
            table.extend(self.engine.clone());
            strict::<EngineSettings>("engine", table.clone())?;
            table.extend(given);
            anyhow::Ok(Side {
                role,
                engine: strict(section, table)?,
                policy: Table::new(),
                router: Table::new(),
            })
        };
        match (&self.prefill, &self.decode) {
            (Some(prefill), Some(decode)) => Ok(vec![
                side(Role::Prefill, "prefill", prefill)?,
                side(Role::Decode, "decode", decode)?,
            ]),
            (None, None) if self.prefill_policy.is_empty() && self.decode_policy.is_empty() => {
                Ok(vec![side(Role::Combined, "engine", &Table::new())?])
            }
            _ => bail!(
                "a split deployment needs both [prefill] and [decode]; add the other, with `replicas = 1` say"
            ),
        }
    }

    /// A policy that has a parameter named like a bound of the SLO gets that bound, unless it is given another.
    fn parameters(&self, sides: &mut [Side], slo: &Slo, plugins: &Plugins) -> Result<()> {
        let names = |name: fn(&Side) -> &str| sides.iter().map(name).collect::<Vec<_>>();
        let policies = plugins
            .policies
            .share_out(&names(|side| &side.engine.policy), &self.policy)?;
        let routers = plugins
            .routers
            .share_out(&names(|side| &side.engine.router), &self.router)?;
        for ((side, policy), router) in sides.iter_mut().zip(policies).zip(routers) {
            let keys = plugins.policies.find(&side.engine.policy)?.keys;
            let bounds = Table::try_from(slo)?
                .into_iter()
                .filter(|(key, _)| keys.contains(&key.as_str()));
            let own = if side.role == Role::Prefill {
                &self.prefill_policy
            } else {
                &self.decode_policy
            };
            (side.policy, side.router) =
                (bounds.chain(policy).chain(own.clone()).collect(), router);
            let advice = || {
                format!(
                    "the policy `{}` takes its parameters from [policy] and [slo]",
                    side.engine.policy
                )
            };
            plugins
                .policies
                .make(&side.engine.policy, &side.policy)
                .with_context(advice)?;
            plugins.routers.make(&side.engine.router, &side.router)?;
        }
        Ok(())
    }
}

impl Scenario {
    pub(crate) fn new(source: &Source, plugins: &Plugins) -> Result<Self> {
        let sections: Sections = strict("", source.0.clone())?;
        ensure!(
            !sections.model.is_empty(),
            "the scenario names no model; add [model] with name = \"qwen3.5-27b\", say"
        );
        let mut model: ModelChoice = strict("model", sections.model.clone())?;
        let mut hardware: Hardware = strict("hardware", sections.hardware.clone())?;
        let (spec, profile) = (model.load()?, Arc::new(hardware.load()?));
        let slo: Slo = strict("slo", sections.slo.clone())?;
        slo.validate()?;
        let mut sides = sections.sides(&spec, &profile)?;
        sections.parameters(&mut sides, &slo, plugins)?;

        let mut warnings = Vec::new();
        let unused: Vec<&str> = SYNTHETIC_KEYS
            .into_iter()
            .filter(|&key| sections.workload.contains_key(key))
            .collect();
        let mut workload: WorkloadSettings = strict("workload", sections.workload)?;
        if let Some(trace) = &mut workload.trace {
            anchor(trace).context("workload.trace")?;
            warnings.extend(
                (!unused.is_empty())
                    .then(|| format!("the trace takes the place of {}", unused.join(", "))),
            );
        }
        workload.resolve()?;
        Ok(Self {
            model,
            hardware,
            sides,
            workload,
            slo,
            spec,
            profile,
            warnings,
        })
    }

    /// The side whose tokens go to clients.
    pub(crate) fn engine(&self) -> &EngineSettings {
        &self.sides[self.sides.len() - 1].engine
    }

    pub(crate) fn engines(&mut self) -> impl Iterator<Item = &mut EngineSettings> {
        self.sides.iter_mut().map(|side| &mut side.engine)
    }

    /// The vision tower, unless a side leaves it out.
    pub(crate) fn tower(&self) -> Option<Vision> {
        self.spec.vision.filter(|_| {
            self.sides
                .iter()
                .all(|side| !side.engine.language_model_only)
        })
    }

    pub(crate) fn load_workload(&self) -> Result<Workload> {
        Workload::new(&self.workload, self.spec.vision, self.engine().max_pixels)
    }

    pub(crate) fn num_gpus(&self) -> u32 {
        self.sides
            .iter()
            .map(|side| side.engine.gpus())
            .fold(0, u32::saturating_add)
    }

    /// The text of a scenario that gives this one again.
    pub(crate) fn to_toml(&self) -> Result<String> {
        let mut sections = vec![
            ("model".into(), Value::try_from(&self.model)?),
            ("hardware".into(), Value::try_from(&self.hardware)?),
        ];
        for side in &self.sides {
            let policy = format!("{}_policy", side.section()).replace("engine_", "");
            sections.extend([
                (side.section().into(), Value::try_from(&side.engine)?),
                (policy, side.policy.clone().into()),
            ]);
        }
        let router: Table = self
            .sides
            .iter()
            .flat_map(|side| side.router.clone())
            .collect();
        let rest = [
            ("router", router.into()),
            ("workload", Value::try_from(&self.workload)?),
            ("slo", Value::try_from(self.slo)?),
        ];
        Ok(toml::to_string(
            &sections
                .into_iter()
                .chain(rest.map(|(name, table)| (name.into(), table)))
                .collect::<Table>(),
        )?)
    }

    pub(crate) fn topology(&self) -> String {
        match &self.sides[..] {
            [prefill, decode] => format!(
                "prefill {}, decode {}",
                prefill.topology(),
                decode.topology()
            ),
            sides => sides[0].topology(),
        }
    }

    /// One line that says what runs on `device`.
    pub(crate) fn title_on(&self, device: &str) -> String {
        let (engine, formats) = (self.engine(), self.spec.formats);
        let format = if self.spec.moe.is_some() {
            formats.experts
        } else {
            formats.mlp
        };
        format!(
            "{} ({format}) on {device} ({}); {}, policy {}",
            self.model.name,
            self.topology(),
            engine.preset,
            engine.policy
        )
    }

    pub(crate) fn title(&self) -> String {
        self.title_on(&format!(
            "{} x {}",
            self.num_gpus(),
            self.profile.device.name
        ))
    }
}

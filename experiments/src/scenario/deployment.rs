//! From a scenario to GPUs with planned memory, and to the schedulers that both twins drive.

use twinfer_model::{MemoryPlan, Preset, Shard};
use twinfer_scheduler::{Cluster, Handoff, RequestSlo, Role, Router, Scheduler, StepCost};
use twinfer_sim::{CostModel, Profile};

use super::cures::Goal;
use super::group::{GroupPlan, GroupSettings};
use super::refusals::{Refusal, doubt_of_transfer};
use super::resolved::Scenario;
use crate::error::Result;

/// A scenario that fits its GPUs. This is what `twinfer plan` shows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deployment {
    /// What is deployed.
    pub scenario: Scenario,
    /// One worker group, or prefill and then decode.
    pub groups: Vec<GroupPlan>,
}

impl Scenario {
    /// Splits the model over the GPUs and plans their memory. If that does not fit, the error has cures that were tried.
    pub fn deploy(&self) -> Result<Deployment> {
        self.deploy_without_advice()
            .map_err(|error| self.with_cures(error, Goal::Starts))
    }

    pub(crate) fn deploy_without_advice(&self) -> Result<Deployment> {
        let mut groups = Vec::new();
        for settings in &self.groups {
            let planned = self.plan_group(settings);
            groups.push(planned.map_err(|error| error.in_role(settings.role))?);
        }
        let scenario = self.clone();
        Ok(Deployment { scenario, groups })
    }

    /// The scenario of one of its workers, which is given `role` if it would otherwise serve whole requests.
    #[cfg(feature = "engine")]
    pub(crate) fn one_worker(mut self, role: Role) -> Self {
        let index = self.groups.iter().position(|group| group.role == role);
        let mut group = self.groups.swap_remove(index.unwrap_or(0));
        group.role = role;
        group.engine.replicas = 1;
        // Ranks that share their experts are not workers that could run apart.
        if self.spec.moe.is_none() {
            group.engine.data_parallel_size = 1;
        }
        self.groups = vec![group];
        self
    }

    pub(crate) fn router_of(&self, group: &GroupSettings) -> Result<Box<dyn Router>> {
        let routers = &self.registry.routers;
        routers.make(&group.engine.router, &group.router_parameters)
    }

    pub(crate) fn class_slos(&self) -> impl Iterator<Item = (String, RequestSlo)> {
        let classes = self.classes.iter();
        classes.map(|class| (class.name.to_string(), class.slo.for_scheduler()))
    }

    pub(super) fn plan_group(&self, settings: &GroupSettings) -> Result<GroupPlan> {
        let shard = Shard::new(&self.spec, &settings.engine)?;
        let mut memory = MemoryPlan::new(&shard, &settings.engine, &settings.profile().memory)?;
        memory.scheduler.role = settings.role;
        memory.scheduler.cache_rules = settings.engine.preset.cache_rules();
        if let Some(storage) = &self.storage {
            storage.add_to(&mut memory)?;
        }
        Ok(GroupPlan {
            settings: settings.clone(),
            shard,
            memory,
        })
    }
}

impl Deployment {
    /// The group whose tokens go to clients: decode, or the only one.
    pub fn output_group(&self) -> &GroupPlan {
        &self.groups[self.groups.len() - 1]
    }

    /// What the engine that it imitates would object to.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        let warnings = self.groups.iter().flat_map(|group| &group.memory.warnings);
        warnings.map(String::as_str)
    }

    /// Why the engine that it imitates would not serve it, if it would not. The last reason has cures for them all.
    pub fn refused_because(&self) -> Vec<String> {
        let mut errors = Vec::from_iter(self.refusals().iter().map(Refusal::to_error));
        if let Some(last) = errors.pop() {
            errors.push(self.scenario.with_cures(last, Goal::Starts));
        }
        errors.iter().map(ToString::to_string).collect()
    }

    /// This deployment if all that the cost model prices took `factor` times as long.
    pub(crate) fn slowed_by(&self, factor: f64) -> Self {
        let mut slowed = self.clone();
        slowed.scenario.slowdown *= factor;
        slowed
    }

    /// Changes the profile of every group, but not the memory that has been planned.
    pub(crate) fn change_profiles(&mut self, change: impl Fn(&mut Profile)) {
        self.scenario.change_profiles(change);
        for (plan, settings) in self.groups.iter_mut().zip(&self.scenario.groups) {
            plan.settings.hardware = settings.hardware.clone();
        }
    }

    /// The prefill workers alone, as if they served whole requests.
    pub(crate) fn without_decode_workers(mut self) -> Self {
        self.scenario.groups.truncate(1);
        self.scenario.groups[0].role = Role::Combined;
        self.groups.truncate(1);
        self.groups[0].settings.role = Role::Combined;
        self.groups[0].memory.scheduler.role = Role::Combined;
        self
    }

    pub(crate) fn log_warnings(&self) {
        let refusals = self.refusals();
        let is_refusal =
            |warning: &&str| refusals.iter().any(|refusal| refusal.message == *warning);
        for warning in self.warnings().filter(|warning| !is_refusal(warning)) {
            tracing::warn!("{warning}");
        }
        for reason in self.refused_because() {
            tracing::warn!("{reason}");
        }
        if let Some(doubt) = doubt_of_transfer(&self.groups) {
            tracing::warn!("{doubt}");
        }
    }

    /// Each worker's group, in the order in which the cluster numbers its workers.
    #[cfg(feature = "engine")]
    pub(crate) fn workers(&self) -> impl Iterator<Item = &GroupPlan> {
        let groups = self.groups.iter();
        groups.flat_map(|group| std::iter::repeat_n(group, group.settings.num_workers()))
    }

    pub(crate) fn cost_model(&self, group: &GroupPlan) -> CostModel {
        let profile = group.settings.hardware.profile.clone();
        CostModel::new(&group.shard, &group.settings.engine, profile)
    }

    /// The user's step cost for a group, if the scenario has one.
    pub(crate) fn own_step_cost(&self, group: &GroupPlan) -> Option<Box<dyn StepCost + Send>> {
        let factory = self.scenario.step_cost.as_ref()?;
        Some(factory.0(group))
    }

    /// Empty schedulers behind their routers.
    pub(crate) fn cluster(&self) -> Result<Cluster> {
        let mut cluster = self.cluster_without_slos()?;
        let by_class = self.scenario.class_slos();
        cluster.set_slos(self.scenario.slo.for_scheduler(), by_class);
        Ok(cluster)
    }

    fn cluster_without_slos(&self) -> Result<Cluster> {
        let [prefill, decode] = &self.groups[..] else {
            let (schedulers, router) = self.schedulers_and_router(&self.groups[0])?;
            return Ok(Cluster::new(schedulers, router));
        };
        let presets_handoff = match self.scenario.engine().preset {
            Preset::Sglang => Handoff::DecodeFirst,
            _ => Handoff::PrefillFirst,
        };
        let handoff = self.scenario.handoff.unwrap_or(presets_handoff);
        let prefill = self.schedulers_and_router(prefill)?;
        let decode = self.schedulers_and_router(decode)?;
        Ok(Cluster::split([prefill, decode], handoff))
    }

    fn schedulers_and_router(
        &self,
        group: &GroupPlan,
    ) -> Result<(Vec<Scheduler>, Box<dyn Router>)> {
        let registry = &self.scenario.registry;
        let GroupSettings {
            engine,
            policy_parameters,
            eviction_parameters,
            ..
        } = &group.settings;
        let mut schedulers = Vec::new();
        for _ in 0..group.settings.num_workers() {
            let policy = registry.policies.make(&engine.policy, policy_parameters)?;
            let eviction = registry
                .evictions
                .make(&engine.eviction, eviction_parameters)?;
            let config = group.memory.scheduler.clone();
            schedulers.push(Scheduler::with_eviction(config, policy, eviction)?);
        }
        Ok((schedulers, self.scenario.router_of(&group.settings)?))
    }
}

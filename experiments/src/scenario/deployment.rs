//! From a scenario to schedulers, and to a simulation of them.

use anyhow::{Context, Result};
use twinfer_model::{Fit, MemoryPlan, Preset, Shard};
use twinfer_scheduler::{Cluster, Handoff, Role, Scheduler};
use twinfer_sim::{Pricer, Simulation};

use super::{Scenario, Side};
use crate::registry::Plugins;
use crate::report::{Collector, Summary};
use crate::workload::Workload;

/// A side that fits its GPUs.
#[derive(Clone)]
pub(crate) struct Placed {
    pub(crate) side: Side,
    pub(crate) shard: Shard,
    pub(crate) plan: MemoryPlan,
}

impl Placed {
    /// How many requests of these mean lengths fit on a worker, and the tokens that each holds there.
    pub(crate) fn fit(&self, [input, output]: [u32; 2]) -> (Fit, u32) {
        let tokens = input.saturating_add(if self.side.role == Role::Prefill {
            0
        } else {
            output
        });
        (self.plan.fit(tokens), tokens)
    }

    pub(crate) fn workers(&self) -> usize {
        (self.side.engine.replicas * self.side.engine.data_parallel_size) as usize
    }
}

/// A scenario that fits its GPUs.
#[derive(Clone)]
pub(crate) struct Deployment {
    pub(crate) scenario: Scenario,
    pub(crate) sides: Vec<Placed>,
}

impl Scenario {
    /// Splits the model and plans its memory.
    pub(crate) fn deploy(&self) -> Result<Deployment> {
        let sides = self.sides.iter().map(|side| match side.role {
            Role::Combined => self.place(side),
            _ => self
                .place(side)
                .with_context(|| format!("[{}]", side.section())),
        });
        Ok(Deployment {
            sides: sides.collect::<Result<_>>()?,
            scenario: self.clone(),
        })
    }

    pub(crate) fn place(&self, side: &Side) -> Result<Placed> {
        let shard = Shard::new(&self.spec, &side.engine)?;
        let mut plan = MemoryPlan::new(&shard, &side.engine, &self.profile.memory)?;
        plan.scheduler.role = side.role;
        Ok(Placed {
            side: side.clone(),
            shard,
            plan,
        })
    }
}

impl Deployment {
    /// The side whose tokens go to clients.
    pub(crate) fn last(&self) -> &Placed {
        &self.sides[self.sides.len() - 1]
    }

    /// Each worker's side, in the order in which the cluster counts them.
    pub(crate) fn workers(&self) -> impl Iterator<Item = &Placed> {
        self.sides
            .iter()
            .flat_map(|placed| std::iter::repeat_n(placed, placed.workers()))
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = &String> {
        self.sides.iter().flat_map(|placed| &placed.plan.warnings)
    }

    pub(crate) fn pricer(&self, placed: &Placed) -> Pricer {
        Pricer::new(
            &placed.shard,
            &placed.side.engine,
            self.scenario.profile.clone(),
        )
    }

    pub(crate) fn cluster(&self, plugins: &Plugins) -> Result<Cluster> {
        let side = |placed @ Placed { side, plan, .. }: &Placed| {
            let scheduler = |_| {
                Ok(Scheduler::new(
                    plan.scheduler.clone(),
                    plugins.policies.make(&side.engine.policy, &side.policy)?,
                )?)
            };
            let schedulers = (0..placed.workers())
                .map(scheduler)
                .collect::<Result<_>>()?;
            anyhow::Ok((
                schedulers,
                plugins.routers.make(&side.engine.router, &side.router)?,
            ))
        };
        let handoff = if self.scenario.engine().preset == Preset::Sglang {
            Handoff::DecodeFirst
        } else {
            Handoff::PrefillFirst
        };
        match &self.sides[..] {
            [prefill, decode] => Ok(Cluster::split([side(prefill)?, side(decode)?], handoff)),
            sides => side(&sides[0]).map(|(schedulers, router)| Cluster::new(schedulers, router)),
        }
    }

    pub(crate) fn simulation(&self, plugins: &Plugins) -> Result<Simulation> {
        let Scenario {
            hardware,
            profile,
            workload,
            ..
        } = &self.scenario;
        let side = |placed: &Placed| {
            twinfer_sim::Side::new(
                &placed.shard,
                &placed.side.engine,
                profile.clone(),
                workload.seed,
            )
        };
        let links = hardware.links(&profile.device, self.scenario.num_gpus());
        Ok(Simulation::new(
            self.cluster(plugins)?,
            self.sides.iter().map(side).collect(),
            links,
        ))
    }

    /// A collector for runs of this deployment.
    pub(crate) fn collector(&self) -> Collector {
        Collector::new(self.scenario.engine().stream_interval)
    }

    /// Plays `workload` in the simulator.
    pub(crate) fn simulate(
        &self,
        workload: &Workload,
        plugins: &Plugins,
        run: &mut Collector,
    ) -> Result<Summary> {
        let mut simulation = self.simulation(plugins)?;
        simulation.play(&mut workload.clients(), run);
        let spent: Vec<_> = simulation
            .sides()
            .iter()
            .map(twinfer_sim::Side::spent)
            .collect();
        drop(simulation);
        let mut summary = Summary::of(self, workload, run);
        summary
            .roles
            .iter_mut()
            .zip(spent)
            .for_each(|(role, spent)| role.spent = Some(spent));
        Ok(summary)
    }
}

//! Worker groups. A deployment has one that serves requests whole, or one for prefill and one for decode.

use toml::Table;
use twinfer_model::{EngineSettings, Fit, MemoryPlan, Preset, Shard};
use twinfer_scheduler::Role;
use twinfer_sim::{Host, Profile};

use super::hardware::Hardware;
use super::workload::MeanLengths;

/// The settings of the workers of one role.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupSettings {
    /// What its workers do with a request.
    pub role: Role,
    /// Its preset's defaults, then `[engine]`, then its own table.
    pub engine: EngineSettings,
    pub(crate) hardware: Hardware,
    pub(crate) policy_parameters: Table,
    pub(super) router_parameters: Table,
    pub(crate) eviction_parameters: Table,
}

/// The table that a scenario has for the workers of a role.
pub(super) fn section_of(role: Role) -> &'static str {
    match role {
        Role::Prefill => "prefill",
        Role::Decode => "decode",
        _ => "engine",
    }
}

impl GroupSettings {
    /// Its GPU.
    pub fn profile(&self) -> &Profile {
        &self.hardware.profile
    }

    /// The overheads that the profile gives its workers.
    pub(crate) fn host(&self) -> Host {
        self.profile()
            .host_of_version(self.engine.preset.engine(), self.engine.version)
    }

    /// Its table in a scenario.
    pub(crate) fn section(&self) -> &'static str {
        section_of(self.role)
    }

    /// Its name in a summary.
    pub(crate) fn role_name(&self) -> &'static str {
        match self.role {
            Role::Combined => "combined",
            _ => self.section(),
        }
    }

    /// Each data-parallel rank of each replica is a worker, with a scheduler of its own.
    pub(crate) fn num_workers(&self) -> usize {
        (self.engine.replicas * self.engine.data_parallel_size) as usize
    }

    /// As in `2 x TP4 DP2 EP MTP3`.
    pub fn topology(&self) -> String {
        let engine = &self.engine;
        let mut parts = Vec::new();
        if engine.replicas > 1 {
            parts.push(format!("{} x", engine.replicas));
        }
        parts.push(format!("TP{}", engine.tensor_parallel_size));
        if engine.data_parallel_size > 1 {
            parts.push(format!("DP{}", engine.data_parallel_size));
        }
        if engine.pipeline_parallel_size > 1 {
            parts.push(format!("PP{}", engine.pipeline_parallel_size));
        }
        match engine.expert_parallel_size {
            Some(size) if size > 1 => parts.push(format!("EP{size}")),
            None if engine.enable_expert_parallel => parts.push("EP".into()),
            _ => {}
        }
        if engine.num_speculative_tokens > 0 {
            parts.push(format!("MTP{}", engine.num_speculative_tokens));
        }
        parts.join(" ")
    }
}

/// A worker group that fits its GPUs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupPlan {
    /// What was asked for.
    pub settings: GroupSettings,
    /// One GPU's share of the model.
    pub shard: Shard,
    /// Where that GPU's memory goes, and the scheduler's limits that follow.
    pub memory: MemoryPlan,
}

/// How many typical requests run at once on one worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RequestFit {
    pub(crate) fit: Fit,
    /// The tokens that each holds there.
    pub(crate) tokens: u32,
}

impl GroupPlan {
    /// Whether tokens travel to whole experts, each on one GPU.
    pub(super) fn has_all_to_all(&self) -> bool {
        let shard = &self.shard;
        shard.data_ranks > 1 && shard.expert_sets == shard.ranks * shard.data_ranks
    }

    /// SGLang pages single tokens unless it is told otherwise. The preset's own block size only stands in for that.
    pub(super) fn sglang_page_size(&self) -> u32 {
        let usual = Preset::Sglang.block_size(self.shard.gdn.is_some());
        match self.settings.engine.block_size {
            size if size == usual => 1,
            size => size,
        }
    }

    pub(crate) fn request_fit(&self, lengths: MeanLengths) -> RequestFit {
        let tokens = match self.settings.role {
            Role::Prefill => lengths.input,
            _ => lengths.input.saturating_add(lengths.output),
        };
        let fit = self.memory.fit(tokens);
        RequestFit { fit, tokens }
    }
}

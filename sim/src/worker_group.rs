use std::sync::Arc;

use twinfer_model::{Bytes, EngineSettings, Mixer, Shard};

use crate::acceptance::Acceptance;
use crate::{CostModel, Profile, TimeBreakdown};

/// The replicas of one role, as the simulator sees them.
pub struct WorkerGroup {
    pub(crate) cost_model: CostModel,
    pub(crate) acceptance: Acceptance,
    pub(crate) time: TimeBreakdown,
    /// Groups of workers that step together, and the workers in each.
    pub(crate) groups: usize,
    pub(crate) ranks: usize,
    pub(crate) stages: usize,
    /// Whether its tokens go to clients.
    pub(crate) emits: bool,
    /// The most steps in flight.
    pub(crate) depth: usize,
    /// The GPUs of one worker, and what a request takes in all of them.
    pub(crate) gpus: usize,
    token_bytes: Bytes,
    state_bytes: Bytes,
}

impl WorkerGroup {
    /// `shard` as `settings` deploy it on the device of `profile`. `seed` decides which drafts are accepted.
    pub fn new(shard: &Shard, settings: &EngineSettings, profile: Arc<Profile>, seed: u64) -> Self {
        let (stages, drafts) = (
            settings.pipeline_parallel_size as usize,
            settings.num_speculative_tokens,
        );
        Self {
            cost_model: CostModel::new(shard, settings, profile),
            acceptance: Acceptance::new(settings, seed),
            time: TimeBreakdown::default(),
            groups: (settings.replicas * settings.data_parallel_size) as usize / shard.data_ranks,
            ranks: shard.data_ranks,
            stages,
            emits: true,
            depth: stages + usize::from(settings.async_scheduling),
            gpus: shard.ranks * stages,
            token_bytes: shard.kv_bytes_per_token() * shard.cached_layers(drafts) * shard.ranks,
            state_bytes: shard.state_bytes(drafts) * shard.model.mixers(Mixer::Gdn) * shard.ranks,
        }
    }

    /// Where its devices' time has gone so far.
    pub fn time_breakdown(&self) -> TimeBreakdown {
        self.time
    }

    /// The same as [`WorkerGroup::time_breakdown`].
    #[deprecated(note = "use `time_breakdown`")]
    pub fn spent(&self) -> TimeBreakdown {
        self.time_breakdown()
    }

    /// What a worker must be sent for `tokens`. A copied KV head is sent to each rank that has it.
    pub(crate) fn cache_bytes(&self, tokens: u32) -> Bytes {
        self.token_bytes * tokens as usize + self.state_bytes
    }
}

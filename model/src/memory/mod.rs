//! From a GPU's memory to a pool of blocks.

mod budget;
mod weights;

pub use budget::{Budget, DeviceMemory};
use serde::Serialize;
use twinfer_scheduler::{Config, StateLayout};
pub use weights::Weights;

use crate::backend::GDN_CHUNK;
use crate::{Bytes, EngineSettings, Graphs, Mixer, ModelError, Preset, Shard};

/// The memory of one GPU, and the scheduler that follows from it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// Where the memory goes.
    pub budget: Budget,
    /// The graphs that are captured.
    pub graphs: Graphs,
    /// The scheduler's limits, with the pool's size and layout.
    pub scheduler: Config,
    /// The size of a block of the pool.
    pub block_bytes: Bytes,
    /// Layers that share a block.
    pub layers_per_block: usize,
    /// One request's state in all GDN layers, without padding.
    pub state_bytes: Bytes,
    /// How much larger a page is than the state that it holds, as a share.
    pub state_padding: f64,
    /// SGLang's separate pool of states, which is part of the budget's cache.
    pub state_pool: Bytes,
    /// Things that the real engine would object to.
    pub warnings: Vec<String>,
    /// Whether the state pool has lowered the scheduler's `max_num_seqs`.
    seats_cut: bool,
}

/// What keeps more requests from running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    /// The setting of that name.
    MaxNumSeqs,
    /// The token budget, since every decode takes from it.
    MaxNumBatchedTokens,
    /// Memory, most of which holds attention KV.
    KvCache,
    /// Memory, most of which holds GDN state.
    GdnState,
}

/// How many requests of one length run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// The real ceiling.
    pub requests: u32,
    /// What sets it.
    pub limit: Limit,
    /// How many the memory alone would hold.
    pub by_memory: u32,
}

impl MemoryPlan {
    /// Plans one GPU's memory, and makes the checks that the engine would make at start-up. In a pipeline it is a GPU
    /// of the stage that has room for the fewest blocks.
    pub fn new(
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
    ) -> Result<Self, ModelError> {
        let stages = shard.stages(settings.pipeline_parallel_size);
        let plans = stages
            .iter()
            .map(|stage| Self::of_stage(shard, stage, settings, device));
        let mut plans = plans.collect::<Result<Vec<_>, _>>()?;
        plans.sort_by_key(|plan| (plan.scheduler.num_blocks, plan.scheduler.max_num_seqs));
        Ok(plans.swap_remove(0))
    }

    fn of_stage(
        whole: &Shard,
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
    ) -> Result<Self, ModelError> {
        let graphs = Graphs::new(settings);
        let drafts = settings.num_speculative_tokens;
        let mut plan = Self {
            budget: Budget::new(shard, settings, device, &graphs)?,
            graphs,
            scheduler: settings.scheduler_config(),
            block_bytes: Bytes(0),
            layers_per_block: shard.cached_layers(drafts).max(1),
            state_bytes: shard.state_bytes(drafts) * shard.model.mixers(Mixer::Gdn),
            state_padding: 0.0,
            state_pool: Bytes(0),
            warnings: Vec::new(),
            seats_cut: false,
        };
        match (shard.gdn, settings.preset) {
            (None, _) => {}
            (Some(_), Preset::Sglang) => plan.separate_states(settings)?,
            (Some(_), _) => plan.unify_pages(whole, shard, settings),
        }
        // A GDN kernel can save a state only between its chunks.
        plan.scheduler.state_checkpoint_in_pass &=
            (plan.scheduler.block_size as usize).is_multiple_of(GDN_CHUNK);
        plan.size_pool(shard, settings)?;
        plan.scheduler.validate()?;
        plan.warn(shard, settings);
        Ok(plan)
    }

    /// vLLM grows the attention block until one layer's page holds one layer's state, so that one pool serves both.
    fn unify_pages(&mut self, whole: &Shard, shard: &Shard, settings: &EngineSettings) {
        let (token, state) = (
            shard.kv_bytes_per_token(),
            shard.state_bytes(settings.num_speculative_tokens),
        );
        let least = if settings.preset == Preset::Vllm && settings.enable_prefix_caching {
            64
        } else {
            16
        };
        let alignment = u64::from(settings.block_size.next_multiple_of(least));
        let block_size = state.0.div_ceil(token.0).next_multiple_of(alignment);
        self.scheduler.block_size = u32::try_from(block_size).unwrap_or(u32::MAX);
        self.state_padding = (block_size as f64 * token.0 as f64) / state.0 as f64 - 1.0;

        // Groups are padded with empty layers to one size. Attention layers always go in one group here, which is
        // vLLM's rule too unless they are at least half again as many as the GDN layers.
        let (attention, gdn) = (
            whole.cached_layers(settings.num_speculative_tokens),
            whole.model.mixers(Mixer::Gdn),
        );
        let groups = gdn.div_ceil(if 2 * gdn < 3 * attention {
            attention.max(gdn)
        } else {
            attention
        });
        self.layers_per_block = self
            .layers_per_block
            .max(shard.model.mixers(Mixer::Gdn).div_ceil(groups));
        self.scheduler.state = StateLayout::Shared {
            groups: groups as u32,
        };
    }

    /// SGLang gives states a fixed share of the cache, and caps the running requests by it.
    fn separate_states(&mut self, settings: &EngineSettings) -> Result<(), ModelError> {
        let ratio = settings.mamba_full_memory_ratio;
        let by_ratio =
            self.budget.cache.scale(ratio / (1.0 + ratio)) / self.state_bytes.max(Bytes(1));
        let slots = settings
            .max_mamba_cache_size
            .map_or(by_ratio, u64::from)
            .min(u64::from(u32::MAX - 2));
        let needed = settings.num_speculative_tokens
            + match (settings.enable_prefix_caching, settings.async_scheduling) {
                (false, _) => 1,
                (true, false) => 3,
                (true, true) => 5,
            };
        let seats = slots as u32 / needed;
        if seats == 0 {
            return Err(ModelError::TooFewStates { slots, needed });
        }
        self.state_pool = self.state_bytes * slots as usize;
        self.seats_cut = seats < settings.max_num_seqs;
        self.scheduler.max_num_seqs = seats.min(settings.max_num_seqs);
        self.scheduler.state = StateLayout::Separate {
            slots: slots as u32 + 1,
        };
        Ok(())
    }

    fn size_pool(&mut self, shard: &Shard, settings: &EngineSettings) -> Result<(), ModelError> {
        let block_size = self.scheduler.block_size;
        self.block_bytes = shard.kv_bytes_per_token() * block_size as usize * self.layers_per_block;
        let by_memory = (self.budget.cache - self.state_pool) / self.block_bytes;
        let blocks = settings
            .num_gpu_blocks_override
            .map_or(by_memory, u64::from)
            .min(u64::from(u32::MAX - 1));
        self.scheduler.num_blocks = blocks as u32;
        if settings.num_gpu_blocks_override.is_some() {
            self.budget.cache = self.block_bytes * blocks as usize + self.state_pool;
        }
        // SGLang starts with any pool, and refuses the requests that are too long for it.
        let (usable, needed) = (blocks.saturating_sub(1), self.worst_case_blocks());
        if usable == 0 || (needed > usable && settings.preset != Preset::Sglang) {
            let longest =
                usable.saturating_sub(self.worst_case_state_blocks()) * u64::from(block_size);
            return Err(ModelError::ContextDoesNotFit {
                max_model_len: settings.max_model_len,
                needed,
                usable,
                longest,
            });
        }
        Ok(())
    }

    fn warn(&mut self, shard: &Shard, settings: &EngineSettings) {
        let (config, budget) = (&self.scheduler, &self.budget);
        let shared = matches!(config.state, StateLayout::Shared { .. });
        let warnings = [
            (budget.claimed() > budget.total).then(|| {
                format!(
                    "the peak of {} is more than the GPU's {}: a real run would fail",
                    budget.claimed(),
                    budget.total
                )
            }),
            (shared
                && !self.graphs.full_sizes().is_empty()
                && config.max_num_seqs > config.num_blocks)
                .then(|| {
                    format!(
                        "vLLM refuses to start with max_num_seqs above the pool's {} blocks",
                        config.num_blocks
                    )
                }),
            (settings.max_model_len > shard.model.max_positions).then(|| {
                format!(
                    "max_model_len is above the {} positions that the model was made for",
                    shard.model.max_positions
                )
            }),
        ];
        self.warnings.extend(warnings.into_iter().flatten());
    }

    /// Blocks of the KV pool that a decoding request holds for its states.
    fn state_blocks(&self, extra_states: u32) -> u64 {
        let StateLayout::Shared { groups } = self.scheduler.state else {
            return 0;
        };
        u64::from(groups) * u64::from(1 + self.scheduler.num_speculative_tokens + extra_states)
    }

    /// With prefix caching a request holds a second state while the first moves on, and a third for a snapshot.
    fn worst_case_state_blocks(&self) -> u64 {
        let config = &self.scheduler;
        self.state_blocks(
            u32::from(config.enable_prefix_caching)
                * (1 + u32::from(config.state_checkpoint_in_pass)),
        )
    }

    /// The most blocks that one request can hold.
    pub fn worst_case_blocks(&self) -> u64 {
        u64::from(
            self.scheduler
                .max_model_len
                .div_ceil(self.scheduler.block_size),
        ) + self.worst_case_state_blocks()
    }

    /// vLLM's "Maximum concurrency": how many requests of `max_model_len` fit. It is not an admission limit.
    pub fn max_concurrency(&self) -> f64 {
        f64::from(self.scheduler.num_blocks) / self.worst_case_blocks() as f64
    }

    /// vLLM's "GPU KV cache size", which changes with `max_model_len` although the pool does not.
    pub fn kv_cache_tokens(&self) -> u64 {
        (self.max_concurrency() * f64::from(self.scheduler.max_model_len)) as u64
    }

    /// How many requests run at once if each has grown to `tokens` of prompt and output, and shares nothing.
    pub fn fit(&self, tokens: u32) -> Fit {
        let config = &self.scheduler;
        let held = tokens.clamp(2, config.max_model_len) - 1 + config.num_speculative_tokens;
        let (kv, state) = (
            u64::from(held.div_ceil(config.block_size)),
            self.state_blocks(0),
        );
        let by_memory = (u64::from(config.num_blocks - 1) / (kv + state)) as u32;
        let limits = [
            (
                config.max_num_seqs,
                if self.seats_cut {
                    Limit::GdnState
                } else {
                    Limit::MaxNumSeqs
                },
            ),
            (
                config
                    .max_num_batched_tokens
                    .div_ceil(1 + config.num_speculative_tokens),
                Limit::MaxNumBatchedTokens,
            ),
            (
                by_memory,
                if state > kv {
                    Limit::GdnState
                } else {
                    Limit::KvCache
                },
            ),
        ];
        let (requests, limit) = limits
            .into_iter()
            .min_by_key(|&(count, _)| count)
            .unwrap_or(limits[0]);
        let by_memory = if self.seats_cut {
            by_memory.min(config.max_num_seqs)
        } else {
            by_memory
        };
        Fit {
            requests,
            limit,
            by_memory,
        }
    }
}

//! Divides one GPU's memory into a pool of blocks, and makes an engine's start-up checks.

use twinfer_scheduler::{Config, StateLayout};

use super::budget::Budget;
use super::device::DeviceMemory;
use super::{sglang, vllm};
use crate::backend::GDN_CHUNK;
use crate::{Bytes, EngineSettings, Graphs, Mixer, ModelError, Preset, Shard};

/// Block 0 of every pool is a placeholder that no request holds.
pub(super) const PLACEHOLDER_BLOCKS: u32 = 1;
/// The scheduler counts blocks in a `u32` below its maximum.
pub(super) const MAX_BLOCKS: u32 = u32::MAX - 1;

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
    /// The room that a block takes in a lower tier, for all GPUs of a worker.
    pub host_block_bytes: Bytes,
    /// Layers that share a block.
    pub layers_per_block: usize,
    /// One request's state in all GDN layers, without padding.
    pub state_bytes: Bytes,
    /// How much larger a page is than the state that it holds, as a share.
    pub state_padding: f64,
    /// SGLang's separate pool of states, which is part of the budget's cache.
    pub state_pool: Bytes,
    /// The most pixels of one picture.
    #[doc(hidden)]
    pub max_pixels: u32,
    /// Things that the real engine would object to, or would do otherwise.
    pub warnings: Vec<String>,
    /// Whether the state pool has lowered the scheduler's `max_num_seqs`.
    pub(super) is_capped_by_states: bool,
}

impl MemoryPlan {
    /// Plans one GPU's memory, and makes the checks that the engine would make at start-up. In a pipeline, that GPU is
    /// one of the stage that has room for the fewest blocks.
    pub fn new(
        shard: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
    ) -> Result<Self, ModelError> {
        let mut plans = Vec::new();
        for stage in shard.stages(settings.pipeline_parallel_size) {
            plans.push(Self::of_stage(shard, &stage, settings, device)?);
        }
        let stage_block_bytes: Vec<Bytes> = plans.iter().map(|plan| plan.block_bytes).collect();
        let mut tightest = plans
            .into_iter()
            .min_by_key(|plan| (plan.scheduler.num_blocks, plan.scheduler.max_num_seqs))
            .expect("there is a stage");
        tightest.add_host_tier(shard, settings, &stage_block_bytes)?;
        tracing::debug!(
            preset = %settings.preset,
            weights = %tightest.budget.weights.total(),
            cache = %tightest.budget.cache,
            num_blocks = tightest.scheduler.num_blocks,
            block_size = tightest.scheduler.block_size,
            max_num_seqs = tightest.scheduler.max_num_seqs,
            "planned a GPU's memory"
        );
        Ok(tightest)
    }

    /// `stage` has those layers of `whole` that one pipeline stage runs.
    fn of_stage(
        whole: &Shard,
        stage: &Shard,
        settings: &EngineSettings,
        device: &DeviceMemory,
    ) -> Result<Self, ModelError> {
        let graphs = Graphs::new(settings);
        let mut budget = Budget::without_cache(stage, settings, device, &graphs)?;
        budget.cache = cache_bytes(&budget, stage, settings, &graphs)?;
        let drafts = settings.num_speculative_tokens;
        let mut plan = Self {
            budget,
            graphs,
            scheduler: settings.scheduler_config(),
            block_bytes: Bytes(0),
            host_block_bytes: Bytes(0),
            layers_per_block: stage.cached_layers(drafts).max(1),
            state_bytes: stage.state_bytes(drafts) * stage.model.mixers(Mixer::Gdn),
            state_padding: 0.0,
            state_pool: Bytes(0),
            max_pixels: settings.max_pixels,
            warnings: Vec::new(),
            is_capped_by_states: false,
        };
        if stage.gdn.is_some() {
            match settings.preset {
                Preset::Vllm | Preset::Vllm026 => {
                    plan.share_pool_with_states(whole, stage, settings)
                }
                Preset::Sglang => plan.add_state_pool(settings)?,
            }
        }
        if let Some(window) = &stage.model.sliding_window
            && frees_blocks_behind_windows(whole, settings)
        {
            plan.add_window_groups(whole, stage, window.tokens);
        }
        // A GDN kernel can save a state only between its chunks.
        if !(plan.scheduler.block_size as usize).is_multiple_of(GDN_CHUNK) {
            plan.scheduler.state_checkpoint_in_pass = false;
        }
        plan.size_pool(stage, settings);
        plan.check_that_a_request_fits(settings)?;
        plan.scheduler.validate()?;
        plan.add_warnings(stage, settings);
        Ok(plan)
    }

    /// vLLM's layout for a hybrid, in which a block holds either KV or states.
    fn share_pool_with_states(&mut self, whole: &Shard, stage: &Shard, settings: &EngineSettings) {
        let page = vllm::unified_page(stage, settings);
        self.scheduler.block_size = page.block_size;
        self.state_padding = page.state_padding;

        let attention_layers = whole.cached_layers(settings.num_speculative_tokens);
        let groups = vllm::groups_of(whole.model.mixers(Mixer::Gdn), attention_layers);
        let gdn_layers_per_group = stage.model.mixers(Mixer::Gdn).div_ceil(groups);
        self.layers_per_block = self.layers_per_block.max(gdn_layers_per_group);
        self.scheduler.state = StateLayout::Shared {
            groups: groups as u32,
        };
    }

    /// vLLM's layout for sliding windows, in which a block holds the KV of one group of layers.
    fn add_window_groups(&mut self, whole: &Shard, stage: &Shard, window: u32) {
        let drafts = self.scheduler.num_speculative_tokens;
        let groups = vllm::groups_of(whole.windowed_layers(), whole.full_attention_layers(drafts));
        let windowed_layers_per_group = stage.windowed_layers().div_ceil(groups);
        self.layers_per_block = stage
            .full_attention_layers(drafts)
            .max(windowed_layers_per_group);
        self.scheduler.window_groups = groups as u32;
        self.scheduler.sliding_window = window;
        self.scheduler.only_window_groups = whole.full_attention_layers(drafts) == 0;
    }

    /// SGLang's layout for a hybrid, in which states have a pool of their own.
    fn add_state_pool(&mut self, settings: &EngineSettings) -> Result<(), ModelError> {
        let pool = sglang::state_pool(self.budget.cache, self.state_bytes, settings)?;
        self.state_pool = self.state_bytes * pool.slots as usize;
        self.scheduler.state = StateLayout::Separate {
            slots: pool.slots + PLACEHOLDER_BLOCKS,
        };
        if pool.max_running < settings.max_num_seqs {
            self.scheduler.max_num_seqs = pool.max_running;
            self.is_capped_by_states = true;
        }
        Ok(())
    }

    fn size_pool(&mut self, stage: &Shard, settings: &EngineSettings) {
        let page_bytes = stage.kv_bytes_per_token() * self.scheduler.block_size as usize;
        self.block_bytes = page_bytes * self.layers_per_block;
        let by_memory = (self.budget.cache - self.state_pool) / self.block_bytes;
        let blocks = settings
            .num_gpu_blocks_override
            .map_or(by_memory, u64::from);
        let cap = settings.max_total_tokens.map_or(u64::MAX, |tokens| {
            tokens / u64::from(self.scheduler.block_size) + u64::from(PLACEHOLDER_BLOCKS)
        });
        self.scheduler.num_blocks = blocks.min(cap).min(MAX_BLOCKS.into()) as u32;
        if settings.num_gpu_blocks_override.is_some() || cap < blocks {
            self.budget.cache =
                self.block_bytes * self.scheduler.num_blocks as usize + self.state_pool;
        }
    }

    /// vLLM needs room for one request of `max_model_len`. SGLang starts with any pool, and refuses the requests that
    /// are too long for that pool.
    fn check_that_a_request_fits(&self, settings: &EngineSettings) -> Result<(), ModelError> {
        let usable = u64::from(self.scheduler.num_blocks.saturating_sub(PLACEHOLDER_BLOCKS));
        let needed = self.worst_case_blocks();
        let starts = usable > 0 && (needed <= usable || settings.preset == Preset::Sglang);
        if starts {
            return Ok(());
        }
        let kv_blocks = usable.saturating_sub(self.worst_case_state_blocks());
        Err(ModelError::ContextDoesNotFit {
            max_model_len: settings.max_model_len,
            needed,
            usable,
            longest: self.longest_table_within(kv_blocks) * u64::from(self.scheduler.block_size),
        })
    }

    /// The most entries that a request's block tables can have, if it may hold `kv_blocks`.
    fn longest_table_within(&self, kv_blocks: u64) -> u64 {
        let window_groups = u64::from(self.scheduler.window_groups);
        let full_groups = self.full_attention_groups();
        // A window group holds one block more than its table has entries, until it reaches its limit.
        let within_windows =
            kv_blocks.saturating_sub(window_groups) / (window_groups + full_groups);
        if self.scheduler.only_window_groups {
            return within_windows;
        }
        let at_their_limit = window_groups * u64::from(self.scheduler.max_window_blocks());
        let beyond_windows = kv_blocks.saturating_sub(at_their_limit);
        within_windows.max(beyond_windows)
    }

    /// One, unless every layer has a window.
    pub(super) fn full_attention_groups(&self) -> u64 {
        if self.scheduler.only_window_groups {
            0
        } else {
            1
        }
    }

    fn add_warnings(&mut self, stage: &Shard, settings: &EngineSettings) {
        let peak = self.budget.claimed();
        let total = self.budget.total;
        if peak > total {
            self.warnings.push(format!(
                "the peak of {peak} is more than the GPU's {total}: a real run would fail"
            ));
        }
        self.warnings.extend(self.too_few_blocks_for_graphs());
        if stage.model.sliding_window.is_some() && settings.preset == Preset::Sglang {
            let unmodelled = "SGLang's pool for sliding-window layers is not modelled, so they keep the whole context \
                              here, and more requests may fit in a real run";
            self.warnings.push(unmodelled.into());
        }
        let positions = stage.model.max_positions;
        if settings.max_model_len > positions {
            self.warnings.push(format!(
                "max_model_len is above the {positions} positions that the model was made for"
            ));
        }
    }

    /// One of the warnings. A whole graph of a hybrid needs a block of state for each of its rows.
    #[doc(hidden)]
    pub fn too_few_blocks_for_graphs(&self) -> Option<String> {
        let shares_pool = matches!(self.scheduler.state, StateLayout::Shared { .. });
        let has_full_graphs = !self.graphs.full_sizes().is_empty();
        let blocks = self.scheduler.num_blocks;
        let is_refused = shares_pool && has_full_graphs && self.scheduler.max_num_seqs > blocks;
        is_refused.then(|| {
            format!("vLLM refuses to start with max_num_seqs above the pool's {blocks} blocks")
        })
    }

    /// The most blocks that one request can hold.
    pub fn worst_case_blocks(&self) -> u64 {
        let config = &self.scheduler;
        let whole_context = u64::from(config.max_model_len.div_ceil(config.block_size));
        let window_blocks = u64::from(config.window_groups) * u64::from(config.max_window_blocks());
        self.full_attention_groups() * whole_context
            + window_blocks
            + self.worst_case_state_blocks()
    }

    /// With prefix caching a request holds a second state while the first moves on, and a third for a snapshot.
    fn worst_case_state_blocks(&self) -> u64 {
        let extra_states = if !self.scheduler.enable_prefix_caching {
            0
        } else if self.scheduler.state_checkpoint_in_pass {
            2
        } else {
            1
        };
        self.state_blocks(extra_states)
    }

    /// The blocks of the pool that a decoding request holds for its running state, a state for each draft, and
    /// `extra_states` more.
    pub(super) fn state_blocks(&self, extra_states: u32) -> u64 {
        let StateLayout::Shared { groups } = self.scheduler.state else {
            return 0;
        };
        let states = 1 + self.scheduler.num_speculative_tokens + extra_states;
        u64::from(groups) * u64::from(states)
    }
}

/// Whether windowed layers hold only their window. SGLang's own layout for them is not modelled, so there they hold the
/// whole context. So they do in vLLM without its hybrid manager, unless no layer needs the whole context.
fn frees_blocks_behind_windows(whole: &Shard, settings: &EngineSettings) -> bool {
    let has_full_attention = whole.full_attention_layers(settings.num_speculative_tokens) > 0;
    let is_turned_off = settings.disable_hybrid_kv_cache_manager && has_full_attention;
    settings.preset != Preset::Sglang && !is_turned_off
}

/// The memory for KV and GDN state: what the settings give, or else what the engine's rule leaves.
fn cache_bytes(
    budget: &Budget,
    stage: &Shard,
    settings: &EngineSettings,
    graphs: &Graphs,
) -> Result<Bytes, ModelError> {
    if let Some(given) = settings.kv_cache_memory_bytes {
        return Ok(given);
    }
    if settings.num_gpu_blocks_override.is_some() {
        // Only SGLang's state pool is sized from this. `size_pool` replaces it by what the pools take.
        return Ok(budget.unclaimed());
    }
    match settings.preset {
        Preset::Vllm | Preset::Vllm026 => vllm::cache_bytes(budget, settings),
        Preset::Sglang => sglang::cache_bytes(budget, stage, settings, graphs),
    }
}

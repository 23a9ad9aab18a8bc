//! The part of the engine's settings that the scheduler is given.

use twinfer_scheduler::Config;

use super::{EngineSettings, Preset};

/// The smallest valid pool: the placeholder block and one more.
const UNSIZED_POOL_BLOCKS: u32 = 2;
/// Qwen's vision towers make a token of 2 x 2 patches of 16 x 16 pixels.
const PIXELS_PER_IMAGE_TOKEN: u32 = 32 * 32;

impl EngineSettings {
    /// The scheduler's settings, but for a pool that the memory plan has yet to size.
    pub(crate) fn scheduler_config(&self) -> Config {
        let mut config = Config::new(self.block_size, UNSIZED_POOL_BLOCKS, self.max_model_len);
        config.max_num_seqs = self.max_num_seqs;
        config.max_num_batched_tokens = self.max_num_batched_tokens;
        config.long_prefill_token_threshold = self.long_prefill_token_threshold;
        config.enable_chunked_prefill = self.enable_chunked_prefill;
        config.enable_prefix_caching = self.enable_prefix_caching;
        config.scheduler_reserve_full_isl = self.scheduler_reserve_full_isl;
        config.watermark = self.watermark;
        // In a pipeline a request's next token is known only once its step has left the last stage.
        config.async_scheduling = self.async_scheduling && self.pipeline_parallel_size == 1;
        config.scheduler_recv_interval = self.scheduler_recv_interval;
        config.num_speculative_tokens = self.num_speculative_tokens;
        // vLLM saves a GDN state in the middle of a pass from 0.35 on.
        config.state_checkpoint_in_pass = self.preset != Preset::Vllm026;
        config.preemption_mode = self.preemption_mode;

        config.encoder_batch_size = self.encoder_batch_size.unwrap_or(u32::MAX);
        config.encoder_cache_size = self.encoder_cache_tokens();
        if self.language_model_only {
            config.limit_images_per_prompt = 0;
            config.limit_frames_per_prompt = 0;
        } else {
            config.limit_images_per_prompt = self.limit_images_per_prompt;
            config.limit_frames_per_prompt = self.limit_frames_per_prompt;
        }
        config
    }

    /// `encoder_cache_size`, or else enough for a step's token budget and for the largest image.
    pub(crate) fn encoder_cache_tokens(&self) -> u32 {
        let largest_image = self.max_pixels / PIXELS_PER_IMAGE_TOKEN;
        let default = self.max_num_batched_tokens.max(largest_image);
        self.encoder_cache_size.unwrap_or(default)
    }
}

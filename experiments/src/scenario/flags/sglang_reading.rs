//! SGLang's flags that have a meaning only together.

use twinfer_model::Graphs;

use super::command_line::{GivenFlag, last_flag};
use super::read::FlagReader;
use super::sglang::HICACHE_UNIT;

// Bounds that keep the product of the two from overflowing. The scenario's own checks are stricter.
const MAX_GRAPH_REQUESTS: i64 = 1 << 16;
const MAX_DRAFTS: i64 = 64;
/// The default of `--max-prefill-tokens`, which limits a step when prefills are not chunked.
const MAX_PREFILL_TOKENS: i64 = 16384;

/// Of a repeated flag, the last holds.
fn last_count(flags: &[GivenFlag], name: &str) -> Option<i64> {
    last_flag(flags, name)?.largest_count()
}

fn is_on(flags: &[GivenFlag], name: &str) -> bool {
    last_flag(flags, name).is_some_and(GivenFlag::is_on)
}

impl FlagReader<'_> {
    /// With DP attention, `--tp-size` counts the data-parallel ranks too. Without it, `--dp-size` counts replicas. Other
    /// flags are totals over the ranks, so this comes before them.
    pub(super) fn set_sglang_layout(&mut self, flags: &[GivenFlag]) {
        let attention_ranks = last_count(flags, "attn_dp_size").filter(|&ranks| ranks != 1);
        let has_dp_attention =
            is_on(flags, "enable_dp_attention") || self.count("data_parallel_size") > Some(1);
        match (last_count(flags, "dp_size"), attention_ranks) {
            (_, Some(ranks)) => self.set_own("data_parallel_size", ranks),
            (Some(ranks), None) if has_dp_attention => self.set_own("data_parallel_size", ranks),
            (Some(replicas), None) => self.set_own("replicas", replicas),
            (None, None) => {}
        }
        if let Some(size) = last_count(flags, "tp_size") {
            self.set_own("tensor_parallel_size", self.share_of_one_rank(size.into()));
        }
        match last_count(flags, "ep_size") {
            Some(sets @ 2..)
                if Some(sets) == last_count(flags, "tp_size")
                    && self.count("expert_parallel_size").is_none() =>
            {
                self.set_own("enable_expert_parallel", true);
            }
            Some(1) if self.count("expert_parallel_size").is_none() => {}
            Some(sets) => self.set_own("expert_parallel_size", sets),
            None => {}
        }
    }

    /// Those that depend on the other flags, and so come after them.
    pub(super) fn set_sglang_rest(&mut self, flags: &[GivenFlag]) {
        self.set_graph_mode(flags);
        let largest_graph = last_count(flags, "cuda_graph_bs_decode")
            .or(last_count(flags, "cuda_graph_max_bs_decode"));
        if let Some(requests) = largest_graph {
            let drafts = self.count("num_speculative_tokens").unwrap_or(0);
            let tokens = requests.clamp(1, MAX_GRAPH_REQUESTS) * (1 + drafts.clamp(0, MAX_DRAFTS));
            self.set_own(
                "max_cudagraph_capture_size",
                Graphs::size_holding(tokens as u32),
            );
        }
        if last_count(flags, "chunked_prefill_size").is_some_and(|tokens| tokens <= 0) {
            self.set_unchunked(
                last_count(flags, "max_prefill_tokens").unwrap_or(MAX_PREFILL_TOKENS),
            );
        }
        if let Some(units @ 1..) = last_count(flags, "hicache_size")
            && is_on(flags, "enable_hierarchical_cache")
        {
            let size = |key| self.count(key).unwrap_or(1) as f64;
            let gpus = size("tensor_parallel_size") * size("pipeline_parallel_size");
            self.set_own(
                "kv_offloading_size",
                units as f64 * gpus * HICACHE_UNIT.gib(),
            );
        }
    }

    /// A prompt is then never cut, and a batch of several is bounded by `max_prefill_tokens` alone.
    fn set_unchunked(&mut self, max_prefill_tokens: i64) {
        let context = self.count("max_model_len").unwrap_or(0);
        self.set_own("max_num_batched_tokens", context.max(max_prefill_tokens));
        if context > max_prefill_tokens {
            self.set_parameter("max_prefill_tokens", max_prefill_tokens);
        }
    }

    /// What neither phase's flags say is left to the preset.
    fn set_graph_mode(&mut self, flags: &[GivenFlag]) {
        let captures = |phase: &str| {
            if is_on(flags, &format!("disable_{phase}_cuda_graph")) {
                return Some(false);
            }
            let backend = last_flag(flags, &format!("cuda_graph_backend_{phase}"))?;
            Some(backend.word() != "disabled")
        };
        match (captures("decode"), captures("prefill")) {
            (Some(false), Some(false)) => self.set_own("enforce_eager", true),
            (Some(false), _) => self.set_own("cudagraph_mode", "piecewise"),
            (_, Some(true)) => self.set_own("cudagraph_mode", "full_and_piecewise"),
            _ => {}
        }
    }
}

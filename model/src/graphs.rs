//! Which CUDA graphs an engine captures, and which of them a step replays.

use twinfer_scheduler::StepShape;

use crate::{EngineSettings, GraphMode, Preset};

/// vLLM captures these sizes, then every multiple of `FINE_STEP` below `COARSE_FROM`, then every multiple of
/// `COARSE_STEP`. SGLang gets the same sizes here.
const SMALLEST_SIZES: [u32; 3] = [1, 2, 4];
const FINE_STEP: u32 = 8;
const COARSE_FROM: u32 = 256;
const COARSE_STEP: u32 = 16;

/// By default vLLM captures up to this many times the tokens of the largest decode step, and up to this many tokens.
const VLLM_CAPTURE_HEADROOM: u32 = 2;
const VLLM_MAX_CAPTURE_SIZE: u32 = 512;

/// SGLang's default `cuda_graph_max_bs` on an H100 or H200, in requests, below and from a tensor-parallel size of
/// `SGLANG_WIDE_TP` (`_handle_gpu_memory_settings` in its `server_args.py`).
const SGLANG_NARROW_TP_GRAPH_BATCH: u32 = 256;
pub(crate) const SGLANG_MAX_GRAPH_BATCH: u32 = 512;
const SGLANG_WIDE_TP: u32 = 4;

/// How a step's kernels are launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Launch {
    /// One by one.
    Eager,
    /// In graphs, but for attention and the GDN core, which run between them.
    Piecewise,
    /// In one graph.
    Full,
}

/// The step sizes, in tokens, for which CUDA graphs are captured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Graphs {
    full: Vec<u32>,
    piecewise: Vec<u32>,
    /// A decoding request's token and its drafts.
    tokens_per_decode: u32,
}

impl Graphs {
    /// The graphs that `settings` capture.
    pub fn new(settings: &EngineSettings) -> Self {
        let tokens_per_decode = 1 + settings.num_speculative_tokens;
        let largest_decode_step = settings.max_num_seqs.saturating_mul(tokens_per_decode);
        let default_max = default_max_size(settings, tokens_per_decode, largest_decode_step);
        let max_size = settings.max_cudagraph_capture_size.unwrap_or(default_max);
        let sizes = capture_sizes(max_size.min(settings.max_num_batched_tokens));

        let mode = if settings.enforce_eager {
            GraphMode::None
        } else {
            settings.cudagraph_mode
        };
        let full = match mode {
            GraphMode::FullAndPiecewise | GraphMode::FullDecodeOnly => {
                decode_sizes(&sizes, tokens_per_decode, largest_decode_step)
            }
            GraphMode::Piecewise | GraphMode::None => Vec::new(),
        };
        let piecewise = match mode {
            GraphMode::FullAndPiecewise | GraphMode::Piecewise => sizes,
            GraphMode::FullDecodeOnly | GraphMode::None => Vec::new(),
        };
        Self {
            full,
            piecewise,
            tokens_per_decode,
        }
    }

    /// The smallest size that an engine may capture and that holds `tokens`.
    #[doc(hidden)]
    pub fn size_holding(tokens: u32) -> u32 {
        let smallest = SMALLEST_SIZES.into_iter().find(|&size| size >= tokens);
        let step = if tokens <= COARSE_FROM {
            FINE_STEP
        } else {
            COARSE_STEP
        };
        smallest.unwrap_or(tokens.next_multiple_of(step))
    }

    /// The most requests in a captured step, such that [`Graphs::size_holding`] their tokens is the largest size.
    #[doc(hidden)]
    pub fn largest_batch(&self) -> Option<u32> {
        let largest = *self.full.last().max(self.piecewise.last())?;
        let requests = largest / self.tokens_per_decode;
        // A whole graph's size was rounded up to whole requests.
        let was_rounded = Self::size_holding(largest) != largest && requests > 1;
        Some(if was_rounded {
            requests - 1
        } else {
            requests.max(1)
        })
    }

    /// How many graphs there are. The pieces of one size count as one.
    pub fn count(&self) -> usize {
        self.full.len() + self.piecewise.len()
    }

    /// The sizes of the whole graphs.
    pub fn full_sizes(&self) -> &[u32] {
        &self.full
    }

    /// How the steps of ranks that run together are launched, and the tokens of the largest once padded to a captured
    /// size. All take the weakest mode among them.
    #[inline]
    pub fn launch(&self, shapes: &[StepShape]) -> (Launch, u32) {
        // An idle rank runs one dummy token.
        let tokens = shapes.iter().map(StepShape::tokens).fold(1, u32::max);
        if shapes.iter().all(|shape| self.is_uniform_decode(shape))
            && let Some(size) = smallest_holding(&self.full, tokens)
        {
            return (Launch::Full, size);
        }
        match smallest_holding(&self.piecewise, tokens) {
            Some(size) => (Launch::Piecewise, size),
            None => (Launch::Eager, tokens),
        }
    }

    /// A whole graph needs every request to be decoding, with all its drafts.
    #[inline]
    fn is_uniform_decode(&self, shape: &StepShape) -> bool {
        shape.prefills.is_empty() && shape.decode_tokens == shape.decodes * self.tokens_per_decode
    }
}

/// The largest step that is captured when `max_cudagraph_capture_size` is not given.
fn default_max_size(
    settings: &EngineSettings,
    tokens_per_decode: u32,
    largest_decode_step: u32,
) -> u32 {
    match settings.preset {
        Preset::Vllm | Preset::Vllm026 => largest_decode_step
            .saturating_mul(VLLM_CAPTURE_HEADROOM)
            .min(VLLM_MAX_CAPTURE_SIZE),
        Preset::Sglang => {
            let requests = if settings.tensor_parallel_size < SGLANG_WIDE_TP {
                SGLANG_NARROW_TP_GRAPH_BATCH
            } else {
                SGLANG_MAX_GRAPH_BATCH
            };
            // SGLang captures its largest batch too, so the limit takes in the next captured size.
            let holding_largest = largest_decode_step.saturating_add(COARSE_STEP - 1);
            holding_largest.min(requests * tokens_per_decode)
        }
    }
}

fn capture_sizes(max_size: u32) -> Vec<u32> {
    let fine = (FINE_STEP..COARSE_FROM).step_by(FINE_STEP as usize);
    let coarse = (COARSE_FROM..).step_by(COARSE_STEP as usize);
    let all = SMALLEST_SIZES.into_iter().chain(fine).chain(coarse);
    all.take_while(|&size| size <= max_size).collect()
}

/// `sizes` rounded up to whole requests, as far as the first that holds the largest decode step.
fn decode_sizes(sizes: &[u32], tokens_per_decode: u32, largest_decode_step: u32) -> Vec<u32> {
    let mut rounded: Vec<u32> = sizes
        .iter()
        .map(|size| size.next_multiple_of(tokens_per_decode))
        .collect();
    rounded.dedup();
    let too_small = rounded.partition_point(|&size| size < largest_decode_step);
    rounded.truncate(too_small + 1);
    rounded
}

#[inline]
fn smallest_holding(sizes: &[u32], tokens: u32) -> Option<u32> {
    // Sizes are distinct and above 0, so no more than `tokens` of them need be searched.
    let searched = sizes.get(..tokens as usize).unwrap_or(sizes);
    let too_small = searched.partition_point(|&size| size < tokens);
    sizes.get(too_small).copied()
}

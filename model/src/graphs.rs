use twinfer_scheduler::StepShape;

use crate::{EngineSettings, GraphMode, Preset};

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
    tokens_per_decode: u32,
}

impl Graphs {
    /// The graphs that `settings` capture.
    pub fn new(settings: &EngineSettings) -> Self {
        let tokens_per_decode = 1 + settings.num_speculative_tokens;
        let all_decoding = settings.max_num_seqs.saturating_mul(tokens_per_decode);
        let usual = match settings.preset {
            Preset::Sglang => all_decoding.min(
                tokens_per_decode
                    * if settings.tensor_parallel_size < 4 {
                        256
                    } else {
                        512
                    },
            ),
            _ => all_decoding.saturating_mul(2).min(512),
        };
        let largest = settings
            .max_cudagraph_capture_size
            .unwrap_or(usual)
            .min(settings.max_num_batched_tokens);
        let grid = [1, 2, 4]
            .into_iter()
            .chain((8..256).step_by(8))
            .chain((256..).step_by(16));
        let sizes: Vec<u32> = grid.take_while(|&size| size <= largest).collect();

        let mut full: Vec<u32> = sizes
            .iter()
            .map(|size| size.next_multiple_of(tokens_per_decode))
            .collect();
        full.dedup();
        // The first size that holds every request is the last one needed.
        full.truncate(full.partition_point(|&size| size < all_decoding) + 1);
        let (full, piecewise) = match settings.cudagraph_mode {
            _ if settings.enforce_eager => Default::default(),
            GraphMode::FullAndPiecewise => (full, sizes),
            GraphMode::FullDecodeOnly => (full, Vec::new()),
            GraphMode::Piecewise => (Vec::new(), sizes),
            GraphMode::None => Default::default(),
        };
        Self {
            full,
            piecewise,
            tokens_per_decode,
        }
    }

    /// How many graphs there are, a piecewise set counting as one.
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
        let tokens = shapes.iter().map(StepShape::tokens).fold(1, u32::max);
        let padded = |sizes: &[u32]| {
            sizes
                .get(sizes.partition_point(|&size| size < tokens))
                .copied()
        };
        let uniform = shapes.iter().all(|shape| {
            shape.prefills.is_empty()
                && shape.decode_tokens == shape.decodes * self.tokens_per_decode
        });
        match padded(&self.full).filter(|_| uniform) {
            Some(size) => (Launch::Full, size),
            None => padded(&self.piecewise)
                .map_or((Launch::Eager, tokens), |size| (Launch::Piecewise, size)),
        }
    }
}

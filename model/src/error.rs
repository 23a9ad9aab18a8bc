//! What can go wrong between a `config.json` and a memory plan.

use crate::Bytes;

/// The shortest request: one token of prompt and one of output.
pub(crate) const MIN_REQUEST_TOKENS: u32 = 2;

/// Why a model cannot be read, or cannot be deployed as asked. Which change cures a lack of memory depends on all the
/// settings, so those messages give only the figures.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// `config.json` is broken or describes something unsupported.
    #[error("{0}")]
    Config(String),
    /// A setting is out of range.
    #[error("engine.{0}")]
    Setting(String),
    /// The model cannot be split as asked.
    #[error("{key} {ranks} does not divide the model's {count} {what}; use one of {allowed:?}")]
    Indivisible {
        /// The setting.
        key: &'static str,
        /// The ranks asked for.
        ranks: usize,
        /// How many there are of `what`.
        count: usize,
        /// What does not divide.
        what: &'static str,
        /// Sizes that work.
        allowed: Vec<usize>,
    },
    /// Nothing is left for the cache.
    #[error(
        "the model does not fit: each GPU needs {weights} for weights and {other} for activations and workspaces, \
         and has {budget} to spend"
    )]
    DoesNotFit {
        /// Weights per GPU.
        weights: Bytes,
        /// Everything else but the cache and graphs.
        other: Bytes,
        /// What the engine may use.
        budget: Bytes,
    },
    /// The cache would fit but for the memory set aside for graphs.
    #[error(
        "the CUDA graph reservation leaves no pool: it is {reserved} (capture really takes {used}), and only {left} \
         is left for graphs and cache"
    )]
    GraphsLeaveNoPool {
        /// The estimate that is subtracted.
        reserved: Bytes,
        /// What capture takes.
        used: Bytes,
        /// What there is for both.
        left: Bytes,
    },
    /// Capture takes more than was set aside, and more than the GPU has spare.
    #[error(
        "CUDA graph capture runs out of memory: it takes {used}, but only {reserved} is reserved and {spare} is \
         spare"
    )]
    CaptureRunsOut {
        /// The estimate that is subtracted.
        reserved: Bytes,
        /// What capture takes.
        used: Bytes,
        /// What else capture could have.
        spare: Bytes,
    },
    /// vLLM's start-up check: one request of the full length must fit.
    #[error(
        "one request of max_model_len {max_model_len} needs {needed} blocks, and the pool has {usable}{}",
        describe_longest(*longest)
    )]
    ContextDoesNotFit {
        /// The limit asked for.
        max_model_len: u32,
        /// Blocks in the worst case.
        needed: u64,
        /// Blocks in the pool, less the placeholder.
        usable: u64,
        /// The longest request that fits.
        longest: u64,
    },
    /// SGLang's state pool cannot serve one request.
    #[error("the GDN state pool has {slots} slots, and one request takes {needed}")]
    TooFewStates {
        /// Slots in the pool.
        slots: u64,
        /// Slots per request.
        needed: u32,
    },
}

fn describe_longest(longest: u64) -> String {
    if longest < u64::from(MIN_REQUEST_TOKENS) {
        return String::new();
    }
    format!(" (at most {longest} tokens fit)")
}

impl From<twinfer_scheduler::ConfigError> for ModelError {
    fn from(error: twinfer_scheduler::ConfigError) -> Self {
        Self::Setting(error.to_string())
    }
}

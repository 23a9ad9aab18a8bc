//! Plain values that users' methods are shown. Unlike views, they may be kept.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use twinfer::{Nanos, RequestSlo};
use twinfer_scheduler::{self as scheduler, Ending};

use crate::repr::repr;

pub(crate) fn nanos(time: Option<Nanos>) -> Option<u64> {
    time.map(|time| time.0)
}

/// Gives classes a `repr` that lists their attributes.
macro_rules! with_repr {
    ($($class:ident),*) => {$(
        #[pymethods]
        impl $class {
            fn __repr__(this: &Bound<Self>) -> PyResult<String> {
                repr(this)
            }
        }
    )*};
}

with_repr!(
    Turn,
    Slo,
    Image,
    Emitted,
    Load,
    TimeSplit,
    CacheMisses,
    RequestRecord
);

/// One request of a conversation, or of an agent's run.
#[pyclass(module = "twinfer", frozen, get_all, eq, hash)]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) struct Turn {
    /// The same for all the turns of a conversation.
    conversation: u64,
    /// How many turns came before it.
    number: u32,
}

impl From<twinfer::Turn> for Turn {
    fn from(turn: twinfer::Turn) -> Self {
        Self {
            conversation: turn.conversation,
            number: turn.number,
        }
    }
}

/// One request's bounds, in nanoseconds.
#[pyclass(module = "twinfer", frozen, get_all)]
pub(crate) struct Slo {
    /// Time to first token.
    ttft: Option<u64>,
    /// Mean time per output token after the first.
    tpot: Option<u64>,
    /// End-to-end latency.
    e2el: Option<u64>,
}

impl From<RequestSlo> for Slo {
    fn from(slo: RequestSlo) -> Self {
        Self {
            ttft: nanos(slo.ttft),
            tpot: nanos(slo.tpot),
            e2el: nanos(slo.e2el),
        }
    }
}

/// Prompt tokens that the vision encoder gives in one piece.
#[pyclass(module = "twinfer", frozen, get_all)]
pub(crate) struct Image {
    /// The identity of its pixels.
    hash: u64,
    /// The position of its first token.
    start: u32,
    /// Its tokens.
    tokens: u32,
    /// The video frames in it; 0 for a still image.
    frames: u32,
}

impl From<&scheduler::Image> for Image {
    fn from(image: &scheduler::Image) -> Self {
        Self {
            hash: image.hash.0,
            start: image.start,
            tokens: image.tokens,
            frames: image.frames,
        }
    }
}

/// Tokens that a step gave one request.
#[pyclass(module = "twinfer", frozen, get_all)]
pub(crate) struct Emitted {
    /// The request.
    id: u64,
    /// How many.
    tokens: u32,
    /// The time since its previous tokens; `None` for its first.
    gap: Option<u64>,
}

impl From<&twinfer::Emitted> for Emitted {
    fn from(emitted: &twinfer::Emitted) -> Self {
        Self {
            id: emitted.id.0,
            tokens: emitted.tokens,
            gap: nanos(emitted.gap),
        }
    }
}

/// How full a worker is.
#[pyclass(module = "twinfer", frozen, get_all)]
pub(crate) struct Load {
    /// Requests that have a running slot.
    running: u32,
    /// Requests in the queue, on their way to it, or waiting on a transfer or a copy.
    waiting: u32,
    /// Blocks that requests hold.
    used_blocks: u32,
    /// Blocks that nobody holds, cached ones included.
    free_blocks: u32,
    /// Those of the free blocks that the prefix cache has content in.
    cached_blocks: u32,
    /// Those of the cached blocks that hold GDN states.
    cached_state_blocks: u32,
    /// Blocks of the host tier that hold anything.
    host_blocks: u32,
    /// Those of them that belong to swapped requests.
    swapped_blocks: u32,
    /// Blocks of its own storage tier that hold anything.
    storage_blocks: u32,
    /// The share of the pool that requests hold.
    pool_use: f64,
}

impl From<twinfer::Load> for Load {
    fn from(load: twinfer::Load) -> Self {
        Self {
            running: load.running,
            waiting: load.waiting,
            used_blocks: load.used_blocks,
            free_blocks: load.free_blocks,
            cached_blocks: load.cached_blocks,
            cached_state_blocks: load.cached_state_blocks,
            host_blocks: load.host_blocks,
            swapped_blocks: load.swapped_blocks,
            storage_blocks: load.storage_blocks,
            pool_use: load.pool_use(),
        }
    }
}

/// A request's latency by what it was doing, in nanoseconds. The parts add up to the whole.
#[pyclass(module = "twinfer", frozen, get_all)]
#[derive(Clone)]
pub(crate) struct TimeSplit {
    /// From its arrival until its admission.
    queue: u64,
    /// From its admission until its first token.
    prefill: u64,
    /// From its first token until its last.
    decode: u64,
    /// From each preemption until its next token.
    preempted: u64,
    /// While its cache went from one worker or tier to another.
    transfer: u64,
}

/// Prompt tokens that had been computed before, but that a request did not get from the prefix cache.
#[pyclass(module = "twinfer", frozen, get_all)]
#[derive(Clone)]
pub(crate) struct CacheMisses {
    /// Their blocks had been evicted.
    evicted: u32,
    /// Another worker had them.
    other_worker: u32,
    /// No GDN state or sliding window had been kept at that point.
    no_state: u32,
}

/// The life of one request.
#[pyclass(module = "twinfer", frozen, get_all)]
pub(crate) struct RequestRecord {
    /// The request.
    id: u64,
    /// When the client sent it.
    arrival: u64,
    /// When its first token came out.
    first_token: Option<u64>,
    /// When it ended.
    end: u64,
    /// Prompt tokens.
    prompt_len: u32,
    /// Tokens generated.
    output_len: u32,
    /// Prompt tokens that its first admission found in the GPU's prefix cache.
    cached_tokens: u32,
    /// Further prompt tokens that it loaded from the lower tiers.
    loaded_tokens: u32,
    /// Those of them that came from the storage tier.
    storage_tokens: u32,
    /// How often it was preempted.
    preemptions: u32,
    /// How many of those times it was swapped out.
    swaps: u32,
    /// How often it moved to another worker.
    migrations: u32,
    /// Smaller is more urgent.
    priority: i32,
    /// "length", "max_model_len", "stop", "cancelled", "migrated", or "refused: " and the reason.
    ending: String,
    /// Whether the client got a whole answer.
    is_success: bool,
    /// Its tenant, or its kind of traffic; empty if it has none.
    class_: String,
    /// Its place in a conversation, if it is in one.
    turn: Option<Turn>,
    /// The worker that it was routed to. Only a router is told.
    worker: Option<u32>,
    /// In a split deployment, the worker that its prompt was routed to.
    prefill_worker: Option<u32>,
    /// Where its time went.
    time_split: TimeSplit,
    /// Why it found no more in the prefix cache.
    cache_misses: CacheMisses,
    /// Time to first token, in milliseconds.
    ttft_ms: Option<f64>,
    /// Mean time per output token after the first, in milliseconds.
    tpot_ms: Option<f64>,
    /// End-to-end latency, in milliseconds.
    e2el_ms: f64,
}

impl From<&twinfer::RequestRecord> for RequestRecord {
    fn from(record: &twinfer::RequestRecord) -> Self {
        let split = record.time_split;
        let misses = record.cache_misses;
        Self {
            id: record.id.0,
            arrival: record.arrival.0,
            first_token: nanos(record.first_token),
            end: record.end.0,
            prompt_len: record.prompt_len,
            output_len: record.output_len,
            cached_tokens: record.cached_tokens,
            loaded_tokens: record.loaded_tokens,
            storage_tokens: record.storage_tokens,
            preemptions: record.preemptions,
            swaps: record.swaps,
            migrations: record.migrations,
            priority: record.priority,
            ending: match &record.ending {
                Ending::Migrated => "migrated".into(),
                ending => twinfer::embedding::describe_ending(ending),
            },
            is_success: record.ending.is_success(),
            class_: record.class.as_deref().unwrap_or_default().into(),
            turn: record.turn.map(Turn::from),
            worker: record.worker,
            prefill_worker: record.prefill_worker,
            time_split: TimeSplit {
                queue: split.queue.0,
                prefill: split.prefill.0,
                decode: split.decode.0,
                preempted: split.preempted.0,
                transfer: split.transfer.0,
            },
            cache_misses: CacheMisses {
                evicted: misses.evicted,
                other_worker: misses.other_worker,
                no_state: misses.no_state,
            },
            ttft_ms: record.ttft_ms(),
            tpot_ms: record.tpot_ms(),
            e2el_ms: record.e2el_ms(),
        }
    }
}

/// A scheduler's limits, under vLLM's names: `block_size`, `num_blocks`, `max_model_len`, `max_num_seqs`,
/// `max_num_batched_tokens`, `role` and others, which `dir` lists.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct Config(Py<PyDict>);

impl Config {
    pub(crate) fn new(py: Python, config: &twinfer::Config) -> PyResult<Self> {
        Ok(Self(
            pythonize::pythonize(py, config)?.cast_into()?.unbind(),
        ))
    }
}

#[pymethods]
impl Config {
    fn __getattr__<'py>(&self, name: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
        let value = self.0.bind(name.py()).get_item(name)?;
        value.ok_or_else(|| PyAttributeError::new_err(format!("a Config has no {name:?}")))
    }

    fn __dir__(&self, py: Python) -> PyResult<Vec<String>> {
        self.0.bind(py).keys().extract()
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}

//! What a model is: its [shape](ModelSpec), one rank's [share](Shard) of it, the [memory](MemoryPlan) that it leaves
//! for the cache, the [operations](Op) of a step, its [weights](Checkpoint), and the [backends](backend) that run it.

mod architectures;
pub mod backend;
mod checkpoint;
mod config;
mod error;
mod gguf;
mod graphs;
#[doc(hidden)]
pub mod layers;
mod memory;
pub mod numbers;
mod ops;
mod parameters;
mod presets;
mod quantization;
#[doc(hidden)]
pub mod quantized;
mod settings;
mod shard;
mod sharding;
mod spec;
mod step_operations;
mod units;

pub use architectures::Architecture;
pub use checkpoint::{Checkpoint, CheckpointError, Reading, Stored, StoredAs};
#[doc(hidden)]
pub use checkpoint::{JoinedMatrix, MatrixParts, TensorRows};
pub use error::ModelError;
#[doc(hidden)]
pub use gguf::Gguf;
pub use graphs::{Graphs, Launch};
pub use memory::{Budget, DeviceMemory, Fit, Limit, MemoryPlan, WeightBytes};
pub use ops::{Op, Operation, Pointwise, Ragged, touched_share};
pub use parameters::Parameters;
#[doc(hidden)]
pub use quantization::{CutGroup, FP8_BLOCK_SIDE};
pub use quantization::{ModuleKind, Quantization, WeightFormat, WeightFormats};
pub use settings::{EngineSettings, EngineVersion, GraphMode, NotAVersion, OffloadMode, Preset};
pub use shard::{Precision, Shard};
pub use spec::{
    Attention, Gdn, Heads, Latent, Layer, Mixer, Mlp, ModelSpec, Moe, RopeScaling, Rotary,
    SlidingWindow, Vision, Yarn,
};
pub use twinfer_scheduler::Chunk;
pub use units::{Bytes, Dtype};

/// The weights that one GPU holds.
#[deprecated(note = "use `WeightBytes`")]
pub type Weights = WeightBytes;

//! The one description of a model's layers.
//!
//! A forward pass is a list of [`Module`]s, each a [`Block`] under its name in the checkpoint. A block is plain data for
//! one rank: the weights that the rank holds, and an ordered list of [`Node`]s over [`Activation`]s. These are worked out
//! from that, by code that knows the kinds of node, and of a block only its [`BlockRole`]:
//!
//! | What | Where |
//! |---|---|
//! | The bytes of weights in the memory plan | `memory/weights.rs` |
//! | The parameter count | `parameters.rs` |
//! | The modules that a quantisation scheme's names are tried on | `quantization/matrices.rs` |
//! | The operations that the simulator prices | `op_table.rs` |
//! | The tensors that the engine loads | the engine's `weights.rs` |
//! | The engine's buffers and caches | the engine's `activations.rs` and `pool.rs` |
//! | The calls that the engine makes, and `calibrate` times | the engine's `forward.rs` |
//!
//! # Adding a kind of layer
//!
//! `Layer`, `Mixer`, `Mlp`, `Op` and `Call` cannot grow; docs/compatibility.md says what goes beside them.
//!
//! 1. **Its block.** Write a file like `mlp.rs`, which also names its tensors. Read what selects it in `config/`, into
//!    a new field of `ModelSpec`, and choose the block by that in `layer` in `pass.rs`. If it differs from layer to
//!    layer, it is also a field of `LayerSpec` there. With the nodes and caches that exist, that is all.
//! 2. **If it has a new kind of node,** give [`Node`] a variant. The compiler then asks for its operation in `op_table.rs`
//!    and for its call in the engine. Arithmetic that no call does yet also needs a kernel in each backend.
//! 3. **If it has a new kind of cache,** give [`CacheKind`] a variant, for the engine. The plan and the simulator do not
//!    read that: they take a layer's bytes from `Shard::kv_bytes_per_token` and `Shard::state_bytes`, and the number of
//!    such layers from `ModelSpec::mixers` and `Shard::windowed_layers`.
//!    Change those, and check their callers in `memory/` and the simulator.
//!
//! The module is public for the simulator and the engine alone. It is not a stable interface, so its enums are
//! exhaustive and may still grow.

mod attention;
mod block;
mod builder;
mod embedding;
mod gdn;
mod latent_attention;
mod mlp;
mod moe;
mod mtp;
mod node;
mod op_table;
mod pass;
mod residual;
mod sequence_ops;
mod tensors;
mod vision;

pub use crate::quantization::Storage;
pub use block::{Block, BlockRole, CacheKind, RowCount};
pub use node::{Activation, ExpertsNode, MatrixRef, Node, Slot, VectorRef};
pub use op_table::{OpTable, TokenCounts};
pub(crate) use pass::{BlockCounts, Scope};
pub use pass::{Module, drafter, trunk, trunk_root};
pub use tensors::{
    ExpertStack, MatrixWeight, RowRuns, TensorSlice, Transform, VectorSlice, VectorWeight,
};
pub use vision::{TowerMatrices, TowerMatrix};
pub(crate) use vision::{tower_bytes, tower_operations};

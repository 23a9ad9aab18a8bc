//! The one description of a model's layers.
//!
//! A forward pass is a list of [`Module`]s, each a [`Block`] under its name in the checkpoint. A block is plain data for
//! one rank: the weights that the rank holds, and an ordered list of [`Node`]s over [`Activation`]s. All else that
//! concerns a layer is worked out from that, by code that knows the kinds of node and no kind of block:
//!
//! | What | Where |
//! |---|---|
//! | The bytes of weights in the memory plan | `memory/weights.rs` |
//! | The operations that the simulator prices | `op_table.rs` |
//! | The tensors that the engine loads | the engine's `weights.rs` |
//! | The engine's buffers and caches | the engine's `activations.rs` and `pool.rs` |
//! | The calls that the engine makes, and `calibrate` times | the engine's `forward.rs` |
//!
//! **To add a kind of block,** write a file like `mlp.rs`, and choose it for its layers in `pass.rs`.
//!
//! **To add a kind of node,** give [`Node`] a variant. The compiler then asks for its operation in `op_table.rs` and for
//! its call in the engine.
//!
//! The module is public for the simulator and the engine alone. It is not a stable interface, so its enums are
//! exhaustive and may still grow.

mod attention;
mod block;
mod builder;
mod embedding;
mod gdn;
mod mlp;
mod moe;
mod mtp;
mod node;
mod op_table;
mod pass;
mod residual;
mod tensors;
mod vision;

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

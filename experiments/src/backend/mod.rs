//! All that a backend of your own needs.
//!
//! | To | Implement | And add it with |
//! |---|---|---|
//! | Run some calls yourself, and leave the rest to a backend that has a name | [`Override`] | [`App::backend_over`](crate::App::backend_over) |
//! | The same over a backend that you open | [`Override`], in an [`Overridden`] | [`App::backend`](crate::App::backend) |
//! | Run every call | [`Backend`] | [`App::backend`](crate::App::backend) |
//!
//! Each [`Call`] documents what it computes. docs/own-kernels.md goes through an example.

mod built_in;
mod entry;
mod overridden;
mod placement;
mod table;
mod user_kernels;

pub(crate) use built_in::REFERENCE;
pub(crate) use entry::BackendEntry;
pub use overridden::{Overridden, Override};
pub use placement::Placement;
pub(crate) use placement::RankPlacement;
pub(crate) use table::BackendTable;
pub use twinfer_model::backend::*;
pub use twinfer_model::{Bytes, Dtype, Gdn, Heads, Op, Pointwise, Ragged, WeightFormat};
pub(crate) use user_kernels::{UserKernels, write_built_in_sources};

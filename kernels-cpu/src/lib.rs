//! Backends that need no GPU: [`Reference`], which is written to be read, and [`Cpu`], which is written to be fast.
//! Every backend is held to the first by the [`conformance`] suite.

mod arena;
pub mod conformance;
mod reference;
mod tuned;

pub use reference::Reference;
pub use tuned::{Cpu, Isa};

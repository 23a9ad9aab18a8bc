//! [`Cpu`], the backend that needs no GPU and is written to be fast. The [`conformance`] suite holds it to the
//! [`Reference`]; both of those are re-exported from `twinfer-kernels-reference`.

mod tuned;

pub use tuned::{Cpu, Isa};
pub use twinfer_kernels_reference::{Reference, conformance};

//! The [`Reference`] backend, which is written to be read and defines what is right, and the [`conformance`] suite,
//! which holds every other backend to it.
//!
//! # Writing a backend
//!
//! 1. Depend on `twinfer-model`, and for tests on this crate.
//! 2. Implement the six required methods of [`Backend`](twinfer_model::backend::Backend). Each
//!    [`Call`](twinfer_model::backend::Call) documents what it computes, and `src/reference/` states the same in code.
//!    Answer what you have no kernel for with `BackendError::Unsupported`.
//! 3. Check arguments before your kernels see them, as [`twinfer_model::backend::check`] describes. On the host, an
//!    [`Arena`](arena::Arena) keeps the buffers and does that for you.
//! 4. Run every case of the suite on a fresh backend, opened in the case's `mode`:
//!
//! ```
//! use twinfer_kernels_reference::conformance::{compare, suite};
//! # fn open_my_backend(_mode: twinfer_model::Dtype) -> twinfer_kernels_reference::Reference { Default::default() }
//! # let suite = || twinfer_kernels_reference::conformance::suite().into_iter().take(2);
//!
//! for case in suite() {
//!     let actual = case.run(&mut open_my_backend(case.mode))?;
//!     let verdict = compare(&case, &actual, &case.expected()?);
//!     assert!(verdict.passed(), "{} {}: {verdict:?}", case.op(), case.shape());
//! }
//! # Ok::<(), twinfer_model::backend::BackendError>(())
//! ```

pub mod arena;
pub mod conformance;
mod reference;

pub use reference::Reference;

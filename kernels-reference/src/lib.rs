//! The [`Reference`] backend, which is written to be read and defines what is right, and the [`conformance`] suite,
//! which holds every other backend to it.

pub mod arena;
pub mod conformance;
mod reference;

pub use reference::Reference;

//! Weights that stay as narrow as their checkpoint has them, in one arrangement that every backend reads.
//!
//! A matrix is cut into *bands* of rows, one for each tensor that it was joined from, since those may differ in format.
//! A band is cut into *panels* of 32 rows, and a panel into *blocks* of 32 columns. [`layout`] has their bytes.

pub mod layout;
mod matrix;
mod noise;
pub(crate) mod packing;

pub use matrix::{Band, QuantizedMatrix, band_word};
pub use noise::{NoiseBand, NoiseFormat};

//! Plots, as SVG.

mod axis;
mod bars;
mod canvas;
mod legend;
#[cfg(feature = "engine")]
mod multiples;
mod xy;

pub(super) use axis::Scale;
pub(super) use bars::parts_of_whole;
pub(super) use canvas::{MAX_SERIES, Plot};
#[cfg(feature = "engine")]
pub(super) use multiples::Multiples;
pub(super) use xy::{Chart, Layer, SeriesStyle};

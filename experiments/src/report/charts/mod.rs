//! Plots, as SVG.

mod bars;
mod canvas;
mod xy;

#[cfg(feature = "engine")]
pub(super) use bars::GroupedBars;
pub(super) use bars::parts_of_whole;
pub(super) use canvas::Plot;
pub(super) use xy::{Chart, Corner, SeriesStyle};

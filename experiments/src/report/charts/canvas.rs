//! What all plots have in common: their canvas, colours and fonts.

use std::io;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::error::{Error, Result};
use crate::out_dir::OutDir;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub(super) const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(240, 228, 66),
];
pub(super) const GRID_COLOUR: RGBAColor = RGBAColor(0, 0, 0, 0.1);
pub(super) const LEGEND_BACKGROUND: RGBAColor = RGBAColor(255, 255, 255, 0.8);

pub(super) const TITLE_FONT: (&str, i32) = ("sans-serif", 21);
pub(super) const LABEL_FONT: (&str, i32) = ("sans-serif", 16);
pub(super) const LEGEND_FONT: (&str, i32) = ("sans-serif", 15);

// One chart, in pixels.
pub(super) const WIDTH: u32 = 620;
pub(super) const HEIGHT: u32 = 420;
pub(super) const MARGIN: i32 = 14;
const X_AXIS_HEIGHT: i32 = 46;
/// Raises a line of text so that its middle is at the given height.
pub(super) const HALF_TEXT_HEIGHT: i32 = 6;
const SWATCH_WIDTH: i32 = 14;

pub(super) type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(super) type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

/// A finished plot.
pub(in crate::report) struct Plot {
    /// Its file's name, without `.svg`.
    name: String,
    pub(in crate::report) svg: String,
}

impl Plot {
    /// Calls `draw` on a white canvas of this width and height.
    pub(super) fn draw(
        name: &str,
        size: (u32, u32),
        draw: impl FnOnce(&Area) -> Drawn,
    ) -> Result<Self> {
        let mut svg = String::new();
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let drawn = canvas
            .fill(&WHITE)
            .and_then(|()| draw(&canvas))
            .and_then(|()| canvas.present());
        drawn.map_err(|cause| Error::no_result(format!("cannot draw {name}.svg: {cause}")))?;
        drop(canvas);
        let name = name.into();
        Ok(Self { name, svg })
    }

    pub(in crate::report) fn write(&self, out: &OutDir) -> Result<()> {
        out.write_text(&format!("{}.svg", self.name), &self.svg)?;
        Ok(())
    }
}

/// A chart's title and margins, with `y_axis_width` pixels for what stands to its left.
pub(super) fn frame<'a, 'b, 'c>(
    area: &'a Area<'c>,
    title: &str,
    y_axis_width: i32,
) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(area);
    builder
        .caption(title, TITLE_FONT)
        .margin(MARGIN)
        .x_label_area_size(X_AXIS_HEIGHT)
        .y_label_area_size(y_axis_width);
    builder
}

/// A legend's patch of colour, from the middle of its left edge.
pub(super) fn swatch(
    (x, y): (i32, i32),
    half_height: i32,
    colour: RGBColor,
) -> Rectangle<(i32, i32)> {
    Rectangle::new(
        [(x, y - half_height), (x + SWATCH_WIDTH, y + half_height)],
        colour.filled(),
    )
}

/// Three significant digits, with no exponent.
pub(super) fn number_label(value: &f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(*value).to_string()
}

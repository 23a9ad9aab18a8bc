//! What all plots have in common: their canvas, colours and fonts.

use std::io;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::error::{Error, Result};
use crate::out_dir::StagedResult;
use crate::terminal::escape_controls;

/// Past this many, series cannot be told apart.
pub(in crate::report) const MAX_SERIES: usize = 8;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub(super) const COLOURS: [RGBColor; MAX_SERIES] = [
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

pub(super) const TITLE_FONT: (&str, i32) = ("sans-serif", 21);
pub(super) const LABEL_FONT: (&str, i32) = ("sans-serif", 16);

// One chart, in pixels.
pub(super) const WIDTH: u32 = 620;
pub(super) const HEIGHT: u32 = 420;
pub(super) const MARGIN: i32 = 14;
const X_AXIS_HEIGHT: i32 = 46;
/// Raises a line of text so that its middle is at the given height.
pub(super) const HALF_TEXT_HEIGHT: i32 = 6;

pub(super) type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(super) type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

/// A finished plot.
pub(in crate::report) struct Plot {
    /// Its file's name, without `.svg`.
    name: String,
    pub(super) svg: String,
    /// If it has several charts, each by itself, so that a narrow page can stack them.
    pub(super) charts: Vec<String>,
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
        Ok(Self {
            name,
            // XML allows no control characters.
            svg: escape_controls(&svg),
            charts: Vec::new(),
        })
    }

    /// What a page shows of it.
    pub(in crate::report) fn panels(&self) -> &[String] {
        if self.charts.is_empty() {
            std::slice::from_ref(&self.svg)
        } else {
            &self.charts
        }
    }

    pub(in crate::report) fn write(&self, files: &mut StagedResult) -> Result<()> {
        files.write_text(&format!("{}.svg", self.name), &self.svg)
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

/// Three significant digits, with no exponent.
pub(super) fn number_label(value: &f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(*value).to_string()
}

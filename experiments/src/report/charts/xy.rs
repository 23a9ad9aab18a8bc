//! Lines and dots on two axes.

use std::ops::Range;

use plotters::coord::ranged1d::ValueFormatter;
pub(in crate::report) use plotters::prelude::SeriesLabelPosition as Corner;
use plotters::prelude::*;

use super::canvas::{
    Area, COLOURS, Drawn, GRID_COLOUR, HALF_TEXT_HEIGHT, HEIGHT, LABEL_FONT, LEGEND_BACKGROUND,
    LEGEND_FONT, Plot, WIDTH, frame, number_label, swatch,
};
use crate::error::Result;

const CHARTS_PER_ROW: usize = 2;
const GUIDE_COLOUR: RGBColor = RGBColor(90, 90, 90);
const BAND_COLOUR: RGBColor = RGBColor(214, 226, 238);
const DOT_RADIUS: i32 = 4;
const DOT_OPACITY: f64 = 0.7;
const MAX_TICKS: usize = 8;
const Y_AXIS_WIDTH: i32 = 72;
const RIGHT_MARGIN: i32 = 26;
// How far an axis reaches past the data.
const LINEAR_HEADROOM: f64 = 1.05;
const LOG_HEADROOM: f64 = 1.3;
/// A distribution is drawn through no more than about this many points.
const MAX_CURVE_POINTS: usize = 400;

/// With a longer name the legend would hide the points, and goes below the chart.
const MAX_INSIDE_LEGEND_NAME: usize = 24;
// That legend, in pixels.
const LEGEND_ROW_HEIGHT: i32 = 20;
const LEGEND_TOP: i32 = 8;
const LEGEND_SWATCH_LEFT: i32 = 86;
const LEGEND_TEXT_LEFT: i32 = 108;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::report) enum SeriesStyle {
    Line,
    Dots,
    /// A thin dark line, to read the others against.
    Guide,
    /// The outline of a pale area, which lies behind the others.
    Band,
}

struct Series {
    name: String,
    style: SeriesStyle,
    colour: RGBColor,
    points: Vec<(f64, f64)>,
}

impl Series {
    fn line_width(&self) -> u32 {
        if self.style == SeriesStyle::Guide {
            1
        } else {
            2
        }
    }

    fn swatch_half_height(&self) -> i32 {
        if self.style == SeriesStyle::Guide {
            1
        } else {
            3
        }
    }
}

pub(in crate::report) struct Chart {
    title: String,
    x_label: String,
    y_label: String,
    pub(in crate::report) is_logarithmic: bool,
    pub(in crate::report) legend: Corner,
    series: Vec<Series>,
}

impl Chart {
    pub(in crate::report) fn new(title: &str, x_label: &str, y_label: &str) -> Self {
        Self {
            title: title.into(),
            x_label: x_label.into(),
            y_label: y_label.into(),
            is_logarithmic: false,
            legend: Corner::UpperRight,
            series: Vec::new(),
        }
    }

    /// An empty chart for the distributions of a latency.
    pub(in crate::report) fn of_latency(name: &str) -> Self {
        let mut chart = Self::new(name, &format!("{name}, ms"), "requests at or below, %");
        chart.legend = Corner::LowerRight;
        chart
    }

    /// Points that the axes cannot show are left out.
    pub(in crate::report) fn add(
        &mut self,
        name: &str,
        style: SeriesStyle,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        let can_show = |value: f64| value.is_finite() && (value > 0.0 || !self.is_logarithmic);
        let points = points
            .into_iter()
            .filter(|&(x, y)| can_show(x) && can_show(y))
            .collect();
        let coloured = self
            .series
            .iter()
            .filter(|series| matches!(series.style, SeriesStyle::Line | SeriesStyle::Dots))
            .count();
        let colour = match style {
            SeriesStyle::Guide => GUIDE_COLOUR,
            SeriesStyle::Band => BAND_COLOUR,
            _ => COLOURS[coloured % COLOURS.len()],
        };
        let name = name.into();
        self.series.push(Series {
            name,
            style,
            colour,
            points,
        });
    }

    /// Adds the area between two curves that run the same way. Series that are added later lie over it.
    pub(in crate::report) fn add_band(&mut self, [low, high]: [Vec<(f64, f64)>; 2]) {
        self.add(
            "80% range",
            SeriesStyle::Band,
            low.into_iter().chain(high.into_iter().rev()),
        );
    }

    /// Adds the cumulative distribution of `values`, in percent. With a `range`, a band spans so many times them.
    pub(in crate::report) fn add_distribution(
        &mut self,
        name: &str,
        values: impl Iterator<Item = f64>,
        range: Option<[f64; 2]>,
    ) {
        let mut values: Vec<f64> = values.collect();
        values.sort_unstable_by(f64::total_cmp);
        let count = values.len();
        // From the top down, so that the largest is always drawn.
        let ranks = (0..count).rev().step_by(count / MAX_CURVE_POINTS + 1);
        let scaled_by = |factor: f64| {
            let point = |rank: usize| {
                (
                    factor * values[rank],
                    100.0 * (rank + 1) as f64 / count as f64,
                )
            };
            Vec::from_iter(ranks.clone().map(point))
        };
        if let Some(range) = range {
            self.add_band(range.map(scaled_by));
        }
        self.add(name, SeriesStyle::Line, scaled_by(1.0));
    }

    /// The charts side by side, two to a row.
    pub(in crate::report) fn plot(name: &str, charts: &[Self]) -> Result<Plot> {
        let columns = charts.len().min(CHARTS_PER_ROW);
        let rows = charts.len().div_ceil(CHARTS_PER_ROW);
        let legend_height = charts
            .iter()
            .map(Self::legend_height_below)
            .max()
            .unwrap_or(0);
        let size = (
            WIDTH * columns as u32,
            (HEIGHT + legend_height) * rows as u32,
        );
        Plot::draw(name, size, |canvas| {
            for (chart, area) in charts.iter().zip(canvas.split_evenly((rows, columns))) {
                chart.draw(&area)?;
            }
            Ok(())
        })
    }

    fn has_legend_below(&self) -> bool {
        self.series
            .iter()
            .any(|series| series.name.len() > MAX_INSIDE_LEGEND_NAME)
    }

    fn legend_height_below(&self) -> u32 {
        if !self.has_legend_below() {
            return 0;
        }
        (LEGEND_ROW_HEIGHT * self.series.len() as i32 + LEGEND_TOP) as u32
    }

    fn range(&self, coordinate: fn(&(f64, f64)) -> f64) -> Range<f64> {
        let values = || {
            self.series
                .iter()
                .flat_map(|series| &series.points)
                .map(coordinate)
        };
        let largest = values()
            .reduce(f64::max)
            .filter(|&value| value > 0.0)
            .unwrap_or(1.0);
        if self.is_logarithmic {
            values().fold(largest, f64::min) / LOG_HEADROOM..LOG_HEADROOM * largest
        } else {
            0.0..LINEAR_HEADROOM * largest
        }
    }

    fn draw(&self, area: &Area) -> Drawn {
        let (area, below) = area.split_vertically(HEIGHT);
        if self.has_legend_below() {
            self.draw_legend_below(&below)?;
        }
        let x = self.range(|point| point.0);
        let y = self.range(|point| point.1);
        let mut frame = frame(&area, &self.title, Y_AXIS_WIDTH);
        frame.margin_right(RIGHT_MARGIN);
        if self.is_logarithmic {
            self.draw_on_axes(frame.build_cartesian_2d(x.log_scale(), y.log_scale())?)
        } else {
            self.draw_on_axes(frame.build_cartesian_2d(x, y)?)
        }
    }

    fn draw_legend_below(&self, area: &Area) -> Drawn {
        for (row, series) in (0..).zip(&self.series) {
            let y = LEGEND_TOP + LEGEND_ROW_HEIGHT * row;
            area.draw(&swatch(
                (LEGEND_SWATCH_LEFT, y),
                series.swatch_half_height(),
                series.colour,
            ))?;
            let corner = (LEGEND_TEXT_LEFT, y - HALF_TEXT_HEIGHT);
            area.draw(&Text::new(series.name.as_str(), corner, LEGEND_FONT))?;
        }
        Ok(())
    }

    fn draw_on_axes<'a, Axis>(
        &self,
        mut axes: ChartContext<'a, SVGBackend<'a>, Cartesian2d<Axis, Axis>>,
    ) -> Drawn
    where
        Axis: Ranged<ValueType = f64> + ValueFormatter<f64>,
    {
        axes.configure_mesh()
            .x_desc(&self.x_label)
            .y_desc(&self.y_label)
            .label_style(LABEL_FONT)
            .max_light_lines(0)
            .bold_line_style(GRID_COLOUR)
            .x_labels(MAX_TICKS)
            .y_labels(MAX_TICKS)
            .x_label_formatter(&number_label)
            .y_label_formatter(&number_label)
            .draw()?;
        for series in &self.series {
            let points = series.points.iter().copied();
            let colour = series.colour;
            let drawn = match series.style {
                SeriesStyle::Dots => {
                    let fill = colour.mix(DOT_OPACITY).filled();
                    axes.draw_series(points.map(|point| Circle::new(point, DOT_RADIUS, fill)))?
                }
                SeriesStyle::Band => {
                    axes.draw_series([Polygon::new(series.points.clone(), colour.filled())])?
                }
                SeriesStyle::Line | SeriesStyle::Guide => axes.draw_series(LineSeries::new(
                    points,
                    colour.stroke_width(series.line_width()),
                ))?,
            };
            let half_height = series.swatch_half_height();
            drawn
                .label(&series.name)
                .legend(move |place| swatch(place, half_height, colour));
        }
        if self.series.len() > 1 && !self.has_legend_below() {
            axes.configure_series_labels()
                .position(self.legend.clone())
                .label_font(LEGEND_FONT)
                .background_style(LEGEND_BACKGROUND)
                .draw()?;
        }
        Ok(())
    }
}

//! Lines and dots on two axes.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::{Axis, Scale};
use super::canvas::{
    Area, COLOURS, Drawn, GRID_COLOUR, HEIGHT, LABEL_FONT, Plot, WIDTH, frame, number_label,
};
use super::legend::{Entry, Legend};
use crate::error::Result;

const CHARTS_PER_ROW: usize = 2;
const GUIDE_COLOUR: RGBColor = RGBColor(90, 90, 90);
const BAND_COLOUR: RGBColor = RGBColor(214, 226, 238);
const DOT_RADIUS: i32 = 4;
const DOT_OPACITY: f64 = 0.7;
const MAX_TICKS: usize = 8;
// In pixels.
const Y_AXIS_WIDTH: i32 = 72;
const RIGHT_MARGIN: i32 = 26;
const ERROR_BAR_WIDTH: u32 = 7;
const DASH: u32 = 5;
const MARK_LABEL_GAP: i32 = 4;
const MARK_FONT: (&str, i32) = ("sans-serif", 15);
/// A distribution is drawn through no more than about this many points.
const MAX_CURVE_POINTS: usize = 400;

type Axes<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::report) enum SeriesStyle {
    Line,
    Dots,
    /// Grey rings, for points that do not count.
    Rings,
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
    /// Each as its `x`, its `y` and half its height.
    error_bars: Vec<(f64, f64, f64)>,
}

/// One area of a stack.
pub(in crate::report) struct Layer {
    pub(in crate::report) name: &'static str,
    /// By its place among the colours.
    pub(in crate::report) colour: usize,
    /// Its own height at each `x`.
    pub(in crate::report) heights: Vec<(f64, f64)>,
}

/// A dashed line across the chart, such as an SLO.
struct Mark {
    name: String,
    value: f64,
}

pub(in crate::report) struct Chart {
    title: String,
    x_label: String,
    y_label: String,
    /// Both are set before any series is added.
    pub(in crate::report) x_scale: Scale,
    pub(in crate::report) y_scale: Scale,
    series: Vec<Series>,
    x_marks: Vec<Mark>,
    y_marks: Vec<Mark>,
}

impl Chart {
    pub(in crate::report) fn new(title: &str, x_label: &str, y_label: &str) -> Self {
        Self {
            title: title.into(),
            x_label: x_label.into(),
            y_label: y_label.into(),
            x_scale: Scale::Linear,
            y_scale: Scale::Linear,
            series: Vec::new(),
            x_marks: Vec::new(),
            y_marks: Vec::new(),
        }
    }

    /// An empty chart for the distributions of a latency.
    pub(in crate::report) fn of_latency(name: &str) -> Self {
        let mut chart = Self::new(
            name,
            &format!("{name}, ms (log scale)"),
            "requests at or below, %",
        );
        chart.x_scale = Scale::Logarithmic;
        chart
    }

    /// Points that the axes cannot show are left out.
    pub(in crate::report) fn add(
        &mut self,
        name: &str,
        style: SeriesStyle,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        let points = points
            .into_iter()
            .filter(|&point| self.can_show(point))
            .collect();
        let coloured = self
            .series
            .iter()
            .filter(|series| matches!(series.style, SeriesStyle::Line | SeriesStyle::Dots))
            .count();
        let colour = match style {
            SeriesStyle::Guide | SeriesStyle::Rings => GUIDE_COLOUR,
            SeriesStyle::Band => BAND_COLOUR,
            _ => COLOURS[coloured % COLOURS.len()],
        };
        self.series.push(Series {
            name: name.into(),
            style,
            colour,
            points,
            error_bars: Vec::new(),
        });
    }

    fn can_show(&self, (x, y): (f64, f64)) -> bool {
        self.x_scale.can_show(x) && self.y_scale.can_show(y)
    }

    /// A line through points that each have an `x`, a `y`, and half the height of a confidence interval.
    pub(in crate::report) fn add_with_errors(
        &mut self,
        name: &str,
        mut points: Vec<(f64, f64, f64)>,
    ) {
        points.retain(|&(x, y, _)| self.can_show((x, y)));
        self.add(
            name,
            SeriesStyle::Line,
            points.iter().map(|&(x, y, _)| (x, y)),
        );
        self.series
            .last_mut()
            .expect("it was just added")
            .error_bars = points;
    }

    pub(in crate::report) fn mark_x(&mut self, name: &str, value: f64) {
        if self.x_scale.can_show(value) {
            self.x_marks.push(Mark {
                name: name.into(),
                value,
            });
        }
    }

    pub(in crate::report) fn mark_y(&mut self, name: &str, value: f64) {
        if self.y_scale.can_show(value) {
            self.y_marks.push(Mark {
                name: name.into(),
                value,
            });
        }
    }

    /// Adds the area between two curves that run the same way. Series that are added later lie over it.
    pub(in crate::report) fn add_band(&mut self, [low, high]: [Vec<(f64, f64)>; 2]) {
        self.add("80% range", SeriesStyle::Band, outline(low, high));
    }

    /// Adds areas that lie on each other, from the bottom up, and a pale one for the `rest` up to a total. All layers
    /// have their points at the same `x`.
    pub(in crate::report) fn add_stack(
        &mut self,
        layers: impl Iterator<Item = Layer>,
        (rest, total): (&str, f64),
    ) {
        let mut floor = Vec::new();
        for layer in layers {
            let mut top = layer.heights;
            top.retain(|&point| self.can_show(point));
            if floor.is_empty() {
                floor = level_with(&top, 0.0);
            }
            for ((_, y), (_, below)) in top.iter_mut().zip(&floor) {
                *y += below;
            }
            self.add_area(
                layer.name,
                COLOURS[layer.colour],
                outline(floor, top.clone()),
            );
            floor = top;
        }
        let top = level_with(&floor, total);
        self.add_area(rest, BAND_COLOUR, outline(floor, top));
    }

    fn add_area(
        &mut self,
        name: &str,
        colour: RGBColor,
        outline: impl Iterator<Item = (f64, f64)>,
    ) {
        self.add(name, SeriesStyle::Band, outline);
        self.series.last_mut().expect("it was just added").colour = colour;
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
        let legend_height = charts.iter().map(|chart| chart.legend().height()).max();
        let size = (
            WIDTH * columns as u32,
            (HEIGHT + legend_height.unwrap_or(0)) * rows as u32,
        );
        let mut plot = Plot::draw(name, size, |canvas| {
            for (chart, area) in charts.iter().zip(canvas.split_evenly((rows, columns))) {
                chart.draw(&area)?;
            }
            Ok(())
        })?;
        if charts.len() > 1 {
            for chart in charts.chunks(1) {
                plot.charts.push(Self::plot(name, chart)?.svg);
            }
        }
        Ok(plot)
    }

    /// A single series needs none.
    fn legend(&self) -> Legend<'_> {
        let listed = if self.series.len() > 1 {
            &self.series[..]
        } else {
            &[]
        };
        let entries = listed.iter().map(|series| Entry {
            name: &series.name,
            colour: series.colour,
            is_thin: series.style == SeriesStyle::Guide,
        });
        Legend::new(entries, WIDTH)
    }

    fn axes(&self) -> (Axis, Axis) {
        let points = self.series.iter().flat_map(|series| &series.points);
        let error_bars = self.series.iter().flat_map(|series| &series.error_bars);
        let tops = error_bars.map(|(_, y, half_height)| y + half_height);
        let xs = points
            .clone()
            .map(|point| point.0)
            .chain(self.x_marks.iter().map(|mark| mark.value));
        let ys = points
            .map(|point| point.1)
            .chain(self.y_marks.iter().map(|mark| mark.value));
        (
            Axis::around(self.x_scale, xs),
            Axis::around(self.y_scale, ys.chain(tops)),
        )
    }

    fn draw(&self, area: &Area) -> Drawn {
        let (area, below) = area.split_vertically(HEIGHT);
        self.legend().draw(&below)?;
        let (x_axis, y_axis) = self.axes();
        let mut frame = frame(&area, &self.title, Y_AXIS_WIDTH);
        let mut axes = frame
            .margin_right(RIGHT_MARGIN)
            .build_cartesian_2d(x_axis, y_axis.clone())?;
        axes.configure_mesh()
            .x_desc(&self.x_label)
            .y_desc(&self.y_label)
            .label_style(LABEL_FONT)
            .max_light_lines(0)
            .light_line_style(TRANSPARENT)
            .bold_line_style(GRID_COLOUR)
            .x_labels(MAX_TICKS)
            .y_labels(MAX_TICKS)
            .x_label_formatter(&number_label)
            .y_label_formatter(&number_label)
            .draw()?;
        for series in &self.series {
            series.draw(&mut axes, &y_axis)?;
        }
        self.draw_marks(&mut axes)
    }

    fn draw_marks(&self, axes: &mut Axes) -> Drawn {
        let xs = axes.x_range();
        let ys = axes.y_range();
        let dashed =
            |ends: [(f64, f64); 2]| DashedLineSeries::new(ends, DASH, DASH, GUIDE_COLOUR.into());
        let font = MARK_FONT.into_font().color(&GUIDE_COLOUR);
        for mark in &self.x_marks {
            let foot = (mark.value, ys.start);
            axes.draw_series(dashed([foot, (mark.value, ys.end)]))?;
            let upright = font
                .transform(FontTransform::Rotate270)
                .pos(Pos::new(HPos::Left, VPos::Top));
            let label = Text::new(
                mark.name.clone(),
                (MARK_LABEL_GAP, -MARK_LABEL_GAP),
                upright,
            );
            axes.draw_series([EmptyElement::at(foot) + label])?;
        }
        for mark in &self.y_marks {
            let left = (xs.start, mark.value);
            axes.draw_series(dashed([left, (xs.end, mark.value)]))?;
            let label = Text::new(
                mark.name.clone(),
                (MARK_LABEL_GAP, MARK_LABEL_GAP),
                font.clone(),
            );
            axes.draw_series([EmptyElement::at(left) + label])?;
        }
        Ok(())
    }
}

/// Around the area between two curves that run the same way.
fn outline(low: Vec<(f64, f64)>, high: Vec<(f64, f64)>) -> impl Iterator<Item = (f64, f64)> {
    low.into_iter().chain(high.into_iter().rev())
}

/// A level line at `y`, as long as `curve`.
fn level_with(curve: &[(f64, f64)], y: f64) -> Vec<(f64, f64)> {
    curve.iter().map(|&(x, _)| (x, y)).collect()
}

impl Series {
    fn draw(&self, axes: &mut Axes, y_axis: &Axis) -> Drawn {
        let points = self.points.iter().copied();
        let colour = self.colour;
        let circle = |style: ShapeStyle| move |point| Circle::new(point, DOT_RADIUS, style);
        match self.style {
            SeriesStyle::Dots => {
                axes.draw_series(points.map(circle(colour.mix(DOT_OPACITY).filled())))?
            }
            SeriesStyle::Rings => axes.draw_series(points.map(circle(colour.into())))?,
            SeriesStyle::Band => {
                axes.draw_series([Polygon::new(self.points.clone(), colour.filled())])?
            }
            SeriesStyle::Line => {
                axes.draw_series(LineSeries::new(points, colour.stroke_width(2)))?
            }
            SeriesStyle::Guide => axes.draw_series(LineSeries::new(points, colour))?,
        };
        let error_bar = |&(x, y, half_height): &(f64, f64, f64)| {
            let bottom = y_axis.clamp(y - half_height);
            ErrorBar::new_vertical(
                x,
                bottom,
                y,
                y + half_height,
                colour.filled(),
                ERROR_BAR_WIDTH,
            )
        };
        axes.draw_series(self.error_bars.iter().map(error_bar))?;
        Ok(())
    }
}

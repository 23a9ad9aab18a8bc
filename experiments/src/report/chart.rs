//! Plots, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(240, 228, 66),
];
const SIZE: (u32, u32) = (620, 420);
const FONT: &str = "sans-serif";

type Points = Vec<(f64, f64)>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    Line,
    Dots,
    /// A thin dark line, to read the others against.
    Guide,
}

pub(crate) struct Chart {
    title: String,
    pub(crate) labels: [String; 2],
    series: Vec<(String, Style, Points)>,
    pub(crate) logarithmic: bool,
    pub(crate) legend: SeriesLabelPosition,
}

/// Three significant digits, with no exponent.
fn label(value: f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(value).to_string()
}

impl Chart {
    pub(crate) fn new(title: &str, x: &str, y: &str) -> Self {
        Self {
            title: title.into(),
            labels: [x.into(), y.into()],
            series: Vec::new(),
            logarithmic: false,
            legend: SeriesLabelPosition::UpperRight,
        }
    }

    pub(crate) fn add(
        &mut self,
        name: &str,
        style: Style,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        let drawable = |&(x, y): &(f64, f64)| {
            [x, y]
                .iter()
                .all(|value| value.is_finite() && (*value > 0.0 || !self.logarithmic))
        };
        let points = points.into_iter().filter(drawable).collect();
        self.series.push((name.into(), style, points));
    }

    /// An empty chart for the distributions of a latency.
    pub(crate) fn of_latency(name: &str) -> Self {
        Self {
            legend: SeriesLabelPosition::LowerRight,
            ..Self::new(name, &format!("{name}, ms"), "requests at or below, %")
        }
    }

    /// The distribution of `values` in percent, at no more than a few hundred points.
    pub(crate) fn cumulative(values: impl Iterator<Item = f64>) -> Points {
        let mut values: Vec<f64> = values.collect();
        values.sort_unstable_by(f64::total_cmp);
        let count = values.len();
        (0..count)
            .rev()
            .step_by(count / 400 + 1)
            .map(|at| (values[at], 100.0 * (at + 1) as f64 / count as f64))
            .collect()
    }

    /// The charts side by side, two to a row.
    pub(crate) fn svg(charts: &[Self]) -> Result<String> {
        let (mut svg, columns, rows) =
            (String::new(), charts.len().min(2), charts.len().div_ceil(2));
        let height = SIZE.1 + charts.iter().map(Self::legend_below).max().unwrap_or(0);
        let root =
            SVGBackend::with_string(&mut svg, (SIZE.0 * columns as u32, height * rows as u32))
                .into_drawing_area();
        root.fill(&WHITE)?;
        charts
            .iter()
            .zip(root.split_evenly((rows, columns)))
            .try_for_each(|(chart, area)| chart.draw(&area))?;
        root.present()?;
        drop(root);
        Ok(svg)
    }

    /// The height of the legend, if its names are so long that it would hide the points and must go below them.
    fn legend_below(&self) -> u32 {
        let is_wide = self.series.iter().any(|(name, ..)| name.len() > 24);
        if is_wide {
            20 * self.series.len() as u32 + 8
        } else {
            0
        }
    }

    fn colours(&self) -> impl Iterator<Item = (RGBColor, u32)> {
        let mut colours = COLOURS.into_iter().cycle();
        self.series.iter().map(move |(_, style, _)| {
            if *style == Style::Guide {
                (RGBColor(90, 90, 90), 1)
            } else {
                (colours.next().unwrap_or(BLACK), 2)
            }
        })
    }

    fn range(&self, axis: fn(&(f64, f64)) -> f64) -> std::ops::Range<f64> {
        let values = || {
            self.series
                .iter()
                .flat_map(|(_, _, points)| points)
                .map(axis)
        };
        let most = values()
            .reduce(f64::max)
            .filter(|&most| most > 0.0)
            .unwrap_or(1.0);
        if self.logarithmic {
            values().fold(most, f64::min) / 1.3..1.3 * most
        } else {
            0.0..1.05 * most
        }
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let (x, y) = (self.range(|point| point.0), self.range(|point| point.1));
        let (area, below) = area.split_vertically(SIZE.1);
        for (row, ((name, ..), (colour, width))) in (0..)
            .zip(self.series.iter().zip(self.colours()))
            .filter(|_| self.legend_below() > 0)
        {
            let (y, half) = (20 * row + 8, 2 * width as i32 - 1);
            below.draw(&Rectangle::new(
                [(86, y - half), (100, y + half)],
                colour.filled(),
            ))?;
            below.draw(&Text::new(name.as_str(), (108, y - 6), (FONT, 15)))?;
        }
        let mut builder = ChartBuilder::on(&area);
        builder
            .caption(&self.title, (FONT, 21))
            .margin(14)
            .margin_right(26)
            .x_label_area_size(46)
            .y_label_area_size(72);
        match self.logarithmic {
            true => self.fill(builder.build_cartesian_2d(x.log_scale(), y.log_scale())?),
            false => self.fill(builder.build_cartesian_2d(x, y)?),
        }
    }

    fn fill<'a, Axis>(
        &self,
        mut chart: ChartContext<'a, SVGBackend<'a>, Cartesian2d<Axis, Axis>>,
    ) -> Result<()>
    where
        Axis: Ranged<ValueType = f64> + ValueFormatter<f64>,
    {
        let (mut mesh, tick) = (chart.configure_mesh(), |value: &f64| label(*value));
        mesh.x_desc(&self.labels[0])
            .y_desc(&self.labels[1])
            .label_style((FONT, 16));
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1));
        mesh.x_labels(8)
            .y_labels(8)
            .x_label_formatter(&tick)
            .y_label_formatter(&tick)
            .draw()?;

        for ((name, style, points), (colour, width)) in self.series.iter().zip(self.colours()) {
            let drawn = match style {
                Style::Dots => chart.draw_series(
                    points
                        .iter()
                        .map(|&point| Circle::new(point, 4, colour.mix(0.7).filled())),
                )?,
                _ => chart
                    .draw_series(LineSeries::new(points.clone(), colour.stroke_width(width)))?,
            };
            let half = 2 * width as i32 - 1;
            drawn.label(name).legend(move |(x, y)| {
                Rectangle::new([(x, y - half), (x + 14, y + half)], colour.filled())
            });
        }
        if self.series.len() > 1 && self.legend_below() == 0 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(self.legend.clone())
                .label_font((FONT, 15))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
        Ok(())
    }
}

/// The parts of a whole, as a bar each with its value.
pub(crate) fn parts_svg(title: &str, unit: &str, parts: &[(String, f64)]) -> Result<String> {
    let (mut svg, most) = (
        String::new(),
        parts.iter().map(|part| part.1).fold(1e-9, f64::max),
    );
    let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    root.fill(&WHITE)?;
    let mut builder = ChartBuilder::on(&root);
    builder
        .caption(title, (FONT, 21))
        .margin(14)
        .x_label_area_size(46)
        .y_label_area_size(220);
    let mut chart = builder.build_cartesian_2d(0.0..1.15 * most, parts.len() as f64 - 0.5..-0.5)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(unit)
        .label_style((FONT, 16))
        .disable_y_mesh()
        .y_labels(0)
        .x_labels(6)
        .max_light_lines(0);
    mesh.x_label_formatter(&|value| label(*value))
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    for (row, (name, value)) in (0..).map(f64::from).zip(parts) {
        chart.draw_series([Rectangle::new(
            [(0.0, row - 0.35), (*value, row + 0.35)],
            COLOURS[0].filled(),
        )])?;
        let (x, y) = chart.backend_coord(&(*value, row));
        root.draw(&Text::new(name.as_str(), (14, y - 6), (FONT, 16)))?;
        root.draw(&Text::new(label(*value), (x + 6, y - 6), (FONT, 16)))?;
    }
    root.present()?;
    drop((chart, root));
    Ok(svg)
}

/// Rows of bars on a logarithmic axis: one row for each label, and in it a bar for each series that has a value.
pub(crate) struct Bars {
    pub(crate) title: String,
    pub(crate) unit: String,
    pub(crate) labels: Vec<String>,
    pub(crate) series: Vec<(String, Vec<Option<f64>>)>,
}

impl Bars {
    pub(crate) fn svg(&self) -> Result<String> {
        let (mut svg, rows, slots) = (String::new(), self.labels.len(), self.series.len() + 1);
        let values = || {
            self.series
                .iter()
                .flat_map(|(_, values)| values)
                .flatten()
                .copied()
        };
        let (least, most) = (
            values().fold(1.0, f64::min).max(1e-3) / 2.0,
            2.0 * values().fold(1.0, f64::max),
        );
        let height = 130 + (rows * slots).max(20) as u32 * 9;
        let root = SVGBackend::with_string(&mut svg, (2 * SIZE.0, height)).into_drawing_area();
        root.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&root);
        builder
            .caption(&self.title, (FONT, 21))
            .margin(14)
            .x_label_area_size(46)
            .y_label_area_size(300);
        let mut chart =
            builder.build_cartesian_2d((least..most).log_scale(), rows as f64 - 0.5..-0.5)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(&self.unit)
            .label_style((FONT, 16))
            .disable_y_mesh()
            .y_labels(0)
            .max_light_lines(0);
        mesh.x_label_formatter(&|value| label(*value))
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        for (row, text) in self.labels.iter().enumerate() {
            root.draw(&Text::new(
                text.as_str(),
                (14, chart.backend_coord(&(least, row as f64)).1 - 8),
                (FONT, 16),
            ))?;
        }
        for (slot, ((name, values), colour)) in self
            .series
            .iter()
            .zip(COLOURS.into_iter().cycle())
            .enumerate()
        {
            let edge =
                |row: usize, slot: usize| row as f64 - 0.5 + (slot as f64 + 0.5) / slots as f64;
            let bar = |(row, value): (usize, &Option<f64>)| {
                Some(Rectangle::new(
                    [(least, edge(row, slot)), ((*value)?, edge(row, slot + 1))],
                    colour.filled(),
                ))
            };
            let drawn = chart.draw_series(values.iter().enumerate().filter_map(bar))?;
            drawn.label(name).legend(move |(x, y)| {
                Rectangle::new([(x, y - 4), (x + 14, y + 4)], colour.filled())
            });
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        root.present()?;
        drop((chart, root));
        Ok(svg)
    }
}

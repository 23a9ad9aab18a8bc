//! Plots, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const SIZE: (u32, u32) = (620, 420);
const FONT: &str = "sans-serif";

type Points = Vec<(f64, f64)>;

pub(crate) struct Chart {
    title: String,
    labels: [String; 2],
    series: Vec<(String, Points)>,
}

/// Three significant digits, with no exponent.
fn label(value: f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(value).to_string()
}

impl Chart {
    pub(crate) fn new(title: &str, x: &str, y: &str) -> Self {
        Self { title: title.into(), labels: [x.into(), y.into()], series: Vec::new() }
    }

    pub(crate) fn add(&mut self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        self.series.push((name.into(), points.into_iter().collect()));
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
        let (mut svg, columns, rows) = (String::new(), charts.len().min(2), charts.len().div_ceil(2));
        let root =
            SVGBackend::with_string(&mut svg, (SIZE.0 * columns as u32, SIZE.1 * rows as u32)).into_drawing_area();
        root.fill(&WHITE)?;
        charts.iter().zip(root.split_evenly((rows, columns))).try_for_each(|(chart, area)| chart.draw(&area))?;
        root.present()?;
        drop(root);
        Ok(svg)
    }

    fn range(&self, axis: fn(&(f64, f64)) -> f64) -> std::ops::Range<f64> {
        0.0..1.05 * self.series.iter().flat_map(|(_, points)| points).map(axis).fold(1e-9, f64::max)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let (x, y, tick) = (self.range(|point| point.0), self.range(|point| point.1), |value: &f64| label(*value));
        let mut builder = ChartBuilder::on(area);
        builder
            .caption(&self.title, (FONT, 21))
            .margin(14)
            .margin_right(26)
            .x_label_area_size(46)
            .y_label_area_size(72);
        let mut chart = builder.build_cartesian_2d(x, y)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(&self.labels[0])
            .y_desc(&self.labels[1])
            .label_style((FONT, 16))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1));
        mesh.x_labels(8).y_labels(8).x_label_formatter(&tick).y_label_formatter(&tick).draw()?;

        for ((name, points), colour) in self.series.iter().zip(COLOURS.into_iter().cycle()) {
            let drawn = chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
            drawn.label(name).legend(move |(x, y)| Rectangle::new([(x, y - 4), (x + 14, y + 4)], colour.filled()));
        }
        if self.series.len() > 1 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperLeft)
                .label_font((FONT, 15))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
        Ok(())
    }
}

//! A report as one self-contained page.

use anyhow::Result;
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;

use super::OutDir;

#[derive(Serialize)]
pub(crate) struct Page<'a> {
    pub(crate) title: &'a str,
    /// What the terminal shows.
    pub(crate) text: &'a str,
    pub(crate) scenario: String,
    /// Each plot's name and its SVG, in which plotters has escaped the labels.
    pub(crate) plots: Vec<(String, String)>,
}

impl Page<'_> {
    /// Writes the page, and each plot as a file of its own too.
    pub(crate) fn write(&self, out: &OutDir) -> Result<()> {
        self.plots
            .iter()
            .try_for_each(|(name, svg)| out.text(&format!("{name}.svg"), svg).map(drop))?;
        // The template's name turns escaping on.
        let html = Environment::new().render_named_str(
            "page.html",
            include_str!("page.html"),
            Serde(self),
        )?;
        out.text("report.html", &html).map(drop)
    }
}

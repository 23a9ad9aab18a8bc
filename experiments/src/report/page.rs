//! A report as one self-contained page.

use html_escape::encode_text;

use super::blocks::{Block, to_html};
use super::charts::Plot;
use crate::error::Result;
use crate::out_dir::StagedResult;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">"#;
const BODY_STYLE: &str = "body { background: #fff; max-width: 1292px; margin: 1em auto; }";
const STYLE: &str = include_str!("page.css");

pub(crate) struct Page {
    pub(super) title: String,
    /// What comes before the plots.
    pub(super) blocks: Vec<Block>,
    pub(super) plots: Vec<Plot>,
    /// As TOML.
    pub(super) scenario: Option<String>,
}

impl Page {
    /// Writes the page, and each plot as a file of its own too.
    pub(super) fn write(&self, files: &mut StagedResult) -> Result<()> {
        for plot in &self.plots {
            plot.write(files)?;
        }
        files.write_text("report.html", &self.to_html())
    }

    fn to_html(&self) -> String {
        let title = encode_text(&self.title);
        let body = self.to_fragment();
        format!("{HEAD}\n<style>{BODY_STYLE}</style>\n<title>{title}</title>\n{body}</html>\n")
    }

    /// As part of another page, such as a notebook, which its style leaves alone. Users' text is escaped here, and in
    /// the plots by plotters.
    pub(crate) fn to_fragment(&self) -> String {
        let title = encode_text(&self.title);
        let mut html =
            format!("<div class=\"twinfer\">\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n");
        html += &to_html(&self.blocks);
        let charts: String = self
            .plots
            .iter()
            .flat_map(Plot::panels)
            .map(String::as_str)
            .collect();
        html += &format!("<h2>Plots</h2>\n<div class=\"plots\">\n{charts}</div>\n");
        if let Some(scenario) = &self.scenario {
            let scenario = encode_text(scenario);
            html +=
                &format!("<details><summary>Scenario</summary><pre>{scenario}</pre></details>\n");
        }
        html + "</div>\n"
    }
}

//! A report as one self-contained page.

use html_escape::encode_text;

use super::charts::Plot;
use crate::error::Result;
use crate::out_dir::OutDir;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
  body { font: 15px/1.4 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 1280px; margin: 2em auto; padding: 0 1em; }
  h1 { font-size: 1.3em; }
  svg { max-width: 100%; height: auto; }
  pre { font: 13px/1.25 ui-monospace, "DejaVu Sans Mono", monospace; overflow-x: auto; }
</style>"#;

pub(super) struct Page<'a> {
    pub(super) title: &'a str,
    /// What the terminal shows.
    pub(super) text: &'a str,
    /// As TOML.
    pub(super) scenario: Option<String>,
    pub(super) plots: Vec<Plot>,
}

impl Page<'_> {
    /// Writes the page, and each plot as a file of its own too.
    pub(super) fn write(&self, out: &OutDir) -> Result<()> {
        for plot in &self.plots {
            plot.write(out)?;
        }
        out.write_text("report.html", &self.to_html())?;
        Ok(())
    }

    /// Users' text is escaped here, and in the plots by plotters.
    fn to_html(&self) -> String {
        let title = encode_text(self.title);
        let mut html = format!("{HEAD}\n<title>{title}</title>\n<h1>{title}</h1>\n");
        for plot in &self.plots {
            html += &plot.svg;
        }
        html += &format!("\n<pre>{}</pre>\n", encode_text(self.text));
        if let Some(scenario) = &self.scenario {
            let scenario = encode_text(scenario);
            html +=
                &format!("<details><summary>Scenario</summary><pre>{scenario}</pre></details>\n");
        }
        html + "</html>\n"
    }
}

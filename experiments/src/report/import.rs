//! An imported scenario, as a file to go on with.

use serde_json::json;

use super::output::Report;
use crate::import::Imported;
use crate::metrics::FORMAT;
use crate::terminal::printable_line;

const HARDWARE: &str = "
# The GPU is an H100 unless you name another.
# [hardware]
# gpu = \"h200\"
# price_per_gpu_hour = 3.5
";
const TRAFFIC: &str = "
# Describe your traffic and its SLO.
# [workload]
# input_len = 1024
# output_len = 256
# request_rate = 10.0
#
# [slo]
# ttft_ms = 500
# tpot_ms = 30
";

/// Its text is a scenario file, whose comments list what was ignored.
pub fn import(imported: &Imported) -> Report {
    let mut comments = Vec::new();
    if !imported.ignored.is_empty() {
        comments.push(format!("Ignored: {}", imported.ignored.join(" ")));
    }
    comments.extend(
        imported
            .warnings
            .iter()
            .map(|warning| format!("Warning: {warning}")),
    );
    let mut text = String::from_iter(
        comments
            .iter()
            .map(|comment| format!("# {}\n", printable_line(comment))),
    );
    if !text.is_empty() {
        text.push('\n');
    }
    text += &imported.to_toml();
    if !imported
        .settings
        .keys()
        .any(|key| key.starts_with("hardware.") || key.ends_with(".gpu"))
    {
        text += HARDWARE;
    }
    text += TRAFFIC;
    let json = json!({"format": FORMAT, "settings": imported.settings, "ignored": imported.ignored, "warnings": imported.warnings});
    Report::new(json, text)
}

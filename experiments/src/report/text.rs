//! Reports for the terminal.

use comfy_table::{CellAlignment, Table, presets};
use twinfer_model::{Fit, Limit};

use super::Summary;

/// A table whose first `labels` columns are words, and the rest numbers.
pub(crate) fn table(
    header: &[&str],
    labels: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::UTF8_BORDERS_ONLY)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .skip(labels)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}

/// A sentence on how many requests of `tokens` run at once, and why no more.
pub(crate) fn describe_fit(fit: Fit, tokens: u32) -> String {
    let limit = match fit.limit {
        Limit::MaxNumSeqs => format!("max_num_seqs (memory would hold {})", fit.by_memory),
        Limit::MaxNumBatchedTokens => format!(
            "max_num_batched_tokens (memory would hold {})",
            fit.by_memory
        ),
        Limit::GdnState => "the memory for GDN state".into(),
        _ => "the memory for attention KV".into(),
    };
    format!(
        "{} requests of {tokens} tokens fit at once; the limit is {limit}.",
        fit.requests
    )
}

impl Summary {
    pub(crate) fn to_text(&self) -> String {
        let rate = |name: &str, count: u64| {
            let rate = self.per_second(count);
            vec![
                name.into(),
                count.to_string(),
                format!("{rate:.2}"),
                format!("{:.2}", rate / f64::from(self.num_gpus)),
            ]
        };
        let rates = [
            Some(rate("Requests", self.completed)),
            self.good.map(|good| rate("  within the SLO", good)),
            Some(rate("Output tokens", self.output_tokens)),
            Some(rate("All tokens", self.input_tokens + self.output_tokens)),
        ];
        let latencies = self.latencies().map(|(name, stats)| {
            [name.to_uppercase()]
                .into_iter()
                .chain(stats.named().map(|(_, ms)| format!("{ms:.2}")))
                .collect()
        });
        let mut lines = vec![
            table(
                &[
                    &format!("In {:.2} s", self.duration),
                    "count",
                    "per s",
                    "per s and GPU",
                ],
                1,
                rates.into_iter().flatten(),
            ),
            table(
                &["Latency, ms", "mean", "median", "std", "p90", "p99"],
                1,
                latencies,
            ),
        ];
        lines.extend((self.steps > 0).then(|| format!(
            "Most requests running: {}. Most of the pool held: {:.0}%. Preemptions: {}. Prefix hits: {:.1}% of prompt tokens.",
            self.peak_running,
            100.0 * self.peak_pool_use,
            self.preemptions,
            100.0 * self.prefix_hit_rate
        )));
        lines.extend(
            self.acceptance_length
                .map(|length| format!("With drafts, a decode step gave {length:.2} tokens.")),
        );
        lines.extend(super::roles::describe(&self.roles, self.transfers.as_ref()));
        lines.extend(
            self.failures
                .iter()
                .map(|(reason, count)| format!("Failed: {count} ({reason}).")),
        );
        lines.extend(
            (self.truncated > 0)
                .then(|| format!("Cut short by max_model_len: {}.", self.truncated)),
        );
        lines.join("\n")
    }
}

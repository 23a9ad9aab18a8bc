//! What a run copied between tiers and workers, and whether that was faster than computing it again.

use twinfer_model::Bytes;

use super::blocks::Block;
use super::output::readable;
use super::table::Table;
use crate::metrics::{CopyFigures, CopySummary, Link, Summary};

const LEAST_SHOWN_PERCENT: f64 = 0.01;
const TIME_TERMS: &str = "A copy's time includes its wait for the link. The time to recompute is what the same \
    tokens would add to the steps, with no wait.";

/// A way of getting tokens back to the GPU, beside computing them again.
struct Contest {
    /// As in "a load takes".
    subject: &'static str,
    copy_ms: f64,
    recompute_ms: f64,
}

impl Contest {
    fn is_lost(&self) -> bool {
        self.copy_ms > self.recompute_ms
    }

    fn describe(&self) -> String {
        format!(
            "{} takes {} ms, and computing the same tokens {} ms",
            self.subject,
            readable(self.copy_ms),
            readable(self.recompute_ms)
        )
    }
}

/// Nothing for a run with no lower tier in which no request migrated.
pub(super) fn describe_copies(summary: &Summary) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut sentences = Vec::new();
    if let Some(copies) = &summary.copies {
        match copies_table(copies) {
            Some(table) => blocks.push(Block::Table(table)),
            None => sentences.push("Nothing was copied to the host tier.".into()),
        }
        let contests = contests(copies);
        if !contests.is_empty() {
            sentences.push(TIME_TERMS.into());
        }
        for contest in contests {
            let verb = if contest.is_lost() {
                "loses to"
            } else {
                "beats"
            };
            let figures = contest.describe();
            sentences.push(format!("The link {verb} recomputing: {figures}."));
        }
        sentences.extend(describe_link_use(copies));
        sentences.extend(describe_stalls(copies));
    }
    if summary.swaps > 0 {
        let swaps = summary.swaps;
        sentences.push(format!(
            "Swaps: {swaps} of {} preemptions.",
            summary.preemptions
        ));
    }
    if summary.migrations > 0 {
        sentences.push(format!(
            "Migrations: {}, of running and of waiting requests.",
            summary.migrations
        ));
    }
    blocks.extend(sentences.into_iter().map(Block::Sentence));
    if !blocks.is_empty() {
        blocks.insert(0, Block::Heading("Copies"));
    }
    blocks
}

/// As in `loses to recomputing: a load takes 900 ms, and computing the same tokens 200 ms`. `None` if the link does not.
pub(super) fn describe_loss(summary: &Summary) -> Option<String> {
    let contests = contests(summary.copies.as_ref()?);
    let lost = contests.iter().filter(|contest| contest.is_lost());
    let figures: Vec<String> = lost.map(Contest::describe).collect();
    if figures.is_empty() {
        return None;
    }
    Some(format!("loses to recomputing: {}", figures.join("; ")))
}

/// A load is not charged for its store, which was made before anyone waited for it. A swap pays for both ways.
fn contests(copies: &CopySummary) -> Vec<Contest> {
    let contest = |subject, to_gpu: Option<CopyFigures>, outward_ms: f64| {
        let to_gpu = to_gpu?;
        Some(Contest {
            subject,
            copy_ms: outward_ms + to_gpu.mean_ms,
            recompute_ms: to_gpu.mean_recompute_ms?,
        })
    };
    let swap_out_ms = copies.swap_out.map_or(0.0, |figures| figures.mean_ms);
    let load = contest("a load", copies.load, 0.0);
    let swap = contest("a swap out and in", copies.swap_in, swap_out_ms);
    load.into_iter().chain(swap).collect()
}

/// `None` if there was no copy.
fn copies_table(copies: &CopySummary) -> Option<Table> {
    let kinds = [
        ("store", "GPU to host", copies.store),
        ("spill", "host to storage", copies.spill),
        ("load", "lower tiers to GPU", copies.load),
        ("swap out", "GPU to host", copies.swap_out),
        ("swap in", "host to GPU", copies.swap_in),
        ("migration", "worker to worker", copies.migration),
    ];
    let mut rows = Vec::new();
    for (name, way, figures) in kinds {
        let Some(figures) = figures else { continue };
        rows.push(vec![
            name.into(),
            way.into(),
            figures.count.to_string(),
            readable(Bytes(figures.bytes).gib()),
            readable(figures.mean_ms),
            figures.mean_recompute_ms.map(readable).unwrap_or_default(),
        ]);
    }
    if rows.is_empty() {
        return None;
    }
    let header = [
        "Copies",
        "way",
        "count",
        "GiB moved",
        "mean ms",
        "to recompute, ms",
    ];
    Some(Table::new(&header, 2, rows).without_empty_columns())
}

fn describe_link_use(copies: &CopySummary) -> Option<String> {
    let mut parts = Vec::new();
    for link in Link::ALL {
        let percent = 100.0 * copies.link_use.of(link);
        if percent >= LEAST_SHOWN_PERCENT {
            parts.push(format!("{} {}%", link.name(), readable(percent)));
        } else if percent > 0.0 {
            parts.push(format!("{} under {LEAST_SHOWN_PERCENT}%", link.name()));
        }
    }
    if parts.is_empty() {
        return None;
    }
    Some(format!("Link use: {}.", parts.join(", ")))
}

fn describe_stalls(copies: &CopySummary) -> Option<String> {
    if copies.stall_ms == 0.0 {
        return None;
    }
    Some(format!(
        "Steps stalled for {} ms in all, waiting for copies.",
        readable(copies.stall_ms)
    ))
}

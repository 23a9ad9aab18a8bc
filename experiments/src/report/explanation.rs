//! Why a run came out as it did: where the requests' time went, and why they missed the prefix cache.

use super::blocks::Block;
use super::output::{percent, readable};
use super::table::Table;
use crate::metrics::{CacheMissTokens, Summary};

pub(super) const LENGTHS_ARE_KNOWN: &str = "max_tokens gave each answer's true length away, which flatters a policy that \
    uses it; workload.prediction_error or workload.max_tokens hides it.";

/// Where some prompt tokens came from, or why they were computed: a name, and their share.
pub(super) type TokenSource = (&'static str, fn(&Summary) -> f64);

/// Nothing for a server's client, who sees none of it.
pub(super) fn explain(summary: &Summary) -> Vec<Block> {
    if summary.mean_queue_ms.is_none() || summary.completed == 0 {
        return Vec::new();
    }
    let mut blocks = vec![Block::Heading("Why"), time_table(summary).into()];
    // Otherwise no request had anything in common with another.
    if let Some(ceiling) = summary.ceiling_hit_rate.filter(|&ceiling| ceiling > 0.0) {
        blocks.push(cache_table(summary).into());
        blocks.push(describe_hits(summary, ceiling).into());
    }
    if summary.max_tokens_reveals_length {
        blocks.push(Block::Sentence(LENGTHS_ARE_KNOWN.into()));
    }
    blocks
}

/// The whole run, and then each class.
fn groups(summary: &Summary) -> impl Iterator<Item = (&str, &Summary)> {
    [("all requests", summary)]
        .into_iter()
        .chain(summary.classes())
}

fn time_table(summary: &Summary) -> Table {
    let row = |(name, group): (&str, &Summary)| {
        let parts = [
            group.mean_queue_ms,
            group.mean_prefill_ms,
            group.mean_decode_ms,
            group.mean_preempted_ms,
            group.mean_transfer_ms,
            Some(group.mean_e2el_ms),
        ];
        let cells = parts.map(|ms| readable(ms.unwrap_or_default()));
        [name.into()].into_iter().chain(cells).collect()
    };
    let header = [
        "Mean time, ms",
        "queue",
        "prefill",
        "decode",
        "preempted",
        "transfer",
        "in all",
    ];
    Table::new(&header, 1, groups(summary).map(row))
}

/// The hits of each tier that a run used, and the reasons for its misses. Their shares add up to 1.
pub(super) fn token_sources(summary: &Summary) -> Vec<TokenSource> {
    let mut sources = hits_by_tier(summary);
    sources.extend::<[TokenSource; 4]>([
        ("never seen", |group| {
            missed(group, |misses| misses.never_seen)
        }),
        ("evicted", |group| missed(group, |misses| misses.evicted)),
        ("on another worker", |group| {
            missed(group, |misses| misses.other_worker)
        }),
        ("no state kept", |group| {
            missed(group, |misses| misses.no_state)
        }),
    ]);
    sources
}

fn hits_by_tier(summary: &Summary) -> Vec<TokenSource> {
    if !summary.has_stored_prompts() {
        return vec![("cached", |group| group.prefix_hit_rate)];
    }
    let mut tiers: Vec<TokenSource> = vec![
        ("GPU hits", |group| group.prefix_hit_rate),
        ("host hits", |group| {
            group.host_hit_rate - group.storage_hit_rate
        }),
    ];
    let has_spills = summary
        .copies
        .as_ref()
        .is_some_and(|copies| copies.spill.is_some());
    if has_spills || summary.storage_hit_rate > 0.0 {
        tiers.push(("storage hits", |group| group.storage_hit_rate));
    }
    tiers
}

fn missed(group: &Summary, tokens: fn(CacheMissTokens) -> u64) -> f64 {
    let tokens = group.cache_miss_tokens.map_or(0, tokens);
    tokens as f64 / group.total_input_tokens.max(1) as f64
}

fn cache_table(summary: &Summary) -> Table {
    let mut columns = token_sources(summary);
    columns.push(("ceiling", |group| group.ceiling_hit_rate.unwrap_or(0.0)));
    let row = |(name, group): (&str, &Summary)| {
        let shares = columns.iter().map(|(_, share)| percent(share(group)));
        [name.into()].into_iter().chain(shares).collect()
    };
    let mut header = vec!["Prompt tokens"];
    header.extend(columns.iter().map(|(name, _)| name));
    Table::new(&header, 1, groups(summary).map(row))
}

fn describe_hits(summary: &Summary, ceiling: f64) -> String {
    format!(
        "The cache had {:.1}% of the prompt tokens. The ceiling is {:.1}%, for an infinite one that all workers share.",
        100.0 * summary.total_hit_rate(),
        100.0 * ceiling
    )
}

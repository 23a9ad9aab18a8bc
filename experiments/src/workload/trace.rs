//! Recorded traffic: Mooncake's JSON lines, and the CSV of Azure, BurstGPT, Vidur and twinfer itself.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use twinfer_scheduler::SharedPrefix;

use super::Draft;
use super::settings::MOST_REQUESTS;
use crate::input::{DATA_MIB, Sheet, plain_name, read_text, seconds_since_first, typed};

const TIME: &[&str] = &[
    "arrival_s",
    "arrival_ms",
    "timestamp",
    "timestamp_s",
    "timestamp_ms",
    "arrival",
    "arrival_time",
    "arrived_at",
];
const INPUT: &[&str] = &[
    "input_len",
    "ContextTokens",
    "Request tokens",
    "input_length",
    "input_tokens",
    "prompt_tokens",
    "num_prefill_tokens",
];
const OUTPUT: &[&str] = &[
    "output_len",
    "GeneratedTokens",
    "Response tokens",
    "output_length",
    "output_tokens",
    "completion_tokens",
    "num_decode_tokens",
];

/// Tokens behind each of Mooncake's `hash_ids`.
const MOONCAKE_BLOCK: u32 = 512;

/// The requests in order of time, the first at zero.
pub(super) fn read(path: &Path) -> Result<Vec<Draft>> {
    let text = read_text(path, DATA_MIB)?;
    let mut drafts = if text.trim_start().starts_with(['{', '[']) {
        json(&text)?
    } else {
        csv(&text)?
    };
    ensure!(!drafts.is_empty(), "it has no requests; add a row");
    ensure!(
        drafts.len() as u64 <= MOST_REQUESTS,
        "it has over {MOST_REQUESTS} requests; split it"
    );
    drafts.sort_by(|a, b| a.due.total_cmp(&b.due));
    let first = drafts[0].due;
    drafts.iter_mut().for_each(|draft| draft.due -= first);
    Ok(drafts)
}

/// One object to a line, or one array of them all.
fn json(text: &str) -> Result<Vec<Draft>> {
    let broken = |place: &str, number: u64, error| {
        anyhow!("{place} {number}: {error}; correct or remove the {place}")
    };
    if text.trim_start().starts_with('[') {
        let entries = serde_json::from_str::<Vec<_>>(text)?.into_iter().zip(1..);
        return entries
            .map(|(object, number)| {
                mooncake(object).map_err(|error| broken("entry", number, error))
            })
            .collect();
    }
    let object = |line| {
        serde_json::from_str(line)
            .map_err(|error| anyhow!("not a whole JSON object (column {})", error.column()))
    };
    let lines = text
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| {
            object(line)
                .and_then(mooncake)
                .map_err(|error| broken("line", number, error))
        })
        .collect()
}

fn mooncake(object: Map<String, Value>) -> Result<Draft> {
    #[derive(Deserialize)]
    struct Line {
        timestamp: f64,
        input_length: u32,
        output_length: u32,
        hash_ids: Option<Vec<u64>>,
        priority: Option<i32>,
    }
    // Data frames write whole numbers with a point.
    let plain = |value: Value| {
        value
            .as_f64()
            .filter(|x| x.fract() == 0.0 && x.abs() < 1e15)
            .map_or(value, |x| (x as i64).into())
    };
    let line: Line = typed(
        "",
        Value::from_iter(
            object
                .into_iter()
                .map(|(key, value)| (key.to_lowercase(), plain(value))),
        ),
    )?;
    Ok(Draft {
        due: line.timestamp / 1e3,
        input_len: line.input_length,
        output_len: line.output_length,
        priority: line.priority.unwrap_or(0),
        prefix: line
            .hash_ids
            .map(|ids| SharedPrefix::new(ids.into(), MOONCAKE_BLOCK, line.input_length)),
        images: None,
    })
}

fn csv(text: &str) -> Result<Vec<Draft>> {
    let sheet = Sheet::new(text, &[TIME, INPUT, OUTPUT])?;
    let (time, input, output) = (
        sheet.column(TIME)?,
        sheet.column(INPUT)?,
        sheet.column(OUTPUT)?,
    );
    let (priority, group) = (sheet.find(&["priority"])?, sheet.find(&["prefix_group"])?);
    let prefix_len = sheet.find(&["prefix_len"])?;
    // A Mooncake trace keeps its milliseconds when it is saved as a table.
    let names = [time, input].map(|column| plain_name(sheet.name(column)));
    let unit = if names[0].ends_with("ms") || names == ["timestamp", "inputlength"] {
        1e-3
    } else {
        1.0
    };

    let (mut dates, mut dated, mut groups) = (Vec::new(), None, HashMap::new());
    let mut drafts = sheet.rows(|row| {
        let due = if *dated.get_or_insert_with(|| row.text(time).contains(':')) {
            dates.push((row.line, row.text(time).to_owned()));
            0.0
        } else {
            row.number(time)? * unit
        };
        let input_len = row.integer(input)?;
        let shared = row
            .filled(prefix_len)
            .map_or(Ok(input_len), |column| row.integer(column))?;
        let prefix = row.filled(group).filter(|_| shared > 0).map(|column| {
            let fresh = groups.len() as u64;
            SharedPrefix::new(
                [*groups.entry(row.text(column).to_owned()).or_insert(fresh)].into(),
                shared,
                input_len,
            )
        });
        let priority = row
            .filled(priority)
            .map_or(Ok(0), |column| row.integer(column))?;
        Ok(Draft {
            due,
            input_len,
            output_len: row.integer(output)?,
            priority,
            prefix,
            images: None,
        })
    })?;
    if !dates.is_empty() {
        let seconds = seconds_since_first(&dates).with_context(|| sheet.name(time).to_owned())?;
        drafts
            .iter_mut()
            .zip(seconds)
            .for_each(|(draft, due)| draft.due = due);
    }
    Ok(drafts)
}

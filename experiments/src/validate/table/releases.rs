//! The engine version of a row, which many rows state only indirectly.

use jiff::civil::{Date, date};
use twinfer_model::EngineVersion;

use super::cells::Cells;
use crate::error::Result;
use crate::input::unambiguous_day;

// The days on which PyPI got each release, oldest first.
const VLLM_RELEASES: &[(&str, Date)] = &[
    ("0.10.0", date(2025, 7, 25)),
    ("0.10.1", date(2025, 8, 19)),
    ("0.10.2", date(2025, 9, 13)),
    ("0.11.0", date(2025, 10, 4)),
    ("0.12.0", date(2025, 12, 3)),
    ("0.13.0", date(2025, 12, 19)),
    ("0.14.0", date(2026, 1, 20)),
    ("0.15.0", date(2026, 1, 29)),
    ("0.16.0", date(2026, 2, 26)),
    ("0.17.0", date(2026, 3, 7)),
    ("0.18.0", date(2026, 3, 20)),
    ("0.19.0", date(2026, 4, 3)),
    ("0.20.0", date(2026, 4, 27)),
    ("0.21.0", date(2026, 5, 15)),
    ("0.22.0", date(2026, 5, 29)),
    ("0.23.0", date(2026, 6, 15)),
    ("0.24.0", date(2026, 6, 30)),
    ("0.25.0", date(2026, 7, 11)),
    ("0.26.0", date(2026, 7, 25)),
    ("0.27.0", date(2026, 8, 10)),
    ("0.28.0", date(2026, 8, 26)),
    ("0.29.0", date(2026, 9, 9)),
    ("0.30.0", date(2026, 9, 22)),
    ("0.31.0", date(2026, 10, 5)),
    ("0.32.0", date(2026, 10, 18)),
    ("0.33.0", date(2026, 11, 2)),
    ("0.34.0", date(2026, 11, 16)),
    ("0.35.0", date(2026, 12, 8)),
];
const SGLANG_RELEASES: &[(&str, Date)] = &[
    ("0.5.1", date(2025, 8, 23)),
    ("0.5.2", date(2025, 9, 11)),
    ("0.5.3", date(2025, 10, 6)),
    ("0.5.4", date(2025, 10, 24)),
    ("0.5.5", date(2025, 11, 6)),
    ("0.5.6", date(2025, 12, 3)),
    ("0.5.7", date(2026, 1, 1)),
    ("0.5.8", date(2026, 1, 23)),
    ("0.5.9", date(2026, 2, 23)),
    ("0.5.10", date(2026, 4, 5)),
    ("0.5.11", date(2026, 5, 7)),
    ("0.5.12", date(2026, 5, 16)),
    ("0.5.13", date(2026, 6, 11)),
    ("0.5.14", date(2026, 6, 26)),
    ("0.5.15", date(2026, 7, 10)),
    ("0.5.16", date(2026, 7, 25)),
    ("0.5.17", date(2026, 8, 8)),
    ("0.5.18", date(2026, 8, 21)),
    ("0.5.19", date(2026, 9, 4)),
    ("0.5.20", date(2026, 9, 18)),
    ("0.5.21", date(2026, 10, 1)),
    ("0.5.22", date(2026, 10, 16)),
    ("0.5.23", date(2026, 10, 30)),
    ("1.0.1", date(2026, 12, 19)),
];

/// A day in the month of the median public run. A figure that was published is seldom of the newest version.
const USUAL_PUBLISHED_DAY: Date = date(2026, 3, 11);

/// The version that the row states, or the latest release on its day, or else the one that its notes name. `None`
/// if it says nothing of its age, and names no `source` either.
pub(super) fn engine_version(cells: &Cells) -> Result<Option<EngineVersion>> {
    let stated = cells.text("engine_version")?;
    if let Ok(version) = stated.parse() {
        return Ok(Some(version));
    }
    let engine = cells.word("engine")?;
    let releases = if engine == "sglang" {
        SGLANG_RELEASES
    } else {
        VLLM_RELEASES
    };
    if let Some(day) = day_of_run(cells)? {
        return Ok(latest_on(day, releases).parse().ok());
    }
    if !stated.is_empty() {
        tracing::warn!("the engine_version `{stated}` is not a version, and its row has no date");
    }
    let notes = cells.word("notes")?;
    let mut after_engine = notes.split(&engine).skip(1);
    if let Some(version) = after_engine.find_map(|text| text.parse().ok()) {
        return Ok(Some(version));
    }
    if cells.text("source")?.is_empty() {
        return Ok(None);
    }
    Ok(latest_on(USUAL_PUBLISHED_DAY, releases).parse().ok())
}

/// That in the name of a nightly build, or else the row's `date`.
fn day_of_run(cells: &Cells) -> Result<Option<Date>> {
    let mut parts = cells.text("engine_version")?.split('-');
    if let Some(built) = parts.find_map(|part| Date::strptime("%Y%m%d", part).ok()) {
        return Ok(Some(built));
    }
    // The date is only a hint, so one that cannot be read is no error.
    let day = cells.read("date", |row, column| {
        let day = unambiguous_day(row.text(column));
        if day.is_none() {
            let problem =
                "is not plainly one day, so it gives no version; write it like 2026-03-04";
            tracing::warn!("{}", row.error(column, problem));
        }
        Ok(day)
    })?;
    Ok(day.flatten())
}

/// The first of `releases` stands for all before it.
fn latest_on(day: Date, releases: &[(&'static str, Date)]) -> &'static str {
    let released = releases.partition_point(|&(_, release_day)| release_day <= day);
    releases[released.saturating_sub(1)].0
}

//! A column of dates and times, in whichever spelling it has.

use anyhow::{Result, bail};
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{Timestamp, fmt::strtime};

const DATES: [&str; 11] = [
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%m/%d/%y",
    "%d/%m/%y",
    "%m/%d/%Y",
    "%d/%m/%Y",
    "%d-%m-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
];
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%I:%M:%S%.f %p", "%H:%M", "%I:%M %p"];

fn in_utc(time: DateTime) -> Option<Timestamp> {
    Offset::UTC.to_timestamp(time).ok()
}

/// ISO 8601, with or without an offset, or else the given spelling of the date.
fn parse(text: &str, date: Option<&str>) -> Option<Timestamp> {
    let Some(date) = date else {
        return text.parse().ok().or_else(|| in_utc(text.parse().ok()?));
    };
    CLOCKS.iter().find_map(|clock| {
        in_utc(
            strtime::parse(format!("{date} {clock}"), text)
                .ok()?
                .to_datetime()
                .ok()?,
        )
    })
}

/// Seconds from the first cell to each. A cell is a line number and its text. One spelling must fit them all, and
/// where two do, they must agree.
pub(crate) fn seconds_since_first(cells: &[(u64, String)]) -> Result<Vec<f64>> {
    let (mut readings, mut furthest) = (Vec::new(), 0);
    for date in [None].into_iter().chain(DATES.map(Some)) {
        let times: Vec<Timestamp> = cells
            .iter()
            .map_while(|(_, text)| parse(text, date))
            .collect();
        furthest = furthest.max(times.len());
        if times.len() == cells.len() {
            readings.push(
                times
                    .iter()
                    .map(|time| time.duration_since(times[0]).as_secs_f64())
                    .collect::<Vec<_>>(),
            );
        }
    }
    let Some(first) = readings.pop() else {
        let (line, text) = &cells[furthest];
        bail!(
            "line {line}: `{text}` is not a time like those before it; write seconds, or a date as 2024-05-31 18:15:46.5"
        )
    };
    if let Some(index) = readings
        .iter()
        .find_map(|other| other.iter().zip(&first).position(|(a, b)| a != b))
    {
        let (line, text) = &cells[index];
        bail!(
            "line {line}: `{text}` may give the day or the month first; write dates as 2024-05-31"
        )
    }
    Ok(first)
}

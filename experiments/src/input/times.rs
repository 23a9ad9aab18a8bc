//! A column of dates and times, in whichever spelling it has.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{Timestamp, fmt::strtime};

use crate::error::{Error, Result};
use crate::terminal::printable_line;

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
const FIRST_YEAR: i16 = 1970;
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%I:%M:%S%.f %p", "%H:%M", "%I:%M %p"];

/// A cell that holds a date and a time.
pub(crate) struct DateCell {
    pub(crate) line: u64,
    pub(crate) text: String,
}

impl DateCell {
    fn error(&self, problem: &str) -> Error {
        let text = printable_line(&self.text);
        Error::malformed(format!("line {}: `{text}` {problem}", self.line))
    }
}

/// A date alone. `None` if it is none, or if its spelling fits two days.
pub(crate) fn unambiguous_day(text: &str) -> Option<Date> {
    if let Ok(day) = text.parse() {
        return Some(day);
    }
    let readings = DATES
        .iter()
        .filter_map(|format| Date::strptime(format, text).ok());
    // A year of two digits also fits a format for four, as one of the first century.
    let mut readings = readings.filter(|day| day.year() >= FIRST_YEAR);
    let first = readings.next()?;
    readings.all(|other| other == first).then_some(first)
}

fn in_utc(time: DateTime) -> Option<Timestamp> {
    Offset::UTC.to_timestamp(time).ok()
}

/// Reads `text` with one of [`DATES`], or with none as ISO 8601, with or without an offset.
fn parse(text: &str, date_format: Option<&str>) -> Option<Timestamp> {
    let Some(date_format) = date_format else {
        return text.parse().ok().or_else(|| in_utc(text.parse().ok()?));
    };
    CLOCKS.iter().find_map(|clock| {
        let parsed = strtime::parse(format!("{date_format} {clock}"), text).ok()?;
        in_utc(parsed.to_datetime().ok()?)
    })
}

/// Seconds from the first cell to each. One spelling must fit them all, and where two do, they must agree.
pub(crate) fn seconds_since_first(cells: &[DateCell]) -> Result<Vec<f64>> {
    let mut readings: Vec<Vec<f64>> = Vec::new();
    let mut most_cells_read = 0;
    for date_format in [None].into_iter().chain(DATES.map(Some)) {
        let read = |cell: &DateCell| parse(&cell.text, date_format);
        let times: Vec<Timestamp> = cells.iter().map_while(read).collect();
        most_cells_read = most_cells_read.max(times.len());
        if times.len() == cells.len() {
            let since_first = |time: &Timestamp| time.duration_since(times[0]).as_secs_f64();
            readings.push(times.iter().map(since_first).collect());
        }
    }
    let Some(reading) = readings.pop() else {
        return Err(cells[most_cells_read].error(
            "is not a time like those before it; write seconds, or a date as 2024-05-31 18:15:46.5",
        ));
    };
    for other in &readings {
        if let Some(index) = other.iter().zip(&reading).position(|(a, b)| a != b) {
            let problem = "may give the day or the month first; write dates as 2024-05-31";
            return Err(cells[index].error(problem));
        }
    }
    Ok(reading)
}

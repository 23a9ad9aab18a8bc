//! Recorded traffic. A file's format is recognised from its content.
//!
//! To add a format: if it is a table with a time and two lengths, add its column names and its unit of time to `csv.rs`.
//! Otherwise give it a file here with a `read` function, and in [`parse`] a case that tells it from the others.

mod csv;
mod mooncake;

use std::path::Path;

use super::request::UnsentRequest;
use crate::error::{Error, Result};
use crate::input::{MAX_DATA_MIB, read_text};
use crate::scenario::MAX_REQUESTS;

/// The requests in order of time, the first at zero. There is at least one.
pub(super) fn read(path: &Path) -> Result<Vec<UnsentRequest>> {
    let mut requests = parse(&read_text(path, MAX_DATA_MIB)?)?;
    if requests.is_empty() {
        return Err(Error::malformed("it has no requests; add a row"));
    }
    if requests.len() as u64 > MAX_REQUESTS {
        let problem = format!("it has over {MAX_REQUESTS} requests; split it");
        return Err(Error::malformed(problem));
    }
    requests.sort_by(|a, b| a.due_s.total_cmp(&b.due_s));
    let first_due_s = requests[0].due_s;
    for request in &mut requests {
        request.due_s -= first_due_s;
    }
    Ok(requests)
}

/// The requests in any order, and from any origin of time.
fn parse(text: &str) -> Result<Vec<UnsentRequest>> {
    match text.trim_start().chars().next() {
        Some('{') => mooncake::read_lines(text),
        Some('[') => mooncake::read_array(text),
        _ => csv::read(text),
    }
}

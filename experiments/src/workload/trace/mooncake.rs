//! Mooncake's traces: a JSON object for each request.

use serde::Deserialize;
use serde_json::{Map, Value};
use twinfer_scheduler::SharedPrefix;

use crate::error::{Error, Result};
use crate::input::typed;
use crate::workload::request::UnsentRequest;

/// Tokens behind each of the `hash_ids`.
const BLOCK_TOKENS: u32 = 512;
/// Up to here a float holds every whole number exactly.
const MAX_EXACT_INTEGER: f64 = 1e15;

#[derive(Deserialize)]
struct Entry {
    /// Milliseconds.
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Option<Vec<u64>>,
    priority: Option<i32>,
}

/// One object to a line.
pub(super) fn read_lines(text: &str) -> Result<Vec<UnsentRequest>> {
    let mut requests = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        if line.trim().is_empty() {
            continue;
        }
        let object = serde_json::from_str(line).map_err(|error| {
            Error::malformed(format!(
                "not a whole JSON object (column {})",
                error.column()
            ))
        });
        let request = object.and_then(to_request);
        requests.push(request.map_err(|error| broken("line", number, &error))?);
    }
    Ok(requests)
}

/// One array of all the objects.
pub(super) fn read_array(text: &str) -> Result<Vec<UnsentRequest>> {
    let objects: Vec<Map<String, Value>> = serde_json::from_str(text).map_err(Error::malformed)?;
    let read =
        |(object, number)| to_request(object).map_err(|error| broken("entry", number, &error));
    objects.into_iter().zip(1..).map(read).collect()
}

fn broken(place: &str, number: u64, cause: &Error) -> Error {
    Error::malformed(format!(
        "{place} {number}: {cause}; correct or remove the {place}"
    ))
}

fn to_request(object: Map<String, Value>) -> Result<UnsentRequest> {
    let fields = object
        .into_iter()
        .map(|(key, value)| (key.to_lowercase(), whole_if_possible(value)));
    let entry: Entry = typed("", Value::from_iter(fields))?;
    let prefix = |ids: Vec<u64>| SharedPrefix::new(ids.into(), BLOCK_TOKENS, entry.input_length);
    Ok(UnsentRequest {
        due_s: entry.timestamp / 1e3,
        input_len: entry.input_length,
        output_len: entry.output_length,
        priority: entry.priority.unwrap_or(0),
        prefix: entry.hash_ids.map(prefix),
        images: None,
    })
}

/// Data frames write whole numbers with a point.
fn whole_if_possible(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER => {
            (number as i64).into()
        }
        _ => value,
    }
}

//! Traces with a JSON object for each request: those of Mooncake, Bailian and AIPerf.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::limits::check_row;
use super::rows::{Dialect, FileRows, Link, Place, UnitOfTimes};
use crate::error::{Error, ErrorKind, Locate, Result};
use crate::input::{count_lines, typed};
use crate::scenario::TimeUnit;
use crate::workload::request::{Details, MAX_SPAN_S, UnsentRequest};

/// Up to here a float holds every whole number exactly.
const MAX_EXACT_INTEGER: f64 = 1e15;

#[derive(Deserialize)]
struct Entry {
    timestamp: Option<f64>,
    input_length: u32,
    output_length: u32,
    hash_ids: Option<Vec<u64>>,
    priority: Option<i32>,
    #[serde(alias = "tenant")]
    class: Option<Value>,
    #[serde(alias = "conversation", alias = "conversation_id", alias = "conv_id")]
    session_id: Option<Value>,
    /// AIPerf's think time, in milliseconds.
    #[serde(alias = "think_time_ms")]
    delay: Option<f64>,
    think_time_s: Option<f64>,
    timeout_s: Option<f64>,
    max_tokens: Option<u32>,
    predicted_output_len: Option<u32>,
    /// In spite of its name, it is one request's.
    chat_id: Option<Value>,
    parent_chat_id: Option<Value>,
    id: Option<Value>,
    #[serde(alias = "parent_id")]
    parent: Option<Value>,
    turn: Option<Value>,
}

/// One object to a line.
pub(super) fn read_lines(text: &str) -> Result<FileRows> {
    let mut rows = no_rows();
    for (line, number) in text.lines().zip(1..) {
        if line.trim().is_empty() {
            continue;
        }
        add(&mut rows, line, Place::Line(number))?;
    }
    Ok(rows)
}

/// One array of all the objects.
pub(super) fn read_array(text: &str) -> Result<FileRows> {
    let objects: Vec<&RawValue> = serde_json::from_str(text).map_err(Error::malformed)?;
    let mut rows = no_rows();
    let mut line = 1;
    let mut last_start = 0;
    for (object, number) in objects.into_iter().map(RawValue::get).zip(1..) {
        // Each object is a slice of the text.
        let start = object.as_ptr().addr() - text.as_ptr().addr();
        line += count_lines(&text[last_start..start]);
        last_start = start;
        add(&mut rows, object, Place::Entry { line, number })?;
    }
    Ok(rows)
}

/// Mooncake's, until a field says otherwise.
fn no_rows() -> FileRows {
    FileRows::new(UnitOfTimes::Certain(TimeUnit::Milliseconds), Dialect::Other)
}

fn add(rows: &mut FileRows, object: &str, place: Place) -> Result<()> {
    let entry = Entry::parse(object).map_err(|cause| broken(place, cause))?;
    let has_turn_or_parent = entry.turn.is_some() || entry.parent_chat_id.is_some();
    if entry.chat_id.is_some() && has_turn_or_parent {
        rows.unit = UnitOfTimes::Certain(TimeUnit::Seconds);
        rows.dialect = Dialect::Bailian;
    } else if entry.may_be_in_seconds() && rows.dialect != Dialect::Bailian {
        rows.unit = UnitOfTimes::Assumed(TimeUnit::Milliseconds);
    }

    let details = entry.details().map_err(|cause| broken(place, cause))?;
    let request = UnsentRequest {
        due_s: entry.timestamp.unwrap_or(f64::NAN),
        input_len: entry.input_length,
        output_len: entry.output_length,
        priority: entry.priority.unwrap_or(0),
        prefix: None,
        details: Some(Box::new(details)),
    };
    check_row(&request).at(place)?;
    let link = entry.link(place);
    rows.push(request, entry.hash_ids, link);
    Ok(())
}

fn broken(place: Place, cause: Error) -> Error {
    if let ErrorKind::Unsupported(_) = cause.kind() {
        return cause;
    }
    Error::malformed(format!("{place}: {cause}; correct or remove it"))
}

impl Entry {
    fn parse(text: &str) -> Result<Self> {
        let object: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
            let column = error.column();
            Error::malformed(format!("not a whole JSON object (column {column})"))
        })?;
        if object.contains_key("conversations") {
            return Err(Error::unsupported(
                "it is a ShareGPT file, which has no times; give it as workload.dataset",
            ));
        }
        let fields = object
            .into_iter()
            .map(|(key, value)| (key.to_lowercase(), whole_if_possible(value)));
        let fields = Value::from_iter(fields);
        // Keeping track of the field is slow, so it is done only for an error's message.
        let entry = Entry::deserialize(&fields).or_else(|_| typed("", &fields))?;
        // Only a row of a conversation can do without a time.
        if entry.timestamp.is_none() && name(entry.session_id.as_ref()).is_none() {
            return Err(Error::malformed("missing field `timestamp`"));
        }
        Ok(entry)
    }

    /// Mooncake's own rows have whole milliseconds, and none of Bailian's fields.
    fn may_be_in_seconds(&self) -> bool {
        let has_fraction = self.timestamp.is_some_and(|time| time.fract() != 0.0);
        has_fraction || self.chat_id.is_some() || self.parent_chat_id.is_some()
    }

    fn details(&self) -> Result<Details> {
        let think_time_s = self.think_time_s.or(self.delay.map(|ms| ms / 1e3));
        for (what, seconds) in [("think time", think_time_s), ("timeout", self.timeout_s)] {
            if seconds.is_some_and(|seconds| !(0.0..=MAX_SPAN_S).contains(&seconds)) {
                return Err(Error::malformed(format!(
                    "its {what} is below 0 or over ten years"
                )));
            }
        }
        Ok(Details {
            class: name(self.class.as_ref()).map(Arc::from),
            think_time_s,
            timeout_s: self.timeout_s,
            max_tokens: self.max_tokens,
            predicted_output_len: self.predicted_output_len,
            ..Details::default()
        })
    }

    fn link(&self, place: Place) -> Option<Link> {
        let mut link = Link {
            place,
            id: name(self.chat_id.as_ref().or(self.id.as_ref())),
            parent: name(self.parent_chat_id.as_ref().or(self.parent.as_ref())),
            conversation: name(self.session_id.as_ref()),
            turn: self.turn.as_ref().and_then(Value::as_i64),
        };
        // With no parent beside it, a `chat_id` that repeats can only be a conversation's.
        if self.parent_chat_id.is_none() {
            link.conversation = link.conversation.or(name(self.chat_id.as_ref()));
        }
        (link.id.is_some() || link.parent.is_some() || link.conversation.is_some()).then_some(link)
    }
}

/// Names may be numbers or text.
fn name(value: Option<&Value>) -> Option<String> {
    match value? {
        Value::String(text) if text.trim().is_empty() => None,
        Value::String(text) => Some(text.trim().into()),
        value => Some(value.to_string()),
    }
}

/// Data frames write whole numbers with a point.
fn whole_if_possible(value: Value) -> Value {
    if let Value::Array(items) = &value
        && items.iter().any(Value::is_f64)
    {
        return items.iter().cloned().map(whole_if_possible).collect();
    }
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER => {
            (number as i64).into()
        }
        _ => value,
    }
}

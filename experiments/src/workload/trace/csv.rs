//! Traces as tables: those of Azure, BurstGPT, Vidur and twinfer itself, and the JSON ones saved as tables.

use std::collections::HashMap;
use std::sync::Arc;

use twinfer_scheduler::SharedPrefix;

use super::cells::{parse_images, parse_prefix};
use super::limits::check_row;
use super::rows::{Dialect, FileRows, Link, Place, UnitOfTimes};
use crate::error::{Locate, Result};
use crate::input::{
    CsvRow, CsvTable, DateCell, plain_name, seconds_since_first, without_formula_guard,
};
use crate::scenario::{ALLOWED_TOKENS, TimeUnit};
use crate::workload::request::{Details, MAX_SPAN_S, UnsentRequest};

// The names that each column may have. Letter case, spaces and punctuation do not count.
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
const CLASS: &[&str] = &["class", "tenant"];
const CONVERSATION: &[&str] = &["conversation", "conversation_id", "conv_id", "session_id"];
const ID: &[&str] = &["id", "request_id"];
const PARENT: &[&str] = &["parent", "parent_id", "parent_chat_id"];

struct Columns {
    time: usize,
    input: usize,
    output: usize,
    /// What a run's request asked for, where `output` is what it got.
    requested_output: Option<usize>,
    priority: Option<usize>,
    prefix_group: Option<usize>,
    prefix_len: Option<usize>,
    hash_ids: Option<usize>,
    class: Option<usize>,
    conversation: Option<usize>,
    turn: Option<usize>,
    id: Option<usize>,
    parent: Option<usize>,
    think_time_s: Option<usize>,
    think_time_ms: Option<usize>,
    max_tokens: Option<usize>,
    predicted_output_len: Option<usize>,
    timeout_s: Option<usize>,
    prefix_pieces: Option<usize>,
    image_places: Option<usize>,
}

pub(super) fn read(text: &str) -> Result<FileRows> {
    let table = CsvTable::new(text, &[TIME, INPUT, OUTPUT])?;
    let dialect = dialect(&table)?;
    let columns = Columns::find(&table)?;
    let mut rows = FileRows::new(columns.unit(&table, dialect), dialect);

    let mut has_dates = None;
    let mut dates = Vec::new();
    let mut group_numbers = HashMap::new();
    let own_ids = match dialect {
        Dialect::OwnRun => table.find(&["id"])?,
        _ => None,
    };
    table.rows(|row| {
        // A spreadsheet's row of totals has its label there, and would else pass for a request.
        optional_integer::<u64>(row, own_ids)?;
        let time = row.text(columns.time);
        // The first row decides. Dates are read afterwards, since one spelling must fit them all.
        let mut due_s = 0.0;
        if *has_dates.get_or_insert_with(|| time.contains(':')) {
            let text = time.into();
            dates.push(DateCell {
                line: row.line,
                text,
            });
        } else {
            due_s = row.number(columns.time)?;
        }
        let mut request = columns.request(row, &mut group_numbers)?;
        check_row(&request).at(Place::Line(row.line))?;
        // What a prefix names past the request's last token would be hashed for nothing.
        let total_len = request.input_len + request.output_len;
        request.prefix = request.prefix.map(|prefix| prefix.first(total_len));
        rows.push(
            UnsentRequest { due_s, ..request },
            columns.hash_ids(row)?,
            columns.link(row)?,
        );
        Ok(())
    })?;

    if !dates.is_empty() {
        rows.unit = UnitOfTimes::Dates;
        let seconds = seconds_since_first(&dates).at(table.name(columns.time))?;
        for (request, due_s) in rows.requests.iter_mut().zip(seconds) {
            request.due_s = due_s;
        }
    }
    Ok(rows)
}

fn dialect(table: &CsvTable) -> Result<Dialect> {
    let has = |name: &str| table.find(&[name]).map(|column| column.is_some());
    Ok(
        if has("ending")? && has("preemptions")? && has("arrival_s")? {
            Dialect::OwnRun
        } else if has("chat_id")?
            && has("input_length")?
            && (has("turn")? || has("parent_chat_id")?)
        {
            Dialect::Bailian
        } else {
            Dialect::Other
        },
    )
}

fn optional_integer<T: TryFrom<i64>>(row: &CsvRow, column: Option<usize>) -> Result<Option<T>> {
    row.filled(column)
        .map(|column| row.integer(column))
        .transpose()
}

fn token_count(row: &CsvRow, column: usize) -> Result<u32> {
    let [_, max] = ALLOWED_TOKENS;
    if row.number(column).is_ok_and(|tokens| tokens > max.into()) {
        let problem = format!("is over the limit of {max} tokens; correct or remove the row");
        return Err(row.error(column, &problem));
    }
    row.integer(column)
}

/// The column's unit is `1 / per_second` seconds.
fn optional_seconds(row: &CsvRow, column: Option<usize>, per_second: f64) -> Result<Option<f64>> {
    let Some(column) = row.filled(column) else {
        return Ok(None);
    };
    let seconds = row.number(column)? / per_second;
    if !(0.0..=MAX_SPAN_S).contains(&seconds) {
        return Err(row.error(
            column,
            "is below 0 or over ten years; correct or remove the row",
        ));
    }
    Ok(Some(seconds))
}

/// Data frames write whole numbers with a point.
fn optional_name(row: &CsvRow, column: Option<usize>) -> Option<String> {
    let text = row.text(row.filled(column)?);
    let whole = text
        .strip_suffix(".0")
        .filter(|digits| digits.parse::<i64>().is_ok());
    Some(whole.unwrap_or(text).into())
}

impl Columns {
    fn find(table: &CsvTable) -> Result<Self> {
        let parent = table.find(PARENT)?;
        let chat_id = table.find(&["chat_id"])?;
        let mut id = None;
        let mut conversation = table.find(CONVERSATION)?;
        if parent.is_some() {
            id = if table.find(&["parent_chat_id"])?.is_some() && chat_id.is_some() {
                chat_id
            } else {
                table.find(ID)?
            };
        } else {
            conversation = conversation.or(chat_id);
        }
        Ok(Self {
            time: table.column(TIME)?,
            input: table.column(INPUT)?,
            output: table.column(OUTPUT)?,
            requested_output: table.find(&["requested_output_len"])?,
            priority: table.find(&["priority"])?,
            prefix_group: table.find(&["prefix_group"])?,
            prefix_len: table.find(&["prefix_len"])?,
            hash_ids: table.find(&["hash_ids"])?,
            class: table.find(CLASS)?,
            conversation,
            turn: table.find(&["turn"])?,
            id,
            parent,
            think_time_s: table.find(&["think_time_s"])?,
            think_time_ms: table.find(&["think_time_ms"])?,
            max_tokens: table.find(&["max_tokens"])?,
            predicted_output_len: table.find(&["predicted_output_len"])?,
            timeout_s: table.find(&["timeout_s"])?,
            prefix_pieces: table.find(&["prefix_pieces"])?,
            image_places: table.find(&["image_places"])?,
        })
    }

    fn unit(&self, table: &CsvTable, dialect: Dialect) -> UnitOfTimes {
        let time = plain_name(table.name(self.time));
        let input = plain_name(table.name(self.input));
        match (time.as_str(), input.as_str()) {
            ("arrivalms" | "timestampms", _) => UnitOfTimes::Certain(TimeUnit::Milliseconds),
            // Mooncake's.
            ("timestamp", "inputlength") if dialect != Dialect::Bailian => {
                UnitOfTimes::Certain(TimeUnit::Milliseconds)
            }
            // Bailian's and BurstGPT's, and then Vidur's.
            ("timestamp", "inputlength" | "requesttokens")
            | ("arrivedat" | "arrivals" | "timestamps", _) => {
                UnitOfTimes::Certain(TimeUnit::Seconds)
            }
            _ => UnitOfTimes::Assumed(TimeUnit::Seconds),
        }
    }

    /// All of a request but its time. `group_numbers` numbers the prefix groups as they first appear.
    fn request(
        &self,
        row: &CsvRow,
        group_numbers: &mut HashMap<String, u64>,
    ) -> Result<UnsentRequest> {
        let input_len = token_count(row, self.input)?;
        let output = row.filled(self.requested_output).unwrap_or(self.output);
        Ok(UnsentRequest {
            due_s: 0.0,
            input_len,
            output_len: token_count(row, output)?,
            priority: optional_integer(row, self.priority)?.unwrap_or(0),
            prefix: self.prefix(row, input_len, group_numbers)?,
            details: Some(Box::new(self.details(row, input_len)?)),
        })
    }

    fn prefix(
        &self,
        row: &CsvRow,
        input_len: u32,
        group_numbers: &mut HashMap<String, u64>,
    ) -> Result<Option<SharedPrefix>> {
        if let Some(column) = row.filled(self.prefix_pieces) {
            let malformed =
                || row.error(column, "is not a list of TOKENS@PIECE; correct or empty it");
            return parse_prefix(row.text(column))
                .ok_or_else(malformed)
                .map(Some);
        }
        let shared_len = match row.filled(self.prefix_len) {
            Some(column) => token_count(row, column)?,
            None => input_len,
        };
        match row.filled(self.prefix_group) {
            Some(column) if shared_len > 0 => {
                let unused_number = group_numbers.len() as u64;
                let group = group_numbers.entry(row.text(column).into());
                let pieces = [*group.or_insert(unused_number)].into();
                Ok(Some(SharedPrefix::new(pieces, shared_len, input_len)))
            }
            _ => Ok(None),
        }
    }

    fn details(&self, row: &CsvRow, input_len: u32) -> Result<Details> {
        let mut images = None;
        if let Some(column) = row.filled(self.image_places) {
            let malformed = || {
                row.error(
                    column,
                    "is not a list of images within the prompt; correct or empty it",
                )
            };
            images = Some(Arc::new(
                parse_images(row.text(column), input_len).ok_or_else(malformed)?,
            ));
        }
        Ok(Details {
            images,
            class: row
                .filled(self.class)
                .map(|column| without_formula_guard(row.text(column)).into()),
            max_tokens: optional_integer(row, self.max_tokens)?,
            predicted_output_len: optional_integer(row, self.predicted_output_len)?,
            timeout_s: optional_seconds(row, self.timeout_s, 1.0)?,
            think_time_s: optional_seconds(row, self.think_time_s, 1.0)?.or(optional_seconds(
                row,
                self.think_time_ms,
                1e3,
            )?),
            bookmark: None,
        })
    }

    fn hash_ids(&self, row: &CsvRow) -> Result<Option<Vec<u64>>> {
        let Some(column) = row.filled(self.hash_ids) else {
            return Ok(None);
        };
        let words = row.text(column).split(['[', ']', ',', ';', ' ']);
        let ids: Result<Vec<u64>, _> = words
            .filter(|word| !word.is_empty())
            .map(str::parse)
            .collect();
        ids.map(Some).map_err(|_| {
            row.error(
                column,
                "is not a list of whole numbers; correct or empty it",
            )
        })
    }

    fn link(&self, row: &CsvRow) -> Result<Option<Link>> {
        if self.parent.is_none() && row.filled(self.conversation).is_none() {
            return Ok(None);
        }
        Ok(Some(Link {
            place: Place::Line(row.line),
            id: optional_name(row, self.id),
            parent: optional_name(row, self.parent),
            conversation: optional_name(row, self.conversation),
            turn: optional_integer(row, self.turn)?,
        }))
    }
}

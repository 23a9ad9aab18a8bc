//! Traces as tables: those of Azure, BurstGPT, Vidur and twinfer itself. They differ only in their columns' names.

use std::collections::HashMap;

use twinfer_scheduler::SharedPrefix;

use crate::error::{Locate, Result};
use crate::input::{CsvRow, CsvTable, DateCell, plain_name, seconds_since_first};
use crate::workload::request::UnsentRequest;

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

struct Columns {
    time: usize,
    input: usize,
    output: usize,
    priority: Option<usize>,
    prefix_group: Option<usize>,
    prefix_len: Option<usize>,
}

pub(super) fn read(text: &str) -> Result<Vec<UnsentRequest>> {
    let table = CsvTable::new(text, &[TIME, INPUT, OUTPUT])?;
    let columns = Columns::find(&table)?;
    let seconds_per_unit = columns.seconds_per_unit(&table);

    let mut has_dates = None;
    let mut dates = Vec::new();
    let mut group_numbers = HashMap::new();
    let mut requests = table.rows(|row| {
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
            due_s = row.number(columns.time)? * seconds_per_unit;
        }
        let request = columns.request(row, &mut group_numbers)?;
        Ok(UnsentRequest { due_s, ..request })
    })?;

    if !dates.is_empty() {
        let seconds = seconds_since_first(&dates).at(table.name(columns.time))?;
        for (request, due_s) in requests.iter_mut().zip(seconds) {
            request.due_s = due_s;
        }
    }
    Ok(requests)
}

impl Columns {
    fn find(table: &CsvTable) -> Result<Self> {
        Ok(Self {
            time: table.column(TIME)?,
            input: table.column(INPUT)?,
            output: table.column(OUTPUT)?,
            priority: table.find(&["priority"])?,
            prefix_group: table.find(&["prefix_group"])?,
            prefix_len: table.find(&["prefix_len"])?,
        })
    }

    fn seconds_per_unit(&self, table: &CsvTable) -> f64 {
        let time = plain_name(table.name(self.time));
        let input = plain_name(table.name(self.input));
        // A Mooncake trace keeps its milliseconds when it is saved as a table.
        let is_mooncake = time == "timestamp" && input == "inputlength";
        if time.ends_with("ms") || is_mooncake {
            1e-3
        } else {
            1.0
        }
    }

    /// All of a request but its time. `group_numbers` numbers the prefix groups as they first appear.
    fn request(
        &self,
        row: &CsvRow,
        group_numbers: &mut HashMap<String, u64>,
    ) -> Result<UnsentRequest> {
        let input_len = row.integer(self.input)?;
        let mut request = UnsentRequest {
            input_len,
            output_len: row.integer(self.output)?,
            ..UnsentRequest::default()
        };
        if let Some(column) = row.filled(self.priority) {
            request.priority = row.integer(column)?;
        }
        let shared_len = match row.filled(self.prefix_len) {
            Some(column) => row.integer(column)?,
            None => input_len,
        };
        if let Some(column) = row.filled(self.prefix_group)
            && shared_len > 0
        {
            let unused_number = group_numbers.len() as u64;
            let group = group_numbers.entry(row.text(column).into());
            let pieces = [*group.or_insert(unused_number)].into();
            request.prefix = Some(SharedPrefix::new(pieces, shared_len, input_len));
        }
        Ok(request)
    }
}

//! CSV tables as spreadsheets and people save them.

use std::collections::HashMap;

use csv::{ReaderBuilder, StringRecord, Trim};

use super::quotes::long_cells;
use crate::error::{Error, Result};
use crate::terminal::printable_line;

/// How far down a header is looked for.
const MAX_TITLE_LINES: usize = 100;
const DELIMITERS: [u8; 4] = *b",;\t|";
const LINE_ENDS: [char; 2] = ['\r', '\n'];

/// A column's name without letter case, spaces or punctuation.
pub(crate) fn plain_name(name: &str) -> String {
    name.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|letter| letter.to_ascii_lowercase())
        .collect()
}

/// Text as a cell that no spreadsheet takes for a formula.
pub(crate) fn with_formula_guard(text: &str) -> String {
    if looks_like_a_formula(text) {
        format!("'{text}")
    } else {
        text.into()
    }
}

/// The text that [`with_formula_guard`] was given.
pub(crate) fn without_formula_guard(cell: &str) -> &str {
    match cell.strip_prefix('\'') {
        Some(text) if looks_like_a_formula(text) => text,
        _ => cell,
    }
}

fn looks_like_a_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err()
}

/// A table under its header.
pub(crate) struct CsvTable<'a> {
    names: Vec<String>,
    /// By [`plain_name`].
    columns_by_name: HashMap<String, Vec<usize>>,
    /// Those that every row fills in.
    needed_columns: Vec<usize>,
    /// The lines above the header.
    title: &'a str,
    /// It begins with the header's line end.
    body: &'a str,
    header_line: u64,
    delimiter: u8,
}

/// One row of a [`CsvTable`]. Its errors name the line and the column.
#[derive(Clone)]
pub(crate) struct CsvRow<'a> {
    pub(crate) table: &'a CsvTable<'a>,
    /// The line on which it begins.
    pub(crate) line: u64,
    cells: StringRecord,
}

fn reader(delimiter: u8) -> ReaderBuilder {
    let mut reader = ReaderBuilder::new();
    reader
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All);
    reader
}

/// The cells of one line by itself. In a line that leaves a quote open, quotes count as plain text.
fn cells_of_line(line: &str, delimiter: u8) -> StringRecord {
    let mut reader = reader(delimiter);
    reader.quoting(long_cells(line, delimiter).is_empty());
    let cells = reader.from_reader(line.as_bytes()).records().next();
    cells.and_then(Result::ok).unwrap_or_default()
}

/// The lines that end in `text`, with LF, CRLF or CR.
pub(crate) fn count_lines(text: &str) -> u64 {
    let ends = text.matches(LINE_ENDS).count() - text.matches("\r\n").count();
    ends as u64
}

impl<'a> CsvTable<'a> {
    /// Finds the header: the first line that has, for each of `needed`, a column under one of its names.
    pub(crate) fn new(text: &'a str, needed: &[&[&str]]) -> Result<Self> {
        let mut fewest_missing = needed.to_vec();
        let mut line_start = 0;
        // A CRLF splits into two pieces.
        for line in text.split_inclusive(LINE_ENDS).take(2 * MAX_TITLE_LINES) {
            for delimiter in DELIMITERS {
                let mut table = Self::under_header(line, delimiter);
                let mut missing = needed.to_vec();
                missing.retain(|names| table.columns(names).is_empty());
                if missing.is_empty() {
                    table.title = &text[..line_start];
                    table.header_line = 1 + count_lines(table.title);
                    if !long_cells(line, delimiter).is_empty() {
                        return Err(open_quote(table.header_line));
                    }
                    table.body = &text[line_start + line.trim_end_matches(LINE_ENDS).len()..];
                    table.needed_columns =
                        needed.iter().map(|names| table.columns(names)[0]).collect();
                    return Ok(table);
                }
                if missing.len() < fewest_missing.len() {
                    fewest_missing = missing;
                }
            }
            line_start += line.len();
        }
        Err(no_header(&fewest_missing))
    }

    /// A table with no rows.
    fn under_header(line: &str, delimiter: u8) -> Self {
        let names = Vec::from_iter(cells_of_line(line, delimiter).iter().map(str::to_owned));
        let mut columns_by_name = HashMap::<String, Vec<usize>>::new();
        for (column, name) in names.iter().enumerate() {
            columns_by_name
                .entry(plain_name(name))
                .or_default()
                .push(column);
        }
        Self {
            names,
            columns_by_name,
            needed_columns: Vec::new(),
            title: "",
            body: "",
            header_line: 1,
            delimiter,
        }
    }

    fn columns(&self, names: &[&str]) -> Vec<usize> {
        let named = |name: &&str| self.columns_by_name.get(&plain_name(name));
        let mut columns = Vec::from_iter(names.iter().filter_map(named).flatten().copied());
        columns.sort_unstable();
        columns.dedup();
        columns
    }

    /// The one column that has any of these names, if there is one.
    pub(crate) fn find(&self, names: &[&str]) -> Result<Option<usize>> {
        match self.columns(names)[..] {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            [first, second, ..] => Err(Error::malformed(format!(
                "the columns `{}` and `{}` mean the same; remove one",
                self.names[first], self.names[second]
            ))),
        }
    }

    /// As [`CsvTable::find`], for a column that must be there.
    pub(crate) fn column(&self, names: &[&str]) -> Result<usize> {
        let missing = || Error::malformed(format!("there is no column `{}`; add it", names[0]));
        self.find(names)?.ok_or_else(missing)
    }

    pub(crate) fn name(&self, column: usize) -> &str {
        &self.names[column]
    }

    /// Reads each row that is not empty or the header over again.
    pub(crate) fn rows<T>(
        &'a self,
        mut read: impl FnMut(&CsvRow<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut reader = reader(self.delimiter).from_reader(self.body.as_bytes());
        let mut row = CsvRow {
            table: self,
            line: self.header_line,
            cells: StringRecord::new(),
        };
        let mut rows = Vec::new();
        let mut row_start = 0;
        let mut row_end = 0;
        while reader
            .read_record(&mut row.cells)
            .map_err(Error::malformed)?
        {
            // The reader passes over empty lines, so they are counted in the text.
            let read_to = reader.position().byte() as usize;
            let text = self.body[row_end..read_to].trim_start_matches(LINE_ENDS);
            let start = read_to - text.len();
            row.line += count_lines(&self.body[row_start..start]);
            row_start = start;
            row_end = read_to;
            self.check_quotes(text, row.line)?;

            let is_header = row.cells.iter().eq(self.names.iter().map(String::as_str));
            if is_header || row.cells.iter().all(str::is_empty) {
                continue;
            }
            if rows.is_empty() {
                self.check_title(text)?;
            }
            row.check_width()?;
            rows.push(read(&row)?);
        }
        Ok(rows)
    }

    /// In files that were joined, the first of which has no header or a misspelt one, rows would pass for a title.
    fn check_title(&self, first_row: &str) -> Result<()> {
        let is_row = self.is_row_like(first_row);
        let mut start = 0;
        for line in self.title.split_inclusive(LINE_ENDS) {
            if is_row(line) {
                return Err(Error::malformed(format!(
                    "line {} looks like a row, and is above the header in line {}; move it down, or remove it",
                    1 + count_lines(&self.title[..start]),
                    self.header_line
                )));
            }
            start += line.len();
        }
        Ok(())
    }

    /// A quoted cell may have line breaks, but a stray quote takes in the rows up to the next quote in just that way.
    fn check_quotes(&self, record: &str, first_line: u64) -> Result<()> {
        let cells = long_cells(record, self.delimiter);
        let line_at = |offset: usize| first_line + count_lines(&record[..offset]);
        if let Some(open) = cells.iter().find(|cell| !cell.is_closed) {
            return Err(open_quote(line_at(open.start)));
        }
        match cells.first() {
            Some(cell) if self.holds_several_rows(record) => Err(Error::malformed(format!(
                "line {}: a quote opens here, and the cell takes in lines that look like rows; \
                 remove the quote, or the cell's line breaks",
                line_at(cell.start)
            ))),
            _ => Ok(()),
        }
    }

    fn holds_several_rows(&self, record: &str) -> bool {
        let mut lines = record.split(LINE_ENDS).filter(|line| !line.is_empty());
        let first = lines.next().unwrap_or_default();
        lines.any(self.is_row_like(first))
    }

    /// A test of whether a line, by itself, has numbers in just those needed columns in which `row` has them.
    fn is_row_like(&self, row: &str) -> impl Fn(&str) -> bool {
        let numbers = self
            .numbers_in(row)
            .filter(|numbers| numbers.contains(&true));
        move |line| numbers.is_some() && self.numbers_in(line) == numbers
    }

    /// For each needed column, whether the line has a number or a date there. `None` if it is too short.
    fn numbers_in(&self, line: &str) -> Option<Vec<bool>> {
        let cells = cells_of_line(line, self.delimiter);
        let is_number = |&column: &usize| {
            let text = cells.get(column)?.trim_start_matches(['"', '-', '.']);
            Some(text.starts_with(|first: char| first.is_ascii_digit()))
        };
        self.needed_columns.iter().map(is_number).collect()
    }
}

fn open_quote(line: u64) -> Error {
    Error::malformed(format!(
        "line {line}: a quote opens here, and does not close at the end of its cell; remove it, or close it"
    ))
}

fn no_header(missing: &[&[&str]]) -> Error {
    let alternatives = |names: &&[&str]| format!("`{}`", names.join("` or `"));
    let missing: Vec<String> = missing.iter().map(alternatives).collect();
    Error::malformed(format!(
        "no header names the columns that are needed; add a column {}",
        missing.join(", and a column ")
    ))
}

/// Whether `text` is like `1,024`: one to three digits, the mark, and exactly three more.
fn may_group_thousands(text: &str, mark: char) -> bool {
    let Some((head, tail)) = text.split_once(mark) else {
        return false;
    };
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let head_fits = (1..=3).contains(&head.len()) && !head.starts_with('0');
    head_fits && tail.len() == 3 && is_digits(head) && is_digits(tail)
}

impl CsvRow<'_> {
    fn check_width(&self) -> Result<()> {
        let width = self.table.names.len();
        if self.cells.iter().skip(width).all(str::is_empty) {
            return Ok(());
        }
        Err(Error::malformed(format!(
            "line {} has {} cells, and the header {width}; put quotes around cells that hold a `{}`",
            self.line,
            self.cells.len(),
            char::from(self.table.delimiter)
        )))
    }

    pub(crate) fn text(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    /// The column, if the table has it and this row fills it in.
    pub(crate) fn filled(&self, column: Option<usize>) -> Option<usize> {
        column.filter(|&column| !self.text(column).is_empty())
    }

    pub(crate) fn error(&self, column: usize, problem: &str) -> Error {
        let name = printable_line(self.table.name(column));
        let text = printable_line(self.text(column));
        Error::malformed(format!("line {}: {name} `{text}` {problem}", self.line))
    }

    /// A number with a decimal point or comma. A comma before exactly three digits may also group thousands, so it
    /// counts as decimal only where semicolons part the cells.
    pub(crate) fn number(&self, column: usize) -> Result<f64> {
        let text = self.text(column);
        if may_group_thousands(text, ',') && self.table.delimiter != b';' {
            let problem =
                "has a comma that may group thousands or mark decimals; write it without one";
            return Err(self.error(column, problem));
        }
        match text.parse().or_else(|_| text.replace(',', ".").parse()) {
            Ok(number) if f64::is_finite(number) => Ok(number),
            _ => Err(self.error(column, "is not a number; correct or remove the row")),
        }
    }

    pub(crate) fn integer<T: TryFrom<i64>>(&self, column: usize) -> Result<T> {
        let text = self.text(column);
        if may_group_thousands(text, ',') || may_group_thousands(text, '.') {
            let problem = "may have a thousands separator or decimals; write it with digits alone";
            return Err(self.error(column, problem));
        }
        let number = self.number(column)?;
        match T::try_from(number as i64) {
            Ok(whole) if number.fract() == 0.0 => Ok(whole),
            _ => Err(self.error(
                column,
                "is not a whole number in range; correct or remove the row",
            )),
        }
    }
}

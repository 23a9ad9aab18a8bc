//! Tables as spreadsheets and people save them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

/// How far down a header is looked for.
const TITLE_LINES: usize = 100;

/// A column's name without letter case, spaces or punctuation.
pub(crate) fn plain_name(name: &str) -> String {
    name.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|letter| letter.to_ascii_lowercase())
        .collect()
}

/// A table under its header.
pub(crate) struct Sheet<'a> {
    names: Vec<String>,
    body: &'a str,
    header_line: u64,
    delimiter: u8,
}

/// One row of a [`Sheet`]. Its errors name the line and the column.
pub(crate) struct Row<'a> {
    sheet: &'a Sheet<'a>,
    cells: &'a StringRecord,
    pub(crate) line: u64,
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes())
}

impl<'a> Sheet<'a> {
    /// Finds the header: the first line that has, for each of `needed`, a column under one of its names.
    pub(crate) fn new(text: &'a str, needed: &[&[&str]]) -> Result<Self> {
        let (mut offset, mut nearest) = (0, needed.to_vec());
        for line in text.split_inclusive(['\n', '\r']).take(2 * TITLE_LINES) {
            offset += line.len();
            for delimiter in *b",;\t|" {
                let cells = reader(line, delimiter)
                    .records()
                    .next()
                    .and_then(Result::ok)
                    .unwrap_or_default();
                let names: Vec<String> = cells.iter().map(str::to_owned).collect();
                let header_line = text[..offset].matches('\n').count() as u64;
                let sheet = Self {
                    names,
                    body: &text[offset..],
                    header_line,
                    delimiter,
                };
                let missing: Vec<_> = needed
                    .iter()
                    .copied()
                    .filter(|names| sheet.columns(names).next().is_none())
                    .collect();
                if missing.is_empty() {
                    return Ok(sheet);
                } else if missing.len() < nearest.len() {
                    nearest = missing;
                }
            }
        }
        let missing: Vec<String> = nearest
            .iter()
            .map(|names| format!("`{}`", names.join("` or `")))
            .collect();
        bail!(
            "no header names the columns that are needed; add a column {}",
            missing.join(", and a column ")
        )
    }

    fn columns(&self, names: &[&str]) -> impl Iterator<Item = usize> {
        let names: Vec<String> = names.iter().map(|name| plain_name(name)).collect();
        (0..self.names.len())
            .filter(move |&column| names.contains(&plain_name(&self.names[column])))
    }

    /// The one column that has any of these names.
    pub(crate) fn find(&self, names: &[&str]) -> Result<Option<usize>> {
        match self.columns(names).collect::<Vec<_>>()[..] {
            [a, b, ..] => bail!(
                "the columns `{}` and `{}` mean the same; remove one",
                self.names[a],
                self.names[b]
            ),
            ref found => Ok(found.first().copied()),
        }
    }

    pub(crate) fn column(&self, names: &[&str]) -> Result<usize> {
        self.find(names)?
            .with_context(|| format!("there is no column `{}`; add it", names[0]))
    }

    pub(crate) fn name(&self, column: usize) -> &str {
        &self.names[column]
    }

    /// Reads each row that is not empty or the header over again.
    pub(crate) fn rows<T>(&self, mut read: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>> {
        let (mut reader, mut cells, mut rows) = (
            reader(self.body, self.delimiter),
            StringRecord::new(),
            Vec::new(),
        );
        let (mut line, mut counted) = (self.header_line + 1, 0);
        while reader.read_record(&mut cells)? {
            let consumed = self.body[counted..reader.position().byte() as usize]
                .trim_end_matches(['\r', '\n']);
            (line, counted) = (
                line + consumed.matches('\n').count() as u64,
                counted + consumed.len(),
            );
            if cells.iter().all(str::is_empty)
                || cells.iter().eq(self.names.iter().map(String::as_str))
            {
                continue;
            }
            ensure!(
                cells.iter().skip(self.names.len()).all(str::is_empty),
                "line {line} has {} cells, and the header {}; put quotes around cells that hold a `{}`",
                cells.len(),
                self.names.len(),
                char::from(self.delimiter)
            );
            rows.push(read(&Row {
                sheet: self,
                cells: &cells,
                line,
            })?);
        }
        Ok(rows)
    }

    /// A number with a decimal point or comma. A comma before exactly three digits may also group thousands, so
    /// it counts as decimal only where semicolons part the cells.
    pub(crate) fn parse_number(&self, text: &str) -> Result<f64, &'static str> {
        if may_group_thousands(text, ',') && self.delimiter != b';' {
            return Err(
                "has a comma that may group thousands or mark decimals; write it without one",
            );
        }
        let number = text
            .parse()
            .or_else(|_| text.replace(',', ".").parse::<f64>());
        number
            .ok()
            .filter(|number| number.is_finite())
            .ok_or("is not a number; correct or remove the row")
    }
}

fn may_group_thousands(text: &str, mark: char) -> bool {
    let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    text.split_once(mark).is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len())
            && !head.starts_with('0')
            && tail.len() == 3
            && digits(head)
            && digits(tail)
    })
}

impl Row<'_> {
    pub(crate) fn text(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    /// The column, if the sheet has it and this row fills it in.
    pub(crate) fn filled(&self, column: Option<usize>) -> Option<usize> {
        column.filter(|&column| !self.text(column).is_empty())
    }

    pub(crate) fn error(&self, column: usize, problem: &str) -> anyhow::Error {
        anyhow!(
            "line {}: {} `{}` {problem}",
            self.line,
            self.sheet.name(column),
            self.text(column)
        )
    }

    pub(crate) fn number(&self, column: usize) -> Result<f64> {
        self.sheet
            .parse_number(self.text(column))
            .map_err(|problem| self.error(column, problem))
    }

    pub(crate) fn integer<T: TryFrom<i64>>(&self, column: usize) -> Result<T> {
        if [',', '.']
            .into_iter()
            .any(|mark| may_group_thousands(self.text(column), mark))
        {
            return Err(self.error(
                column,
                "may have a thousands separator or decimals; write it with digits alone",
            ));
        }
        let whole = Some(self.number(column)?).filter(|number| number.fract() == 0.0);
        let error = || {
            self.error(
                column,
                "is not a whole number in range; correct or remove the row",
            )
        };
        whole
            .and_then(|number| T::try_from(number as i64).ok())
            .ok_or_else(error)
    }
}

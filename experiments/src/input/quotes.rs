//! Quotes in a table's text. The `csv` crate takes any quote at the start of a cell to open it, and reports none that
//! is left open.

const QUOTE: u8 = b'"';

/// A cell that begins with a quote, and does not end on that line.
pub(super) struct LongCell {
    /// Where its quote opens.
    pub(super) start: usize,
    /// Whether a quote closes it, right before a delimiter or the end of a line.
    pub(super) is_closed: bool,
}

/// The cells of one record's text that go on past a line's end, or to the end of the text.
pub(super) fn long_cells(record: &str, delimiter: u8) -> Vec<LongCell> {
    let bytes = record.as_bytes();
    let ends_cell = |byte: &u8| [delimiter, b'\r', b'\n'].contains(byte);
    let mut cells = Vec::new();
    let mut searched = 0;
    while let Some(offset) = record[searched..].find('"') {
        let start = searched + offset;
        searched = start + 1;
        // Within a cell, a quote is a character like any other.
        if !bytes[..start].last().is_none_or(ends_cell) {
            continue;
        }
        let Some(end) = closing_quote(bytes, start) else {
            let is_closed = false;
            cells.push(LongCell { start, is_closed });
            break;
        };
        searched = end + 1;
        if record[start..end].contains(['\r', '\n']) {
            let mut after = bytes[searched..].iter().filter(|&&byte| byte != b' ');
            let is_closed = after.next().is_none_or(ends_cell);
            cells.push(LongCell { start, is_closed });
        }
    }
    cells
}

/// Two quotes together stand for one, and close nothing.
fn closing_quote(bytes: &[u8], opening: usize) -> Option<usize> {
    let mut at = opening + 1;
    loop {
        at += bytes[at..].iter().position(|&byte| byte == QUOTE)?;
        if bytes.get(at + 1) != Some(&QUOTE) {
            return Some(at);
        }
        at += 2;
    }
}

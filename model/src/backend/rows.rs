//! A call's activations as float32 on the host, whatever their format and layout.

use std::ops::Range;

use super::error::Result;
use super::interface::Backend;
use super::tensor::View;

/// Copies to and from a backend begin at a multiple of this many bytes.
const COPY_ALIGNMENT: usize = 4;

/// The first `rows` rows of `view`, one after the other. It waits for the backend's work.
pub fn read_rows(
    backend: &mut (impl Backend + ?Sized),
    view: View,
    rows: usize,
) -> Result<Vec<f32>> {
    let span = Span::read(backend, view, rows)?;
    let mut values = Vec::with_capacity(rows * view.width);
    for row in 0..rows {
        values.extend(view.dtype.decode(&span.bytes[span.place_of(row)]));
    }
    Ok(values)
}

/// Rounds `values` to the format of `view`, and makes them its first rows. What lies between the rows stays.
///
/// # Panics
/// Unless `values` are a whole number of rows.
pub fn write_rows(backend: &mut (impl Backend + ?Sized), view: View, values: &[f32]) -> Result<()> {
    assert!(
        values.len().is_multiple_of(view.width),
        "{} values are no whole number of rows of {}",
        values.len(),
        view.width
    );
    if values.is_empty() {
        return Ok(());
    }
    let mut span = Span::read(backend, view, values.len() / view.width)?;
    for (row, values) in values.chunks(view.width).enumerate() {
        let place = span.place_of(row);
        span.bytes[place].copy_from_slice(&view.dtype.encode(values));
    }
    backend.write_at(view.buffer, span.start, &span.bytes)
}

/// A copy of the part of a buffer that some rows lie in.
struct Span {
    view: View,
    /// The byte of the buffer at which it begins.
    start: usize,
    bytes: Vec<u8>,
}

impl Span {
    fn read(backend: &mut (impl Backend + ?Sized), view: View, rows: usize) -> Result<Self> {
        let first = bytes_of(view, 0).start;
        let start = first - first % COPY_ALIGNMENT;
        let mut bytes = Vec::new();
        if rows > 0 {
            bytes.resize(bytes_of(view, rows - 1).end - start, 0);
            backend.read(view.buffer, start, &mut bytes)?;
        }
        Ok(Self { view, start, bytes })
    }

    fn place_of(&self, row: usize) -> Range<usize> {
        let in_buffer = bytes_of(self.view, row);
        in_buffer.start - self.start..in_buffer.end - self.start
    }
}

fn bytes_of(view: View, row: usize) -> Range<usize> {
    let numbers = view.row(row);
    numbers.start * view.dtype.width()..numbers.end * view.dtype.width()
}

//! The `tojson` filter of transformers, which is Python's `json.dumps`.
//!
//! Jinja's own sorts the keys and escapes HTML. A model has seen its tools in Python's form, down to each space.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::invalid;
use super::python_values::float_text;

/// A template may take the indent from a request.
const MAX_INDENT: usize = 64;

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let is_true = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let indent = indent.or(option("indent")?).map(indent_text).transpose()?;
    let item_separator = if indent.is_some() { "," } else { ", " };
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given
            .try_into()
            .map_err(|_| invalid("tojson takes two separators"))?,
        None => [item_separator.into(), ": ".into()],
    };
    let formatter = PythonFormatter {
        ensure_ascii: is_true(ensure_ascii.or(option("ensure_ascii")?)),
        indent,
        separators,
        depth: 0,
        has_items: false,
    };
    let sort_keys = is_true(option("sort_keys")?);
    options.assert_all_used()?;

    if value.is_undefined() {
        return Err(invalid("tojson is given an undefined value"));
    }
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if sort_keys {
        json.sort_all_objects();
    }
    let mut text = Vec::new();
    let mut serializer = Serializer::with_formatter(&mut text, formatter);
    json.serialize(&mut serializer).map_err(invalid)?;
    String::from_utf8(text).map_err(invalid)
}

/// An indent is a text, or a number of spaces.
fn indent_text(indent: Value) -> Result<String, Error> {
    match indent.as_str() {
        Some(text) => Ok(text.into()),
        None => Ok(" ".repeat(usize::try_from(indent)?.min(MAX_INDENT))),
    }
}

struct PythonFormatter {
    ensure_ascii: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    depth: usize,
    /// Whether the list or object that is about to close has any.
    has_items: bool,
}

impl PythonFormatter {
    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.has_items = false;
        out.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if self.has_items {
            self.break_line(out)?;
        }
        self.has_items = true;
        out.write_all(bracket)
    }

    fn begin_item<W: Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        if !is_first {
            out.write_all(self.separators[0].as_bytes())?;
        }
        self.has_items = true;
        self.break_line(out)
    }

    fn break_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        match &self.indent {
            Some(indent) => write!(out, "\n{}", indent.repeat(self.depth)),
            None => Ok(()),
        }
    }
}

impl Formatter for PythonFormatter {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_item(out, first)
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_item(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.separators[1].as_bytes())
    }

    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(float_text(number).as_bytes())
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !self.ensure_ascii {
            return out.write_all(text.as_bytes());
        }
        for unit in text.encode_utf16() {
            match u8::try_from(unit) {
                Ok(printable @ b' '..=b'~') => out.write_all(&[printable])?,
                _ => write!(out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

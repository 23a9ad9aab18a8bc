//! A result's records as typed rows, for a data frame.

use indexmap::IndexSet;
use serde_json::{Map, Value};

/// One value of a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    /// The row has none.
    Empty,
    /// Yes or no.
    Flag(bool),
    /// A count or an id.
    Unsigned(u64),
    /// Any other whole number.
    Signed(i64),
    /// A measure.
    Float(f64),
    /// A name or a sentence.
    Text(String),
    /// A range, say.
    List(Vec<Cell>),
}

macro_rules! cells_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Cell {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

cells_from!(bool => Flag, u32 => Unsigned, u64 => Unsigned, i32 => Signed, f64 => Float, String => Text, &str => Text);

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Empty, Into::into)
    }
}

impl From<&Value> for Cell {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Empty,
            Value::Bool(flag) => Self::Flag(*flag),
            Value::Number(number) => match number.as_i64() {
                Some(whole) => Self::Signed(whole),
                None => number.as_f64().into(),
            },
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Into::into).collect()),
            Value::Object(_) => Self::Text(value.to_string()),
        }
    }
}

/// A table in which the cells of a column, but for empty ones, have one type.
pub struct Rows<'a> {
    /// Those of the columns.
    pub names: Vec<String>,
    /// Each has a cell for each name.
    pub rows: Box<dyn Iterator<Item = Vec<Cell>> + 'a>,
}

impl Rows<'_> {
    /// From cells of any types. Whole numbers among floats become floats, and any other mixture becomes text.
    pub(super) fn unified(names: Vec<String>, mut rows: Vec<Vec<Cell>>) -> Self {
        for column in 0..names.len() {
            unify(&mut Vec::from_iter(
                rows.iter_mut().map(|row| &mut row[column]),
            ));
        }
        let rows = Box::new(rows.into_iter());
        Self { names, rows }
    }

    /// A row for each JSON object, with a column for each dotted key.
    pub(super) fn of_objects(objects: &[Value]) -> Self {
        let objects: Vec<_> = objects.iter().map(flattened).collect();
        let names: IndexSet<&String> = objects.iter().flat_map(Map::keys).collect();
        let row = |object: &Map<String, Value>| {
            Vec::from_iter(names.iter().map(|&name| object.get(name).into()))
        };
        let rows = objects.iter().map(row).collect();
        Self::unified(names.into_iter().cloned().collect(), rows)
    }
}

fn unify(column: &mut [&mut Cell]) {
    let has = |is_kind: fn(&Cell) -> bool| column.iter().any(|cell| is_kind(cell));
    let has_floats = has(|cell| matches!(cell, Cell::Float(_)));
    let kinds = [
        has(|cell| matches!(cell, Cell::Flag(_))),
        has(|cell| matches!(cell, Cell::Signed(_) | Cell::Float(_))),
        has(|cell| matches!(cell, Cell::Text(_))),
    ];
    let is_mixed = kinds.iter().filter(|&&is_there| is_there).count() > 1;
    for cell in column {
        **cell = match **cell {
            Cell::Flag(flag) if is_mixed => Cell::Text(flag.to_string()),
            Cell::Signed(number) if is_mixed => Cell::Text(number.to_string()),
            Cell::Float(number) if is_mixed => Cell::Text(number.to_string()),
            Cell::Signed(number) if has_floats => Cell::Float(number as f64),
            _ => continue,
        };
    }
}

/// An object's values under dotted keys, such as `classes.chat.p99_ttft_ms`.
pub(super) fn flattened(object: &Value) -> Map<String, Value> {
    let mut flat = Map::new();
    for (key, value) in object.as_object().into_iter().flatten() {
        if value.is_object() {
            flat.extend(
                flattened(value)
                    .into_iter()
                    .map(|(inner, value)| (format!("{key}.{inner}"), value)),
            );
        } else if key != "format" {
            flat.insert(key.clone(), value.clone());
        }
    }
    flat
}

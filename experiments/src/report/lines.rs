//! Structs as the lines of a table, for a CSV file or for a data frame.

use std::io::{self, Write};

use serde::Serialize;

use super::rows::{Cell, Rows};
use crate::supervision::cancellation_point;

/// A struct whose fields are the columns of a table.
pub(super) trait Line: Serialize {
    const NAMES: &[&str];

    fn into_cells(self) -> Vec<Cell>;
}

/// Declares a [`Line`].
macro_rules! table_line {
    ($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Default, serde::Serialize)]
        struct $name {
            $($(#[$field_doc])* $field: $type,)*
        }

        impl $crate::report::lines::Line for $name {
            const NAMES: &[&str] = &[$(stringify!($field)),*];

            fn into_cells(self) -> Vec<$crate::report::rows::Cell> {
                vec![$(self.$field.into()),*]
            }
        }
    };
}

pub(super) use table_line;

pub(super) fn rows<'a, L: Line + 'a>(lines: impl Iterator<Item = L> + 'a) -> Rows<'a> {
    Rows {
        names: L::NAMES.iter().map(|&name| name.into()).collect(),
        rows: Box::new(lines.map(L::into_cells)),
    }
}

/// There is a header also when there are no lines.
pub(super) fn write_lines<L: Line>(
    lines: impl Iterator<Item = L>,
    file: &mut dyn Write,
) -> io::Result<()> {
    let mut csv = csv::WriterBuilder::new()
        .has_headers(false)
        .from_writer(file);
    csv.write_record(L::NAMES)?;
    for line in lines {
        cancellation_point();
        csv.serialize(line)?;
    }
    csv.flush()
}

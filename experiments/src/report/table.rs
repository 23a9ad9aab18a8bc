//! A table, for a terminal or a page.

use std::collections::HashSet;

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width, presets};
use html_escape::encode_text;

use crate::terminal::{printable_line, printable_lines};

/// The most characters in a line of a terminal's table.
const MAX_WIDTH: u16 = 120;
const MAX_UNBROKEN_WORD: usize = 24;
// To the left and the right of a cell.
const USUAL_PADDING: (u16, u16) = (1, 1);
const CLOSE_PADDING: (u16, u16) = (0, 1);

#[derive(Clone)]
pub(super) struct Table {
    header: Vec<String>,
    /// The first so many columns hold words, and the rest numbers.
    label_columns: usize,
    rows: Vec<Vec<String>>,
    /// Whether a terminal may do without the labels that no row needs to be told from the others.
    pub(super) has_spare_labels: bool,
}

impl Table {
    pub(super) fn new(
        header: &[impl AsRef<str>],
        label_columns: usize,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        // Cells are escaped before they are measured, so that the columns line up.
        let printable = |row: Vec<String>| row.iter().map(printable_line).collect();
        Self {
            header: header
                .iter()
                .map(|name| printable_lines(name.as_ref()))
                .collect(),
            label_columns,
            rows: rows.into_iter().map(printable).collect(),
            has_spare_labels: false,
        }
    }

    /// Leaves out the columns of numbers that no row fills in.
    pub(super) fn without_empty_columns(mut self) -> Self {
        for column in (self.label_columns..self.header.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.remove_column(column);
            }
        }
        self
    }

    /// A table that is too wide is set closer. Then it loses its spare labels, the last first, and the others
    /// wrap. If that is not enough, it is cut in two.
    pub(super) fn to_text(&self) -> String {
        let roomy = self.draw(USUAL_PADDING);
        if !is_too_wide(&roomy) {
            return roomy.to_string();
        }
        let mut table = self.clone();
        let mut left_out = Vec::new();
        for column in (1..self.label_columns).rev() {
            let is_spare = self.has_spare_labels && table.can_do_without(column);
            if is_spare && is_too_wide(&table.draw(CLOSE_PADDING)) {
                left_out.insert(0, table.remove_column(column));
            }
        }
        let mut drawn = table.draw(CLOSE_PADDING);
        drawn
            .set_content_arrangement(ContentArrangement::Dynamic)
            .set_width(MAX_WIDTH);
        let mut text = drawn.to_string();
        if is_too_wide(&drawn) && table.header.len() > table.label_columns + 1 {
            text = table.halves().map(|half| half.to_text()).join("\n");
        }
        if !left_out.is_empty() {
            text += &format!("\nThe rows also differ in {}.", left_out.join(", "));
        }
        text
    }

    /// Each has the labels, and half of the columns of numbers.
    fn halves(&self) -> [Self; 2] {
        let middle = usize::midpoint(self.label_columns, self.header.len() + 1);
        [middle..self.header.len(), self.label_columns..middle].map(|others| {
            let mut half = self.clone();
            for column in others.rev() {
                half.remove_column(column);
            }
            half
        })
    }

    /// It scrolls sideways on a narrow screen.
    pub(super) fn to_html(&self) -> String {
        let row = |tag: &str, cells: &[String]| {
            let cell = |(column, text): (usize, &String)| {
                let class = if column < self.label_columns {
                    ""
                } else {
                    r#" class="number""#
                };
                format!("<{tag}{class}>{}</{tag}>", encode_text(text))
            };
            format!(
                "<tr>{}</tr>\n",
                String::from_iter(cells.iter().enumerate().map(cell))
            )
        };
        let head = row("th", &self.header);
        let body: String = self.rows.iter().map(|cells| row("td", cells)).collect();
        format!(
            "<div class=\"scroll\"><table>\n<thead>{head}</thead>\n<tbody>\n{body}</tbody></table></div>\n"
        )
    }

    fn draw(&self, padding: (u16, u16)) -> comfy_table::Table {
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::UTF8_BORDERS_ONLY)
            .set_header(&self.header)
            .add_rows(&self.rows);
        for column in table.column_iter_mut() {
            let least = self.longest_word(column.index) + padding.0 + padding.1;
            column
                .set_padding(padding)
                .set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(least)));
        }
        for column in table.column_iter_mut().skip(self.label_columns) {
            column.set_cell_alignment(CellAlignment::Right);
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        table
    }

    /// A label wraps between its words, and within one only if that is very long.
    fn longest_word(&self, column: usize) -> u16 {
        let cells = self
            .rows
            .iter()
            .chain([&self.header])
            .filter_map(|row| row.get(column));
        let lengths = cells
            .flat_map(|cell| cell.split(' '))
            .map(|word| word.chars().count());
        lengths.max().unwrap_or(0).min(MAX_UNBROKEN_WORD) as u16
    }

    fn can_do_without(&self, column: usize) -> bool {
        let others = self
            .rows
            .iter()
            .map(|row| (&row[..column], &row[column + 1..self.label_columns]));
        others.collect::<HashSet<_>>().len() == self.rows.len()
    }

    /// Returns its name.
    fn remove_column(&mut self, column: usize) -> String {
        for row in &mut self.rows {
            row.remove(column);
        }
        if column < self.label_columns {
            self.label_columns -= 1;
        }
        self.header.remove(column)
    }
}

fn is_too_wide(table: &comfy_table::Table) -> bool {
    let top_border = table.lines().next().unwrap_or_default();
    top_border.chars().count() > MAX_WIDTH.into()
}

//! What a report says, in a form that both a terminal and a page can show.

use html_escape::encode_text;

use super::table::Table;
use crate::terminal::printable_line;

/// The names of facts are padded to this many characters.
const FACT_NAME_WIDTH: usize = 11;

#[derive(Clone)]
pub(super) enum Block {
    /// Only a page shows it.
    Heading(&'static str),
    /// Each with a short name.
    Facts(Vec<(&'static str, String)>),
    Sentence(String),
    Table(Table),
    Command(String),
}

impl From<String> for Block {
    fn from(sentence: String) -> Self {
        Self::Sentence(sentence)
    }
}

impl From<Table> for Block {
    fn from(table: Table) -> Self {
        Self::Table(table)
    }
}

pub(super) fn to_text(blocks: &[Block]) -> String {
    let mut lines = Vec::new();
    for block in blocks {
        match block {
            Block::Heading(_) => {}
            Block::Facts(facts) => {
                lines.extend(facts.iter().map(|(name, text)| {
                    format!("{name:<FACT_NAME_WIDTH$} {}", printable_line(text))
                }));
            }
            Block::Sentence(text) => lines.push(printable_line(text)),
            Block::Table(table) => lines.push(table.to_text()),
            Block::Command(line) => lines.push(format!("  {line}")),
        }
    }
    lines.join("\n")
}

/// Users' text is escaped.
pub(super) fn to_html(blocks: &[Block]) -> String {
    let fact = |(name, text): &(&str, String)| {
        format!("<tr><th>{name}</th><td>{}</td></tr>\n", encode_text(text))
    };
    let html = |block: &Block| match block {
        Block::Heading(text) => format!("<h2>{text}</h2>\n"),
        Block::Facts(facts) => format!(
            "<table class=\"facts\">\n{}</table>\n",
            String::from_iter(facts.iter().map(fact))
        ),
        Block::Sentence(text) => format!("<p>{}</p>\n", encode_text(text)),
        Block::Table(table) => table.to_html(),
        Block::Command(line) => format!("<code>{}</code>\n", encode_text(line)),
    };
    blocks.iter().map(html).collect()
}

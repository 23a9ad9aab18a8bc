//! Splits a script into statements and their words, which keep their quotes and variables.

use crate::error::{Error, Result};

/// Quotes and substitutions within each other, and likewise blocks.
pub(super) const MAX_NESTING: usize = 32;
/// Each is a statement by itself.
const LONE_KEYWORDS: [&str; 9] = [
    "if", "then", "elif", "else", "while", "until", "do", "{", "}",
];

/// How a statement follows the one before.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Connector {
    #[default]
    Always,
    /// `&&`
    IfItSucceeded,
    /// `||`
    IfItFailed,
}

#[derive(Clone, Default)]
pub(super) struct Statement {
    /// Without redirections. A function's definition begins with the word `function`.
    pub(super) words: Vec<String>,
    pub(super) connector: Connector,
    /// Where it begins, from 1.
    pub(super) line: usize,
    pub(super) comment: String,
}

struct Lexer<'a> {
    rest: &'a str,
    line: usize,
    statements: Vec<Statement>,
    current: Statement,
    /// The last statement that has ended on this line.
    ended_on_line: Option<usize>,
    /// The words that end the here-documents which follow this line.
    delimiters: Vec<String>,
}

pub(super) fn statements(script: &str) -> Result<Vec<Statement>> {
    let mut lexer = Lexer {
        rest: script,
        line: 1,
        statements: Vec::new(),
        current: Statement::default(),
        ended_on_line: None,
        delimiters: Vec::new(),
    };
    while !lexer.rest.is_empty() {
        lexer.step()?;
    }
    lexer.end_statement(Connector::Always);
    Ok(lexer.statements)
}

impl<'a> Lexer<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        self.line += taken.matches('\n').count();
        taken
    }

    fn skip(&mut self, text: &str) -> bool {
        let is_next = self.rest.starts_with(text);
        if is_next {
            self.take(text.len());
        }
        is_next
    }

    fn rest_of_line(&mut self) -> &'a str {
        self.take(self.rest.find('\n').unwrap_or(self.rest.len()))
    }

    fn step(&mut self) -> Result<()> {
        let next = self.rest.chars().next().unwrap_or_default();
        if self.skip("\\\n") {
        } else if self.skip("\n") {
            self.end_line();
        } else if next.is_whitespace() {
            self.take(next.len_utf8());
        } else if next == '#' {
            self.comment();
        } else if self.skip("&&") {
            self.end_statement(Connector::IfItSucceeded);
        } else if self.skip("||") {
            self.end_statement(Connector::IfItFailed);
        } else if self.current.words == ["for"] && self.rest.starts_with("((") {
            let header = self.take(piece_length(self.rest, 0).unwrap_or(self.rest.len()));
            self.push(header, self.line);
        } else if self.skip("()") {
            self.function_header();
        } else if let Some(length) = redirection_length(self.rest) {
            self.redirection(length)?;
        } else if ";&|()".contains(next) {
            self.take(1);
            self.end_statement(Connector::Always);
        } else {
            let line = self.line;
            let word = self.word()?;
            self.push(word, line);
        }
        Ok(())
    }

    fn push(&mut self, word: &str, line: usize) {
        let is_function_body = word == "{"
            && self
                .current
                .words
                .first()
                .is_some_and(|first| first == "function");
        if is_function_body {
            self.end_statement(Connector::Always);
        }
        let is_first = self.current.words.is_empty();
        self.current.words.push(word.into());
        if is_first {
            self.current.line = line;
            if LONE_KEYWORDS.contains(&word) {
                self.end_statement(Connector::Always);
            }
        }
    }

    fn end_statement(&mut self, next: Connector) {
        if !self.current.words.is_empty() {
            self.ended_on_line = Some(self.statements.len());
            self.statements.push(std::mem::take(&mut self.current));
        }
        // A line may end after `&&`.
        if next != Connector::Always {
            self.current.connector = next;
        }
    }

    fn end_line(&mut self) {
        self.end_statement(Connector::Always);
        self.ended_on_line = None;
        for delimiter in std::mem::take(&mut self.delimiters) {
            while !self.rest.is_empty() && self.rest_of_line().trim() != delimiter {
                self.skip("\n");
            }
        }
    }

    fn comment(&mut self) {
        self.end_statement(Connector::Always);
        let comment = self.rest_of_line();
        if let Some(index) = self.ended_on_line {
            self.statements[index].comment = comment.into();
        }
    }

    fn function_header(&mut self) {
        if self.current.words.len() == 1 {
            self.current.words.insert(0, "function".into());
        }
        self.end_statement(Connector::Always);
    }

    /// Drops an operator of this `length`, and its target.
    fn redirection(&mut self, length: usize) -> Result<()> {
        let operator = self.take(length);
        self.take(self.rest.len() - self.rest.trim_start_matches([' ', '\t']).len());
        let target = self.word()?;
        if operator.trim_start_matches(|digit: char| digit.is_ascii_digit()) == "<<" {
            self.delimiters
                .push(target.trim_matches(['-', '\'', '"', '\\']).into());
        }
        Ok(())
    }

    fn word(&mut self) -> Result<&'a str> {
        let mut length = 0;
        while let Some(next) = self.rest[length..].chars().next() {
            let (so_far, rest) = self.rest.split_at(length);
            let opens_array = next == '(' && so_far.ends_with('=');
            length += match placeholder_length(rest) {
                Some(placeholder) => placeholder,
                None if !opens_array && (next.is_whitespace() || ";&|()<>".contains(next)) => break,
                None => piece_length(rest, 0).ok_or_else(|| {
                    let problem =
                        "a quote or a bracket is not closed, or they are nested too deeply";
                    Error::malformed(problem).at(format_args!(
                        "line {}",
                        self.line + so_far.matches('\n').count()
                    ))
                })?,
            };
        }
        Ok(self.take(length))
    }
}

/// As in `>`, `2>&` and `<<`.
fn redirection_length(text: &str) -> Option<usize> {
    let operator = text.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let is_redirection = operator.starts_with(['<', '>']) || operator.starts_with("&>");
    if !is_redirection || placeholder_length(operator).is_some() {
        return None;
    }
    Some(text.len() - operator.trim_start_matches(['<', '>', '&']).len())
}

/// Manuals write `<model>` for what the reader is to fill in.
fn placeholder_length(text: &str) -> Option<usize> {
    let name = text.strip_prefix('<')?;
    let after =
        name.trim_start_matches(|letter: char| letter.is_alphanumeric() || "-_/.".contains(letter));
    (after.len() < name.len() && after.starts_with('>')).then(|| text.len() - after.len() + 1)
}

/// The length of what `text` begins with: an escape, a quotation, a substitution, a bracket or one character. `None`
/// if that is not closed.
pub(super) fn piece_length(text: &str, depth: usize) -> Option<usize> {
    if depth > MAX_NESTING {
        return None;
    }
    let mut letters = text.chars();
    let first = letters.next()?;
    match (first, letters.next()) {
        ('\\', Some(escaped)) => Some(1 + escaped.len_utf8()),
        ('\'', _) => Some(text[1..].find('\'')? + 2),
        ('`', _) => Some(text[1..].find('`')? + 2),
        ('$', Some('\'')) => length_until(text, 2, '\'', &['\\'], depth),
        ('"', _) => length_until(text, 1, '"', &['\\', '$', '`'], depth),
        ('$', Some('{')) => length_until(text, 2, '}', &['\\', '$', '`', '"', '\''], depth),
        ('$', Some('(')) => Some(1 + piece_length(&text[1..], depth)?),
        ('(', _) => length_until(text, 1, ')', &['\\', '$', '`', '"', '\'', '(', '#'], depth),
        _ => Some(first.len_utf8()),
    }
}

/// From `start` up to and with `closer`. The `special` characters begin pieces, within which that does not count.
fn length_until(
    text: &str,
    start: usize,
    closer: char,
    special: &[char],
    depth: usize,
) -> Option<usize> {
    let mut length = start;
    loop {
        let (so_far, rest) = text.split_at(length);
        let next = rest.chars().next()?;
        let is_plain = !special.contains(&next) || (closer == '"' && rest.starts_with("$'"));
        length += match next {
            _ if next == closer => return Some(length + 1),
            _ if is_plain => next.len_utf8(),
            '#' if so_far.ends_with(char::is_whitespace) => rest.find('\n')?,
            _ => piece_length(rest, depth + 1)?,
        };
    }
}

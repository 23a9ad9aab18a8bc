//! Takes the quotes out of a word, and puts the values of its variables in.

use std::collections::HashMap;

use super::arithmetic::evaluate;
use super::lexer::piece_length;

/// A longer value is a mistake, and could double with every line.
const MAX_VALUE_BYTES: usize = 1 << 16;
/// The most numbers that `seq` or a range in braces gives.
const MAX_RANGE: i64 = 4096;

/// What the script has set. A plain variable is an array of one value.
#[derive(Default)]
pub(super) struct Variables(HashMap<String, Vec<String>>);

/// What a variable gives that the script has not set.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unset {
    /// Its own name with the `$`, so that a message can name it.
    Stays,
    /// Nothing, as in a shell.
    IsEmpty,
}

/// The words that one word becomes.
#[derive(Default)]
struct Fields {
    done: Vec<String>,
    /// `None` between two of them.
    open: Option<String>,
}

impl Fields {
    fn push(&mut self, text: &str) {
        self.open.get_or_insert_default().push_str(text);
    }

    fn close(&mut self) {
        self.done.extend(self.open.take());
    }

    /// Spaces in a value part it, unless it is quoted. The values of an array are always apart.
    fn push_values(&mut self, values: &[String], is_quoted: bool) {
        for (index, value) in values.iter().enumerate() {
            if index > 0 {
                self.close();
            }
            if is_quoted {
                self.push(value);
                continue;
            }
            for (place, part) in value.split(char::is_whitespace).enumerate() {
                if place > 0 {
                    self.close();
                }
                if !part.is_empty() {
                    self.push(part);
                }
            }
        }
    }
}

impl Variables {
    pub(super) fn get(&self, name: &str) -> Option<&Vec<String>> {
        self.0.get(name)
    }

    pub(super) fn set(&mut self, name: &str, values: Vec<String>) {
        if values.iter().map(|value| value.len() + 1).sum::<usize>() > MAX_VALUE_BYTES {
            return self.forget(name);
        }
        self.0.insert(name.into(), values);
    }

    /// Those of the script or of a function, which `$@`, `$#` and `$1` give.
    pub(super) fn set_arguments(&mut self, arguments: &[String]) {
        for number in 1..=self.get("@").map_or(0, Vec::len) {
            self.0.remove(&number.to_string());
        }
        self.set("@", arguments.into());
        self.set("*", vec![arguments.join(" ")]);
        self.set("#", vec![arguments.len().to_string()]);
        for (number, argument) in (1..).zip(arguments) {
            self.set(&format!("{number}"), vec![argument.clone()]);
        }
    }

    /// It has some value, which cannot be known.
    fn forget(&mut self, name: &str) {
        self.0.insert(name.into(), vec![format!("${name}")]);
    }

    pub(super) fn expand(&mut self, word: &str, unset: Unset) -> Vec<String> {
        if let Some(numbers) = range_in_braces(word) {
            return numbers;
        }
        let mut fields = Fields::default();
        self.expand_into(&mut fields, word, false, unset);
        fields.close();
        fields.done
    }

    /// As the value of an assignment, which is not parted.
    pub(super) fn expand_whole(&mut self, word: &str) -> String {
        self.expand(word, Unset::Stays).join(" ")
    }

    fn expand_into(&mut self, fields: &mut Fields, mut text: &str, is_quoted: bool, unset: Unset) {
        while let Some(first) = text.chars().next() {
            if fields.done.len() + fields.open.as_ref().map_or(0, String::len) > MAX_VALUE_BYTES {
                return fields.push("$...");
            }
            let is_plain = first == '(' || (is_quoted && (first == '\'' || text.starts_with("$'")));
            let length = if is_plain {
                None
            } else {
                name_length(text).or_else(|| piece_length(text, 0))
            };
            let (piece, rest) = text.split_at(length.unwrap_or(first.len_utf8()));
            text = rest;
            let inner = |start: usize| &piece[start..piece.len() - 1];
            match first {
                _ if piece.len() == first.len_utf8() && first.is_whitespace() && !is_quoted => {
                    fields.close()
                }
                _ if piece.len() == first.len_utf8() => fields.push(piece),
                '\\' if piece == "\\\n" => {}
                '\\' if is_quoted && !piece.ends_with(['$', '`', '"', '\\']) => fields.push(piece),
                '\\' => fields.push(&piece[1..]),
                '\'' => fields.push(inner(1)),
                '"' => {
                    // An empty array gives no word, even in quotes.
                    if !piece.contains('@') {
                        fields.push("");
                    }
                    self.expand_into(fields, inner(1), true, unset);
                }
                '`' => fields.push_values(&self.output_of(inner(1)), is_quoted),
                _ if piece.starts_with("$'") => {
                    fields.push(&inner(2).replace("\\'", "'").replace("\\\\", "\\"))
                }
                _ if piece.starts_with("$((") => {
                    let value = evaluate(&self.expand_whole(inner(2)), self);
                    fields.push(&value.map_or_else(
                        || piece.replace(char::is_whitespace, ""),
                        |value| value.to_string(),
                    ));
                }
                _ if piece.starts_with("$(") => {
                    fields.push_values(&self.output_of(inner(2)), is_quoted)
                }
                _ if piece.starts_with("${") => {
                    self.expand_parameter(fields, inner(2), is_quoted, unset)
                }
                _ => self.expand_parameter(fields, &piece[1..], is_quoted, unset),
            }
        }
    }

    /// `parameter` is a name, and perhaps an index or an operator such as `:-` with its word.
    fn expand_parameter(
        &mut self,
        fields: &mut Fields,
        parameter: &str,
        is_quoted: bool,
        unset: Unset,
    ) {
        let after_name = parameter.trim_start_matches(is_in_name);
        let (name, operation) = match parameter.len() - after_name.len() {
            0 => (parameter, ""),
            length => parameter.split_at(length),
        };
        let values = self.get(name).cloned();
        let is_empty = values
            .as_ref()
            .is_none_or(|values| operation.starts_with(':') && values.concat().is_empty());
        let operation = operation.trim_start_matches(':');
        let values = match (operation.chars().next(), values) {
            (Some('-'), _) if is_empty => {
                return self.expand_into(fields, &operation[1..], is_quoted, unset);
            }
            (Some('+'), _) if is_empty => return,
            (Some('+'), _) => return self.expand_into(fields, &operation[1..], is_quoted, unset),
            (Some('='), _) if is_empty => {
                let value = vec![self.expand_whole(&operation[1..])];
                self.set(name, value.clone());
                value
            }
            (_, Some(values)) if operation == "[@]" || name == "@" => values,
            (_, Some(values)) if operation == "[*]" => vec![values.join(" ")],
            (None | Some('-' | '=' | '?'), Some(values)) => {
                Vec::from_iter(values.into_iter().next())
            }
            (Some('['), Some(values)) => vec![
                self.element(&values, operation)
                    .unwrap_or(format!("${name}")),
            ],
            (None, None) if unset == Unset::IsEmpty => Vec::new(),
            _ => vec![format!("${name}")],
        };
        fields.push_values(&values, is_quoted);
    }

    /// `index` is an expression in square brackets.
    fn element(&mut self, values: &[String], index: &str) -> Option<String> {
        let expression = self.expand_whole(index.strip_prefix('[')?.strip_suffix(']')?);
        let index = evaluate(&expression, self)?;
        values.get(usize::try_from(index).ok()?).cloned()
    }

    /// What a command would print. Nothing is run, so only that of `seq` and of a comment is known.
    fn output_of(&mut self, command: &str) -> Vec<String> {
        let command = command.trim();
        if command.starts_with('#') {
            return Vec::new();
        }
        let program = command.split_whitespace().next().unwrap_or_default();
        let unknown = vec![format!("$({program})")];
        if program != "seq" {
            return unknown;
        }
        let words = self.expand(command, Unset::Stays);
        let bounds: Option<Vec<i64>> = words[1..].iter().map(|word| word.parse().ok()).collect();
        match bounds.as_deref() {
            Some(&[last]) => range(1, last).unwrap_or(unknown),
            Some(&[first, last]) => range(first, last).unwrap_or(unknown),
            _ => unknown,
        }
    }
}

pub(super) fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

/// That of `$NAME`, or of a parameter such as `$1` or `$@`.
fn name_length(text: &str) -> Option<usize> {
    let name = text.strip_prefix('$')?;
    if name.starts_with(|letter: char| letter.is_ascii_digit() || "@*#".contains(letter)) {
        return Some(2);
    }
    let length = name.len() - name.trim_start_matches(is_in_name).len();
    (length > 0).then_some(1 + length)
}

/// As in `{0..3}`.
fn range_in_braces(word: &str) -> Option<Vec<String>> {
    let (first, last) = word
        .strip_prefix('{')?
        .strip_suffix('}')?
        .split_once("..")?;
    range(first.parse().ok()?, last.parse().ok()?)
}

pub(super) fn range(first: i64, last: i64) -> Option<Vec<String>> {
    let is_short = last.checked_sub(first)? < MAX_RANGE;
    is_short.then(|| (first..=last).map(|number| number.to_string()).collect())
}

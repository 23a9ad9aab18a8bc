//! Users' text, made fit to be shown: it cannot act on a terminal, flood it, or be misread by a shell.

use std::fmt::{Display, Write};

/// The most characters of a stretch with no space, or with nothing else. Paths are seldom longer.
const MAX_WORD: usize = 300;
const MAX_LINE: usize = 2000;
/// A compiler's messages may take so many.
const MAX_LINES: usize = 200;
const GAP: &str = "[...]";

/// Control characters, and those that reorder what is shown (Unicode's embeddings, overrides and isolates).
fn acts_on_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// An escape has the form `\u001b`, which JSON, TOML and a shell's `$'...'` all read.
fn escape(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if acts_on_terminal(character) && !kept.contains(&character) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// The whole text, with no control characters but line ends and tabs. JSON keeps its meaning.
pub(crate) fn escape_controls(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// A name, a cell or a sentence as one line of bounded length.
pub(crate) fn printable_line(text: impl Display) -> String {
    escape(&shorten_line(&text.to_string()), &[])
}

/// A message of several lines, bounded in their number and length.
pub(crate) fn printable_lines(text: impl Display) -> String {
    let text = text.to_string();
    let mut lines: Vec<&str> = text.lines().collect();
    if lines.len() > MAX_LINES {
        lines.splice(MAX_LINES / 2..lines.len() - MAX_LINES / 2, [GAP]);
    }
    let lines: Vec<String> = lines.into_iter().map(shorten_line).collect();
    escape_controls(&lines.join("\n"))
}

/// Long words go first, so that what a message says around them stays.
fn shorten_line(line: &str) -> String {
    let mut shortened = String::new();
    let mut rest = line;
    while let Some(first) = rest.chars().next() {
        let end = rest.find(|character| (character == ' ') != (first == ' '));
        let (word, later) = rest.split_at(end.unwrap_or(rest.len()));
        shortened += &without_middle(word, MAX_WORD);
        rest = later;
    }
    without_middle(&shortened, MAX_LINE)
}

/// A message begins with the place and ends with the cure, so it is the middle that goes.
fn without_middle(text: &str, max_chars: usize) -> String {
    let count = text.chars().count();
    if count <= max_chars {
        return text.into();
    }
    let kept_at_each_end = (max_chars - GAP.len()) / 2;
    let start = text.chars().take(kept_at_each_end);
    let end = text.chars().skip(count - kept_at_each_end);
    start.chain(GAP.chars()).chain(end).collect()
}

/// One argument of a command that is printed for the user to run.
pub(crate) fn shell_word(word: impl Display) -> String {
    let word = word.to_string();
    match shlex::try_quote(&word) {
        Ok(quoted) if !word.contains(acts_on_terminal) => quoted.into(),
        _ => {
            let word = word.replace('\\', r"\\").replace('\'', r"\'");
            format!("$'{}'", escape(&word, &[]))
        }
    }
}

/// As [`shell_word`], for a path that must not be taken for an option.
pub(crate) fn shell_path(path: &std::path::Path) -> String {
    let text = path.display().to_string();
    if text.starts_with('-') {
        return shell_word(format_args!("./{text}"));
    }
    shell_word(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_act_on_a_terminal_is_escaped_and_json_keeps_its_meaning() {
        let text = "a\u{1b}[2J\u{9b}\u{7f}\r\u{202e}é\tb\n";
        let escaped = r"a\u001b[2J\u009b\u007f\u000d\u202eé";
        assert_eq!(escape_controls(text), format!("{escaped}\tb\n"));
        assert_eq!(printable_line(text), format!(r"{escaped}\u0009b\u000a"));

        let json = escape_controls(&serde_json::to_string(text).unwrap());
        assert!(!json.contains(acts_on_terminal));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    #[test]
    fn a_long_text_keeps_its_start_and_its_end() {
        for filler in ["é", " ", "a ", "\n"] {
            let text = format!("the place {} the cure", filler.repeat(100_000));
            for shown in [printable_line(&text), printable_lines(&text)] {
                assert!(shown.starts_with("the place") && shown.ends_with("the cure"));
                assert!(shown.len() < 2100, "{filler:?}: {}", shown.len());
                assert_eq!(shown.matches(GAP).count(), 1);
            }
        }
    }
}

//! Whether a command would succeed, where that can be told without running it.

/// `words` have been expanded. `None` for all but the plain forms of `test`.
pub(super) fn succeeds(words: &[String]) -> Option<bool> {
    let words = Vec::from_iter(words.iter().map(String::as_str));
    match words[..] {
        ["true" | ":", ..] => Some(true),
        // The script is read as if it had no arguments.
        ["false" | "getopts", ..] => Some(false),
        // The lexer parts a `[[` at its `&&` and `||`, so either bracket may be missing.
        ["[", ref operands @ .., "]"]
        | ["[[", ref operands @ .., "]]"]
        | ["test" | "[[", ref operands @ ..]
        | [ref operands @ .., "]]"] => test(operands),
        _ => None,
    }
}

fn test(operands: &[&str]) -> Option<bool> {
    if operands.iter().any(|operand| operand.contains(['$', '*'])) {
        return None;
    }
    match *operands {
        [] | ["-n"] => Some(false),
        ["-z"] => Some(true),
        [text] | ["-n", text] => Some(!text.is_empty()),
        ["-z", text] => Some(text.is_empty()),
        [left, "=" | "==", right] => Some(left == right),
        [left, "!=", right] => Some(left != right),
        [left, operator, right] => compare(left.parse().ok()?, operator, right.parse().ok()?),
        _ => None,
    }
}

fn compare(left: i64, operator: &str, right: i64) -> Option<bool> {
    Some(match operator {
        "-eq" => left == right,
        "-ne" => left != right,
        "-lt" => left < right,
        "-le" => left <= right,
        "-gt" => left > right,
        "-ge" => left >= right,
        _ => return None,
    })
}

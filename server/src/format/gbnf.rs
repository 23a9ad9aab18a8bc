//! From GBNF, the EBNF of llama.cpp and of vLLM's examples, to Lark. The two differ only in how they spell things.

use std::sync::LazyLock;

use fancy_regex::Regex;

use super::lark::literal;

/// The rule that a GBNF grammar begins with.
const ROOT: &str = "root";

/// One token of GBNF, in a group that names its kind. Any other character is an error.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let kinds = [
        r"(?<blank>\s+|#[^\n]*)",
        r"(?<defined>[\w-]+)\s*::=",
        r"(?<name>[\w-]+)",
        r#""(?<text>(?:[^"\\]|\\.)*)""#,
        r"(?<class>\[(?:[^\]\\]|\\.)*\])",
        r"(?<operator>[|()*+?]|\{[\d,\s]*\})",
        r"(?s:.)",
    ];
    Regex::new(&kinds.join("|")).expect("the pattern is valid")
});

pub(super) fn is_gbnf(grammar: &str) -> bool {
    let defined_by = |line: &str| Some(line.split_once("::=")?.0.trim() == ROOT);
    grammar
        .lines()
        .filter_map(defined_by)
        .any(|is_root| is_root)
}

pub(super) fn to_lark(gbnf: &str) -> Result<String, String> {
    let mut lark = format!("start: {}", rule_name(ROOT));
    for token in TOKEN.captures_iter(gbnf) {
        let token = token.map_err(|error| error.to_string())?;
        let of_kind = |kind| token.name(kind).map(|found| found.as_str());
        let spelling = if of_kind("blank").is_some() {
            continue;
        } else if let Some(name) = of_kind("defined") {
            format!("\n{}:", rule_name(name))
        } else if let Some(name) = of_kind("name") {
            rule_name(name)
        } else if let Some(text) = of_kind("text") {
            literal(&String::from_iter(
                unescape(text)?.into_iter().map(|each| each.character),
            ))
        } else if let Some(class) = of_kind("class") {
            character_class(class)?
        } else if let Some(operator) = of_kind("operator") {
            operator.into()
        } else if &token[0] == "." {
            "/(?s:.)/".into()
        } else {
            return Err(format!("GBNF has no `{}`", &token[0]));
        };
        lark += &spelling;
        lark += " ";
    }
    Ok(lark)
}

/// In Lark a name with capitals is a terminal, so each gets a mark instead.
fn rule_name(name: &str) -> String {
    let mut lark = "rule_".to_owned();
    for character in name.chars() {
        if character.is_uppercase() {
            lark += "_-";
        }
        lark.extend(character.to_lowercase());
    }
    lark
}

/// A regex for a class with its brackets. Every member is written as its number, so that none has a meaning there.
fn character_class(class: &str) -> Result<String, String> {
    let inner = &class[1..class.len() - 1];
    let (negation, inner) = inner.split_at(if inner.starts_with('^') { 1 } else { 0 });
    let members = unescape(inner)?;
    let mut regex = String::new();
    for (index, member) in members.iter().enumerate() {
        let is_between_members = index > 0 && index + 1 < members.len();
        if member.character == '-' && !member.is_escaped && is_between_members {
            regex.push('-');
        } else {
            regex += &format!(r"\x{{{:x}}}", u32::from(member.character));
        }
    }
    Ok(format!("/[{negation}{regex}]/"))
}

struct Unescaped {
    character: char,
    is_escaped: bool,
}

fn unescape(text: &str) -> Result<Vec<Unescaped>, String> {
    let mut unescaped = Vec::new();
    let mut rest = text.chars();
    while let Some(first) = rest.next() {
        let is_escaped = first == '\\';
        let character = if is_escaped {
            let escaped = read_escape(&mut rest);
            escaped.ok_or_else(|| format!("`{text}` has an escape that GBNF lacks"))?
        } else {
            first
        };
        unescaped.push(Unescaped {
            character,
            is_escaped,
        });
    }
    Ok(unescaped)
}

/// Reads what follows a backslash.
fn read_escape(rest: &mut std::str::Chars) -> Option<char> {
    let num_digits = match rest.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return other.is_ascii_punctuation().then_some(other),
    };
    let mut code = 0;
    for _ in 0..num_digits {
        code = code * 16 + rest.next()?.to_digit(16)?;
    }
    char::from_u32(code)
}

//! Edits to a valid file: to its numbers and words, to its structure, and to its bytes.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Within most limits, so that a file with several of them is still read.
const SMALL_NUMBERS: &[&str] = &["0", "1", "2", "3", "7", "16", "33", "255", "256", "4096"];
/// The ends of the types and of the limits, and their neighbours.
#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "65536", "1048576", "4194304", "67108864", "67108865",
    "2147483647", "2147483648", "4294967294", "4294967295", "4294967296", "9223372036854775807",
    "18446744073709551615", "99999999999999999999999", "-1", "-2147483648", "-9223372036854775808",
    "0.0", "-0.0", "0.5", "0.999999999", "1e-6", "1e-9", "1e-300", "5e-324", "999999999.0", "1e15", "1e308", "-1e308",
    "nan", "inf", "-inf",
];
/// Each is a value in JSON, in TOML or in both.
#[rustfmt::skip]
const STRUCTURES: &[&str] = &[
    "null", "true", "false", "\"\"", "\"x\"", "\"\\u001b[2J\\n\"", "[]", "{}", "[[]]", "[{}]", "[0]", "[0, 0]", "[1, 4294967295]",
    "[\"\"]", "[\"*\"]", "[\"re:(\"]", "[[0, 0]]", "[[0, 1e308], [1e308, 0]]", "[0.0, 1.0, 1e308]",
];
#[rustfmt::skip]
const BYTES: &[&[u8]] = &[
    b"", b"\"", b"'", b",", b";", b"\t", b"\n", b"\r", b" ", b".", b"-", b"=", b":", b"@", b"\\", b"[", b"]", b"{", b"}",
    b"\0", b"\x1b[2J", b"\xff", b"\xef\xbb\xbf", "é".as_bytes(), "İ".as_bytes(), "\u{9b}".as_bytes(),
];
const LONG_WORD: usize = 20_000;

#[derive(Clone, Debug)]
pub(crate) enum Edit {
    Number(Index, &'static str),
    /// What follows a `:` or an `=` is replaced, whatever it is.
    Value(Index, &'static str),
    /// One word takes the place of another.
    Word(Index, Index),
    LongWord(Index),
    /// So many bytes are replaced.
    Bytes(Index, usize, &'static [u8]),
    DropLine(Index),
    /// One line is written again before another.
    CopyLine(Index, Index),
    Truncate(Index),
}

pub(crate) fn number() -> impl Strategy<Value = &'static str> {
    prop_oneof![select(SMALL_NUMBERS), select(NUMBERS)]
}

pub(crate) fn value() -> impl Strategy<Value = &'static str> {
    prop_oneof![3 => number(), 1 => select(STRUCTURES)]
}

/// Most edits leave a file that parses, so that what lies behind the parser is reached.
pub(crate) fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let at = any::<Index>;
    let edit = prop_oneof![
        20 => (at(), number()).prop_map(|(at, text)| Edit::Number(at, text)),
        5 => (at(), value()).prop_map(|(at, text)| Edit::Value(at, text)),
        3 => (at(), at()).prop_map(|(at, from)| Edit::Word(at, from)),
        1 => at().prop_map(Edit::LongWord),
        4 => (at(), 0..3usize, select(BYTES)).prop_map(|(at, count, new)| Edit::Bytes(at, count, new)),
        4 => at().prop_map(Edit::DropLine),
        2 => (at(), at()).prop_map(|(at, from)| Edit::CopyLine(at, from)),
        1 => at().prop_map(Edit::Truncate),
    ];
    let edit = edit.boxed();
    prop_oneof![
        prop::collection::vec(edit.clone(), 1),
        prop::collection::vec(edit, 2..=4)
    ]
}

pub(crate) fn damaged(valid: &str, edits: &[Edit]) -> Vec<u8> {
    let mut bytes = valid.as_bytes().to_vec();
    for edit in edits {
        if let Some((span, new)) = edit.replacement(&bytes) {
            bytes.splice(span, new);
        }
    }
    bytes
}

/// With no slash, a name is neither a path outside the test's folder nor an id to ask the hub for.
pub(crate) fn without_slashes(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.retain(|&byte| byte != b'/');
    bytes
}

impl Edit {
    /// `None` if the file has no place for it.
    fn replacement(&self, bytes: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
        Some(match self {
            Self::Number(at, text) => (pick(at, numbers(bytes))?, text.as_bytes().into()),
            Self::Value(at, text) => (pick(at, values(bytes))?, text.as_bytes().into()),
            Self::Word(at, from) => {
                let other = &bytes[pick(from, words(bytes))?];
                (pick(at, words(bytes))?, other.into())
            }
            Self::LongWord(at) => (pick(at, words(bytes))?, vec![b'k'; LONG_WORD]),
            Self::Bytes(at, count, new) => {
                let start = at.index(bytes.len() + 1);
                (start..bytes.len().min(start + count), new.to_vec())
            }
            Self::DropLine(at) => (pick(at, lines(bytes))?, Vec::new()),
            Self::CopyLine(at, from) => {
                let start = pick(at, lines(bytes))?.start;
                let line = &bytes[pick(from, lines(bytes))?];
                (start..start, [line, b"\n"].concat())
            }
            Self::Truncate(at) => (at.index(bytes.len() + 1)..bytes.len(), Vec::new()),
        })
    }
}

fn pick(index: &Index, spans: Vec<Range<usize>>) -> Option<Range<usize>> {
    (!spans.is_empty()).then(|| index.get(&spans).clone())
}

/// The longest stretches of bytes that `belongs` holds for.
fn stretches(bytes: &[u8], belongs: fn(&u8) -> bool) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    let mut start = 0;
    for stretch in bytes.chunk_by(|a, b| belongs(a) == belongs(b)) {
        if belongs(&stretch[0]) {
            spans.push(start..start + stretch.len());
        }
        start += stretch.len();
    }
    spans
}

fn lines(bytes: &[u8]) -> Vec<Range<usize>> {
    stretches(bytes, |&byte| byte != b'\n')
}

fn words(bytes: &[u8]) -> Vec<Range<usize>> {
    stretches(bytes, |byte| {
        byte.is_ascii_alphanumeric() || b"_.-".contains(byte)
    })
}

fn numbers(bytes: &[u8]) -> Vec<Range<usize>> {
    let mut spans = words(bytes);
    spans.retain(|span| bytes[span.start].is_ascii_digit());
    spans
}

fn values(bytes: &[u8]) -> Vec<Range<usize>> {
    let starts = (1..bytes.len()).filter(|&at| b":=".contains(&bytes[at - 1]));
    starts
        .map(|start| start..end_of_value(bytes, start))
        .collect()
}

fn end_of_value(bytes: &[u8], start: usize) -> usize {
    let mut depth = 0;
    for (at, byte) in bytes.iter().enumerate().skip(start) {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' | b',' | b'\n' if depth == 0 => return at,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    bytes.len()
}

//! Python's `repr` of settings, as logs have it: dicts, dataclasses, enums and bare words among plain literals.

use serde_json::{Map, Value};

const MAX_DEPTH: usize = 32;

/// The fields of the dict or the dataclass that `text` begins with, or of a list of `name=value` with no brackets. A
/// log may have cut the line short, so this gives what there is.
pub(super) fn fields(text: &str) -> Map<String, Value> {
    let mut parser = Parser {
        rest: text.trim_start(),
    };
    let is_bare_list = text
        .find('=')
        .is_some_and(|equals| !text[..equals].contains(['{', '(']));
    match if is_bare_list {
        parser.items(0)
    } else {
        parser.value(0)
    } {
        Value::Object(fields) => fields,
        _ => Map::new(),
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn skip(&mut self, symbols: &[char]) -> bool {
        let rest = self.rest.trim_start().strip_prefix(symbols);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn take_until(&mut self, ends: &[char]) -> &'a str {
        let (taken, rest) = self
            .rest
            .split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn value(&mut self, depth: usize) -> Value {
        if depth > MAX_DEPTH {
            self.rest = "";
        }
        if self.skip(&['{', '[', '(']) {
            return self.items(depth + 1);
        }
        for quote in ['\'', '"'] {
            if self.skip(&[quote]) {
                return self.string(quote).into();
            }
        }
        // An enum, as in `<CUDAGraphMode.PIECEWISE: 1>`.
        if self.skip(&['<']) {
            let name = self.take_until(&[':', '>']).rsplit('.').next();
            self.take_until(&['>']);
            self.skip(&['>']);
            return name.into();
        }
        let word = self.take_until(&[',', '=', ':', '(', ')', ']', '}']).trim();
        if self.skip(&['(']) {
            return self.items(depth + 1);
        }
        match word {
            "None" | "" => Value::Null,
            "True" => true.into(),
            "False" => false.into(),
            _ => word
                .parse()
                .map_or_else(|_| word.trim_start_matches("torch.").into(), Value::Number),
        }
    }

    /// Up to and with the closing bracket. They are an object if any has a name.
    fn items(&mut self, depth: usize) -> Value {
        let mut named = Map::new();
        let mut unnamed = Vec::new();
        while !self.rest.trim().is_empty() && !self.skip(&[')', ']', '}']) {
            let first = self.value(depth);
            if self.skip(&['=', ':']) {
                named.insert(first.as_str().unwrap_or_default().into(), self.value(depth));
            } else {
                unnamed.push(first);
            }
            self.skip(&[',']);
        }
        if named.is_empty() {
            unnamed.into()
        } else {
            named.into()
        }
    }

    fn string(&mut self, quote: char) -> String {
        let mut text = String::new();
        let mut letters = self.rest.chars();
        while let Some(letter) = letters.next().filter(|&letter| letter != quote) {
            text.extend(if letter == '\\' {
                letters.next()
            } else {
                Some(letter)
            });
        }
        self.rest = letters.as_str();
        text
    }
}

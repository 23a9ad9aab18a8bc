//! Sums and products of whole numbers and variables, as in `$((32 * 1024))`.

use super::expansion::{Variables, is_in_name};
use super::lexer::MAX_NESTING;

/// `None` for anything else, and for a result that overflows.
pub(super) fn evaluate(expression: &str, variables: &Variables) -> Option<i64> {
    let mut parser = Parser {
        rest: expression,
        variables,
    };
    let value = parser.sum(0)?;
    parser.rest.trim().is_empty().then_some(value)
}

struct Parser<'a> {
    rest: &'a str,
    variables: &'a Variables,
}

impl Parser<'_> {
    /// Takes the next character if it is one of `symbols`.
    fn symbol(&mut self, symbols: &str) -> Option<char> {
        let rest = self.rest.trim_start();
        let next = rest.chars().next().filter(|&next| symbols.contains(next))?;
        self.rest = &rest[1..];
        Some(next)
    }

    fn sum(&mut self, depth: usize) -> Option<i64> {
        let mut value = self.product(depth)?;
        while let Some(operator) = self.symbol("+-") {
            let term = self.product(depth)?;
            value = match operator {
                '+' => value.checked_add(term)?,
                _ => value.checked_sub(term)?,
            };
        }
        Some(value)
    }

    fn product(&mut self, depth: usize) -> Option<i64> {
        let mut value = self.operand(depth)?;
        while let Some(operator) = self.symbol("*/%") {
            let factor = self.operand(depth)?;
            value = match operator {
                '*' => value.checked_mul(factor)?,
                '/' => value.checked_div(factor)?,
                _ => value.checked_rem(factor)?,
            };
        }
        Some(value)
    }

    fn operand(&mut self, depth: usize) -> Option<i64> {
        if depth < MAX_NESTING && self.symbol("(").is_some() {
            let value = self.sum(depth + 1)?;
            self.symbol(")")?;
            return Some(value);
        }
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(is_in_name);
        let word = &text[..text.len() - self.rest.len()];
        match self.variables.get(word) {
            Some(values) if !word.starts_with(|letter: char| letter.is_ascii_digit()) => {
                values.first()?.parse().ok()
            }
            _ => word.parse().ok(),
        }
    }
}

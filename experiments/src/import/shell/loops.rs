//! The values that a `for` loop goes through.

use super::arithmetic::evaluate;
use super::expansion::{Variables, is_in_name, range};

/// The variable and the values of a `header` such as `((i = 0; i < N; i++))`. `None` for any other form.
pub(super) fn counted(header: &str, variables: &mut Variables) -> Option<(String, Vec<String>)> {
    let clauses = header.strip_prefix("((")?.strip_suffix("))")?;
    let clauses = variables.expand_whole(&clauses.replace(char::is_whitespace, ""));
    let [start, condition, step] = Vec::from_iter(clauses.split(';'))[..] else {
        return None;
    };
    let (name, first) = start.split_once('=')?;
    let steps_by_one = [
        format!("{name}++"),
        format!("++{name}"),
        format!("{name}+=1"),
    ];
    if !name.chars().all(is_in_name) || !steps_by_one.contains(&step.into()) {
        return None;
    }
    let bound = condition.strip_prefix(name)?.strip_prefix('<')?;
    let last = match bound.strip_prefix('=') {
        Some(last) => evaluate(last, variables)?,
        None => evaluate(bound, variables)?.checked_sub(1)?,
    };
    Some((name.into(), range(evaluate(first, variables)?, last)?))
}

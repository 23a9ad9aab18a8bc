//! Where Python treats a value otherwise than minijinja does, and a published template depends on that.

use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

/// Python writes a float without an exponent if that would be in this range.
const PLAIN_EXPONENTS: Range<i32> = -4..16;

/// `None` is not. Qwen3-Coder tests its `tools` so.
pub(super) fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Whatever has a length and items is, such as a string or a dict.
pub(super) fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | Map | String | Undefined)
}

/// Python's `str`.
pub(super) fn to_text(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value),
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            float_text(value.clone().try_into().unwrap_or(f64::NAN))
        }
        ValueKind::Seq if !value.is_tuple() => {
            let items: Vec<String> = items().map(|item| repr(&item)).collect();
            format!("[{}]", items.join(", "))
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                let item = value.get_item(&key).unwrap_or_default();
                format!("{}: {}", repr(&key), repr(&item))
            };
            let entries: Vec<String> = items().map(entry).collect();
            format!("{{{}}}", entries.join(", "))
        }
        _ => format!("{value:?}"),
    }
}

pub(super) fn float_text(number: f64) -> String {
    let scientific = format!("{number:e}");
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase();
    };
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    if PLAIN_EXPONENTS.contains(&exponent) {
        return format!("{number:?}");
    }
    format!("{mantissa}e{exponent:+03}")
}

//! The tags that models write around reasoning and tool calls, and finding them in text that comes in pieces.

pub(crate) const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
pub(crate) const CALL_START: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";
pub(crate) const FUNCTION_START: &str = "<function=";

/// Those that a tokenizer may have as special tokens, and that must reach the parser all the same.
pub(crate) const TOKEN_TAGS: [&str; 4] = [THINK_START, THINK_END, CALL_START, CALL_END];

/// Takes the text before the first of `tags` out of `pending`, and returns it with the tag, which stays. If there is
/// none and more text is to come, what may be the beginning of one stays.
pub(super) fn take_before(
    pending: &mut String,
    tags: &[&'static str],
    is_last: bool,
) -> (String, Option<&'static str>) {
    for (offset, _) in pending.match_indices('<') {
        let rest = &pending[offset..];
        let tag = tags.iter().copied().find(|tag| rest.starts_with(tag));
        let may_become_one = !is_last && tags.iter().any(|tag| tag.starts_with(rest));
        if tag.is_some() || may_become_one {
            return (pending.drain(..offset).collect(), tag);
        }
    }
    (std::mem::take(pending), None)
}

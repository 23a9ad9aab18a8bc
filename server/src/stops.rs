//! Stop strings, which may span tokens.

use std::sync::Arc;

/// Watches a request's text for its stop strings.
pub(crate) struct StopStrings {
    strings: Arc<[String]>,
    /// Whether the stop string that ends the text is sent too.
    includes_stop: bool,
    held_back: String,
}

impl StopStrings {
    pub(crate) fn new(strings: Arc<[String]>, includes_stop: bool) -> Self {
        Self {
            strings,
            includes_stop,
            held_back: String::new(),
        }
    }

    /// The end of the text so far, which cannot be sent yet because a stop string begins with it.
    pub(crate) fn held_back(&self) -> &str {
        &self.held_back
    }

    /// Takes more text. Returns what can be sent, and whether a stop string has ended the text.
    pub(crate) fn push(&mut self, text: &str) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held_back) + text;
        let place_of = |stop: &String| text.find(stop).map(|start| (start, start + stop.len()));
        if let Some((start, end)) = self.strings.iter().filter_map(place_of).min() {
            text.truncate(if self.includes_stop { end } else { start });
            return (text, true);
        }
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        if let Some(offset) = offsets.find(|&offset| self.begins_a_stop(&text[offset..])) {
            self.held_back = text.split_off(offset);
        }
        (text, false)
    }

    fn begins_a_stop(&self, text: &str) -> bool {
        self.strings.iter().any(|stop| stop.starts_with(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_held_back_only_while_it_may_become_a_stop_string() {
        let mut stops = StopStrings::new(["éa!".into(), "END".into()].into(), false);
        let sent = ["café", "a", "? E", "ND more"].map(|text| stops.push(text));
        assert_eq!(
            sent,
            [("caf", false), ("", false), ("éa? ", false), ("", true)]
                .map(|(text, stop)| (text.into(), stop))
        );
    }
}

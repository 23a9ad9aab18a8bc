//! Stop strings, which may span tokens.

pub(super) struct Stops {
    strings: Vec<String>,
    /// Text that may be the beginning of one.
    pub(super) held: String,
}

impl Stops {
    pub(super) fn new(strings: Vec<String>) -> Self {
        Self {
            strings,
            held: String::new(),
        }
    }

    /// Takes more text. Returns what can be sent, and whether a stop string follows it.
    pub(super) fn push(&mut self, text: &str) -> (String, bool) {
        let mut text = std::mem::take(&mut self.held) + text;
        if let Some(at) = self.strings.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(at);
            return (text, true);
        }
        let begins_one = |&at: &usize| {
            self.strings
                .iter()
                .any(|stop| stop.starts_with(&text[at..]))
        };
        let safe = text
            .char_indices()
            .map(|(at, _)| at)
            .find(begins_one)
            .unwrap_or(text.len());
        self.held = text.split_off(safe);
        (text, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_held_back_only_while_it_may_become_a_stop_string() {
        let mut stops = Stops::new(vec!["éa!".into(), "END".into()]);
        let sent = ["café", "a", "? E", "ND more"].map(|text| stops.push(text));
        assert_eq!(
            sent,
            [("caf", false), ("", false), ("éa? ", false), ("", true)]
                .map(|(text, stop)| (text.into(), stop))
        );
    }
}

//! A trace played several times over.

use std::sync::Arc;

use twinfer_scheduler::BlockHash;

use super::loaded::Trace;
use crate::workload::request::UnsentRequest;

/// The time between the laps of a trace whose requests all come at once. A search scales it to its rate.
const BURST_PERIOD_S: f64 = 1.0;

impl Trace {
    /// Each lap has text and images of its own, so that it finds no more in a cache than the first did.
    pub(in crate::workload) fn repeated(&self, laps: usize) -> Self {
        let period_s = self.period_s();
        let mut repeated = self.clone();
        for lap in 1..laps {
            let first_row = lap * self.rows.len();
            for row in &self.rows {
                let mut row = with_other_content(row, lap as u64);
                row.due_s += lap as f64 * period_s;
                if let Some(bookmark) = row.details.as_mut().and_then(|row| row.bookmark.as_mut()) {
                    bookmark.entry += first_row as u32;
                }
                repeated.rows.push(row);
            }
            for (parent, turns) in &self.next_turns {
                let turns: Vec<usize> = turns.iter().map(|turn| first_row + turn).collect();
                repeated.later_turns.extend(&turns);
                repeated.next_turns.insert(first_row + parent, turns);
            }
        }
        repeated
    }

    pub(in crate::workload) fn num_rows(&self) -> usize {
        self.rows.len()
    }

    /// Its span, and one more mean gap.
    fn period_s(&self) -> f64 {
        let span_s = self.rows[self.rows.len() - 1].due_s;
        if span_s == 0.0 {
            return BURST_PERIOD_S;
        }
        let gaps = (self.rows.len() - 1).max(1);
        span_s + span_s / gaps as f64
    }
}

fn with_other_content(row: &UnsentRequest, lap: u64) -> UnsentRequest {
    let mut row = row.clone();
    let other_text = |(piece, tokens)| (BlockHash(piece).then(lap).0, tokens);
    row.prefix = row
        .prefix
        .map(|prefix| prefix.pieces().map(other_text).collect());
    if let Some(images) = row.details.as_mut().and_then(|row| row.images.as_mut()) {
        for image in Arc::make_mut(images) {
            image.hash = image.hash.then(lap);
        }
    }
    row
}

//! Follows how long a run's requests are served and wait, to tell whether its queue is steady.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use twinfer_scheduler::{Arrival, Nanos, RequestRecord, Turn};

/// A class with less than this share of the conversations may stop sending early, and the load stays what it was.
const MINOR_CLASS_SHARE: f64 = 0.05;
/// A thinking client hides no overload, so its time counts for this much of a request's.
pub(super) const THINKING_WEIGHT: f64 = 0.4;

/// What a whole run shows of its queue. A request by itself counts as a conversation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct QueueFigures {
    pub(super) conversations: f64,
    /// For how long conversations began at the full load.
    pub(super) span_s: f64,
    // The means for a conversation, over all its turns.
    pub(super) served_s: f64,
    pub(super) waiting_s: f64,
    pub(super) thinking_s: f64,
    /// How many times as long as the mean the conversations last that fill the memory: 1 if all are alike. One holds
    /// more the longer it lasts, and for longer, so each counts with the square of its time.
    pub(super) tail: f64,
    /// The variance of the gaps between conversations, over the square of their mean: 1 for Poisson arrivals.
    pub(super) gap_variance: f64,
    /// By how many the waiting requests grow for each conversation that begins. Above capacity, this is the share of
    /// the load that is not served.
    pub(super) growth: f64,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// For each class, the conversations that it began, and when it began the last.
    openings: FxHashMap<Option<Arc<str>>, (u64, Nanos)>,
    num_sent: u64,
    /// For each request that has ended, its arrival and the time that it was not served.
    waits: Vec<(Nanos, Nanos)>,
    served_s: f64,
    waiting_s: f64,
    thinking_s: f64,
    /// The seconds that each conversation has been served or has thought so far, by its number.
    conversation_times: FxHashMap<u64, f64>,
    /// Those of the requests that are in none.
    request_times: Moments,
    last_opening: Nanos,
    gaps: Moments,
}

/// The sums of some values' powers.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    sum: f64,
    squares: f64,
    cubes: f64,
}

impl Moments {
    fn add(&mut self, value: f64) {
        self.count += 1.0;
        self.sum += value;
        self.squares += value.powi(2);
        self.cubes += value.powi(3);
    }

    /// The mean when each value counts with its square, over the plain mean.
    fn tail(&self) -> f64 {
        if self.squares == 0.0 {
            return 1.0;
        }
        (self.cubes / self.squares) / (self.sum / self.count)
    }

    /// The variance over the square of the mean.
    fn relative_variance(&self) -> f64 {
        if self.squares == 0.0 {
            return 0.0;
        }
        self.count * self.squares / self.sum.powi(2) - 1.0
    }
}

impl Backlog {
    pub(super) fn sent(&mut self, arrival: &Arrival) {
        self.num_sent += 1;
        match arrival.follows {
            Some((_, think_time)) => {
                self.thinking_s += think_time.secs();
                self.add_time(arrival.request.turn, THINKING_WEIGHT * think_time.secs());
            }
            None => {
                self.gaps
                    .add((arrival.request.arrival - self.last_opening).secs());
                self.last_opening = arrival.request.arrival;
                let (count, last) = self
                    .openings
                    .entry(arrival.request.class.clone())
                    .or_default();
                *count += 1;
                *last = arrival.request.arrival;
            }
        }
    }

    pub(super) fn ended(&mut self, record: &RequestRecord) {
        let served = record.time_split.prefill + record.time_split.decode;
        let waiting = record.end - record.arrival - served;
        self.waits.push((record.arrival, waiting));
        self.served_s += served.secs();
        self.waiting_s += waiting.secs();
        self.add_time(record.turn, served.secs());
    }

    fn add_time(&mut self, turn: Option<Turn>, seconds: f64) {
        match turn {
            Some(turn) => {
                *self
                    .conversation_times
                    .entry(turn.conversation)
                    .or_default() += seconds
            }
            None => self.request_times.add(seconds),
        }
    }

    pub(super) fn num_open(&self) -> u64 {
        self.num_sent - self.waits.len() as u64
    }

    /// Whether the requests that have ended waited over `times` as long as they were served.
    pub(super) fn waits_over(&self, times: f64) -> bool {
        self.served_s > 0.0 && self.waiting_s > times * self.served_s
    }

    pub(super) fn figures(&self) -> QueueFigures {
        let counts = self.openings.values().map(|&(count, _)| count);
        let conversations = counts.sum::<u64>().max(1) as f64;
        let span_s = self.span_s(conversations);
        let turns = self.waits.len().max(1) as f64 / conversations;
        let mut times = self.request_times;
        for &seconds in self.conversation_times.values() {
            times.add(seconds);
        }
        QueueFigures {
            tail: times.tail(),
            gap_variance: self.gaps.relative_variance(),
            conversations,
            span_s,
            served_s: self.served_s / conversations,
            waiting_s: self.waiting_s / conversations,
            thinking_s: self.thinking_s / conversations,
            growth: turns * self.growth_per_request(span_s),
        }
    }

    fn span_s(&self, conversations: f64) -> f64 {
        let classes = self.openings.values();
        let major = classes
            .clone()
            .filter(|&&(count, _)| count as f64 >= MINOR_CLASS_SHARE * conversations);
        let first_to_stop = major.map(|&(_, last)| last).min();
        let last_to_stop = classes.map(|&(_, last)| last).max();
        first_to_stop.or(last_to_stop).unwrap_or_default().secs()
    }

    /// From the second quarter of the span to the last. The first is left out, since the queue starts empty.
    fn growth_per_request(&self, span_s: f64) -> f64 {
        let half_s = span_s / 2.0;
        let quarter_s = span_s / 4.0;
        let in_second_half =
            |(arrival, _): &&(Nanos, Nanos)| (half_s..=span_s).contains(&arrival.secs());
        let requests = self.waits.iter().filter(in_second_half).count();
        if span_s == 0.0 || requests == 0 {
            return 0.0;
        }
        let earlier = self.mean_waiting(quarter_s, half_s);
        let later = self.mean_waiting(span_s - quarter_s, span_s);
        (later - earlier) / requests as f64
    }

    /// The mean number of requests that wait between two times.
    fn mean_waiting(&self, from_s: f64, to_s: f64) -> f64 {
        let overlap_s = |&(arrival, waiting): &(Nanos, Nanos)| {
            let start_s = arrival.secs().max(from_s);
            let end_s = (arrival + waiting).secs().min(to_s);
            (end_s - start_s).max(0.0)
        };
        self.waits.iter().map(overlap_s).sum::<f64>() / (to_s - from_s)
    }
}

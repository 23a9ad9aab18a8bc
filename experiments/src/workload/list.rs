//! Arrivals that a program has made itself.

use std::collections::VecDeque;

use twinfer_scheduler::{Arrival, Arrivals, Nanos};

/// Requests that are each sent at their own arrival time, whatever becomes of the others. Give each an id of its own.
///
/// ```
/// use twinfer::workload::{Arrival, ArrivalList};
/// use twinfer::{Nanos, NewRequest, RequestId, RunOptions, Scenario};
///
/// let every_second = |id: u64| Arrival::new(NewRequest::new(RequestId(id), Nanos::from_secs(id as f64), 500, 20));
/// let mut arrivals: ArrivalList = (0..10).map(every_second).collect();
/// let run = twinfer::simulate_with(&Scenario::load("llama8b-h100")?, RunOptions::new().arrivals(&mut arrivals))?;
/// assert_eq!(run.summary.total_output_tokens, 200);
/// # Ok::<(), twinfer::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ArrivalList(VecDeque<Arrival>);

/// They may come in any order.
impl FromIterator<Arrival> for ArrivalList {
    fn from_iter<I: IntoIterator<Item = Arrival>>(arrivals: I) -> Self {
        let mut arrivals = Vec::from_iter(arrivals);
        arrivals.sort_by_key(|arrival| arrival.request.arrival);
        Self(arrivals.into())
    }
}

impl Arrivals for ArrivalList {
    fn next_time(&self) -> Option<Nanos> {
        Some(self.0.front()?.request.arrival)
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        self.0.pop_front_if(|next| next.request.arrival <= now)
    }

    fn one_ended(&mut self, _now: Nanos) {}
}

//! How long a run must be to show that a load can be kept up. A short one takes any load whose backlog fits in the SLO.

use super::backlog::THINKING_WEIGHT;
use super::probe::Probe;
use crate::workload::Workload;

/// The fewest requests with which a load is judged. A warm-up or chance may take half of them.
const MIN_REQUESTS: f64 = 1000.0;
/// Chance alone never makes a first run longer than this many times the workload's own length.
const MAX_FIRST_LENGTHENING: f64 = 10.0;
/// An attainment near 1 counts as this one, so that a first run has an end.
const MAX_ATTAINMENT: f64 = 0.995;
/// The clients of a closed loop all start at once. Their first requests should be this share of the allowed misses.
const START_SHARE_OF_MISSES: f64 = 0.1;
// What each client of a closed loop sends before the loop counts as steady.
const REQUESTS_PER_CLIENT: f64 = 20.0;
const CONVERSATIONS_PER_CLIENT: f64 = 5.0;
/// Gaps between arrivals that vary more than this, as do those of a schedule with a pause, count as this.
const MAX_GAP_VARIANCE: f64 = 50.0;
/// A queue is steady if it grows by at most this share of the load.
const MAX_GROWTH: f64 = 0.005;
/// What chance makes of that growth in a run that is just long enough, and has so many conversations. It falls with the
/// length of the run.
const CHANCE_GROWTH: f64 = 0.04;
const CHANCE_GROWTH_CONVERSATIONS: f64 = 2500.0;
/// A run is lengthened a little more than seems needed, since requests take longer once the batches have filled.
const LENGTHENING_MARGIN: f64 = 1.1;
/// A run that is far too short says little of what is needed.
const MAX_LENGTHENING: f64 = 8.0;
/// A run whose queue may be growing by chance is played again this many times as long.
const LENGTHENING_IN_DOUBT: f64 = 2.0;

/// How much is spent on judging a load.
#[derive(Clone, Copy, Debug)]
pub(super) struct Effort {
    /// A first run has enough requests for this many to miss. They come in bunches, so it takes hundreds to know their
    /// share to a tenth.
    misses: f64,
    /// Requests arrive for this many times as long as one is served, so that filling and draining weigh little.
    service_times: f64,
}

/// What a run says of the queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Queue {
    Steady,
    Diverging,
    /// It takes a run this many times as long to tell.
    Unknown(f64),
}

impl Effort {
    /// For a guess, or for the ratio of two loads, which share most of their error.
    pub(super) const ROUGH: Self = Self {
        misses: 100.0,
        service_times: 5.0,
    };
    /// For a load that is reported.
    pub(super) const FULL: Self = Self {
        misses: 500.0,
        service_times: 20.0,
    };

    /// How many times as long as `workload` the first run of each of the `seeds` is.
    pub(super) fn first_lengthening(self, workload: &Workload, attainment: f64, seeds: u32) -> u32 {
        let stated = workload.expected_requests();
        if stated == 0.0 {
            return MAX_FIRST_LENGTHENING as u32;
        }
        let misses = match workload.num_clients() {
            Some(clients) => f64::from(clients) / START_SHARE_OF_MISSES,
            None => self.misses / f64::from(seeds),
        };
        let enough = misses / (1.0 - attainment.min(MAX_ATTAINMENT));
        let requests = enough.min(MAX_FIRST_LENGTHENING * stated).max(MIN_REQUESTS);
        (requests.round() / stated).ceil() as u32
    }

    /// `probe` is a run of `workload`, lengthened.
    pub(super) fn judge_queue(self, probe: &Probe, workload: &Workload) -> Queue {
        let share_of_length = match workload.num_clients() {
            Some(clients) => share_of_closed_loop(probe, clients.into()),
            None => self.share_of_open_loop(probe, workload),
        };
        let share_of_length = share_of_length / probe.queue.tail;
        let share_of_length = share_of_length
            .min(share_of_fewest_requests(probe))
            .min(self.share_of_bursts(probe, workload));
        if share_of_length < 1.0 {
            return Queue::Unknown((LENGTHENING_MARGIN / share_of_length).min(MAX_LENGTHENING));
        }
        let growth = probe.queue.growth;
        if growth <= MAX_GROWTH || workload.num_clients().is_some() {
            return Queue::Steady;
        }
        let length = share_of_length.min(probe.queue.conversations / CHANCE_GROWTH_CONVERSATIONS);
        if growth > CHANCE_GROWTH / length {
            Queue::Diverging
        } else {
            Queue::Unknown(LENGTHENING_IN_DOUBT)
        }
    }

    /// Misses come a burst at a time, so arrivals that are burstier than Poisson's take more requests.
    fn share_of_bursts(self, probe: &Probe, workload: &Workload) -> f64 {
        let beyond_poisson = probe.queue.gap_variance.min(MAX_GAP_VARIANCE) - 1.0;
        if workload.num_clients().is_some() || beyond_poisson <= 0.0 {
            return f64::INFINITY;
        }
        let share_of_full_effort = self.misses / Self::FULL.misses;
        probe.requests / (share_of_full_effort * MIN_REQUESTS * beyond_poisson)
    }

    /// The run's length as a share of what it needs, if all its conversations are alike.
    fn share_of_open_loop(self, probe: &Probe, workload: &Workload) -> f64 {
        // A duration cuts conversations short, so a run may show less thinking than they have.
        let thinking_s = probe.queue.thinking_s.max(workload.mean_thinking_s());
        let conversation_s = probe.queue.served_s + THINKING_WEIGHT * thinking_s;
        probe.queue.span_s / (self.service_times * conversation_s).max(f64::MIN_POSITIVE)
    }
}

fn share_of_closed_loop(probe: &Probe, clients: f64) -> f64 {
    let by_requests = probe.requests / (REQUESTS_PER_CLIENT * clients);
    let by_conversations = probe.queue.conversations / (CONVERSATIONS_PER_CLIENT * clients);
    by_requests.min(by_conversations)
}

/// Below 1, too few requests were sent after the warm-up for their attainment to mean anything.
pub(super) fn share_of_fewest_requests(probe: &Probe) -> f64 {
    probe.requests / (MIN_REQUESTS / 2.0)
}

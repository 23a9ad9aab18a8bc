//! A measured run's errors as a function of the engine's constants, from one simulation.
//!
//! Every figure follows a latency, which is a sum over typical steps.

use twinfer_scheduler::RequestRecord;

use super::constants::{Constants, constants_of, index_of};
use super::step_mix::{Span, StepMix};
use super::step_time::{Linear, NUDGE, StepTime, step_times};
use crate::error::Result;
use crate::metrics::{Keep, Summary};
use crate::twins::{simulate_observed, simulate_quietly};
use crate::validate::case::Case;
use crate::validate::measurement::{Figure, Metric};

/// A typical step with less than this share of a latency is left out of it.
const MIN_TIME_SHARE: f64 = 0.005;
/// The steps keep at least this share of a TTFT, whatever the front end takes.
const MIN_SHARE_OF_STEPS: f64 = 0.1;
const MICROS_PER_MILLI: f64 = 1e3;

/// The latency that one measured figure follows.
struct Latency {
    metric: Metric,
    /// The typical steps in it, by their index, and how many of each.
    steps: Vec<(usize, f64)>,
    front_end: Linear,
    /// The front end's time to stream the tokens of those steps, which the latency cannot be below.
    streaming: Linear,
    recorded_micros: f64,
    /// The logarithm of simulated over measured, in the recorded run.
    recorded_error: f64,
    /// The figure goes with this power of the latency: -1 for a throughput, and above 1 where a queue builds up.
    power: f64,
}

/// One figure's error under some constants.
pub(in crate::validate) struct Residual {
    pub(in crate::validate) metric: Metric,
    /// The logarithm of predicted over measured.
    pub(in crate::validate) error: f64,
    /// How that changes with the logarithm of each constant.
    pub(super) slopes: Vec<f64>,
}

/// How a run's trusted figures respond to the constants.
pub(in crate::validate) struct Response {
    steps: Vec<StepTime>,
    latencies: Vec<Latency>,
}

impl Response {
    /// Simulates the case under its profile. The response is exact there, and holds less well far from there.
    pub(super) fn record(case: &Case) -> Result<Self> {
        let constants = constants_of(&case.host());
        // The stream's limit is put back as a floor, since a run that it holds up would hide what its steps take.
        let unlimited = case.with_profile(|profile| {
            for host in profile.host.values_mut() {
                host.stream_micros = 0.0;
            }
        });
        let deployment = &unlimited.deployment;
        let mut mix = StepMix::new(deployment);
        let summary = simulate_observed(deployment, &case.workload, &mut mix)?.summary;
        let slower = if case.workload.follows_a_clock() {
            let slowed = deployment.slowed_by(1.0 + NUDGE);
            Some(simulate_quietly(&slowed, &case.workload, Keep::Summary)?.summary)
        } else {
            None
        };
        let recording = Recording {
            steps: step_times(deployment, &mix, &constants),
            mix,
            constants,
            summary,
            slower,
        };
        let trusted = case.figures.iter().filter(|figure| figure.is_trusted);
        let latencies = trusted
            .filter_map(|figure| recording.latency(figure))
            .collect();
        Ok(Self {
            steps: recording.steps,
            latencies,
        })
    }

    pub(super) fn has(&self, metric: Metric) -> bool {
        self.latencies
            .iter()
            .any(|latency| latency.metric == metric)
    }

    pub(super) fn residuals(&self, constants: &[f64]) -> Vec<Residual> {
        let residual = |latency: &Latency| {
            let mut time = latency.front_end.clone();
            for &(step, count) in &latency.steps {
                time.add(self.steps[step].binding(constants), count);
            }
            if latency.streaming.at(constants) > time.at(constants) {
                time = latency.streaming.clone();
            }
            let micros = time.at(constants).max(f64::MIN_POSITIVE);
            let slope =
                |(per_unit, constant): (&f64, &f64)| latency.power * per_unit * constant / micros;
            Residual {
                metric: latency.metric,
                error: latency.recorded_error
                    + latency.power * (micros / latency.recorded_micros).ln(),
                slopes: time.per_unit.iter().zip(constants).map(slope).collect(),
            }
        };
        self.latencies.iter().map(residual).collect()
    }
}

/// One simulation of a measured run.
struct Recording {
    mix: StepMix,
    steps: Vec<StepTime>,
    constants: Constants,
    summary: Summary,
    /// The summary with every time nudged up, if requests come by a clock.
    slower: Option<Summary>,
}

impl Recording {
    /// `None` if the simulation has no such figure.
    fn latency(&self, figure: &Figure) -> Option<Latency> {
        let metric = figure.statistic.metric;
        let simulated = (figure.statistic.of)(&self.summary);
        let requests = self.requests_behind(figure);
        if simulated <= 0.0 || requests.is_empty() {
            return None;
        }
        let front_end = match metric {
            Metric::Tpot | Metric::Itl => Linear::zero(),
            _ => self.front_end(&requests),
        };
        let recorded_millis = match metric {
            Metric::Throughput => self.summary.mean_e2el_ms,
            _ => simulated,
        };
        let whole = MICROS_PER_MILLI * recorded_millis;
        let in_front_end = front_end.at(&self.constants);
        let in_steps = (whole - in_front_end).max(MIN_SHARE_OF_STEPS * whole);

        let mut steps = Vec::new();
        let mut streaming = Linear::zero();
        for (index, share) in self.time_shares(metric, &requests)? {
            let step = &self.steps[index];
            let count = share * in_steps / step.binding(&self.constants).at(&self.constants);
            steps.push((index, count));
            streaming.add(&step.streaming, count);
        }
        let power = match &self.slower {
            Some(slower) => ((figure.statistic.of)(slower) / simulated).ln() / NUDGE.ln_1p(),
            None if metric == Metric::Throughput => -1.0,
            None => 1.0,
        };
        Some(Latency {
            metric,
            steps,
            front_end,
            streaming,
            recorded_micros: in_front_end + in_steps,
            recorded_error: (simulated / figure.value).ln(),
            power,
        })
    }

    /// A median TTFT follows the middle half of the requests, and not those of the rush at the start.
    fn requests_behind(&self, figure: &Figure) -> Vec<&RequestRecord> {
        let mut requests: Vec<&RequestRecord> = self.mix.requests.iter().collect();
        if figure.statistic.key != "median_ttft_ms" {
            return requests;
        }
        requests.sort_by_key(|request| request.first_token.map(|time| time - request.arrival));
        let quarter = requests.len() / 4;
        requests[quarter..requests.len() - quarter].to_vec()
    }

    /// What lies between a client and the steps, for one of `requests`.
    fn front_end(&self, requests: &[&RequestRecord]) -> Linear {
        let prompt_tokens: f64 = requests
            .iter()
            .map(|request| f64::from(request.prompt_len))
            .sum();
        let mut time = Linear::zero();
        time.per_unit[index_of("request_micros")] = 1.0;
        time.per_unit[index_of("prompt_token_micros")] = prompt_tokens / requests.len() as f64;
        let holding = index_of("holding_share");
        if self.constants[holding] > 0.0 {
            time.per_unit[holding] =
                self.mix.mean_hold(requests).micros() / self.constants[holding];
        }
        time
    }

    /// The typical steps that the metric's time goes to, and each one's share. `None` if there is none.
    fn time_shares(
        &self,
        metric: Metric,
        requests: &[&RequestRecord],
    ) -> Option<Vec<(usize, f64)>> {
        let spans: Vec<Span> = requests
            .iter()
            .filter_map(|request| span_of(request, metric))
            .collect();
        let group = if metric == Metric::Ttft {
            0
        } else {
            self.mix.output_group
        };
        let mut times: Vec<(usize, f64)> = self
            .mix
            .time_in(group, &spans)
            .into_iter()
            .enumerate()
            .collect();
        if metric == Metric::Itl {
            // The median gap is that of a step without a prefill.
            times.retain(|&(step, _)| self.mix.typical_steps[step].shape.prefills.is_empty());
        }
        let total = |times: &[(usize, f64)]| times.iter().map(|&(_, time)| time).sum::<f64>();
        let least = MIN_TIME_SHARE * total(&times);
        times.retain(|&(_, time)| time > least.max(0.0));
        let kept = total(&times);
        if kept <= 0.0 {
            return None;
        }
        Some(
            times
                .into_iter()
                .map(|(step, time)| (step, time / kept))
                .collect(),
        )
    }
}

/// The stretch of a request's life that a metric measures.
fn span_of(request: &RequestRecord, metric: Metric) -> Option<Span> {
    let first_token = request.first_token?;
    let (start, end, weight) = match metric {
        Metric::Ttft => (request.arrival, first_token, 1.0),
        Metric::Tpot if request.output_len < 2 => return None,
        Metric::Tpot => (
            first_token,
            request.end,
            1.0 / f64::from(request.output_len - 1),
        ),
        Metric::Itl => (first_token, request.end, 1.0),
        Metric::E2el | Metric::Throughput => (request.arrival, request.end, 1.0),
    };
    Some(Span { start, end, weight })
}

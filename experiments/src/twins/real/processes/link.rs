//! Tries and times the way from a prefill worker to a decode worker, with lone requests.

use twinfer_scheduler::router::RoundRobin;
use twinfer_scheduler::{
    Arrival, Arrivals, Ending, Nanos, NewRequest, Observer, RequestId, RequestRecord, StepRecord,
    TransferRecord,
};
use twinfer_server::{Front, FrontOptions, RoleOptions};

use super::fleet::Fleet;
use crate::error::{Error, Result};
use crate::metrics::percentile;
use crate::progress;
use crate::scenario::Profile;
use crate::twins::real::cancellable::Cancellable;

/// The first of them also shakes hands and connects, and does not count.
const NUM_PROBES: u64 = 6;
/// A workload's ids are below this, so that its made-up prompts are not those of the probes.
const FIRST_PROBE_ID: u64 = 1 << 62;
/// The shortest prompt that has a cache to move.
const MIN_PROMPT_LEN: u32 = 2;
const BYTES_PER_GB: f64 = 1e9;
/// No figure of a profile may be zero.
const MIN_LATENCY_MICROS: f64 = 1.0;

/// The medians of the probes.
#[derive(Clone, Copy)]
pub(crate) struct MeasuredLink {
    pub(crate) prompt_len: u32,
    pub(crate) bytes: u64,
    /// Over all GPUs of a worker.
    pub(crate) gb_per_s: f64,
    /// What a first token takes besides the steps and the bytes: the front, HTTP and the lease.
    pub(crate) latency_micros: f64,
    /// The GPUs of the smaller worker, among whose links the bytes are shared out.
    gpus: u32,
}

impl MeasuredLink {
    pub(super) fn apply_to(&self, profile: &mut Profile) {
        profile.device.transfer_gb_per_s = Some(self.gb_per_s / f64::from(self.gpus));
        profile.device.transfer_micros = self.latency_micros;
        let source = format!(
            "Measured through NIXL between a prefill and a decode worker, with prompts of {} tokens.",
            self.prompt_len
        );
        profile.sources.insert("transfer".into(), source);
    }
}

/// Has each decode worker shake hands with each prefill worker and connect, so that no measured request waits for that.
pub(super) fn connect_all(fleet: &Fleet) -> Result<()> {
    let urls = fleet.urls();
    for prefill in &urls.prefill {
        for decode in &urls.decode {
            probe(fleet, [prefill, decode], MIN_PROMPT_LEN, 1)?;
        }
    }
    Ok(())
}

/// Uses the first worker of each role, and prompts of about `prompt_len` tokens.
pub(super) fn measure_link(fleet: &Fleet, prompt_len: u32) -> Result<MeasuredLink> {
    progress::notice("Timing the link from a prefill worker to a decode worker.");
    let engines = fleet
        .deployment
        .groups
        .iter()
        .map(|group| &group.settings.engine);
    let longest = engines.clone().map(|engine| engine.max_model_len - 1).min();
    let prompt_len = prompt_len
        .min(longest.unwrap_or_default())
        .max(MIN_PROMPT_LEN);
    let gpus = engines.map(|engine| engine.tensor_parallel_size).min();
    let urls = fleet.urls();
    let probes = probe(
        fleet,
        [&urls.prefill[0], &urls.decode[0]],
        prompt_len,
        NUM_PROBES,
    )?;
    let counted = &probes[1..];
    Ok(MeasuredLink {
        prompt_len,
        bytes: counted[0].bytes,
        gb_per_s: median(counted, |probe| {
            probe.bytes as f64 / BYTES_PER_GB / probe.reading.secs()
        }),
        latency_micros: median(counted, |probe| 1e3 * probe.rest.millis()).max(MIN_LATENCY_MICROS),
        gpus: gpus.unwrap_or(1),
    })
}

/// Sends `count` lone requests through the prefill and the decode worker at `urls`.
fn probe(fleet: &Fleet, urls: [&str; 2], prompt_len: u32, count: u64) -> Result<Vec<TimedProbe>> {
    let [prefill, decode] = urls.map(|url| RoleOptions {
        urls: vec![url.into()],
        router: Box::new(RoundRobin::default()),
    });
    let mut front = Front::new(FrontOptions {
        prefill: Some(prefill),
        decode,
        worker_key: fleet.urls().key,
    })?;
    let mut probes = Probes {
        prompt_len,
        num_left: count,
        due: Some(Nanos::ZERO),
    };
    let mut timer = ProbeTimer::default();
    front.play(
        &mut Cancellable::new(&mut probes),
        &mut timer,
        fleet.prompt_limits(),
    )?;
    match timer.failure {
        None => Ok(timer.probes),
        Some(reason) => Err(Error::external(format!(
            "no cache gets from the prefill worker at {} to the decode worker at {}: {reason}",
            urls[0], urls[1]
        ))),
    }
}

fn median(probes: &[TimedProbe], figure: impl Fn(&TimedProbe) -> f64) -> f64 {
    let mut figures = Vec::from_iter(probes.iter().map(figure));
    figures.sort_by(f64::total_cmp);
    percentile(&figures, 0.5)
}

/// One client, whose requests each ask for one token.
struct Probes {
    prompt_len: u32,
    num_left: u64,
    due: Option<Nanos>,
}

impl Arrivals for Probes {
    fn next_time(&self) -> Option<Nanos> {
        self.due
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        self.due.take()?;
        let id = RequestId(FIRST_PROBE_ID + self.num_left);
        self.num_left -= 1;
        Some(Arrival::new(NewRequest::new(id, now, self.prompt_len, 1)))
    }

    fn one_ended(&mut self, now: Nanos) {
        self.due = (self.num_left > 0).then_some(now);
    }
}

struct TimedProbe {
    bytes: u64,
    reading: Nanos,
    /// Its time to first token, less the steps and the reading.
    rest: Nanos,
}

#[derive(Default)]
struct ProbeTimer {
    /// Of the probe that is under way.
    in_steps: Nanos,
    transfer: Option<TransferRecord>,
    probes: Vec<TimedProbe>,
    failure: Option<String>,
}

impl Observer for ProbeTimer {
    fn step(&mut self, step: &StepRecord) {
        self.in_steps += step.end - step.start;
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        self.transfer = Some(*transfer);
    }

    fn ended(&mut self, record: &RequestRecord) {
        let in_steps = std::mem::take(&mut self.in_steps);
        match (&record.ending, self.transfer.take()) {
            (Ending::Refused(refusal), _) => self.failure = Some(refusal.to_string()),
            (_, None) => self.failure = Some("a worker's warning is above".into()),
            (_, Some(transfer)) => self.probes.push(TimedProbe {
                bytes: transfer.bytes,
                reading: transfer.busy[0],
                rest: record.end - record.arrival - in_steps - transfer.busy[0],
            }),
        }
    }
}

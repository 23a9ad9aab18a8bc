//! Runs the cases of one reader, and holds its errors and its results to what all readers promise.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{cell::Cell, fs, thread};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use twinfer::workload::{Arrival, Arrivals, Workload};
use twinfer::{Error, Keep, Nanos, RequestRecord, RunOptions, Scenario, ScenarioBuilder, report};

/// Cases take milliseconds. This only keeps a hang from holding up all the tests.
const PATIENCE: Duration = Duration::from_secs(120);
const MAX_MESSAGE_CHARS: usize = 5000;
/// If fewer of the inputs are accepted, the damage hides what lies behind the parser.
const MIN_ACCEPTED_SHARE: f64 = 0.05;

// What keeps a simulation brief.
const MAX_REQUESTS: u64 = 6;
const MAX_OUTPUT_TOKENS: u32 = 8;
const MAX_PROMPT_TOKENS: u32 = 100_000;

/// Calls `read` with an empty folder on each input. An error must have one of the words in `places`.
pub(crate) fn fuzz<Input: Strategy>(
    reader: &str,
    inputs: Input,
    places: &[&str],
    read: impl Fn(&Path, Input::Value) -> twinfer::Result<()>,
) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("fuzz")
        .join(reader);
    let config = config();
    let cases = config.cases;
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        let _watch = watch_for_hang(&folder);
        match read(&folder, input) {
            Ok(()) => accepted.set(accepted.get() + 1),
            Err(error) => check_message(&error, places),
        }
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{reader}: {:.3000}", failure.to_string());
    }
    let accepted = accepted.get();
    println!("{reader}: {accepted} of {cases} cases were accepted");
    assert!(f64::from(accepted) >= MIN_ACCEPTED_SHARE * f64::from(cases));
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig {
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Ends the process unless the result is dropped in time.
fn watch_for_hang(folder: &Path) -> mpsc::Sender<()> {
    let (watch, ended) = mpsc::channel();
    let folder = folder.to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            use std::io::Write;
            // The test runner would hold back what `eprintln!` prints.
            let _ = writeln!(std::io::stderr(), "the input in {} hangs", folder.display());
            std::process::exit(1);
        }
    });
    watch
}

fn check_message(error: &Error, places: &[&str]) {
    let message = error.to_string();
    assert!(
        message.chars().count() <= MAX_MESSAGE_CHARS,
        "too long: {message:.500}"
    );
    let is_raw = |character: char| character.is_control() && !"\n\t".contains(character);
    assert!(!message.contains(is_raw), "not escaped: {message:?}");
    let has_place = places.iter().any(|place| message.contains(place));
    assert!(
        has_place || is_about_a_setting(error),
        "no place: {message}"
    );
}

/// Such an error names its key, whichever file has led to it.
fn is_about_a_setting(error: &Error) -> bool {
    use twinfer::ErrorKind::{Model, Scheduler, Setting, UnknownKey};
    match error.kind() {
        Model(cause) => !matches!(cause, twinfer::ModelError::Config(_)),
        kind => matches!(kind, Setting { .. } | UnknownKey { .. } | Scheduler(_)),
    }
}

pub(crate) fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::write(&path, content).unwrap();
    path
}

/// Two short requests.
pub(crate) fn small_scenario() -> ScenarioBuilder {
    let text =
        "model.name = 'qwen3-8b'\n[workload]\nnum_prompts = 2\ninput_len = 40\noutput_len = 3";
    ScenarioBuilder::from_toml(text).unwrap()
}

/// Plans a scenario whose workload is known to be small, simulates it with its ranges, and reports on both.
pub(crate) fn play_whole(scenario: &Scenario) -> twinfer::Result<()> {
    report::plan(&scenario.deploy()?, None)?;
    let run = twinfer::simulate(scenario)?;
    let summary = &run.summary;
    assert_eq!(
        summary.completed + summary.failed,
        run.requests.len() as u64
    );
    report::simulation(scenario, &run, None).map(drop)
}

/// Plans a scenario, simulates the start of its workload, and reports on both. Every request that is sent must end.
pub(crate) fn play_start(scenario: &Scenario) -> twinfer::Result<()> {
    report::plan(&scenario.deploy()?, None)?;
    let mut start = StartOf {
        arrivals: Workload::new(scenario)?.arrivals(),
        sent: 0,
        is_over: false,
    };
    let options = RunOptions::new().arrivals(&mut start).keep(Keep::Requests);
    let run = twinfer::simulate_with(scenario, options)?;
    assert_eq!(run.requests.len() as u64, start.sent);
    report::simulation(scenario, &run, None).map(drop)
}

/// The first few requests, with their outputs cut short, up to one whose prompt would take long.
struct StartOf<A> {
    arrivals: A,
    sent: u64,
    is_over: bool,
}

impl<A: Arrivals> Arrivals for StartOf<A> {
    fn next_time(&self) -> Option<Nanos> {
        if self.is_over {
            return None;
        }
        self.arrivals.next_time()
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        if self.is_over {
            return None;
        }
        let mut arrival = self.arrivals.take(now)?;
        arrival.output_len = arrival.output_len.min(MAX_OUTPUT_TOKENS);
        self.is_over = arrival.request.prompt_len > MAX_PROMPT_TOKENS;
        if self.is_over {
            return None;
        }
        self.sent += 1;
        self.is_over = self.sent == MAX_REQUESTS;
        Some(arrival)
    }

    fn one_ended(&mut self, now: Nanos) {
        self.arrivals.one_ended(now);
    }

    fn ended(&mut self, now: Nanos, record: &RequestRecord) {
        self.arrivals.ended(now, record);
    }
}

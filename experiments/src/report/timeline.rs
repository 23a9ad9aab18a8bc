//! Steps in the Trace Event format, which ui.perfetto.dev opens. A worker is a process there.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};
use twinfer_scheduler::{Load, Nanos};

use crate::metrics::StepRow;

/// What has been written of one worker.
#[derive(Default)]
struct WorkerTracks {
    /// When each track is free. Steps overlap in a pipeline, and then take a track each.
    free_at: Vec<Nanos>,
    last_load: Option<Load>,
}

pub(super) fn write(steps: &[StepRow], file: &mut dyn Write) -> io::Result<()> {
    let mut workers = HashMap::<usize, WorkerTracks>::new();
    let mut separator = "";
    write!(file, r#"{{"displayTimeUnit":"ms","traceEvents":["#)?;
    for step in steps {
        for event in workers.entry(step.worker).or_default().events(step) {
            writeln!(file, "{separator}{event}")?;
            separator = ",";
        }
    }
    writeln!(file, "]}}")
}

impl WorkerTracks {
    fn events(&mut self, step: &StepRow) -> Vec<Value> {
        let mut events = Vec::new();
        if self.free_at.is_empty() {
            events.push(name_event(step.worker));
        }
        events.push(step_event(step, self.take_track(step)));
        if self.last_load != Some(step.load) {
            self.last_load = Some(step.load);
            events.push(load_event(step));
        }
        events
    }

    fn take_track(&mut self, step: &StepRow) -> usize {
        if let Some(track) = self.free_at.iter().position(|&free| free <= step.start) {
            self.free_at[track] = step.end;
            return track;
        }
        self.free_at.push(step.end);
        self.free_at.len() - 1
    }
}

fn name_event(worker: usize) -> Value {
    json!({"ph": "M", "name": "process_name", "pid": worker, "args": {"name": format!("worker {worker}")}})
}

fn step_event(step: &StepRow, track: usize) -> Value {
    let kind = match (step.decodes, step.prefills) {
        (_, 0) => "decode",
        (0, _) => "prefill",
        _ => "mixed",
    };
    json!({
        "ph": "X",
        "name": kind,
        "pid": step.worker,
        "tid": track,
        "ts": step.start.micros(),
        "dur": (step.end - step.start).micros(),
        "args": {"decodes": step.decodes, "prefills": step.prefills, "tokens": step.tokens},
    })
}

fn load_event(step: &StepRow) -> Value {
    let load = step.load;
    json!({
        "ph": "C",
        "name": "load",
        "pid": step.worker,
        "ts": step.start.micros(),
        "args": {"running": load.running, "waiting": load.waiting, "used blocks": load.used_blocks},
    })
}

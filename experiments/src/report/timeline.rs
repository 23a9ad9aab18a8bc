//! Steps in the Trace Event format, which ui.perfetto.dev opens.

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};
use twinfer_scheduler::{Load, Nanos, StepRecord};

/// Later steps are left out, to keep the file within what the viewer loads.
pub(super) const MOST_STEPS: usize = 500_000;

pub(super) struct Slice {
    pub(super) worker: usize,
    pub(super) start: Nanos,
    pub(super) end: Nanos,
    pub(super) decodes: u32,
    pub(super) prefills: u32,
    tokens: u32,
    pub(super) load: Load,
}

#[derive(Default)]
pub(super) struct Timeline {
    pub(super) slices: Vec<Slice>,
}

impl Timeline {
    pub(super) fn push(
        &mut self,
        &StepRecord {
            worker,
            start,
            end,
            shape,
            load,
            ..
        }: &StepRecord,
    ) {
        if self.slices.len() < MOST_STEPS {
            let (decodes, prefills, tokens) =
                (shape.decodes, shape.prefills.len() as u32, shape.tokens());
            self.slices.push(Slice {
                worker,
                start,
                end,
                decodes,
                prefills,
                tokens,
                load,
            });
        }
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> Result<()> {
        let (mut shown, mut separator) = (HashMap::new(), "");
        write!(out, "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[")?;
        let mut event =
            |event: Value| writeln!(out, "{}{event}", std::mem::replace(&mut separator, ","));
        // Steps overlap in a pipeline, and then take a track each.
        let mut tracks = HashMap::<usize, Vec<Nanos>>::new();
        for &Slice {
            worker,
            start,
            end,
            decodes,
            prefills,
            tokens,
            load,
        } in &self.slices
        {
            let ends = tracks.entry(worker).or_default();
            if ends.is_empty() {
                event(
                    json!({"ph": "M", "name": "process_name", "pid": worker, "args": {"name": format!("worker {worker}")}}),
                )?;
            }
            let track = ends
                .iter()
                .position(|&free| free <= start)
                .unwrap_or(ends.len());
            ends.resize(ends.len().max(track + 1), end);
            ends[track] = end;
            let kind = match (decodes, prefills) {
                (_, 0) => "decode",
                (0, _) => "prefill",
                _ => "mixed",
            };
            let (ts, args) = (
                start.micros(),
                json!({"decodes": decodes, "prefills": prefills, "tokens": tokens}),
            );
            let dur = (end - start).micros();
            event(
                json!({"ph": "X", "name": kind, "pid": worker, "tid": track, "ts": ts, "dur": dur, "args": args}),
            )?;
            if shown.insert(worker, load) != Some(load) {
                let args = json!({"running": load.running, "waiting": load.waiting, "used blocks": load.used_blocks});
                event(json!({"ph": "C", "name": "load", "pid": worker, "ts": ts, "args": args}))?;
            }
        }
        Ok(writeln!(out, "]}}")?)
    }
}

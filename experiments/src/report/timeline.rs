//! Steps in the Trace Event format, which ui.perfetto.dev opens.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use twinfer_scheduler::{Load, Nanos, StepRecord};

/// Later steps are left out, to keep the file within what the viewer loads.
pub(super) const MOST_STEPS: usize = 500_000;

struct Slice {
    start: Nanos,
    end: Nanos,
    decodes: u32,
    prefills: u32,
    tokens: u32,
    load: Load,
}

#[derive(Default)]
pub(super) struct Timeline {
    slices: Vec<Slice>,
}

impl Timeline {
    pub(super) fn push(&mut self, &StepRecord { start, end, shape, load, .. }: &StepRecord) {
        if self.slices.len() < MOST_STEPS {
            let (decodes, prefills, tokens) = (shape.decodes, shape.prefills.len() as u32, shape.tokens());
            self.slices.push(Slice { start, end, decodes, prefills, tokens, load });
        }
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> Result<()> {
        let name = json!({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "engine"}});
        write!(out, "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{name}")?;
        let mut shown = None;
        for &Slice { start, end, decodes, prefills, tokens, load } in &self.slices {
            let kind = match (decodes, prefills) {
                (_, 0) => "decode",
                (0, _) => "prefill",
                _ => "mixed",
            };
            let (ts, args) = (start.micros(), json!({"decodes": decodes, "prefills": prefills, "tokens": tokens}));
            let dur = (end - start).micros();
            write!(
                out,
                ",\n{}",
                json!({"ph": "X", "name": kind, "pid": 0, "tid": 0, "ts": ts, "dur": dur, "args": args})
            )?;
            if shown.replace(load) != Some(load) {
                let args = json!({"running": load.running, "waiting": load.waiting, "used blocks": load.used_blocks});
                write!(out, ",\n{}", json!({"ph": "C", "name": "load", "pid": 0, "ts": ts, "args": args}))?;
            }
        }
        Ok(writeln!(out, "\n]}}")?)
    }
}

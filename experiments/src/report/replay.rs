//! Whether a replay decides as its recording did.

use serde_json::{Value, json};
use twinfer_scheduler::Decision;

use super::output::Report;
use crate::twins::{Mismatch, Replay, RunRecording, VllmReplay};

/// The steps of a replay, and the first that differs.
pub fn replay(replay: &Replay) -> Report {
    match replay {
        Replay::Vllm(replay) => of_vllm(replay),
        Replay::Run(recording, mismatch) => of_run(recording, mismatch.as_ref()),
    }
}

fn of_vllm(replay: &VllmReplay) -> Report {
    let steps = replay.steps.len();
    let difference = replay.first_difference().map(|step| {
        let recorded = replay
            .recorded
            .as_ref()
            .and_then(|recorded| recorded.get(step));
        json!({"step": step, "recorded": recorded, "replayed": replay.steps.get(step)})
    });
    // That is the one way in which twinfer departs on purpose.
    let refused_where_vllm_stalls = replay.vllm_stalled && !replay.refused.is_empty();

    let mut lines = Vec::new();
    let mut refused = Vec::new();
    for (id, reason) in &replay.refused {
        lines.push(format!("Request {} was refused: {reason}.", id.0));
        refused.push(json!({"id": id, "reason": reason.to_string()}));
    }
    lines.push(match &difference {
        None if replay.recorded.is_none() => {
            format!("Played {steps} steps; the file has none to compare them with.")
        }
        None => format!("All {steps} steps match the recording."),
        Some(_) if refused_where_vllm_stalls => {
            format!("The recording stalls instead; the other requests took {steps} steps.")
        }
        Some(at) => format!(
            "Step {} differs.\n  recorded: {}\n  replayed: {}",
            at["step"], at["recorded"], at["replayed"]
        ),
    });
    let matches = replay.recorded.as_ref().map(|_| difference.is_none());
    Report {
        json: json!({"matches": matches, "first_difference": difference, "refused": refused, "steps": replay.steps}),
        text: lines.join("\n"),
        passed: difference.is_none() || refused_where_vllm_stalls,
    }
}

/// Its steps are those of the worker that differs, or else of every worker in turn.
fn of_run(recording: &RunRecording, mismatch: Option<&Mismatch>) -> Report {
    let steps: Vec<&Decision> = match mismatch {
        Some(Mismatch { worker, difference }) => {
            let agreed = recording.decisions(*worker).take(difference.step);
            agreed.chain([&difference.replayed]).collect()
        }
        None => all_decisions(recording).collect(),
    };
    Report {
        json: json!({"matches": mismatch.is_none(), "first_difference": mismatch, "steps": steps}),
        text: describe_decisions(recording, mismatch),
        passed: mismatch.is_none(),
    }
}

fn all_decisions(recording: &RunRecording) -> impl Iterator<Item = &Decision> {
    (0..recording.num_workers()).flat_map(|worker| recording.decisions(worker))
}

pub(super) fn describe_decisions(recording: &RunRecording, mismatch: Option<&Mismatch>) -> String {
    let Some(Mismatch { worker, difference }) = mismatch else {
        let count = all_decisions(recording).count();
        return format!("All {count} decisions of the real run are made again in the replay.");
    };
    let recorded: Value = json!(difference.recorded);
    let replayed: Value = json!(difference.replayed);
    format!(
        "Decision {} of worker {worker} differs.\n  recorded: {recorded}\n  replayed: {replayed}",
        difference.step
    )
}

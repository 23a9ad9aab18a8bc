//! Recordings of vLLM's scheduler, and of real runs.

use proptest::sample::select;
use twinfer::{Registry, report, twins};

use crate::damage::{damaged, edits};
use crate::harness::{fuzz, write};

const OF_VLLM: &[&str] = &[
    include_str!("../recordings/05_priority_order.json"),
    include_str!("../recordings/08_prefix_cache.json"),
    include_str!("../recordings/17_hybrid_prefix_align.json"),
    include_str!("../recordings/31_drafts_async.json"),
    include_str!("../recordings/33_drafts_hybrid.json"),
    include_str!("../recordings/42_window_prefix.json"),
    include_str!("../recordings/50_offload_hit.json"),
    include_str!("../recordings/65_offload_with_windows.json"),
];
/// Written by `twinfer run --out`, on the engine's tiny checkpoints.
const OF_RUNS: &[&str] = &[
    include_str!("../format-1/recording.json"),
    include_str!("samples/host-tier.json"),
    include_str!("samples/migrations.json"),
    include_str!("samples/split-drafts-images.json"),
];
const POLICIES: &[Option<&str>] = &[
    None,
    None,
    None,
    None,
    Some("sglang"),
    Some("mlfq"),
    Some("vtc"),
];

fn replay(file: &std::path::Path, policy: Option<&str>) -> twinfer::Result<()> {
    report::replay(&twins::replay(file, policy, &Registry::new())?);
    Ok(())
}

#[test]
fn a_recording_of_vllm_is_refused_or_replayed() {
    fuzz(
        "vllm-recordings",
        (select(OF_VLLM), edits()),
        &["steps.json"],
        |folder, (valid, edits)| {
            // The steps are most of the file, and are only compared with.
            let mut json: serde_json::Value = serde_json::from_str(valid).unwrap();
            json["steps"].as_array_mut().unwrap().truncate(1);
            let text = damaged(&format!("{json:#}"), &edits);
            replay(&write(folder, "steps.json", text), None)
        },
    );
}

#[test]
fn a_recording_of_a_run_is_refused_or_replayed() {
    let inputs = (select(OF_RUNS), edits(), select(POLICIES));
    fuzz(
        "recordings",
        inputs,
        &["recording.json"],
        |folder, (valid, edits, policy)| {
            write(folder, "policy.txt", policy.unwrap_or_default());
            let text = damaged(&valid.replace(",\"", ",\n\""), &edits);
            replay(&write(folder, "recording.json", text), policy)
        },
    );
}

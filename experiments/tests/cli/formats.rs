//! Files that users keep. Those in tests/format-1 are never written again.

use super::*;

const KEPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1");

#[test]
fn files_of_format_1_still_open() {
    assert_eq!(
        json(&format!("replay {KEPT}/recording.json"))["matches"],
        true
    );
    let summary = json(&format!("simulate {KEPT}/resolved-scenario.toml"));
    assert_eq!(
        summary["total_output_tokens"],
        read_json(format!("{KEPT}/summary.json"))["total_output_tokens"]
    );
    assert_eq!(
        json(&format!("validate {KEPT}"))["rows"][0]["predicted"]["completed"],
        3
    );
    assert_eq!(
        json(&format!(
            "simulate smollm2-cpu --set workload.trace={KEPT}/requests.csv"
        ))["completed"],
        3
    );
}

#[test]
fn a_summary_of_format_1_reads_as_one_with_no_lower_tier() {
    let summary: twinfer::metrics::Summary =
        serde_json::from_value(read_json(format!("{KEPT}/summary.json"))).unwrap();
    assert_eq!(summary.completed, 3);
    assert_eq!((summary.host_hit_rate, summary.swaps), (0.0, 0));
    assert_eq!((summary.ceiling_hit_rate, summary.copies), (None, None));
}

#[test]
fn a_later_format_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let later = |name: &str| {
        let text = std::fs::read_to_string(format!("{KEPT}/{name}")).unwrap();
        write(
            &folder,
            name,
            text.replacen("format = 1", "format = 2", 1)
                .replacen("\"format\":1", "\"format\":2", 1)
                .replacen("\"format\": 1", "\"format\": 2", 1),
        )
    };
    assert_refused(
        &format!("replay {}", later("recording.json")),
        &["format 2", "upgrade"],
    );
    assert_refused(
        &format!("plan --set hardware.gpu={}", later("profile.toml")),
        &["format 2", "upgrade"],
    );
    assert_refused(
        &format!("validate {} --scenario smollm2-cpu", later("summary.json")),
        &["format 2", "upgrade"],
    );
}
